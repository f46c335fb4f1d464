"""The function mode that turns each `cuda` device in a call into the CPU."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fakepg._compat import cpython, internals

CPU = torch.device("cpu")


def is_cuda(device: object) -> bool:
    if isinstance(device, torch.device):
        return device.type == "cuda"
    return type(device) is int or (isinstance(device, str) and device.partition(":")[0] == "cuda")


def on_cpu(device: Any) -> Any:
    return CPU if is_cuda(device) else device


def _cpu_type_name(value: Any) -> Any:
    return value.replace(".cuda.", ".") if type(value) is str else value


def is_asked_by_torch(depth: int) -> bool:
    """Whether the code that many frames above the caller is torch's own."""
    return bool(cpython.frame_at(depth + 1).f_globals.get("__name__", "").split(".")[0] == "torch")


class CudaOnCpu(TorchFunctionMode):
    def __torch_function__(
        self,
        func: Any,
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.device:
            # torch takes a bare index to be of the accelerator that it was built for.
            return func("cuda", *args) if args and type(args[0]) is int else func(*args, **kwargs)
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": on_cpu(kwargs["device"])}
        if func is torch.Tensor.cuda:
            layout = {"memory_format": kwargs["memory_format"]} if "memory_format" in kwargs else {}
            func, args, kwargs = torch.Tensor.to, (args[0], CPU), layout
        elif func is torch.Tensor.to and len(args) > 1:
            args = (args[0], on_cpu(args[1]), *args[2:])
        elif func is internals.parse_to and args:
            args = (on_cpu(args[0]), *args[1:])
        elif func is torch.Tensor.pin_memory:
            func, args, kwargs = torch.Tensor.clone, args[:1], {}
        elif func is torch.Tensor.type and (args[1:] or kwargs):
            args = tuple(map(_cpu_type_name, args))
            kwargs = {name: _cpu_type_name(value) for name, value in kwargs.items()}
        elif func is torch.Tensor.type:
            name, is_honest = func(*args), torch.compiler.is_compiling() or is_asked_by_torch(1)
            return name if is_honest or args[0].is_meta else name.replace(".", ".cuda.", 1)
        try:
            return self.call(func, args, kwargs)
        except NotImplementedError as error:
            if found := re.match(
                r"Could not run '(.+?)' with arguments from the 'CPU'", str(error)
            ):
                raise NotImplementedError(
                    f"{found[1]} has no kernel for the CPU, and fakepg runs cuda on the CPU here. "
                    "Choose an implementation in plain PyTorch, or use a GPU"
                ) from None
            raise

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """What a script takes to the host is a copy, which later steps on the GPU leave alone."""
        if (func is torch.Tensor.cpu or func is torch.Tensor.to) and len(args) < 3:
            target = args[1] if args[1:] else kwargs.get("device")
            is_to_host = func is torch.Tensor.cpu or (type(target) is str and target == "cpu")
            if is_to_host and not torch.compiler.is_compiling() and not is_asked_by_torch(2):
                return torch.Tensor.to(args[0], **{**kwargs, "device": CPU, "copy": True})
        return func(*args, **kwargs)
