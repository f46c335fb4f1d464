import multiprocessing
import os
import shutil
import signal
import time

import pytest
import torch

from fakepg._backend import core as loader
from fakepg._backend.core import build, cache

fork = multiprocessing.get_context("fork")


def test_processes_that_start_at_once_build_once(tmp_path):
    def slow_build(path):
        with open(tmp_path / "builds", "a") as log:
            log.write("x")
        path.write_text("half")
        time.sleep(0.3)
        path.write_text("whole")

    def start():
        cache.ensure(tmp_path / "cache/core.so", slow_build)
        os._exit((tmp_path / "cache/core.so").read_text() != "whole")

    processes = [fork.Process(target=start) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert (tmp_path / "builds").read_text() == "x"


def test_a_killed_build_leaves_no_lock_and_no_binary(tmp_path):
    def killed(path):
        path.write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    binary = tmp_path / "core.so"
    process = fork.Process(target=cache.ensure, args=(binary, killed))
    process.start()
    process.join()
    assert (process.exitcode, binary.exists()) == (-signal.SIGKILL, False)
    cache.ensure(binary, lambda path: path.write_text("whole"))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["core.lock", "core.so"]


def test_a_binary_is_named_for_one_torch_and_one_source(tmp_path, monkeypatch):
    sources = shutil.copytree(loader.sources(), tmp_path / "csrc")
    names = [build.binary_name(loader.sources()), build.binary_name(sources)]
    (sources / "op.h").write_text("")
    names.append(build.binary_name(sources))
    monkeypatch.setattr(torch.version, "git_version", "another")
    names.append(build.binary_name(sources))
    assert names[0] == names[1]
    assert len(set(names)) == 3


def test_a_cache_that_cannot_be_written_names_the_fix(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(build.BuildError, match="Set FAKEPG_CACHE_DIR"):
        cache.ensure(tmp_path / "file/core.so", print)


# Another flag names another binary, so that neither a bundled nor a cached one is found.
UNBUILT = {"FAKEPG_CACHE_DIR": "cache", "FAKEPG_CXXFLAGS": "-DUNBUILT", "FAKEPG_CORE": ""}
SCRIPT = """
    import fakepg, torch, torch.distributed as dist
    for _ in range(2):
        with fakepg.init(0, 8):
            x = torch.ones(1)
            dist.all_reduce(x)
            print(x.item())
"""


@pytest.mark.parametrize(
    ("environment", "reason"),
    [({"PATH": "", "CXX": ""}, "no C++ compiler on PATH"), ({"CXX": "false"}, "false failed")],
)
def test_without_a_compiler_there_is_one_warning_and_a_backend(python, environment, reason):
    done = python("-W", "always", "train.py", script=SCRIPT, **UNBUILT, **environment)
    assert done.stdout == "8.0\n8.0\n"
    assert done.stderr.count("pure-Python backend") == 1
    assert reason in done.stderr


def test_a_binary_that_is_cut_short_is_not_loaded(cli, tmp_path, monkeypatch):
    whole = loader.load().binary.read_bytes()
    monkeypatch.setenv("FAKEPG_CXXFLAGS", UNBUILT["FAKEPG_CXXFLAGS"])
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / build.binary_name(loader.sources())).write_bytes(whole[:20_000])
    done = cli("doctor", CXX="missing-compiler", **UNBUILT)
    assert done.returncode == 1
    assert "core      pure Python\nwhy       CXX names missing-compiler" in done.stdout


def test_doctor_names_the_core_and_its_torch(cli):
    done = cli("doctor")
    assert done.returncode == 0
    assert f"torch     {torch.__version__}" in done.stdout
    assert "core      C++\n" in done.stdout
