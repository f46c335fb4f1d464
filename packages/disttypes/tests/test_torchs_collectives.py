"""No call of torch.distributed leaves a tensor typed and wrong."""

import inspect
import re
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.optim import ZeroRedundancyOptimizer

from disttypes import PartialTensor, ReplicatedTensor, checked

c10d = torch._C._distributed_c10d


def calls(out):
    """By name. `out(n)` makes the tensors that are written, and `x` differs by rank."""
    rank, group = dist.get_rank(), dist.group.WORLD
    peer, x = 1 - rank, torch.arange(4.0) + 10 * rank
    halves, root = [*x.chunk(2)], rank == 0
    backend, ops = group._get_backend(torch.device("cpu")), torch.ops._c10d_functional

    def outs():
        return [out(2), out(2)]

    def batched():
        pair = [dist.P2POp(dist.irecv, out(4), peer), dist.P2POp(dist.isend, x, peer)]
        return dist.batch_isend_irecv(pair)

    def coalesced():
        with dist._coalescing_manager():
            dist.reduce_scatter_tensor(out(2), x)

    def anyone(call):
        """A send would wait for a receive that has been refused, so this never gets to run."""
        return lambda: (call(), pytest.fail("it was not refused"))

    return {
        "broadcast": lambda: dist.broadcast(out(4), 0),
        "all_reduce": lambda: dist.all_reduce(out(4), dist.ReduceOp.MAX),
        "all_reduce_coalesced": lambda: dist.all_reduce_coalesced(outs()),
        "reduce": lambda: dist.reduce(out(4), 0),
        "all_gather": lambda: dist.all_gather(outs(), halves[0]),
        "all_gather_coalesced": lambda: dist.all_gather_coalesced([[out(2)], [out(2)]], halves[:1]),
        "all_gather_into_tensor": lambda: dist.all_gather_into_tensor(out(8), x),
        "all_gather_single": lambda: dist.all_gather_single(out(8), x),
        "_all_gather_base": lambda: dist._all_gather_base(out(8), x),
        "gather": anyone(lambda: dist.gather(halves[0], outs(), dst=rank)),
        "gather_single": anyone(lambda: dist.gather_single(x, out(8), dst=rank)),
        "gather_into_tensor": anyone(lambda: dist.gather_into_tensor(x, out(8), dst=rank)),
        "scatter": lambda: dist.scatter(out(2), halves if root else None, 0),
        "reduce_scatter": lambda: dist.reduce_scatter(out(2), halves),
        "reduce_scatter_tensor": lambda: dist.reduce_scatter_tensor(out(2), x),
        "reduce_scatter_single": lambda: dist.reduce_scatter_single(input=x, output=out(2)),
        "_reduce_scatter_base": lambda: dist._reduce_scatter_base(out(2), x),
        "all_to_all": lambda: dist.all_to_all(outs(), halves),
        "all_to_all_single": lambda: dist.all_to_all_single(out(4), x, async_op=True),
        "recv": anyone(lambda: dist.recv(out(4))),
        "irecv": anyone(lambda: dist.irecv(out(4), peer)),
        "batch_isend_irecv": batched,
        "_coalescing_manager": coalesced,
        "group.alltoall_base": lambda: group.alltoall_base(out(4), x, [], []),
        "group.reduce_scatter": lambda: group.reduce_scatter(output=out(2), input=halves),
        "group.allreduce": lambda: group.allreduce(out(4)),
        "group.recv": anyone(lambda: group.recv([out(4)], peer, 0)),
        "backend.alltoall_base": lambda: backend.alltoall_base(out(4), x, [], []),
        "nn.all_to_all_single": lambda: differentiable.all_to_all_single(out(4), x),
        "nn.reduce_scatter": lambda: differentiable.reduce_scatter(out(2), halves),
        "functional.all_to_all": lambda: functional.all_to_all_inplace(out(4), x, group=group),
        "functional.reduce_scatter": lambda: functional.reduce_scatter_tensor_inplace(
            out(2), x, group=group
        ),
        "ops.all_gather_out": lambda: ops.all_gather_into_tensor_out(x, 2, "0", out=out(8)),
        "ops.irecv": anyone(lambda: ops.irecv(out(4), peer, 0, "0")),
        "ops.batch_p2p_ops": lambda: ops.batch_p2p_ops(
            ["irecv", "isend"], [peer] * 2, [0, 0], [out(4), x], "0"
        ),
        "ops.alltoall_base_": lambda: torch.ops.c10d.alltoall_base_(
            out(4), x, group.boxed(), [], []
        ),
    }


