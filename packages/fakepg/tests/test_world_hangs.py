"""Hangs that people have met. Each takes `bug`, and with `bug=False` is its corrected twin."""

import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn, ones
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import fakepg
from fakepg import DeadlockError, DesertionError, MismatchError


def verdict(case, error, size=4, semantics=None):
    """Checks that the twin passes, and gives the fault of the bug."""
    assert len(fakepg.spawn(case, size, (False,), semantics=semantics, timeout=120)) == size
    with pytest.raises(error) as raised:
        fakepg.spawn(case, size, (True,), semantics=semantics, timeout=120)
    assert len(str(raised.value).splitlines()) <= 24
    return raised.value


def lines(error):
    """Each rank's line, which must also be in the report."""
    sources = {rank: state.source for rank, state in error.states.items() if state.source}
    assert all(str(source) in str(error) for source in sources.values())
    return {rank: source.code for rank, source in sources.items()}


def sharded(*modules):
    mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp",))
    return [fully_shard(module, mesh=mesh) for module in modules]


def test_only_rank_0_gathers_the_state_dict():
    def train(bug):
        (model,) = sharded(nn.Linear(8, 8))
        for _ in range(2):
            model(ones(8)).sum().backward()
            if dist.get_rank() == 0 or not bug:
                get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))

    error = verdict(train, MismatchError)
    assert lines(error)[0].startswith("get_model_state_dict(")
    assert lines(error)[3] == "model(ones(8)).sum().backward()"
    assert (str(error.group), error.field, error.parted[0]) == ("dp", "size", error.ops[0].source)
    assert "ranks 1-3" in str(error)


@pytest.mark.parametrize("ending", [DesertionError, MismatchError])
def test_an_extra_barrier_is_found_long_after_it(ending):
    def train(bug):
        dist.all_reduce(ones(1))
        if dist.get_rank() == 0 or not bug:
            dist.barrier()  # extra
        for _ in range(50):
            dist.barrier()  # step
        if ending is MismatchError:
            dist.all_reduce(ones(1))

    error = verdict(train, ending)
    assert lines(error)[0] == "dist.barrier()  # step"
    assert error.parted[0].code == "dist.barrier()  # extra"
    assert error.parted[1].code == "dist.barrier()  # step"
    assert f"around {error.parted[0]} that holds on rank 0 only" in " ".join(str(error).split())


def test_an_extra_call_through_a_helper_is_found_at_its_caller():
    def sync():
        dist.barrier()

    def train(bug):
        for source in range(4):  # Different lines on purpose, in turns.
            if dist.get_rank() == source:
                dist.broadcast(ones(1), source)
            else:
                dist.broadcast(torch.empty(1), source)
        if dist.get_rank() == 2 and bug:
            sync()  # extra
        sync()
        dist.all_reduce(ones(1))

    error = verdict(train, MismatchError)
    assert error.parted[2].code == "sync()  # extra"
    assert "parted earlier, at call 5" in str(error)


@pytest.mark.parametrize("semantics", ["gloo", "nccl"])
def test_one_batch_fewer_under_ddp(semantics):
    def train(bug):
        model = DistributedDataParallel(nn.Linear(2, 2))
        with model.join(enable=not bug):
            for _ in range(2 if dist.get_rank() == 1 else 3):
                model(ones(2)).sum().backward()

    error = verdict(train, DesertionError, semantics=semantics)
    assert (error.deserters, error.states[0].op.phase) == ((1,), "backward")
    assert lines(error) == dict.fromkeys([0, 2, 3], "model(ones(2)).sum().backward()")
    assert "model.join()" in str(error)


def test_one_batch_fewer_and_then_a_barrier():
    def train(bug):
        model = DistributedDataParallel(nn.Linear(2, 2))
        for _ in range(2 if bug and dist.get_rank() == 1 else 3):
            model(ones(2)).sum().backward()
        dist.barrier()

    error = verdict(train, MismatchError)
    assert (error.states[0].op.phase, lines(error)[1]) == ("backward", "dist.barrier()")
    assert "model.join()" in str(error)


@pytest.mark.parametrize("ending", [DesertionError, MismatchError])
@pytest.mark.parametrize("layer", [nn.Linear, nn.BatchNorm1d])
def test_early_stopping_by_a_ranks_own_metric(ending, layer):
    def epoch(model):
        for _ in range(2):
            model(ones(2, 2)).sum().backward()

    def train(bug):
        model = DistributedDataParallel(layer(2, 2))
        for _ in range(3):
            epoch(model)
            accuracy = torch.tensor(float(dist.get_rank() == 1))
            if not bug:
                dist.all_reduce(accuracy)
            if accuracy > 0.5:
                break
        if ending is MismatchError:
            dist.barrier()

    report = " ".join(str(verdict(train, ending)).split())
    assert "Rank 1 may have left the loop early" in report
    assert ("(`if accuracy > 0.5:`)" in report, "join()" in report) == (True, False)


