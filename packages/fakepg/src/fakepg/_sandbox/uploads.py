"""Skips uploads to the Hugging Face Hub, and fsspec's writes to remote stores, and notes each.

Every Python of the job runs this file as it starts, so it imports little, and nothing of fakepg's.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

VARIABLE = "FAKEPG_UPLOADS"
"""It names the file of notes, for a Python of another environment."""

_HUB_READS = (
    *("get_", "list_", "iter_", "search_", "fetch_", "inspect_", "read_", "parse_", "resolve_"),
    *("verify_", "download_", "wait_", "whoami", "auth_check", "run_as_future"),
)
_HUB_READ_ENDINGS = ("_info", "_exists", "_download")
_HUB_COMMITS = ("create_commit", "upload_file", "upload_folder", "delete_file", "delete_folder")
# These file systems are on this machine, or pass their writes on to another one.
_LOCAL = {
    *("abstract", "file", "local", "asynclocal", "memory", "zip", "tar", "dir", "generic"),
    *("cached", "blockcache", "filecache", "simplecache", "asyncwrapper", "async_wrapper"),
}
# By the index of the argument that has the path.
_FSSPEC_WRITES = {
    0: "pipe pipe_file touch rm rm_file rmdir mkdir makedirs",
    1: "put put_file copy cp_file mv",
}


def block(notes: str) -> None:
    """Each write that is skipped adds a line to the file `notes`. A second call does no harm."""

    @functools.cache
    def note(what: str) -> None:
        with open(notes, "a", encoding="utf-8", errors="backslashreplace") as file:
            file.write(" ".join(what.splitlines()) + "\n")

    patches = {"huggingface_hub.hf_api": _patch_hub, "fsspec.spec": _patch_fsspec}
    for name, patch in patches.items():
        if name in sys.modules:
            patch(sys.modules[name], note)
        else:
            sys.meta_path.insert(0, _AfterImport(name, functools.partial(patch, note=note)))


class _AfterImport:
    def __init__(self, name: str, patch: Callable[[Any], None]) -> None:
        self._name, self._patch = name, patch

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        others = sys.meta_path[sys.meta_path.index(self) + 1 :] if name == self._name else []
        spec: Any = next(
            filter(None, (each.find_spec(name, path, target) for each in others)), None
        )
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module: Any) -> None:
                execute(module)
                self._patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec


def _patch_hub(hub: Any, note: Callable[[str], None]) -> None:
    def skipping(name: str, real: Any) -> Any:
        @functools.wraps(real)
        def skip(api: Any, *args: Any, **kwargs: Any) -> Any:
            import inspect
            from concurrent.futures import Future

            given = inspect.signature(real).bind(api, *args, **kwargs).arguments
            repo = str(given.get("repo_id") or "")
            note(f"{name} {repo}".rstrip() + " on the Hugging Face Hub")
            url = f"{api.endpoint}/{repo if '/' in repo else f'dry-run/{repo}'}"
            result = hub.RepoUrl(url, api.endpoint) if name == "create_repo" else None
            if name in _HUB_COMMITS:
                result = _commit(hub, repo, given.get("commit_message") or "")
            if not given.get("run_as_future"):
                return result
            done: Future[Any] = Future()
            done.set_result(result)
            return done

        return skip

    for name, real in [*vars(hub.HfApi).items()]:
        is_read = name.startswith(("_", *_HUB_READS)) or name.endswith(_HUB_READ_ENDINGS)
        if callable(real) and not is_read:
            setattr(hub.HfApi, name, skipping(name, real))
            if getattr(getattr(hub, name, None), "__self__", None) is hub.api:
                setattr(hub, name, getattr(hub.api, name))


def _commit(hub: Any, repo: str, message: str) -> Any:
    name, oid = repo if "/" in repo else f"dry-run/{repo}", "0" * 40
    url = f"{hub.constants.ENDPOINT}/{name}/commit/{oid}"
    return hub.CommitInfo(commit_url=url, commit_message=message, commit_description="", oid=oid)


def _patch_fsspec(spec: Any, note: Callable[[str], None]) -> None:
    kind = type(spec.AbstractFileSystem)
    make = kind.__call__

    def made(cls: Any, *args: Any, **kwargs: Any) -> Any:
        store = make(cls, *args, **kwargs)
        protocols = [store.protocol] if isinstance(store.protocol, str) else store.protocol
        if protocols[0] not in _LOCAL and not vars(store).get("_fakepg_is_blocked"):
            vars(store)["_fakepg_is_blocked"] = True
            _block_store(spec, store, protocols[0], note)
        return store

    kind.__call__ = made


def _block_store(spec: Any, store: Any, protocol: str, note: Callable[[str], None]) -> None:
    def note_path(verb: str, path: Any) -> None:
        for each in path if isinstance(path, list | dict) else [path]:
            note(f"{verb} {protocol}://{str(each).rpartition('://')[2].lstrip('/')}")

    def skipping(name: str, index: int) -> Any:
        return lambda *args, **kwargs: note_path(name, [*args, *kwargs.values()][index])

    def awaited(skip: Any) -> Any:
        async def skip_later(*args: Any, **kwargs: Any) -> None:
            skip(*args, **kwargs)

        return skip_later

    def opening(real: Any, instead: Any) -> Any:
        def open_(path: Any, mode: str = "rb", *args: Any, **kwargs: Any) -> Any:
            return (instead if {*mode} & {*"wax+"} else real)(path, mode, *args, **kwargs)

        return open_

    def nowhere(path: Any, *args: Any, **kwargs: Any) -> Any:
        import tempfile

        note_path("write", path)
        file: Any = tempfile.TemporaryFile()  # noqa: SIM115  The job closes it.
        file.commit = file.discard = lambda: None
        return file

    def refuse(path: Any, *args: Any, **kwargs: Any) -> Any:
        note_path("write", path)
        raise PermissionError(f"a dry run of fakepg cannot write {os.fspath(path)} asynchronously")

    for index, names in _FSSPEC_WRITES.items():
        for name in names.split():
            vars(store)[name] = skip = skipping(name, index)
            if store.async_impl:
                vars(store)[f"_{name}"] = awaited(skip)
    usual = functools.partial(spec.AbstractFileSystem.open, store)
    for name, instead in (("open", usual), ("_open", nowhere), ("open_async", refuse)):
        if hasattr(store, name):
            vars(store)[name] = opening(getattr(store, name), instead)
