"""Finds an average of the weights that its dtype cannot move."""

import torch

from fakepg._check.rank.entries import COMPUTED, GRADIENT, Kernel, Window
from fakepg._check.trace import StuckAverage
from fakepg._model.op import dtype_name


def stuck_in(window: Window) -> StuckAverage | None:
    """A decay of 0.999 in bfloat16 gives every number back as it was."""
    shapes = {each.shape for each in window.views().values() if each.shape.numel() > 1}
    trained = {view.memory for view, _ in window.pieces.values()}
    for entry in window.tape.entries[window.start : window.end]:
        if not isinstance(entry, Kernel) or entry.is_followed or entry.is_autograds:
            continue
        if (decay := _decay_of(entry)) is None:
            continue
        kept, result = entry.operands[0], entry.outputs[0]
        is_weight = kept.view.memory.is_weight or kept.view.memory in trained
        is_average = not (is_weight or kept.flags & (COMPUTED | GRADIENT))
        is_lost = result.has_derivative and 0 < 1 - decay < torch.finfo(result.dtype).eps / 4
        if is_average and is_lost and result.shape in shapes and result.dtype.itemsize == 2:
            return StuckAverage(entry.site.stack, dtype_name(result.dtype), decay)
    return None


def _decay_of(kernel: Kernel) -> float | None:
    if kernel.name == "lerp" and isinstance(weight := kernel.args[-1], float):
        return 1 - weight
    return kernel.factor if kernel.name == "mul" else None
