"""The private names by which torch and the frameworks say how a model is laid out and trained."""

import math
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

ENGINE = ("torch.autograd:Variable", "_execution_engine")
HOOK_STEP = ("torch.optim:Optimizer", "profile_hook_step")
STANCE = ("torch._dynamo.eval_frame", "_stance")
CLIP = ("torch.nn.utils torch.nn.utils.clip_grad", "clip_grads_with_norm_ _clip_grads_with_norm_")
OPEN_ARCHIVE = ("torch.serialization:_open_zipfile_writer_file", "__init__")
OPEN_ANY_ARCHIVE = ("torch.serialization", "_open_zipfile_writer")
ASYNC_SAVERS = ("torch.distributed.checkpoint", "torch.distributed.checkpoint.state_dict_saver")
BEGIN_PASS = ("torch.utils.data.dataloader:_BaseDataLoaderIter", "__init__ _reset")
NEXT_INDEX = (BEGIN_PASS[0], "_next_index")
NEXT_BATCH = (BEGIN_PASS[0], "__next__")
SAVE_CHECKPOINT = ("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict")
CACHE_KEEPERS = (
    *("importlib.", "torch._inductor.", "torch._dynamo.", "torch._functorch.", "triton."),
    *("huggingface_hub.file_download.", "huggingface_hub._snapshot_download."),
    *("transformers.utils.hub.", "numba.core.caching."),
)
"""The modules whose writes are to a cache that they keep for any number of processes."""
SAFETENSORS = "safetensors._safetensors_rust"
LOAD_PLANNER = "torch.distributed.checkpoint.default_planner:DefaultLoadPlanner"
WRAPPERS = frozenset(
    ("module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_forward_module")
)
"""The names under which wrappers keep the module that they wrap."""

Tensor = torch.Tensor


class Pass(NamedTuple):
    """The first arguments of the engine's `run_backward`. Later releases have more."""

    tensors: Sequence[Any]
    grad_tensors: Sequence[Tensor | None]
    keep_graph: bool
    create_graph: bool
    inputs: Any = ()
    allow_unreachable: bool = False
    accumulate_grad: bool = False


class Engine:
    """Stands for autograd's engine, which some frameworks call directly, and tells of each pass."""

    def __init__(self, tell: Callable[[Pass], None], real: Any) -> None:
        self._tell, self._real = tell, real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(Pass._fields, args, strict=False)) | kwargs
        self._tell(Pass(**{name: given[name] for name in Pass._fields if name in given}))
        return self._real.run_backward(*args, **kwargs)


class unseen:
    """Operators on plain tensors go past every mode, and past autograd.

    A class, since a check enters it for each kernel, and a generator takes three times as long.
    """

    def __enter__(self) -> None:
        self._dispatch, self._function = dispatch, function = (
            torch._C._DisableTorchDispatch(),
            torch._C.DisableTorchFunction(),
        )
        dispatch.__enter__()
        function.__enter__()
        self._had_grad = torch.is_grad_enabled()
        torch._C._set_grad_enabled(False)

    def __exit__(self, *error: Any) -> None:
        torch._C._set_grad_enabled(self._had_grad)
        self._function.__exit__(*error)
        self._dispatch.__exit__(*error)


def plain(tensor: Any) -> Tensor:
    """The tensor that holds this rank's bytes of a DTensor, or of another wrapper."""
    while type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        if not hasattr(tensor, "__tensor_flatten__"):
            break
        tensor = getattr(tensor, tensor.__tensor_flatten__()[0][0])
    return tensor  # type: ignore[no-any-return]


def buffer_getter(module: torch.nn.Module, name: str) -> Callable[[], Tensor | None]:
    """It keeps only the module's table of buffers alive. A scripted module's has no `get`."""
    table = module._buffers
    return lambda: table[name] if name in table else None  # noqa: SIM401


def is_in_state_dict(module: torch.nn.Module, name: str) -> bool:
    return name not in module._non_persistent_buffers_set


def storage_of(tensor: Tensor) -> int:
    """A number that no other storage has while this one, or a `weak_storage` of it, lives."""
    return torch._C._storage_address(tensor)  # type: ignore[attr-defined,no-any-return]


def weak_storage(tensor: Tensor) -> object:
    return StorageWeakRef(tensor.untyped_storage())


def is_parameter(tensor: Tensor) -> bool:
    """Or a view of one."""
    return isinstance(tensor if tensor._base is None else tensor._base, torch.nn.Parameter)


def is_torchs(function: type) -> bool:
    """Whether an autograd function's backward is torch's own, and does not run the user's code."""
    is_users = "heckpoint" in function.__name__ or function.__name__.startswith("GeneratedBackward")
    return function.__module__.startswith("torch.") and not is_users


def is_transforming() -> bool:
    """Whether this is inside vmap or its kin, whose tensors have no storage."""
    return torch._C._are_functorch_transforms_active()


def is_on_top(mode: object | None) -> bool:
    """Whether this dispatch mode is the innermost one, or with None that there is none.

    Never inside a compiled function, which restores the dispatcher's state when it returns.
    """
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__") == STANCE[0]:
            return False
    count = torch._C._len_torch_dispatch_stack()
    return (torch._C._get_dispatch_stack_at(count - 1) if count else None) is mode