def test_a_rank_that_exits_in_the_loop():
    def train():
        for step in range(3):
            dist.all_reduce(ones(1))
            if step == 1 and dist.get_rank() == 1:
                sys.exit()

    with pytest.raises(DesertionError, match=r"may\s+have\s+left(?s:.*)`if\s+step\s+==\s+1"):
        fakepg.spawn(train, 2)


def test_a_loop_that_a_rank_never_entered_is_not_one_that_it_left():
    def train(bug):
        dist.barrier()
        if dist.get_rank() == 0 or not bug:
            for step in range(3):
                dist.all_reduce(ones(1))
                if step == 1:
                    break

    assert "branch" not in str(verdict(train, DesertionError))


def test_uneven_inputs_are_not_blamed_on_a_branch_that_no_rank_took():
    def train(bug):
        model = DistributedDataParallel(nn.Linear(2, 2))
        for epoch in range(3):
            batches = iter(ones(2 if bug and dist.get_rank() == 1 else 3, 2))
            while True:
                try:
                    model(next(batches)).sum().backward()
                except StopIteration:
                    break
            dist.barrier()
            if epoch == 1:
                break

    report = str(verdict(train, MismatchError))
    assert ("model.join()" in report, "branch" in report) == (True, False)


def test_an_encoder_that_runs_only_where_the_batch_has_images():
    def train(bug):
        encoder, decoder = sharded(nn.Linear(4, 8), nn.Linear(8, 8))
        x = ones(8)
        if dist.get_rank() < 2 or not bug:
            x = x + encoder(ones(4))
        decoder(x).sum().backward()

    error = verdict(train, MismatchError)
    assert lines(error)[1] == error.parted[1].code == "x = x + encoder(ones(4))"


@pytest.mark.parametrize("async_op", [False, True])
def test_a_metric_reduced_on_rank_0_alone(async_op):
    def train(bug):
        if dist.get_rank() == 0 or not bug:
            dist.all_reduce(ones(1), async_op=async_op)

    error = verdict(train, DesertionError)
    assert error.deserters == (1, 2, 3)
    assert lines(error) == {0: "dist.all_reduce(ones(1), async_op=async_op)"}


def test_overlapping_groups_in_opposite_orders():
    def train(bug):
        groups = [dist.new_group([0, 1], group_desc="a"), dist.new_group([0, 1, 2], group_desc="b")]
        for group in groups[::-1] if bug and dist.get_rank() == 1 else groups:
            dist.all_reduce(ones(1), group=group) if dist.get_rank(group) >= 0 else None

    error = verdict(train, DeadlockError, size=3)
    assert error.cycle == (0, 1)
    assert 'rank 0 waits for rank 1 in all_reduce on group "a"' in str(error)
    assert 'rank 1 waits for rank 0 in all_reduce on group "b"' in str(error)


@pytest.mark.parametrize("semantics", ["gloo", "nccl"])
def test_new_group_in_different_orders(semantics):
    def train(bug):
        members = [(0, 1), (0, 1, 2)]
        order = members[::-1] if bug and dist.get_rank() == 1 else members
        groups = {ranks: dist.new_group(ranks) for ranks in order}
        dist.barrier(groups[0, 1, 2])

    error = verdict(train, DeadlockError, size=3, semantics=semantics)
    assert "every rank must make every such call" in " ".join(str(error).split())
    assert "new_group" in str(error)


def test_new_group_called_only_by_its_members():
    def train(bug):
        if dist.get_rank() < 2:
            dist.barrier(dist.new_group([0, 1]))
        if bug:  # The first call was harmless, as on gloo, until the counts have to agree.
            dist.barrier(dist.new_group([0, 1, 2, 3]))

    error = verdict(train, DeadlockError)
    assert {state.op.kind for state in error.states.values()} == {"new_group"}


def test_all_gather_of_different_lengths():
    def train(bug):
        x = ones(5 if bug and dist.get_rank() == 3 else 3)
        dist.all_gather([torch.empty_like(x) for _ in range(4)], x)

    error = verdict(train, MismatchError)
    assert (error.field, error.call, error.parted) == ("size", 1, {})
    assert "ranks 0-2  all_gather float32[3]" in str(error)
    assert "rank 3     all_gather float32[5]" in str(error)


