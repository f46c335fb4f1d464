"""Guards torch.distributed's own calls, which write in place and know nothing of the types.

Only some of its functions ask a tensor's type, and only of some arguments. All of them end in a
method of a process group, so the guard is there.
"""

import functools
import re
import threading
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from disttypes import _torch
from disttypes._spec import REPLICATED
from disttypes._tensor import callers, checking
from disttypes._tensor.call import Call
from disttypes._tensor.meshes import ranks_of
from disttypes._tensor.typed import Typed, group_on

_TRANSFERS = re.compile(
    r"_?(broadcast|(all_?)?(reduce|gather)|scatter|all_?to_?all|send|recv)(_[a-z_]+)?"
)
# Reducing equal values with these changes nothing.
_IDEMPOTENT = (dist.ReduceOp.AVG, dist.ReduceOp.MIN, dist.ReduceOp.MAX)
# They broadcast a parameter into its own copies, so the source has the receiver's type.
_SHARDED_OPTIMIZERS = (
    "torch.distributed.optim.zero_redundancy_optimizer",
    "torch.distributed.algorithms.ddp_comm_hooks.ddp_zero_hook",
)


class _Asked(threading.local):
    name: str | None = None
    """The function of torch.distributed that has asked a tensor's type, and is running."""


_asked = _Asked()


def run(call: Call) -> Any:
    """The call must run untyped, or it would ask again. So must this package's own collectives."""
    before, _asked.name = _asked.name, call.rule.name
    try:
        work = call.run()
    finally:
        _asked.name = before
    if checking.tolerances and work is None and call.rule.name.startswith("all_reduce"):
        for tensor in _typed_in(call.args[:1]):  # Other ranks may have passed plain ones.
            checking.hold_to_promise(tensor, f"the result of {call.rule.name}")
    return work


def _typed_in(value: object) -> list[Typed]:
    if isinstance(value, (list, tuple)):
        return [each for item in value for each in _typed_in(item)]
    return [value] if isinstance(value, Typed) else []


def _check(group: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """Every method but `send` writes its first argument."""
    name, given = f"torch.distributed's {_asked.name or method}", [*args, *kwargs.values()]
    if any(each._type.partial() for each in _typed_in(given)):
        raise RuntimeError(
            f"{name} does not take a PartialTensor, whose type it would leave untrue. Use the "
            "tensor's reduce() or reduce_scatter(), or pass its to_local(). For a module's "
            "gradients, use disttypes.reduce_gradients(module)"
        )
    kind = method.replace("_", "")
    written = args[:1] or [value for key, value in kwargs.items() if "input" not in key]
    for tensor in _typed_in(written) if kind != "send" else ():
        if kind.startswith("allreduce"):
            _require_one_reduction(name, tensor, group, given)
        elif kind == "broadcast":
            is_safe = _spans(group, tensor) or _is_source(group, args, kwargs)
            if not is_safe and not callers.within(_SHARDED_OPTIMIZERS):
                raise RuntimeError(
                    f"{name} would write into a ReplicatedTensor whose other replicas are outside "
                    "of this group, and may get another value. Receive into a plain tensor. If all "
                    "of their sources are equal, pass the tensor's to_local()"
                )
        elif not (kind.startswith("allgather") and _spans(group, tensor)):
            raise RuntimeError(
                f"{name} would write into a ReplicatedTensor what may differ by rank. Receive into "
                "a plain tensor. zeros_like and new_zeros of a ReplicatedTensor keep its type"
            )


def _spans(group: Any, tensor: Typed) -> bool:
    """Whether all replicas of the tensor are in the group. A bare backend does not say."""
    replicas = (ranks_of(group_on(tensor, axis)) for axis in tensor._type.replicated())
    return isinstance(group, dist.ProcessGroup) and set().union(*replicas) <= ranks_of(group)


def _is_source(group: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """A broadcast takes its source as a number or in its options, and by default it is 0."""
    root = args[1] if args[1:] else kwargs.get("root", kwargs.get("opts", 0))
    return bool(group.rank() == getattr(root, "rootRank", root))


def _require_one_reduction(name: str, tensor: Typed, group: Any, given: list[Any]) -> None:
    ops = (getattr(each, "reduceOp", each) for each in given if not _typed_in(each))
    op = next((each for each in ops if isinstance(each, dist.ReduceOp)), dist.ReduceOp.SUM)
    if any(op == each for each in _IDEMPOTENT):
        return
    for placement, own in zip(tensor._type.placements, tensor._groups, strict=True):
        if placement == REPLICATED and own is group:
            raise RuntimeError(
                f"{name} of a ReplicatedTensor over its own group reduces twice: every rank has "
                "the whole value already. Remove this call"
            )


def _guarded(method: str, own: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _asked.name or _torch.is_typed():
            _check(self, method, args, kwargs)
        return own(self, *args, **kwargs)

    # pybind11 tells by this name that a subclass has called its base, and does not call it back.
    guarded.__code__ = guarded.__code__.replace(co_name=method)
    _torch.skip_when_called(guarded.__code__)
    return functools.wraps(own)(guarded)


def _guard(kind: Any, /, **unused: Any) -> None:
    for name, own in list(vars(kind).items()):
        if _TRANSFERS.fullmatch(name) and callable(own):
            setattr(kind, name, _guarded(name, own))
    for each in kind.__subclasses__():
        _guard(each)


def install() -> None:
    for kind in _torch.group_classes():
        _guard(kind)
        kind.__init_subclass__ = classmethod(_guard)
