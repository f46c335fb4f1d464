"""What would generate code for a GPU: `torch.compile`, Triton and CUDA extensions."""

import functools
import importlib
import inspect
import os
from typing import Any

import torch

from fakepg._compat import cuda, internals
from fakepg._compat.patching import Patch, by
from fakepg._device.streams import Event, Stream


def _without_cuda(real: Any) -> Any:
    @functools.wraps(real)
    def compile_(*args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(real).bind(*args, **kwargs).arguments
        sources = given["sources"]
        if given.get("with_cuda") or any(str(each).endswith((".cu", ".cuh")) for each in sources):
            raise NotImplementedError(
                f"the CUDA extension {given['name']} cannot run on fakepg's virtual GPU. Choose "
                "the library's implementation in plain PyTorch for this run, such as "
                "torch.optim.AdamW "
                'or DeepSpeed\'s "torch_adam": true'
            )
        return real(*args, **kwargs)

    return compile_


class _TritonDriver:
    """What Triton's autotuner and its users ask of the driver. Every configuration is as fast."""

    def get_benchmarker(self) -> Any:
        return lambda call, quantiles=None, **_: [0.0] * len(quantiles) if quantiles else 0.0

    def get_current_target(self) -> Any:
        return importlib.import_module("triton.backends.compiler").GPUTarget("cuda", 90, 32)

    def get_current_device(self) -> int:
        return torch.cuda.current_device()

    def get_current_stream(self, gpu: int) -> int:
        return int(torch.cuda.current_stream(gpu).stream_id)

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cuda", self.get_current_device())

    def get_device_interface(self) -> Any:
        return torch.cuda


def _interpreted(real: Any) -> Any:
    """TRITON_INTERPRET=1 would give kernels another class, which dynamo cannot trace."""

    @functools.cache
    def interpreted(kernel: Any) -> Any:
        return importlib.import_module("triton.runtime.interpreter").InterpretedFunction(kernel)

    def method(kernel: Any, *args: Any, **kwargs: Any) -> Any:
        with (knobs := importlib.import_module("triton").knobs.runtime).scope():
            knobs.interpret = True
            return getattr(interpreted(kernel.fn), real.__name__)(*args, **kwargs)

    return cuda.untraced(method)


def set_variables() -> None:
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # transformers would download CUDA binaries.


def patches() -> list[Patch]:
    held = "dynamo keeps the class that it saw on import"
    return [
        Patch(*internals.INDUCTOR, by(internals.compile_without_codegen), "It generates GPU code"),
        Patch(internals.DYNAMO_DEVICE, "Stream", by(Stream), held, is_lazy=True),
        Patch(internals.DYNAMO_DEVICE, "Event", by(Event), held, is_lazy=True),
        Patch(*internals.TRITON_DRIVER, by(_TritonDriver), "It loads libcuda", is_lazy=True),
        Patch(
            "triton.runtime.jit:JITFunction",
            "run __call__",
            _interpreted,
            "It compiles",
            is_lazy=True,
        ),
        Patch(
            *cuda.REGISTER_OVERRIDE,
            cuda.without_overrides,
            "They would run in the place of the virtual GPU's kernels",
            lacked_by=((2, 11), (2, 12)),
            is_lazy=True,
        ),
        Patch(*internals.BUILD_EXTENSION, _without_cuda, "It would take minutes", is_lazy=True),
    ]
