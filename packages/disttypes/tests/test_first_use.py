"""torch is extended at the first typed tensor. Each test needs a process that has made none."""

import inspect
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.utils import clip_grad_norm_

import disttypes
from disttypes import PartialTensor, ReplicatedTensor

COMPARE_TORCH = """
import sys, types, torch, torch.distributed as dist
import torch.distributed.checkpoint, torch.distributed.fsdp, torch.distributed.tensor

def parts(value):
    if isinstance(value, types.FunctionType):
        inner = vars(value).get("__wrapped__")
        return [value, value.__code__, *(parts(inner) if inner else ())]
    if type(value).__name__ in ("dict", "OrderedDict", "list", "set"):
        return [value, *value]
    return [value]

def state():
    found = {"sys.meta_path": parts(sys.meta_path)}
    for name, module in list(sys.modules.items()):
        for key, value in list(vars(module).items()) if name.split(".")[0] == "torch" else ():
            found[f"{name}.{key}"] = parts(value)
            if type(value) is type or issubclass(type(value), type):
                for member, each in vars(value).items():
                    found[f"{name}.{key}.{member}"] = parts(each)
    return found

def changes(old, new):
    ids = lambda state, key: list(map(id, state.get(key, ())))
    return " ".join(sorted(key for key in {*old, *new} if ids(old, key) != ids(new, key)))

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
before = state()
import disttypes
imported = state()
disttypes.ReplicatedTensor([1.0])
print(changes(before, imported))
print(changes(imported, state()))
"""


@pytest.mark.slow
def test_the_import_only_lets_torch_load_a_typed_tensor():
    command = [sys.executable, "-c", COMPARE_TORCH]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    by_import, by_tensor = (set(line.split()) for line in output.splitlines())
    assert by_import == {"torch._weights_only_unpickler._marked_safe_globals_set"}
    assert by_tensor >= {
        "torch.nn.Module.to_empty",
        "torch.nn.utils.get_total_norm",
        "torch.amp.GradScaler.scale",
        "torch.optim.optimizer._global_optimizer_pre_hooks",
    }


def is_extended():
    return hasattr(nn.Module.to_empty, "__wrapped__")


def from_dtensor():
    from torch.distributed.tensor import DTensor

    return disttypes.from_dtensor(DTensor.from_local(torch.ones(2), init_device_mesh("cpu", (2,))))


def compiled():
    whole = torch.__version__ >= "2.13"
    wrap = torch.compile(lambda x: PartialTensor(x) * 2, fullgraph=whole, backend="aot_eager")
    return wrap(torch.ones(2))


WAYS = {
    "ReplicatedTensor": lambda: ReplicatedTensor([1.0]),
    "PartialTensor": lambda: PartialTensor(torch.ones(2)),
    "from_rank": lambda: ReplicatedTensor.from_rank(torch.ones(2), 0),
    "all_gather": lambda: disttypes.all_gather(torch.ones(2), 0),
    "replicate": lambda: disttypes.replicate(nn.Linear(2, 2)),
    "from_dtensor": from_dtensor,
}


@pytest.mark.world(2)
@pytest.mark.parametrize("way", [*WAYS, pytest.param("compiled", marks=pytest.mark.slow)])
def test_every_way_to_a_typed_tensor_extends_torch(way):
    assert not is_extended()
    WAYS.get(way, compiled)()
    assert is_extended()


@pytest.mark.world(2)
@pytest.mark.parametrize("module", [torch, pickle], ids=["torch", "pickle"])
def test_loading_a_typed_tensor_extends_torch(module):
    file = io.BytesIO()
    if dist.get_rank() == 0:
        (torch.save if module is torch else pickle.dump)(ReplicatedTensor([1.0]), file)
    dist.broadcast_object_list(sent := [file.getvalue()], 0)
    assert is_extended() == (dist.get_rank() == 0)
    assert type(module.load(io.BytesIO(sent[0]))) is ReplicatedTensor
    assert is_extended()


@pytest.mark.world(2)
def test_a_clip_and_an_optimizer_from_before_the_first_typed_tensor_know_the_types():
    assert not is_extended()
    signature = inspect.signature(torch.nn.utils.get_total_norm)
    shard = nn.Parameter(torch.zeros(1))
    optimizer = torch.optim.SGD([shard])
    replica = nn.Parameter(ReplicatedTensor(torch.zeros(1)))
    optimizer.add_param_group({"params": [replica]})
    ((replica + shard) * 2).sum().backward()
    with pytest.raises(RuntimeError, match="has not been reduced"):
        optimizer.step()
    disttypes.reduce_gradients(nn.ParameterList([replica]))
    whole = torch.tensor([4.0, 2.0, 2.0])
    assert clip_grad_norm_([replica, shard], 1).item() == pytest.approx(whole.norm().item())
    assert inspect.signature(torch.nn.utils.get_total_norm) == signature


@pytest.mark.world(2)
def test_a_scaler_takes_the_first_typed_tensor_as_its_argument():
    assert not is_extended()
    scaler = torch.amp.GradScaler("cpu", init_scale=8)
    assert scaler.scale(PartialTensor(torch.ones(()))).reduce().item() == 8 * dist.get_world_size()


@pytest.mark.world(4)
def test_a_module_that_fsdp_sharded_before_the_first_typed_tensor_gets_its_type():
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    model = fully_shard(nn.Sequential(nn.LayerNorm(2)), mesh=mesh["dp"])
    assert not is_extended()
    disttypes.replicate(model[0], mesh)
    model(torch.ones(2)).sum().backward()
    with pytest.raises(RuntimeError, match="has not been reduced over 'tp'"):
        clip_grad_norm_(model.parameters(), 1.0)
    disttypes.reduce_gradients(model)
    assert model[0].bias.grad.full_tensor().tolist() == [2, 2]


@pytest.mark.world(1)
@pytest.mark.slow
def test_clipping_plain_parameters_still_compiles():
    ReplicatedTensor([1.0])
    parameter = nn.Parameter(torch.zeros(2))
    parameter.grad = torch.tensor([3.0, 4.0])
    clip = torch.compile(lambda: clip_grad_norm_([parameter], 1.0), fullgraph=True, backend="eager")
    assert clip().item() == 5
    torch.testing.assert_close(parameter.grad, torch.tensor([0.6, 0.8]))