def run_kernel_of(operator: Any, tensor: Tensor, args: Any, kwargs: Any) -> Any:
    """Run an operator's own code for this tensor's device, under the modes that are active."""
    key = torch._C.DispatchKey.CUDA if tensor.is_cuda else torch._C.DispatchKey.CPU
    return operator.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def dense_form(operator: Any) -> Any:
    """The code in plain operators of a higher-order one, such as flex_attention, if it has any."""
    return operator.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)


def has_bytes(tensor: Tensor) -> bool:
    """Not so a plain tensor that stands for another, under vmap or while a graph is traced."""
    is_wrapper = torch._is_functional_tensor(
        tensor
    ) or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not (is_wrapper or tensor._is_zerotensor()) and torch._C._has_storage(tensor)


def eager_stance(stance: Any) -> Any:
    return type(stance)("force_eager")


def loss_scale(scaler: Any) -> Tensor | None:
    """`get_scale` would make the host wait for the GPU."""
    return scaler._scale if scaler.is_enabled() else None


def is_still_scaled(scaler: Any, optimizer: object) -> bool:
    """Whether nothing has called `unscale_` for this optimizer's gradients."""
    state = scaler._per_optimizer_states.get(id(optimizer))
    return state is None or state["stage"].name == "READY"


def leaf_of(node: Any) -> Tensor | None:
    """The tensor into whose gradient a node of autograd's graph accumulates."""
    return node.variable if isinstance(node, torch._C._functions.AccumulateGrad) else None  # type: ignore[attr-defined]


def mesh_place(tensor: Any) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """Of a DTensor: which shard this is, and the ranks that hold the same one."""
    if not hasattr(tensor, "_spec") or (place := tensor.device_mesh.get_coordinate()) is None:
        return None
    is_shared = [each.is_replicate() for each in tensor.placements]
    index = tuple(
        slice(None) if shared else at for shared, at in zip(is_shared, place, strict=True)
    )
    shard = tuple(at for at in index if isinstance(at, int))
    return shard, tuple(tensor.device_mesh.mesh[index].flatten().tolist())


def pending_share(tensor: Any) -> float | None:
    """Of a DTensor whose ranks have yet to add their values up: what the mean over all ranks that
    hold this shard must be multiplied by, to give the whole."""
    if not hasattr(tensor, "_spec") or not any(each.is_partial() for each in tensor.placements):
        return None
    sizes = zip(tensor.placements, tensor.device_mesh.shape, strict=True)
    return float(math.prod(size for each, size in sizes if each.is_partial("sum")))


def flat_parts(module: Any) -> Iterator[tuple[str, Tensor, Tensor, int]]:
    """Of a module that FSDP1 wraps: each parameter's name, what holds this rank's shard, its
    elements there, and the number of the shard."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if not (fsdp and isinstance(module, fsdp.FullyShardedDataParallel) and module._handle):
        return
    flat = module._handle.flat_param
    shard = module._handle.rank if module._handle.uses_sharded_strategy else 0
    whole = getattr(flat, "_local_shard", flat).detach()
    for index, (name, info) in enumerate(zip(flat._fqns, flat._shard_param_infos, strict=True)):
        if info.in_shard:
            holder = flat._params[index] if flat._params else flat
            yield name, holder, whole.narrow(0, info.offset_in_shard, info.numel_in_shard), shard


def saved_once(given: Mapping[str, Any]) -> dict[str, Tensor]:
    """Of a distributed save with these arguments: the tensors that it writes once, by key."""
    from torch.distributed.checkpoint import DefaultSavePlanner
    from torch.distributed.checkpoint._nested_dict import flatten_state_dict

    is_default = type(given["planner"]) in (type(None), DefaultSavePlanner)
    if given["no_dist"] or not given.get("use_collectives", True) or not is_default:
        return {}
    entries = flatten_state_dict(given["state_dict"])[0].items()
    return {key: each for key, each in entries if type(each) in (Tensor, torch.nn.Parameter)}


def master_of(parameter: Any) -> tuple[Tensor, int | None] | None:
    """The elements of an optimizer's tensor that DeepSpeed or Megatron updates for a parameter,
    and the number of that shard if it is known."""
    if (master := getattr(parameter, "main_param", None)) is not None:
        return master, None
    if mapping := getattr(parameter, "_hp_mapping", None):
        return mapping.hp_fragment, mapping.lp_fragment_address.start
    zero = getattr(parameter, "_z3_optimizer", None)
    # A parameter that is frozen, or that the optimizer was not given, has no position.
    if zero and (position := zero.grad_position.get(zero.get_param_id(parameter))):
        group, start, count = position
        shard = torch.distributed.get_rank(parameter.ds_process_group)
        count = max(0, min(count, parameter.ds_numel - shard * count))  # The rest is padding.
        return zero.fp32_partitioned_groups_flat[group].detach().narrow(0, start, count), shard
    return None
