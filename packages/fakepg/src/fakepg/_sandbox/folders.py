"""Temporary folders that are removed however this process ends."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator
from typing import IO

# A folder of the job's may be read-only, and a killed job may still be writing to it. The shell
# keeps our standard error open, so a caller that reads it to its end finds the folders gone.
_REMOVE = """
exec 3>&2 2>/dev/null
read -r line
PATH=/usr/bin:/bin:$PATH
rm -rf -- "$@" || { chmod -R u+rwx -- "$@"; rm -rf -- "$@"; } || { sleep 1; rm -rf -- "$@"; }
"""


@contextlib.contextmanager
def removed(*folders: str) -> Iterator[IO[bytes]]:
    """A shell removes them at the end, or once every holder of the result has been killed."""
    words = ["/bin/sh", "-c", _REMOVE, "fakepg", *folders]
    with subprocess.Popen(
        words, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
    ) as shell:
        assert shell.stdin
        try:
            yield shell.stdin
        finally:
            with contextlib.suppress(BrokenPipeError):
                shell.stdin.write(b"\n")


@contextlib.contextmanager
def private_folder() -> Iterator[str]:
    with removed(folder := tempfile.mkdtemp(prefix="fakepg-")):
        yield folder
