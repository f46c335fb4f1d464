"""A template imports this, so that its ranks share the virtual GPU's kernels."""

import torch

from fakepg._compat import driver, internals
from fakepg._device import operators, switch

__all__ = ["switch"]

if not internals.has_gpu():  # A real one keeps its own, unless a job asks otherwise.
    operators.install()
    if not torch.accelerator.is_available():
        driver.start_autograd()
