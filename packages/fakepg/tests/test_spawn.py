import concurrent.futures
import contextlib
import ctypes
import gc
import gzip
import os
import re
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

import fakepg
from fakepg import Fault
from fakepg._backend import groups


def summed():
    dist.all_reduce(x := torch.tensor([dist.get_rank() + 1]))
    return x.item()


def test_several_threads_may_be_the_first_of_a_rank_to_use_autograd():
    """In a bare fork, about one such start in six ends in a segmentation fault."""

    def body():
        weight, barrier = torch.ones(64, 64, requires_grad=True), threading.Barrier(4)
        with ThreadPoolExecutor(4) as pool:
            results = pool.map(lambda _: (barrier.wait(), weight.exp())[1], range(4))
            return all(each.requires_grad for each in results)

    assert all(fakepg.spawn(body, 1) == [True] for _ in range(40))


def test_a_closure_runs_after_the_caller_has_used_autograd_and_threads():
    weights = torch.ones(512, 512, requires_grad=True)
    (weights @ weights).sum().backward()

    def train(scale, *, offset):
        (weights @ weights).sum().backward()
        return dist.get_rank() * scale + offset, summed()

    assert fakepg.spawn(train, 3, (10,), {"offset": 1}) == [(1, 6), (11, 6), (21, 6)]


@pytest.mark.slow
def test_a_function_in_main_works_with_no_guard(python):
    script = """
        import dataclasses, fakepg, torch.distributed as dist
        @dataclasses.dataclass
        class Result:
            rank: int
        def gather():
            dist.all_gather_object(results := [None] * 2, Result(dist.get_rank()))
            return results
        print(fakepg.spawn(gather, 2)[1] == [Result(0), Result(1)])
    """
    done = python("train.py", script=script)
    assert done.stdout == "True\n", done.stderr


def test_a_function_may_use_the_modules_of_torch_that_have_classes_of_their_own():
    def negate():
        return torch.ops.aten.neg(torch.ones(1)).item(), torch.backends.cudnn.enabled

    assert fakepg.spawn(negate, 1) == [(-1, True)]


def test_a_rank_cannot_start_a_world():
    with pytest.raises(fakepg.WorldError, match="each rank imports the module"):
        fakepg.spawn(lambda: fakepg.spawn(summed, 1), 1)


def test_a_function_may_make_and_remake_its_own_default_group():
    def train():
        results = []
        for rank in (int(os.environ["RANK"]), 2 - int(os.environ["RANK"])):
            dist.init_process_group("gloo", rank=rank, world_size=3)
            dist.broadcast(x := torch.tensor([int(os.environ["RANK"])]), src=0)
            results.append(x.item())
            dist.destroy_process_group()
        return results

    assert fakepg.spawn(train, 3) == [[0, 2]] * 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"rank": 0, "world_size": 2}, "both passed rank=0"), ({"world_size": 5}, "only 2 ranks")],
)
def test_an_init_that_could_never_finish_is_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        fakepg.spawn(lambda: dist.init_process_group("gloo", **settings), 2)


def test_ranks_see_the_callers_present_surroundings(tmp_path, monkeypatch):
    monkeypatch.setenv("GONE", "1")
    fakepg.spawn(summed, 1)
    (tmp_path / "late_module.py").write_text("VALUE = 5")
    monkeypatch.delenv("GONE")
    monkeypatch.setenv("NEW", "2")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def look():
        return os.getenv("GONE"), os.environ["NEW"], os.getcwd(), __import__("late_module").VALUE

    assert fakepg.spawn(look, 2) == [(None, "2", str(tmp_path), 5)] * 2


def test_ranks_do_not_share_random_state():
    draws = fakepg.spawn(lambda: (torch.rand(1).item(), np.random.rand()), 4)
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [4, 4]


class Awkward(Exception):
    def __init__(self, step, *, loss):
        super().__init__(f"step {step} gave {loss}")
        self.loss = loss


def test_an_exception_keeps_its_type_traceback_and_rank():
    def train():
        if dist.get_rank() == 2:
            raise Awkward(3, loss=1.5)
        dist.barrier()

    with pytest.raises(Awkward) as raised:
        fakepg.spawn(train, 4)
    error = raised.value
    assert (str(error), error.loss, error.rank) == ("step 3 gave 1.5", 1.5, 2)
    assert traceback.extract_tb(error.__traceback__)[-1].line == "raise Awkward(3, loss=1.5)"
    assert "Raised on rank 2 of 4" in "".join(traceback.format_exception(error))