DIFFERENT = {
    "dtype": lambda odd: dist.all_reduce(ones(4) if odd else ones(8, dtype=torch.bfloat16)),
    "root": lambda odd: dist.broadcast(ones(1), int(odd)),
    "reduce op": lambda odd: dist.all_reduce(ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][odd]),
    "kind": lambda odd: dist.barrier() if odd else dist.broadcast(ones(0), 0),
    "size": lambda odd: dist.all_reduce(ones(10**5 + odd)),
    "splits": lambda odd: dist.all_to_all_single(ones(4), ones(4), [1 - odd, 1 + odd, 1, 1]),
}


@pytest.mark.parametrize("field", DIFFERENT)
def test_the_differing_field_is_named(field):
    error = verdict(lambda bug: DIFFERENT[field](bug and dist.get_rank() == 2), MismatchError)
    assert (error.field, set(error.ops)) == (field, {0, 1, 2, 3})
    assert str(error).startswith(f"ranks disagree on the {field} of call 1")
    if field == "splits":
        assert "Rank 0 sends 1 elements to rank 2, which expects 0." in str(error)


def test_an_exception_in_a_data_loader_is_reported_alone():
    class Broken(torch.utils.data.Dataset):
        def __len__(self):
            return 3

        def __getitem__(self, index):
            return {0: 1.0, 1: 1.0}[index]

    def train(bug):
        data = Broken() if bug and dist.get_rank() == 2 else [1.0] * 3
        for batch in torch.utils.data.DataLoader(data, num_workers=1):
            dist.all_reduce(batch)

    assert fakepg.spawn(train, 3, (False,)) == [None] * 3
    with pytest.raises(KeyError) as raised:
        fakepg.spawn(train, 3, (True,))
    assert (raised.value.rank, raised.value.__context__) == (2, None)


def test_an_exception_hidden_by_a_barrier_in_finally_is_shown():
    def train(bug):
        try:
            if bug and dist.get_rank() == 1:
                raise ValueError("bad batch")
            dist.all_reduce(ones(1))
        finally:
            dist.barrier()

    assert "ValueError: bad batch" in " ".join(str(verdict(train, MismatchError)).split())


def test_a_store_key_that_nobody_sets():
    def train(bug):
        store = dist.group.WORLD.get_group_store()
        if dist.get_rank() == 0:
            store.set("redy" if bug else "ready", "1")
        elif dist.get_rank() == 1:
            store.get("ready")

    error = verdict(train, DeadlockError)
    assert lines(error) == {1: 'store.get("ready")'}
    assert "waits for store key 'ready'" in str(error)
    assert error.states[1].keys[0].endswith("/ready")


def test_a_wait_on_a_future_is_seen():
    def train(bug):
        groups = [dist.new_group(), dist.new_group()]
        dist.barrier(groups[bug * dist.get_rank()], async_op=True).get_future().wait()

    assert verdict(train, DeadlockError, size=2).cycle == (0, 1)


def test_a_wait_in_another_thread_beside_a_progress_bar():
    def train(bug):
        import threading

        threading.Thread(target=time.sleep, args=(1000,), daemon=True).start()  # As tqdm's is.
        thread = threading.Thread(target=dist.barrier)
        if dist.get_rank() == 0 or not bug:
            thread.start()
            thread.join()
        else:
            dist.recv(ones(1), 0)

    assert verdict(train, DeadlockError, size=2).cycle == (0, 1)


def test_a_lock_that_is_never_released():
    def train(bug):
        import threading

        if bug and dist.get_rank() == 1:
            threading.Event().wait()
        dist.barrier()

    assert lines(verdict(train, DeadlockError))[1] == "threading.Event().wait()"


@pytest.mark.slow
def test_a_fault_is_reported_while_other_ranks_are_busy_for_ever():
    def train(bug, fault):
        rank = dist.get_rank()
        while bug and rank == 2:
            time.sleep(0.01)
        if rank == 0 or fault is MismatchError or not bug:
            dist.all_reduce(ones(1 + bug * rank))

    for fault in (MismatchError, DesertionError):
        error = verdict(lambda bug, fault=fault: train(bug, fault), fault, size=3)
        assert error.states[2].status == "running"


@pytest.mark.slow
def test_the_report_of_256_ranks_fits_one_screen():
    def ring():
        dist.send(ones(1), (dist.get_rank() + 1) % 256)

    with pytest.raises(DeadlockError) as raised:
        fakepg.spawn(ring, 256)
    assert raised.value.cycle == tuple(range(256))
    assert "ranks 0-255  send float32[1] to rank + 1" in str(raised.value)
    assert len(str(raised.value).splitlines()) <= 12


def test_rows_are_limited_when_every_rank_differs():
    with pytest.raises(MismatchError, match="and 26 more ranks, in 26 other ways"):
        fakepg.spawn(lambda: dist.all_reduce(ones(dist.get_rank())), 32)
