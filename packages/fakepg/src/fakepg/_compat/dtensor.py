"""The private names of DTensor, which is slow to import."""

from typing import Any

import torch
from torch.distributed.tensor import DTensor


def plain_parts(tensor: Any) -> list[torch.Tensor]:
    """The tensor itself, or those that a subclass such as DTensor wraps."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor] if isinstance(tensor, torch.Tensor) else []
    if type(tensor) is DTensor:
        return plain_parts(tensor._local_tensor)
    # Calling that method could run operators.
    return [part for each in vars(tensor).values() for part in plain_parts(each)]


def local_part(tensor: Any) -> Any:
    """The plain tensor inside a DTensor."""
    return getattr(tensor, "_local_tensor", tensor)


def is_foreach_of_dtensors(function: Any, tensors: list[Any]) -> bool:
    is_foreach = getattr(function, "__name__", "").startswith(("_foreach_", "_fused_adam"))
    return is_foreach and not torch.is_grad_enabled() and {*map(type, tensors)} == {DTensor}


def foreach_locally(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """DTensor takes time that grows with the square of the list, to find that nothing moves."""
    name = function.overloadpacket.__name__
    if name == "_foreach_norm":
        return [torch.linalg.vector_norm(each, *args[1:], **kwargs) for each in args[0]]
    lists = [each for each in args if type(each) is list and each and type(each[0]) is DTensor]
    placements = [[tensor.placements for tensor in each] for each in lists]
    is_alike = all(each == placements[0] for each in placements)
    others = [p for each in args if type(each) is DTensor for p in each.placements]
    is_pending = any(p.is_partial() for each in (*placements[0], others) for p in each)
    if not is_alike or is_pending or name == "_foreach_max":
        return NotImplemented
    local = [
        list(map(local_part, each)) if type(each) is list else local_part(each) for each in args
    ]
    results = function(*local, **kwargs)
    if name.endswith("_"):
        return None
    pairs = zip(results, args[0], strict=True)
    return [DTensor(result, like._spec, requires_grad=False) for result, like in pairs]
