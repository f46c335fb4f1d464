import gc
import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from calls import FORMS, Call, perform
from torch.distributed.device_mesh import init_device_mesh

import fakepg


def summed(group=None):
    x = torch.ones(1)
    dist.all_reduce(x, group=group)
    return x.item()


@pytest.mark.parametrize("backend", ["fakepg", "cpu:fakepg,cuda:fakepg"])
def test_torchs_spelling(core, backend):
    dist.init_process_group(backend, rank=3, world_size=4096, store=fakepg.FakeStore())
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (3, 4096, backend)
    assert (dist.group.WORLD.name(), summed()) == ("fakepg", 4096)


def test_fakepg_beside_another_backend_leaves_it_its_devices():
    dist.init_process_group("cpu:gloo,cuda:fakepg", rank=0, world_size=1, store=dist.HashStore())
    names = [dist.group.WORLD._get_backend(torch.device(d)).name() for d in ("cpu", "cuda")]
    assert names == ["gloo", "fakepg"]


def test_init_again_after_the_end(core):
    for size in (2, 5):
        with fakepg.init(0, size) as group:
            assert summed() == size
            with pytest.raises(ValueError, match="default group already"):
                fakepg.init(0, 2)
        assert not dist.is_initialized()
        with pytest.raises(RuntimeError, match="all_reduce: the group has been destroyed"):
            group.allreduce([torch.ones(1)])


def test_abort_ends_one_group(core):
    with fakepg.init(0, 4):
        pair = dist.new_group([0, 1])
        dist.distributed_c10d._abort_process_group(pair)
        with pytest.raises(RuntimeError, match="the group has been aborted"):
            pair.allreduce([torch.ones(1)])
        assert summed() == 4


def test_work(core):
    with fakepg.init(0, 4) as group:
        if torch.__version__ < (2, 14):
            group._set_sequence_number_for_group()
        dist.barrier()
        dist.send(torch.ones(1), 1)
        x = torch.ones(2)
        work = dist.all_reduce(x, async_op=True)
        assert (work.is_completed(), work.wait(), work.sequence_number) == (True, True, 2)
        assert group._get_sequence_number_for_group() == 2
        assert work.result()[0] is x
        assert work.get_future().then(lambda done: done.value()[0] + 1).wait().tolist() == [5, 5]
        group.monitored_barrier()
        assert group._get_sequence_number_for_group() == 3


def test_new_group_and_split(core):
    with fakepg.init(5, 8) as world:
        odd = dist.new_group([1, 3, 5, 7], group_desc="odd")
        assert (odd.rank(), summed(odd), odd.group_desc) == (2, 4, "odd")
        assert dist.new_group([0, 2]) == dist.GroupMember.NON_GROUP_MEMBER
        half = odd.split_group([2, 3], group_name="upper", group_desc="half")
        with fakepg.record() as recording:
            assert (half.rank(), summed(half), half.group_name) == (0, 2, "upper")
        assert (half._get_sequence_number_for_group(), half.name()) == (1, "fakepg")
        assert (str(recording.ops[0].group), recording.ops[0].group.ranks) == ("half", (5, 7))
        assert world.split_group([0, 1]) is None
        with pytest.raises(RuntimeError, match="expected ranks from 0 to 7, got 8"):
            world.split_group([5, 8])


def test_device_mesh(core):
    with fakepg.init(13, 64):
        mesh = init_device_mesh("cpu", (2, 4, 8), mesh_dim_names=("pp", "dp", "tp"))
        assert list(mesh.get_coordinate()) == [0, 1, 5]
        assert [summed(mesh.get_group(dim)) for dim in ("pp", "dp", "tp")] == [2, 4, 8]