def test_an_exception_that_cannot_be_pickled_keeps_its_type_and_its_cause():
    def train():
        raise LookupError(threading.Lock()) from ZeroDivisionError("the cause")

    with pytest.raises(LookupError, match="lock object") as raised:
        fakepg.spawn(train, 1)
    assert "ZeroDivisionError: the cause" in str(raised.value.__cause__)


@pytest.mark.parametrize(
    ("end", "status", "words"),
    [
        (lambda: ctypes.string_at(0), -11, "rank 1 was killed by SIGSEGV"),
        (lambda: os.kill(os.getpid(), 9), -9, "rank 1 was killed by SIGKILL"),
        (lambda: sys.exit(3), 3, "rank 1 exited with status 3"),
        (lambda: os._exit(0), 0, "rank 1 ended while rank 0 still waits"),
    ],
)
def test_a_rank_that_dies_is_a_desertion(end, status, words):
    with pytest.raises(fakepg.DesertionError, match=words) as raised:
        fakepg.spawn(lambda: end() if dist.get_rank() else dist.barrier(), 2)
    assert (raised.value.deserters, raised.value.exit_status) == ((1,), status)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"world_size": 0}, ValueError, "a world size from 1"),
        ({"world_size": 10**6}, fakepg.WorldError, r"1,000,000 ranks need about [\d.]+ TiB"),
        ({"semantics": "mpi"}, ValueError, "'gloo' or 'nccl'"),
        ({"args": "text"}, TypeError, "expected args to be a tuple"),
        ({"args": (threading.Lock(),)}, TypeError, "cannot be pickled"),
        ({"fn": threading.Lock}, TypeError, "returned cannot be pickled"),
        ({"faults": [Fault("kill", 2, 1)]}, ValueError, "a rank from 0 to 1, got 2"),
        ({"shuffle": -1}, ValueError, "shuffle seed"),
        ({"timeout": 0}, ValueError, "more than 0 seconds"),
    ],
)
def test_bad_arguments_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        fakepg.spawn(**{"fn": summed, "world_size": 2, **arguments})


def test_without_the_core_or_linux_world_mode_says_so(monkeypatch):
    with monkeypatch.context() as other, pytest.raises(fakepg.WorldError, match="needs Linux"):  # noqa: PT012
        other.setattr("fakepg._compat.linux.IS_LINUX", False)
        fakepg.spawn(summed, 2)
    monkeypatch.setattr(groups, "native_core", lambda: None)
    with pytest.raises(fakepg.WorldError, match=r"needs the C\+\+ core"):
        fakepg.spawn(summed, 2)


def test_output_is_labelled_and_open_files_and_exit_handlers_are_honoured(capsys, tmp_path):
    def train():
        import atexit

        rank = dist.get_rank()
        print("one\ntwo" if rank else "no end", end="\n" * rank)
        train.file = open(tmp_path / str(rank), "w")  # noqa: SIM115
        atexit.register(train.file.write, "at exit")

    fakepg.spawn(train, 2)
    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == ["[rank 0] no end", "[rank 1] one", "[rank 1] two"]
    assert (tmp_path / "1").read_text() == "at exit"


def test_a_file_that_a_failing_function_holds_is_whole(tmp_path):
    def train():
        log = gzip.open(tmp_path / "log", "wt")  # noqa: SIM115
        log.write("the last step")
        raise KeyError

    with pytest.raises(KeyError):
        fakepg.spawn(train, 1)
    assert gzip.decompress((tmp_path / "log").read_bytes()) == b"the last step"


@pytest.mark.slow
def test_worlds_may_run_at_once():
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda n: fakepg.spawn(summed, n), (2, 3))) == [[3] * 2, [6] * 3]


def test_a_timeout_shows_every_ranks_stack():
    def spin():
        while True:
            time.sleep(0.01)

    def train():
        spin() if dist.get_rank() == 1 else dist.barrier()

    fakepg.spawn(summed, 1)
    with pytest.raises(fakepg.WorldError, match="timeout of 1 s") as raised:
        fakepg.spawn(train, 3, timeout=1)
    assert re.search(
        r"ranks 0, 2: barrier.*rank 1: running.* in train.* in spin", str(raised.value), re.S
    )


def test_worlds_leave_no_file_and_no_mapping():
    def held():
        gc.collect()
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), maps.read().count("memfd:fakepg")

    fakepg.spawn(summed, 2)
    before, errors = held(), []
    for fn in (lambda: dist.recv(torch.ones(1)), lambda: 1 / 0):
        with pytest.raises((fakepg.DeadlockError, ZeroDivisionError)) as raised:
            fakepg.spawn(fn, 2)
        errors.append(raised.value)
    assert held() == before


