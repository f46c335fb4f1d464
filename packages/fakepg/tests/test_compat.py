import math
import os
import resource

import pytest
import torch

from fakepg._compat import linux, threads, versions
from fakepg._compat.patching import Patch, applied, by


@pytest.mark.parametrize(
    ("owners", "names", "cause"),
    [
        ("math", "sqrt sqtr", "there is no sqtr in math"),
        ("math mtah", "sqrt", "No module named 'mtah'"),
        ("math:Missing", "sqrt", "has no attribute 'Missing'"),
    ],
)
def test_a_patch_without_a_target_is_an_error_and_undoes_the_others(owners, names, cause):
    patches = [Patch("math", "floor", by(None), ""), Patch(owners, names, by(None), "")]
    with pytest.raises(RuntimeError, match=cause) as raised, applied(patches):
        pass
    assert f"torch {torch.__version__}" in str(raised.value)
    assert (math.floor(4.5), math.sqrt(4)) == (4, 2)


def test_a_patch_may_name_the_releases_that_lack_its_target(monkeypatch):
    patch = Patch("math", "later", by(None), "", lacked_by=((2, 11), (2, 12)))
    monkeypatch.setattr(torch, "__version__", "2.12.1+cpu")
    with applied([patch, Patch("math os", "sqrt", by(7), "")]):
        assert (math.sqrt, hasattr(math, "later"), hasattr(os, "sqrt")) == (7, False, False)
    monkeypatch.setattr(torch, "__version__", "2.13.0")
    with pytest.raises(RuntimeError, match="there is no later"), applied([patch]):
        pass


@pytest.mark.parametrize(
    ("version", "is_tested"),
    [("2.11.0", True), ("2.16.3+cu132", True), ("2.17.0a0+git1234", False), ("3.0.0", False)],
)
def test_only_a_newer_release_is_untested(monkeypatch, version, is_tested):
    monkeypatch.setattr(torch, "__version__", version)
    assert (versions.caveat() is None) == is_tested


@pytest.mark.slow
def test_an_untested_torch_is_tried_and_named_in_each_failure(python):
    script = """
        import contextlib, io, traceback, fakepg, torch.distributed as dist
        from fakepg._cli import main
        fakepg._compat.versions.NEWEST_TESTED = (2, 10)
        assert main(["doctor"]) == 0
        with fakepg.init(0, 2):
            dist.barrier()
        for failing in (
            lambda: dist.init_process_group("fakepg", None, None, 2**25, 0, dist.HashStore()),
            lambda: fakepg.spawn(print, 0),
            lambda: fakepg.plan("missing.py", world_size=1),
        ):
            try:
                failing()
            except Exception as error:
                print(*error.__notes__)
        assert main(["mirror", "--world-size=1", "missing.py"]) == 2
    """
    done = python("train.py", script=script)
    assert done.returncode == 0, done.stderr
    caveat = f"torch {torch.__version__} is newer than 2.10"
    assert f"tested    no: {caveat}" in done.stdout
    assert (done.stdout.count(caveat), done.stderr.count(caveat)) == (4, 1)


def test_resident_memory_follows_an_allocation():
    before = linux.resident_memory()
    held = torch.ones(2**26, dtype=torch.uint8)
    assert linux.resident_memory() - before == pytest.approx(held.nbytes, rel=0.2)
    assert (
        linux.resident_memory() <= 1.1 * 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    )


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"memory.max": "max\n"}, 8000 * 1024),
        ({"memory.max": "5000\n", "memory.stat": "anon_thp 7\nanon 1000\nfile 3000\n"}, 4000),
        ({"memory/memory.limit_in_bytes": "900\n", "memory/memory.stat": "cache 5\nrss 999\n"}, 0),
    ],
)
def test_available_memory_heeds_a_containers_limit(tmp_path, monkeypatch, files, expected):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files["proc/meminfo"] = "MemFree: 10 kB\nMemAvailable:   8000 kB\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(linux, "Path", lambda file: tmp_path / file[1:])
    assert linux.available_memory() == expected


def test_a_frame_that_has_run_nothing_waits_for_nothing():
    unstarted = (each for each in ())
    assert not threads.waits_without_timeout(unstarted.gi_frame)
