import re

import pytest

TESTS = """
    import pytest, torch, torch.distributed as dist
    import layer

    @pytest.fixture
    def weight():
        return torch.tensor([2.0])

    @pytest.mark.world(2, 3)
    @pytest.mark.parametrize("scale", [1, 5])
    def test_sum(weight, scale, tmp_path):
        assert layer.summed(weight * scale).item() == 2 * scale * dist.get_world_size()

    class TestInAClass:
        @pytest.mark.world(2)
        def test_backend(self):
            print("the backend is", dist.get_backend())

    @pytest.mark.world(2)
    def test_wrong():
        print("said", dist.get_rank())
        dist.barrier()
        assert [dist.get_rank() + 40] != [41]

    @pytest.mark.world(2)
    def test_skipped():
        if dist.get_rank() == 1:
            pytest.skip("not today")
        dist.barrier()

    @pytest.mark.world(2)
    def test_raises_nothing():
        with pytest.raises(KeyError):
            pass

    @pytest.mark.world(2)
    def test_awkward_fixture(pytester):
        pass

    @pytest.mark.world(2, semantics="nccl")
    def test_hang():
        dist.recv(torch.ones(1), 1 - dist.get_rank())
"""
LAYER = """import torch.distributed as dist
def summed(x):
    dist.all_reduce(x)
    if dist.get_rank() == 2:
        x = x.clone()
    if dist.get_rank() == 3:
        raise NotImplementedError
    return x
"""


def run(python, tmp_path, *flags):
    (tmp_path / "layer.py").write_text(LAYER)
    words = ["-m", "pytest", "train.py", "-rA", "-ppytester", *flags]
    return python(*words, script=TESTS, fresh=False).stdout


@pytest.mark.slow
def test_outcomes_output_and_coverage_under_xdist(python, tmp_path):
    report = run(python, tmp_path, "-n2", "--cov=layer", "--cov-report=term-missing")
    assert "4 failed, 5 passed, 1 skipped" in report
    assert "PASSED train.py::test_sum[world3-5]" in report
    assert "assert [41] != [41]" in report
    assert "Raised on rank 1 of 2" in report
    assert "[rank 1] said 1" in report
    assert "not today" in report
    assert "DID NOT RAISE" in report
    assert "the fixture 'pytester' cannot be sent" in report
    assert "DeadlockError: every rank waits" in report
    assert re.search(r"layer.py +8 +1 +\d+% +7\n", report)


@pytest.mark.slow
def test_coverage_that_only_one_worker_has_is_kept(python, tmp_path):
    flags = ["-n2", "--cov=layer", "--cov-branch", "--cov-report=term-missing"]
    report = run(python, tmp_path, *flags, "-k", "world2-1 or world3-1")
    assert re.search(r"layer.py +8 +1 +4 +1 +\d+% +7\n", report), report


@pytest.mark.slow
def test_the_same_tests_run_on_real_gloo(python, tmp_path):
    report = run(python, tmp_path, "--world-backend=gloo", "-k", "not hang")
    assert "3 failed, 5 passed, 1 skipped" in report
    assert "[rank 1] the backend is gloo" in report


def test_nccl_skips_where_gpus_are_too_few(python, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    report = run(python, tmp_path, "--world-backend=nccl")
    assert "10 skipped" in report
    assert "NCCL needs 3 GPUs for 3 ranks, and this machine has 0" in report


def test_other_projects_do_not_pay_for_torch(python):
    script = "import sys\ndef test_it():\n    assert 'torch' not in sys.modules"
    assert "1 passed" in python("-m", "pytest", "train.py", script=script).stdout
