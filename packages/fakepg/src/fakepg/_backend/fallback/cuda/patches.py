"""Every patch that CUDA emulation makes to torch, with its reason."""

import collections
import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any

import torch

from fakepg._backend.fallback.cuda import attention, flex, gpu
from fakepg._backend.fallback.cuda.mode import CPU, is_asked_by_torch, is_cuda, on_cpu
from fakepg._compat import internals
from fakepg._compat.flex import MODULE, replacement
from fakepg._compat.patching import Patch, Replace, by, giving

NOTHING = giving(lambda: None)


def _to_the_script(answer: Callable[[], Any], *to_torch: Any) -> Replace:
    """torch's own code gets `to_torch`, or without that the real function."""

    def replace(real: Any) -> Any:
        def asked(*args: object, **kwargs: object) -> Any:
            if not is_asked_by_torch(1):
                return answer()
            return to_torch[0] if to_torch else real(*args, **kwargs)

        return asked

    return replace


def _changing(**changes: Callable[[Any], Any]) -> Replace:
    """Change some of a function's arguments, where they are given."""

    def replace(function: Any) -> Any:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def changed(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            for name in changes.keys() & bound.arguments.keys():
                bound.arguments[name] = changes[name](bound.arguments[name])
            return function(*bound.args, **bound.kwargs)

        return changed

    return replace


def _cpu_type(device: Any) -> Any:
    return "cpu" if is_cuda(device) else device


def _none(_: object) -> None:
    return None


def _count() -> int:
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _set_device(device: Any) -> None:
    index = device if type(device) is int else torch.device(device).index or 0
    if index >= _count():
        raise RuntimeError(f"invalid device ordinal {index}: a node has {_count()} GPUs here")
    gpu.present.index = index


class _Device(contextlib.nullcontext[None]):
    def __init__(self, device: object) -> None:
        super().__init__()


def _generator(real: Any) -> type:
    class Kind(type):
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __call__(cls, device: Any = "cpu") -> Any:
            return real(on_cpu(device))

    return Kind("Generator", (), {})


def _memory(which: str, peak: bool) -> Replace:
    return giving(lambda: gpu.present.memory(which, peak))


def _memory_stats() -> dict[str, int]:
    stats: dict[str, int] = collections.defaultdict(int)
    for name, which in (("allocated",) * 2, ("active", "allocated"), ("reserved",) * 2):
        for moment in ("current", "peak"):
            stats[f"{name}_bytes.all.{moment}"] = gpu.present.memory(which, moment == "peak")
    return stats


def _free_and_total() -> tuple[int, int]:
    total = gpu.present.capacity()
    return max(total - gpu.present.memory("reserved", False), 0), total


def _autocast(real: Any) -> Any:
    @functools.wraps(real)  # dynamo reads its signature.
    def init(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        if device_type == "cuda":
            device_type, dtype = "cpu", dtype or torch.get_autocast_dtype("cuda")
        real(self, device_type, dtype, *args, **kwargs)

    return init


def _grad_scaler(real: Any) -> Any:
    return lambda self, device="cuda", *args, **kwargs: real(
        self, _cpu_type(device), *args, **kwargs
    )


def _load(real: Any) -> Any:
    def restore(storage: Any, location: str) -> Any:
        return storage if is_cuda(location) else real(storage, location)

    return restore


def _lazy_call(real: Any) -> Any:
    return lambda work, **kwargs: real(work, **kwargs) if is_asked_by_torch(1) else work()


def _copying(real: Any) -> Any:
    return lambda *args, **kwargs: real(*args, **{**kwargs, "copy": True})


def _no_graphs(*args: object, **kwargs: object) -> None:
    raise NotImplementedError(
        "CUDA graphs need a GPU, and fakepg runs cuda on the CPU here. Turn them off for this run"
    )


_RANDOM = "torch.cuda torch.cuda.random"
_BOTH = "torch.cuda torch.accelerator"
_MEMORY = f"{_BOTH} torch.cuda.memory"
_C10D = "torch.distributed torch.distributed.distributed_c10d"
_FOOLED = "Scripts check for a GPU. torch itself must not believe in it"
_STREAMS = "Streams and events need a driver"
_SEEDS = "Every tensor is on the CPU, so the CPU's generator is the device's"
_QUERY = "Scripts log memory"
_NO_DRIVER = "There is no driver to call"

PATCHES = [
    Patch(_BOTH, "is_available is_initialized", _to_the_script(lambda: True, False), _FOOLED),
    Patch(_BOTH, "device_count", _to_the_script(_count, 0), _FOOLED),
    Patch(
        _BOTH, "current_accelerator", _to_the_script(lambda: torch.device("cuda"), None), _FOOLED
    ),
    Patch("torch.distributed", "is_nccl_available", _to_the_script(lambda: True, False), _FOOLED),
    Patch("torch.cuda", "is_bf16_supported is_tf32_supported", giving(lambda: True), _NO_DRIVER),
    Patch(_BOTH, "set_device set_device_index set_device_idx", by(_set_device), _NO_DRIVER),
    Patch(
        _BOTH,
        "current_device current_device_index current_device_idx",
        giving(lambda: gpu.present.index),
        _NO_DRIVER,
    ),
    Patch(_BOTH, "device device_index device_of", by(_Device), _NO_DRIVER),
    Patch("torch.cuda", "get_device_name", giving(lambda: gpu.present.name), _NO_DRIVER),
    Patch(
        "torch.cuda",
        "get_device_properties",
        _to_the_script(lambda: gpu.present.properties()),
        _NO_DRIVER,
    ),
    Patch("torch.cuda", "get_device_capability", _to_the_script(lambda: (9, 0)), _NO_DRIVER),
    Patch(_BOTH, "init ipc_collect set_per_process_memory_fraction", NOTHING, _NO_DRIVER),
    Patch(_BOTH, "synchronize", NOTHING, _NO_DRIVER),
    Patch("torch.cuda", "is_current_stream_capturing", giving(lambda: False), _NO_DRIVER),
    Patch(
        "torch.cuda",
        "graph graph_pool_handle make_graphed_callables",
        by(_no_graphs),
        "torch's own error does not say what is wrong",
    ),
    Patch("torch.cuda:CUDAGraph", "__new__", by(_no_graphs), "The same"),
    Patch("torch.cuda.nvtx", "range_push range_pop mark", NOTHING, _NO_DRIVER),
    Patch("torch.cuda.profiler", "start stop", NOTHING, _NO_DRIVER),
    Patch("torch.cuda torch.cuda.streams", "Stream", by(gpu.Stream), _STREAMS),
    Patch("torch.cuda torch.cuda.streams", "Event", by(gpu.Event), _STREAMS),
    Patch("torch.cuda", "stream", giving(contextlib.nullcontext), _STREAMS),
    Patch(_BOTH, "current_stream", giving(gpu.Stream), _STREAMS),
    Patch("torch.cuda", "default_stream", giving(gpu.Stream), _STREAMS),
    Patch(_BOTH, "set_stream", NOTHING, _STREAMS),
    Patch("torch:Tensor", "record_stream", NOTHING, _STREAMS),
    Patch(
        _RANDOM,
        "manual_seed manual_seed_all",
        by(lambda seed: torch.default_generator.manual_seed(int(seed))),
        _SEEDS,
    ),
    Patch(_RANDOM, "seed seed_all", giving(torch.default_generator.seed), _SEEDS),
    Patch(_RANDOM, "initial_seed", giving(torch.initial_seed), _SEEDS),
    Patch(_RANDOM, "get_rng_state", giving(torch.get_rng_state), _SEEDS),
    Patch(
        _RANDOM,
        "get_rng_state_all",
        giving(lambda: [torch.get_rng_state()] * _count()),
        _SEEDS,
    ),
    Patch(
        _RANDOM,
        "set_rng_state",
        by(lambda new_state, device=None: torch.set_rng_state(new_state)),
        _SEEDS,
    ),
    Patch(
        _RANDOM,
        "set_rng_state_all",
        by(lambda new_states: torch.set_rng_state(new_states[0])),
        _SEEDS,
    ),
    Patch(
        "torch.cuda", "default_generators", lambda _: (torch.default_generator,) * _count(), _SEEDS
    ),
    Patch(*internals.CUDA_START, _to_the_script(lambda: None), _NO_DRIVER),
    Patch(*internals.CUDA_LATER, _lazy_call, "It would wait for CUDA to start"),
    Patch(
        "torch.cuda",
        "FloatTensor DoubleTensor HalfTensor BFloat16Tensor LongTensor IntTensor ShortTensor "
        "CharTensor ByteTensor BoolTensor",
        lambda real: getattr(torch, real.__name__),
        "A function mode does not see these constructors",
    ),
    Patch("torch", "Generator", _generator, "A function mode does not see this constructor"),
    Patch(_MEMORY, "memory_allocated", _memory("allocated", False), _QUERY),
    Patch(_MEMORY, "max_memory_allocated", _memory("allocated", True), _QUERY),
    Patch(_MEMORY, "memory_reserved", _memory("reserved", False), _QUERY),
    Patch(_MEMORY, "max_memory_reserved", _memory("reserved", True), _QUERY),
    Patch(_MEMORY, "memory_stats", giving(_memory_stats), _QUERY),
    Patch(_MEMORY, "memory_summary", giving(lambda: str(dict(_memory_stats()))), _QUERY),
    Patch(_MEMORY, "mem_get_info get_memory_info", giving(_free_and_total), _QUERY),
    Patch(
        _MEMORY,
        "reset_peak_memory_stats reset_max_memory_allocated",
        giving(lambda: gpu.present.reset_peaks()),
        _QUERY,
    ),
    Patch(_MEMORY, "reset_accumulated_memory_stats", NOTHING, _QUERY),
    Patch(_MEMORY, "empty_cache", NOTHING, _QUERY),
    Patch("torch:autocast", "__init__", _autocast, "Autocast for cuda leaves CPU tensors alone"),
    Patch("torch.amp:GradScaler", "__init__", _grad_scaler, "It turns itself off without a GPU"),
    Patch(
        "torch.amp",
        "custom_fwd custom_bwd",
        _changing(device_type=_cpu_type),
        "They follow autocast",
    ),
    Patch(
        _C10D,
        "init_process_group new_group",
        _changing(device_id=_none),
        "It must be an accelerator",
    ),
    Patch(
        *internals.DEFAULT_TIMEOUT,
        giving(lambda: torch.distributed.default_pg_timeout),
        "It warns that NCCL is not compiled in",
    ),
    Patch(_C10D, "barrier", _changing(device_ids=_none), "They must be accelerators"),
    Patch(
        "torch.distributed.device_mesh:DeviceMesh",
        "__init__",
        _changing(device_type=_cpu_type),
        "DTensor and FSDP put tensors on the mesh's device",
    ),
    Patch(
        "torch.nn.parallel:DistributedDataParallel",
        "__init__",
        _changing(device_ids=_none, output_device=_none),
        "It refuses these for a module on the CPU",
    ),
    Patch(
        "torch.utils.data:DataLoader",
        "__init__",
        _changing(pin_memory=lambda _: False),
        "There is no pinned memory",
    ),
    Patch(
        internals.DEVICE_CONTEXT,
        "__init__",
        _changing(device=on_cpu),
        "A default device is added below the function mode",
    ),
    Patch(
        "torch.serialization",
        "default_restore_location",
        _load,
        "Checkpoints and map_location name a GPU",
    ),
    Patch(
        "torch.nn.functional",
        "scaled_dot_product_attention",
        attention.with_any_kernel,
        "A script may allow only kernels that the CPU lacks",
    ),
    Patch(
        "torch.distributed.fsdp:FullyShardedDataParallel",
        "__init__",
        lambda real: lambda *args, **kwargs: real(*args, **{**kwargs, "device_id": CPU}),
        "It refuses the CPU unless it is told to use it",
    ),
    Patch(*internals.FSDP_MOVE, _copying, "FSDP frees the original of what it takes to the host"),
    Patch(
        MODULE,
        "flex_attention",
        by(replacement(flex.from_all_scores)),
        "On the CPU it has no backward",
    ),
    Patch("torch", "compile", flex.uncompiled, "It would tune kernels for a GPU"),
]
