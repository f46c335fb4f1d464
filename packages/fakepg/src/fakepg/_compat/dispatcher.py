"""The private names of torch's dispatcher."""

import contextlib
import functools
import importlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils import _python_dispatch
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["tree_leaves", "tree_map"]

Operator = torch._ops.OpOverload
no_function_modes = torch._C.DisableTorchFunction
no_dispatch_modes = torch._C._DisableTorchDispatch
FOREACH_DEVICES = ("torch.optim.optimizer", "_get_foreach_kernels_supported_devices")
FSDP_CHUNKS = ("torch.distributed.fsdp._fully_shard._fsdp_param", "_chunk_with_empty")
NEXT_BATCH = ("torch.utils.data.dataloader:_BaseDataLoaderIter", "__next__")
_FAKE = torch._C._TorchDispatchModeKey.FAKE


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Its guard costs time. `skipped_by_dynamo` does the same for free.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # The mode is off while dynamo compiles, and on while the result runs.


def has_own_dispatch(kind: type[torch.Tensor]) -> bool:
    """A `Parameter` has none, and is among the types of a call all the same."""
    return kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_higher_order(operator: object) -> bool:
    return type(operator) is not Operator and isinstance(operator, torch._ops.HigherOrderOperator)


def is_faking() -> bool:
    """DTensor works out shapes on fake tensors. None of that runs on a GPU."""
    return torch._C._get_dispatch_mode(_FAKE) is not None


def check_devices(core: Any, operator: Operator, args: Any, kwargs: Any) -> None:
    """Raise if the operator's kernel on the virtual GPU would, for tensors on these devices."""
    arguments = operator._schema.arguments
    values = [*args, *(kwargs.get(each.name) for each in arguments[len(args) :])]
    tensors = [(at, t) for at, v in enumerate(values) for t in tree_leaves(v) if torch.is_tensor(t)]
    name = operator._schema.name.removeprefix("aten::")
    core.check_devices(name, operator._schema.overload_name, tensors)


def schema(operator: Operator) -> Any:
    return operator._schema


def run_kernel(operator: Operator, args: Any, kwargs: Any) -> Any:
    """Run an operator's own code, so that an active mode sees the operators that it is made of."""
    keys = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
    return operator.redispatch(keys, *args, **kwargs)


def is_composite(operator: Operator) -> bool:
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    is_known = torch._C._dispatch_has_kernel(operator.name())
    return is_known and has("CompositeImplicitAutograd") and not has("CPU")


def plain_kernel(operator: Any) -> Any:
    """What a higher-order operator does with plain tensors, or None."""
    return operator.py_kernels.get(torch._C.DispatchKey.CompositeExplicitAutograd)


@contextlib.contextmanager
def selecting_everything() -> Iterator[None]:
    """Let `nonzero` and boolean indexing give their largest result, where they would fail."""
    settings = importlib.import_module("torch.fx.experimental._config")
    with settings.patch(meta_nonzero_assume_all_nonzero=True):
        yield


def own_tensors(module: torch.nn.Module) -> list[tuple[str, Any]]:
    pairs = (*module._parameters.items(), *module._buffers.items())
    return [pair for pair in pairs if pair[1] is not None]


@contextlib.contextmanager
def entered(mode: TorchDispatchMode) -> Iterator[None]:
    """Put a mode on this thread. Its own `__enter__` also sets flags that all threads share."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)
