"""What would generate code for a GPU: `torch.compile`, Triton and CUDA extensions."""

import functools
import inspect
import os
from typing import Any

from fakepg._compat import internals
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


def set_variables() -> None:
    os.environ["TRITON_INTERPRET"] = "1"
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # transformers would download CUDA binaries.


def patches() -> list[Patch]:
    held = "dynamo keeps the class that it saw on import"
    return [
        Patch(*internals.INDUCTOR, by(internals.compile_without_codegen), "It generates GPU code"),
        Patch(internals.DYNAMO_DEVICE, "Stream", by(Stream), held, is_lazy=True),
        Patch(internals.DYNAMO_DEVICE, "Event", by(Event), held, is_lazy=True),
        Patch(*internals.BUILD_EXTENSION, _without_cuda, "It would take minutes", is_lazy=True),
    ]
