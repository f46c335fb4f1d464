"""A dry run's results stay on the machine."""

import http.server
import sys
import textwrap
import threading

import pytest
from dry_running import dry

from fakepg._sandbox import trackers


@pytest.fixture
def server():
    """The address of a server on this machine, and the requests that it has had."""
    requests = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def answer(self):
            requests.append(f"{self.command} {self.path.partition('?')[0]}")
            self.send_response(200), self.send_header("Content-Length", "2"), self.end_headers()
            self.wfile.write(b"{}")

        do_GET = do_POST = do_PUT = do_DELETE = answer

        def log_message(self, *args):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as listening:
        threading.Thread(target=listening.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{listening.server_port}", requests
        listening.shutdown()


def test_trackers_are_off_unless_the_user_has_set_a_switch(cli):
    script = "import os; print(*map(os.getenv, ['WANDB_MODE', 'NEPTUNE_MODE', 'SWANLAB_MODE']))"
    shell = ["exec", "--dry-run", "--", "sh", "-c", "echo $WANDB_MODE $NEPTUNE_MODE $SWANLAB_MODE"]
    for words in (
        ["mirror", "--world-size=2", "train.py"],
        ["run", "--dry-run", "train.py"],
        shell,
    ):
        assert "disabled offline cloud" in cli(*words, script=script, SWANLAB_MODE="cloud").stdout
    assert "None None None" in cli("run", "train.py").stdout


@pytest.mark.parametrize(
    ("variables", "name", "value"),
    [
        ({"WANDB_DISABLED": "false"}, "WANDB_MODE", None),
        ({"WANDB_API_KEY": "key"}, "WANDB_MODE", "disabled"),
        ({"MLFLOW_TRACKING_URI": "https://example.org"}, "MLFLOW_TRACKING_URI", ""),
        ({"MLFLOW_TRACKING_URI": "sqlite:///runs.db"}, "MLFLOW_TRACKING_URI", None),
    ],
)
def test_an_address_or_a_key_is_no_switch(variables, name, value):
    assert trackers.switches(variables).get(name) == value


UPLOADS = """
    import huggingface_hub as hub
    name = hub.create_repo("me/model", exist_ok=True).repo_id
    hub.upload_file(path_or_fileobj=b"made up", path_in_repo="weights", repo_id=name)
    later = hub.HfApi().upload_folder(repo_id=name, folder_path=".", run_as_future=True)
    assert later.result().commit_url.startswith(hub.constants.ENDPOINT)
    hub.delete_repo(name)
    hub.auth_check(name)
"""


@pytest.mark.parametrize(
    "launcher",
    ["mirror --world-size=2", f"exec --dry-run -- {sys.executable}"],
    ids=["mirror", "exec"],
)
def test_the_hub_is_read_and_never_written(cli, server, tmp_path, launcher):
    pytest.importorskip("huggingface_hub")
    address, requests = server
    variables = {
        "HF_ENDPOINT": address,
        "HF_HOME": str(tmp_path / "hf"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    done = cli(*launcher.split(), "train.py", script=UPLOADS, **variables)
    assert (done.returncode, requests) == (0, ["GET /api/models/me/model/auth-check"]), done.stderr
    assert done.stderr.splitlines()[-4:] == [
        f"  sent      {name} me/model on the Hugging Face Hub"
        for name in ("create_repo", "upload_file", "upload_folder", "delete_repo")
    ]


def test_fsspec_writes_to_this_machine_alone(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    code = """
        import fsspec
        from fsspec.asyn import AsyncFileSystem
        from fsspec.implementations.memory import MemoryFileSystem

        class Bucket(MemoryFileSystem):
            protocol, store = "bucket", {}
            _strip_protocol = classmethod(lambda cls, path: "/" + path.split("://")[-1].lstrip("/"))

        class Cloud(AsyncFileSystem):
            protocol = "cloud"
            async def _pipe_file(self, path, value, **options):
                raise AssertionError

        fsspec.register_implementation("bucket", Bucket)
        bucket = Bucket()
        bucket.store["/old"] = fsspec.implementations.memory.MemoryFile(bucket, "/old", b"real")
        for address in ("bucket://log", "simplecache::bucket://cached", "local", "memory://m"):
            with fsspec.open(address, "w", auto_mkdir=False) as file:
                file.write("made up")
        bucket.put("local", "bucket://put"), bucket.mv("old", "new"), bucket.rm("old")
        Cloud().pipe_file("piped", b"made up")
        fsspec.asyn.sync(Cloud().loop, Cloud()._pipe_file, "piped", b"made up")
        assert ([*bucket.store], bucket.cat("old")) == (["/old"], b"real")
        assert ([*MemoryFileSystem.store], open("local").read()) == (["/m"], "made up")
    """
    status, printed = dry(sys.executable, "-c", textwrap.dedent(code))
    assert status == 0, printed
    sent = {line.split()[-1] for line in capfd.readouterr().err.splitlines() if "sent" in line}
    names = {f"bucket://{each}" for each in ("log", "cached", "put", "new", "old")}
    assert sent == {*names, "cloud://piped"}