@pytest.mark.parametrize("semantics", ["gloo", "nccl"])
def test_survivors_of_a_kill_can_recover_in_a_smaller_group(semantics):
    def train():
        results = [summed()]
        with pytest.raises(fakepg.DesertionError, match="rank 1 was killed on purpose"):
            summed()
        rank = dist.get_rank()
        dist.destroy_process_group()
        dist.init_process_group("gloo", rank=rank - (rank > 1), world_size=3)
        return [*results, summed()]

    results = fakepg.spawn(train, 4, semantics=semantics, faults=[Fault("kill", rank=1, call=2)])
    assert results == [[10, 6], None, [10, 6], [10, 6]]


def test_a_kill_that_nobody_catches_is_a_desertion():
    with pytest.raises(fakepg.DesertionError, match="rank 0 was killed on purpose") as raised:
        fakepg.spawn(summed, 3, faults=[Fault("kill", 0, 1)])
    assert raised.value.deserters == (0,)
    assert raised.value.states[0].source.function == "summed"


@pytest.mark.parametrize("with_hook", [False, True])
@pytest.mark.parametrize("semantics", ["gloo", "nccl"])
def test_a_kill_that_ddp_meets_in_backward_is_a_desertion(with_hook, semantics):
    def train(catches):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        if with_hook:  # Its callback passes the error on as a plain RuntimeError.
            model.register_comm_hook(None, default_hooks.allreduce_hook)
        with fakepg.record() as recording, contextlib.suppress(*catches):
            for _ in range(9):
                model(torch.ones(2)).sum().backward()
        return recording.ops[-1].phase

    settings = {"semantics": semantics, "faults": [Fault("kill", 1, 9)]}
    with pytest.raises(fakepg.DesertionError, match="rank 0 did not catch") as raised:
        fakepg.spawn(train, 2, ([],), **settings)
    assert raised.value.deserters == (1,)
    caught = [RuntimeError if with_hook else fakepg.DesertionError]
    assert fakepg.spawn(train, 2, (caught,), **settings) == ["backward", None]


@pytest.mark.parametrize("error", [RuntimeError, ValueError])
def test_a_survivors_own_error_is_its_own_whatever_it_says(error):
    def train():
        try:
            summed()
        except fakepg.DesertionError as desertion:
            raise error(f"giving up: {desertion}") from None

    with pytest.raises(error, match=r"giving up: .* was killed on purpose") as raised:
        fakepg.spawn(train, 2, faults=[Fault("kill", 1, 1)])
    assert (type(raised.value), raised.value.rank) == (error, 0)


def test_a_child_of_a_rank_cannot_communicate():
    def train():
        if (child := os.fork()) == 0:
            with pytest.raises(RuntimeError, match="all_reduce: called in a child of a rank"):
                summed()
            sys.exit(7)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), summed()

    assert fakepg.spawn(train, 2) == [(7, 3)] * 2


def test_an_injected_error_can_be_retried_and_a_delay_is_waited_for():
    def train():
        start, tries = time.monotonic(), 1
        try:
            result = summed()
        except RuntimeError:
            result, tries = summed(), 2
        return result, tries, start, time.monotonic()

    first, second = fakepg.spawn(train, 2, faults=[Fault("raise", 0, 1), Fault("delay", 1, 1, 0.3)])
    assert (first[:2], second[:2]) == ((3, 2), (3, 1))
    assert first[3] >= second[2] + 0.3


def any_source_order():
    if dist.get_rank():
        time.sleep(np.random.rand() / 50)
        return dist.send(torch.ones(1), 0)
    return tuple(dist.recv(torch.ones(1)) for _ in range(3))


def future_order():
    order, works = [], [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(4)]
    futures = [w.get_future().then(lambda _, n=n: order.append(n)) for n, w in enumerate(works)]
    torch.futures.wait_all(futures)
    return tuple(order)


def polled_order():
    order, works = [], [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(3)]
    while len(order) < 3:
        order += [n for n, work in enumerate(works) if n not in order and work.is_completed()]
    return tuple(order)


@pytest.mark.slow
@pytest.mark.parametrize("observe", [any_source_order, future_order, polled_order])
def test_a_shuffle_varies_the_order_repeatably(observe):
    first, again = ([fakepg.spawn(observe, 4, shuffle=n)[0] for n in range(6)] for _ in range(2))
    assert first == again
    assert len(set(first)) > 2
    assert len({tuple(sorted(order)) for order in first}) == 1