@pytest.mark.parametrize("with_default", [False, True])
def test_a_group_used_directly(core, with_default):
    if with_default:
        fakepg.init(0, 2)
    group = fakepg.FakeProcessGroup(3, 8)
    assert isinstance(group, fakepg.FakeProcessGroup)
    assert repr(group) == "FakeProcessGroup(rank=3, world_size=8)"
    assert (group.getBackendName(), group.name(), summed(group)) == ("fakepg", "fakepg", 8)
    x = torch.ones(1)
    group.allreduce([x]).wait()
    dist.broadcast(x, src=2, group=group)
    assert functional.all_reduce(x, "sum", group).tolist() == [64]
    assert (dist.get_world_size(group), group._get_sequence_number_for_group()) == (8, 4)
    if with_default:
        assert dist.get_rank(group) == 3
    assert summed(group.split_group([1, 3, 5])) == 3
    group.getBackendOptions().error_on_collective = True
    with pytest.raises(RuntimeError, match="error_on_collective"):
        summed(group)
    dist.destroy_process_group(group)


@pytest.mark.parametrize("form", FORMS)
def test_error_on_collective_names_each_call(core, form):
    with fakepg.init(0, 2, error_on_collective=True) as group:
        with pytest.raises(RuntimeError, match="error_on_collective=True") as raised:
            perform(Call(form), group)
        assert form.startswith(str(raised.value).partition(":")[0])
        dist.send(torch.ones(1), 1)
        dist.recv(torch.ones(1), 1)
        fakepg.options().error_on_collective = False
        perform(Call(form), group)


def test_options_belong_to_one_group(core):
    with fakepg.init(0, 4):
        strict = dist.new_group([0, 1], pg_options=fakepg.Options(error_on_collective=True))
        assert (fakepg.options(strict).error_on_collective, summed()) == (True, 4)


def test_forbid_collectives_nests_covers_threads_and_ends(core):
    errors = []

    def attempt():
        try:
            dist.barrier()
        except RuntimeError as error:
            errors.append(str(error))

    with fakepg.init(0, 2):
        with fakepg.forbid_collectives():
            with pytest.raises(KeyError), fakepg.forbid_collectives():
                raise KeyError
            dist.send(torch.ones(1), 1)
            thread = threading.Thread(target=attempt)
            thread.start()
            thread.join()
        attempt()
    assert errors == ["barrier: called inside fakepg.forbid_collectives()"]


def test_calls_show_in_the_profiler():
    with fakepg.init(0, 2), torch.profiler.profile(record_shapes=True) as profile:
        dist.all_reduce(torch.ones(3))
    assert [e.input_shapes for e in profile.events() if e.name == "fakepg:all_reduce"] == [[[3]]]


def test_the_store_keeps_keys_and_never_waits(monkeypatch):
    monkeypatch.setenv("TORCH_DIST_INIT_BARRIER", "1")
    with fakepg.init(0, 4) as group:
        gc.collect()
        store = group.get_group_store()
        store.set("a", b"\xff")
        store.append("a", "b")
        assert (store.get("a"), store.add("n", 2), store.add("n", 3)) == (b"\xffb", 2, 5)
        assert store.compare_set("n", "5", "6") == b"6"
        assert (store.check(["n"]), store.delete_key("n"), store.check(["n"])) == (
            True,
            True,
            False,
        )
        with pytest.raises(dist.DistStoreError, match=r"no key '.*theirs'.* world mode"):
            store.get("theirs")


def test_every_public_name_is_there_and_documented():
    assert all(getattr(fakepg, name).__doc__ for name in dir(fakepg))
    assert [getattr(fakepg, name).__name__ for name in dir(fakepg)] == sorted(fakepg.__all__)


def test_import_only_registers_the_backend(python):
    script = """
        import os, sys, torch.distributed as dist
        modules = (dist, dist.distributed_c10d, dist.device_mesh)
        before = [dict(vars(m)) for m in modules], dict(dist.Backend.default_device_backend_map)
        import fakepg
        after = [dict(vars(m)) for m in modules], dict(dist.Backend.default_device_backend_map)
        assert before == after
        assert "fakepg" in dist.Backend.backend_list
        assert not os.path.exists("cache")
    """
    done = python("train.py", script=script, FAKEPG_CACHE_DIR="cache")
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(torch.__version__ < (2, 14), reason="needs torch 2.14")
def test_the_entry_point_registers_the_backend_without_an_import(python):
    script = """
        import torch.distributed as dist
        dist.init_process_group("fakepg", rank=0, world_size=9, store=dist.HashStore())
        print(dist.group.WORLD.name())
    """
    assert python("train.py", script=script).stdout == "fakepg\n"
