import ctypes
import multiprocessing
import os
import re
import shutil
import signal
import time

import pytest
import torch

from fakepg._backend import core as loader
from fakepg._backend.core import build, cache
from fakepg._compat import linux

fork = multiprocessing.get_context("fork")


@pytest.fixture
def sources(tmp_path):
    """The core's own rules, over four small units. Two of them include a header."""
    (folder := tmp_path / "our sources $1/units").mkdir(parents=True)
    shutil.copy(loader.sources() / "core.ninja", folder.parent)
    (folder.parent / "shared.h").write_text("#define VALUE 1\n")
    for unit in ("calls", "python", "protocol", "device"):
        start = "#define VALUE 0" if unit in ("protocol", "device") else '#include "../shared.h"'
        function = f'extern "C" [[gnu::visibility("default")]] int {unit}() {{ return VALUE; }}'
        (folder / f"{unit}.cpp").write_text(f"{start}\n{function}\n")
    return folder.parent


def steps(capfd):
    return sorted(
        re.findall(r"^fakepg: \[\d/\d\] (?:csrc/units/)?(\S+)$", capfd.readouterr().err, re.M)
    )


EVERY_STEP = ["calls.cpp", "device.cpp", "native.so", "protocol.cpp", "python.cpp"]


def test_only_what_a_change_reaches_is_compiled_again(sources, tmp_path, capfd):
    def built(name):
        cache.ensure(binary := tmp_path / "a cache $HOME" / name, sources)
        library = ctypes.CDLL(str(binary))
        return steps(capfd), [library.calls(), library.python(), library.protocol()]

    assert built("first.so") == (EVERY_STEP, [1, 1, 0])
    (unit := sources / "units/protocol.cpp").write_text(unit.read_text().replace("0", "5"))
    assert built("second.so") == (["native.so", "protocol.cpp"], [1, 1, 5])
    (sources / "shared.h").write_text("#define VALUE 2\n")
    os.utime(sources / "shared.h", (0, 0))  # As an installer may leave it.
    assert built("third.so") == (["calls.cpp", "native.so", "python.cpp"], [2, 2, 5])


def test_processes_that_start_at_once_build_once(sources, tmp_path, capfd):
    def start():
        cache.ensure(tmp_path / "cache/core.so", sources)
        os._exit(ctypes.CDLL(str(tmp_path / "cache/core.so")).calls())

    processes = [fork.Process(target=start) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [1] * 4
    assert steps(capfd) == EVERY_STEP


def test_a_killed_build_leaves_no_lock_and_no_binary(sources, tmp_path, monkeypatch):
    # This compiler writes a part of its output, and stalls, unless it finds the file `go`.
    (compiler := tmp_path / "c++").write_text(f"""#!/bin/sh
        [ -e {tmp_path}/go ] && exec {build.compiler()[0]} "$@"
        for last; do :; done; echo half > "$last"; touch {tmp_path}/go; sleep 100
    """)
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    process = fork.Process(target=cache.ensure, args=(binary := tmp_path / "core.so", sources))
    process.start()
    while process.is_alive() and not (tmp_path / "go").exists():
        time.sleep(0.01)
    process.kill()
    process.join()
    assert (process.exitcode, binary.exists()) == (-signal.SIGKILL, False)
    cache.ensure(binary, sources)
    assert ctypes.CDLL(str(binary)).calls() == 1


def test_a_compilers_error_is_shown_with_the_torch_that_it_was_for(sources, tmp_path):
    (sources / "shared.h").write_text("#error the cause\n")
    with pytest.raises(build.BuildError, match=r"shared.h:1:\d+: error: .*the cause") as raised:
        cache.ensure(tmp_path / "core.so", sources)
    assert f"for torch {torch.__version__}" in str(raised.value)


@pytest.mark.parametrize(("cores", "gibibytes", "jobs"), [(2, 24, 2), (16, 3.5, 2), (16, 0.5, 1)])
def test_the_build_uses_the_cores_that_memory_allows(monkeypatch, cores, gibibytes, jobs):
    monkeypatch.setattr(linux, "usable_cores", lambda: cores)
    monkeypatch.setattr(linux, "available_memory", lambda: int(gibibytes * 2**30))
    assert build.jobs() == jobs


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
        cache.ensure(tmp_path / "file/core.so", loader.sources())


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


@pytest.mark.slow
@pytest.mark.parametrize(
    ("environment", "reason"),
    [({"PATH": "", "CXX": ""}, "no C++ compiler on PATH"), ({"CXX": "false"}, "false failed")],
)
def test_without_a_compiler_there_is_one_warning_and_a_backend(python, environment, reason):
    done = python("-W", "always", "train.py", script=SCRIPT, **UNBUILT, **environment)
    assert done.stdout == "8.0\n8.0\n"
    assert done.stderr.count("pure-Python backend") == 1
    assert reason in done.stderr


@pytest.mark.slow
def test_a_binary_that_is_cut_short_is_not_loaded(cli, tmp_path, monkeypatch):
    whole = loader.load().binary.read_bytes()
    monkeypatch.setenv("FAKEPG_CXXFLAGS", UNBUILT["FAKEPG_CXXFLAGS"])
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / build.binary_name(loader.sources())).write_bytes(whole[:20_000])
    done = cli("doctor", CXX="missing-compiler", **UNBUILT)
    assert done.returncode == 1
    assert "core      pure Python\nwhy       CXX names missing-compiler" in done.stdout


def test_doctor_names_the_core_and_its_torch(cli):
    done = cli("doctor", fresh=True)
    assert done.returncode == 0
    assert f"torch     {torch.__version__}" in done.stdout
    assert "core      C++\n" in done.stdout