def test_every_function_that_takes_a_tensor_to_write_is_among_the_calls():
    written = ("output", "tensor", "gather_list")
    found = {
        name
        for name, function in vars(dist).items()
        if type(function) is type(calls) and function.__module__.endswith("distributed_c10d")
        if any(each.startswith(written) for each in inspect.signature(function).parameters)
    }
    source = inspect.getsource(calls)
    assert {name for name in found if f'"{name}"' not in source} <= {"send", "isend", "_new_window"}
    assert len(found) > 15


@pytest.mark.world(2)
@pytest.mark.parametrize("kind", [ReplicatedTensor, PartialTensor])
def test_each_call_is_refused_or_leaves_the_type_true(kind):
    warnings.simplefilter("ignore", FutureWarning)
    made, taken = [], set()

    def out(size):
        made.append(kind(torch.ones(size)))
        return made[-1]

    for name, call in calls(out).items():
        made.clear()
        try:
            works = call()
        except AttributeError:  # An older torch lacks this spelling.
            assert torch.__version__ < ("2.16" if name.startswith("gather_") else "2.13"), name
        except RuntimeError as error:
            assert re.search("ReplicatedTensor|[Pp]artial", str(error)), name  # noqa: PT017
            assert all(each.to_local().eq(1).all() for each in made), name
        else:
            for work in works if isinstance(works, list) else [works]:
                isinstance(work, c10d.Work) and work.wait()
            assert kind is ReplicatedTensor, name
            assert all(each.validate() for each in made), name
            taken.add(name)
    assert kind is PartialTensor or {"broadcast", "all_reduce", "all_gather_into_tensor"} <= taken


@pytest.mark.world(4)
def test_a_gather_may_fill_a_tensor_only_if_it_reaches_all_replicas():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    x, group = torch.tensor([1.0 * dist.get_rank()]), mesh["tp"].get_group()
    with pytest.raises(RuntimeError, match="Receive into a plain tensor"):
        dist.all_gather([*ReplicatedTensor(torch.zeros(2, 1), mesh)], x, group)
    dist.all_gather([*(out := ReplicatedTensor(torch.zeros(2, 1), mesh, axis="tp"))], x, group)
    assert out.flatten().tolist() == dist.get_process_group_ranks(group)


@pytest.mark.world(4)
def test_a_broadcast_may_fill_a_tensor_only_if_it_reaches_all_replicas():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    group, out = mesh.get_group("tp"), ReplicatedTensor(torch.zeros(1), mesh, axis="dp")
    peer = 1 - group.rank()
    (options := c10d.BroadcastOptions()).rootRank = peer
    for call in (
        lambda: dist.broadcast(out, group=group, group_src=peer),
        lambda: group.broadcast(out, peer),
        lambda: group.broadcast(tensor=out, root=peer),
        lambda: group.broadcast([out], opts=options),
    ):
        with pytest.raises(RuntimeError, match="replicas are outside of this group"):
            call()
    source = ReplicatedTensor(torch.ones(1), mesh, axis="dp")
    dist.broadcast(source if group.rank() else out.to_local(), group=group, group_src=1)
    assert (source if group.rank() else out).tolist() == [1]


@pytest.mark.world(4)
def test_zero_may_broadcast_parameters_that_have_replicas_on_another_axis():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    weights = [torch.nn.Parameter(ReplicatedTensor(torch.ones(2), mesh)) for _ in range(2)]
    optimizer = ZeroRedundancyOptimizer(weights, torch.optim.SGD, mesh.get_group("dp"), lr=0.25)
    (weights[0] * weights[1]).sum().backward()
    optimizer.step()
    assert [each.tolist() for each in weights] == [[0.75, 0.75]] * 2


@pytest.mark.world(4)
def test_checked_finds_an_all_reduce_to_which_other_ranks_pass_plain_tensors():
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    group, out = mesh.get_group("tp"), ReplicatedTensor(torch.ones(1), mesh, axis="dp")
    with checked():
        dist.all_reduce(out, group=group)
        if group.rank():
            with pytest.raises(ValueError, match=r"the result of all_reduce breaks .* over 'dp'"):
                dist.all_reduce(out, group=group)
        else:
            dist.all_reduce(torch.tensor([1.0 * dist.get_rank()]), group=group)


@pytest.mark.world(1)
def test_a_group_that_is_written_in_python_is_guarded_too():
    ReplicatedTensor(1.0)

    class Group(dist.ProcessGroup):
        def scatter(self, outputs, inputs):
            return "scattered"

    group = Group(0, 1)
    assert group.scatter([torch.ones(1)], []) == "scattered"
    with pytest.raises(RuntimeError, match="Receive into a plain tensor"):
        group.scatter([ReplicatedTensor(1.0)], [])
    with pytest.raises(RuntimeError, match="No backend"):
        group.allreduce([torch.ones(1)])
