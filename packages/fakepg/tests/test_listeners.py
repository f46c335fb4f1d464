import contextlib
import itertools
import weakref

import pytest
import torch
import torch.distributed as dist

import fakepg
from fakepg._backend.listeners import Listener, Recorder, listening


class Log(Listener):
    """Each event, with the values that its tensors had at that moment."""

    def __init__(self):
        self.events, self.numbers = [], []

    def add(self, event, call):
        values = [[tensor.tolist() for tensor in side] for side in (call.inputs, call.outputs)]
        self.events.append((event, call.signature.op().kind, *values))
        self.numbers.append(call.number)

    def started(self, call):
        self.add("started", call)

    def completed(self, call):
        self.add("completed", call)

    def waited(self, call):
        self.add("waited", call)


def gather_and_wait():
    x, out = torch.tensor([1 + dist.get_rank()]), torch.zeros(2, dtype=torch.long)
    with listening(log := Log()):
        work = dist.all_gather_into_tensor(out, x, async_op=True)
    work.wait()  # A listener that saw the start sees the rest.
    dist.barrier()
    assert len(set(log.numbers)) == 1
    return log.events


def events_of(own, gathered):
    later = [(event, "all_gather", [[own]], [gathered]) for event in ("completed", "waited")]
    return [("started", "all_gather", [[own]], [[0, 0]]), *later]


def test_a_mirrored_call_is_seen_before_and_after_its_result(core):
    with fakepg.init(1, 2):
        assert gather_and_wait() == events_of(2, [2, 2])


@pytest.mark.parametrize("semantics", ["gloo", "nccl"])
def test_a_call_in_a_world_is_seen_before_and_after_its_result(semantics):
    seen = fakepg.spawn(gather_and_wait, 2, semantics=semantics)
    assert seen == [events_of(1, [1, 2]), events_of(2, [1, 2])]


@pytest.mark.parametrize("semantics", ["gloo", "nccl"])
def test_a_call_completes_before_its_future_and_only_once(semantics):
    def run():
        with listening(log := Log()):
            work = dist.all_reduce(torch.ones(1), async_op=True)
            in_callback = work.get_future().then(lambda _: [*log.events]).wait()
            work.wait()
            work.wait()
        return in_callback[-1], [event for event, *_ in log.events]

    expected = (
        ("completed", "all_reduce", [[2]], [[2]]),
        ["started", "completed", *["waited"] * 2],
    )
    assert fakepg.spawn(run, 2, semantics=semantics) == [expected] * 2


def test_each_call_of_a_batch_is_seen():
    def run():
        sent, received, other = torch.ones(1) * dist.get_rank(), torch.ones(1), 1 - dist.get_rank()
        calls = [dist.P2POp(dist.isend, sent, other), dist.P2POp(dist.irecv, received, other)]
        with listening(log := Log()):
            (work,) = dist.batch_isend_irecv(calls)
            work.wait()
        return log.events[2:]

    both = [("send", [[1]], []), ("recv", [], [[0]])]
    expected = [(event, *call) for event in ("completed", "waited") for call in both]
    assert fakepg.spawn(run, 2, semantics="nccl")[1] == expected


def test_listening_keeps_no_tensor_alive():
    with fakepg.init(0, 2), listening(log := Log()):
        x = torch.ones(1)
        work, reference = (
            dist.all_gather_into_tensor(torch.zeros(2), x, async_op=True),
            weakref.ref(x),
        )
        del x
        assert reference() is None
        work.wait()
    assert log.events[-1] == ("waited", "all_gather", [], [[1, 1]])


def test_the_order_of_listeners_changes_nothing(core):
    seen = []
    for order in itertools.permutations(range(3)):
        every = [Log(), Recorder(), Listener()]
        with fakepg.init(0, 2), contextlib.ExitStack() as stack:
            for index in order:
                stack.enter_context(listening(every[index]))
            dist.all_reduce(torch.ones(1))
        seen.append((every[0].events, every[1].spool.calls))
    events = [("started", [[1]]), ("completed", [[2]]), ("waited", [[2]])]
    assert seen == [([(event, "all_reduce", x, x) for event, x in events], 1)] * 6


def test_no_listener_sees_a_call_that_an_injected_error_replaces():
    def run():
        with fakepg.record() as recording:
            with pytest.raises(RuntimeError, match="fault injected"):
                dist.barrier()
            dist.all_reduce(torch.ones(1))
        return [op.kind for op in recording]

    assert fakepg.spawn(run, 1, faults=[fakepg.Fault("raise", 0, 1)]) == [["all_reduce"]]
