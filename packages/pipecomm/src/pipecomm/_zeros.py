"""Runs a module on zeros, for the shapes of its results, if its control flow needs values.

A second run, on noise, shows whether anything but those shapes has reached the trace.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from pipecomm import _torch

_PRODUCTS = re.compile(r"aten::(.*mm|convolution|.*attention.*)(\..*)?")


class _NoProducts(_torch.DispatchMode):
    """A product of zeros is not computed, so a weight of any size takes no memory and no time."""

    def __init__(self, mark: Callable[[torch.Tensor], None], made_up: Callable[[Any], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._mark, self._made_up = mark, made_up

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = self._run(func, args, kwargs)
        if not func.is_view:  # It may be a view of a constant of the model.
            _torch.pytree.tree_map_only(torch.Tensor, self._mark, result)
        return result

    def _run(self, func: Any, args: Any, kwargs: Any) -> Any:
        if "c10d" in func.namespace:
            raise ValueError("it makes a collective call, and split makes none")
        if not _PRODUCTS.fullmatch(func.name()):
            return func(*args, **(kwargs or {}))
        each = _torch.pytree.tree_map_only
        args, kwargs = each(torch.Tensor, lambda t: t.to("meta"), (args, kwargs or {}))
        results = func(*args, **kwargs)
        return each(
            torch.Tensor, lambda t: self._made_up(torch.zeros_like(t, device="cpu")), results
        )


def _shape(tensor: torch.Tensor) -> torch.Size:
    return torch.Size(map(_torch.example_size, tensor.shape))


def _zeros(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.zeros(_shape(value), dtype=value.dtype, device="cpu")
    return _torch.example_size(value) if isinstance(value, torch.SymInt) else value


@contextlib.contextmanager
def in_place_of(
    module: nn.Module, given: Any, mark: Callable[[torch.Tensor], None], is_noisy: bool
) -> Iterator[Any]:
    """Gives the arguments as zeros. Inside the block, the module's state is zeros too.

    `mark` gets each tensor that is made there, since none has a true value. With `is_noisy`, the
    floating-point arguments and products are random, and such state is ones.
    """
    noise = torch.Generator().manual_seed(0)  # Every rank must come to the same result.

    def made_up(value: Any) -> Any:
        if is_noisy and isinstance(value, torch.Tensor) and value.is_floating_point():
            value.copy_(torch.randn(value.shape, generator=noise, device="cpu"))
        return value

    def constant(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        value = int(is_noisy and like.is_floating_point())
        return torch.full(shape, value, dtype=like.dtype, device="cpu")

    with _torch.without_modes(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        buffers = module.named_buffers(remove_duplicate=False)
        state = {name: constant(each, _shape(each)) for name, each in buffers}
        for name, weight in module.named_parameters(remove_duplicate=False):
            state[name] = constant(weight, ()).expand(weight.shape)
        for each in state.values():
            mark(each)
        with _torch.with_state(module, state), _NoProducts(mark, made_up):
            yield _torch.pytree.tree_map(lambda each: made_up(_zeros(each)), given)


def shaped(
    results: Sequence[torch.Tensor], tensors: Sequence[torch.Tensor], sizes: Sequence[torch.SymInt]
) -> tuple[list[torch.Tensor], tuple[int | torch.Size, ...]]:
    """Tensors like the results, and the `shapes` of their `Call`.

    A result that has an argument's shape follows that. Any other holds for the example's sizes.
    """
    given = [*map(_shape, tensors)]
    shapes = tuple(given.index(r.shape) if r.shape in given else r.shape for r in results)
    if any(not isinstance(each, int) and len(each) for each in shapes):
        every: list[Any] = [*sizes, *(size for each in tensors for size in each.shape)]
        for size in every:
            int(size)  # The trace now depends on it.
    like = [
        torch.empty(tensors[shape].shape if isinstance(shape, int) else shape, dtype=result.dtype)
        for shape, result in zip(shapes, results, strict=True)
    ]
    return like, shapes
