"""The private names of torch outside of c10d and the dispatcher: autograd, dynamo and CUDA."""

import sys
from collections.abc import Callable
from typing import Any

import torch

STAGE_CHECKPOINT = ("torch.distributed.checkpoint._state_dict_stager:StateDictStager", "stage")
HEAVY_MODULES = ("torch._dynamo", "torch.distributed.fsdp", "torch.distributed.tensor.parallel")
"""What nearly every training script ends up importing, at a cost of seconds."""

graph_task_id: Callable[[], int] = torch._C._current_graph_task_id
"""The number of the backward pass that this thread runs, or -1."""

next_node: Callable[[], int] = torch.autograd._get_sequence_nr
"""The number that this thread's next node of autograd gets."""
restoring_to: Callable[[Any], Callable[[Any, str], Any]] = torch.serialization._get_restore_location
"""For a `map_location`, the function that moves a storage that was saved on some device."""

RUN_BACKWARD = ("torch.autograd", "_engine_run_backward")
INDUCTOR = ("torch:_TorchCompileInductorWrapper", "__call__")
DYNAMO_DEVICE = "torch._dynamo.device_interface:CudaInterface"
TRITON_DRIVER = ("triton.runtime.driver", "_create_driver")
BUILD_EXTENSION = ("torch.utils.cpp_extension", "_jit_compile")
NUMPY_ENTROPY = ("numpy.random.bit_generator", "randbits")
LAUNCH_AGENT = ("torch.distributed.launcher.api", "launch_agent")
SAVE_CHECKPOINT = ("torch.distributed.checkpoint.state_dict_saver", "_save_state_dict")
SAVE_FAILURE = "_create_global_plan"
"""The function that raises where the ranks' parts do not make up a whole checkpoint."""


def current_node() -> int:
    """The number of the node that backward runs, or -1. One that accumulates has the largest."""
    node = torch._C._current_autograd_node()
    return -1 if node is None else int(node._sequence_nr())


def renew_autograd_engine() -> None:
    """After a fork, torch rebuilds its engine at the first use, with no lock against other threads.

    This is such a use: see `get_python_engine` in torch/csrc/autograd/python_engine.cpp.
    """
    torch.autograd._is_checkpoint_valid()


def clear_dynamos_caches() -> None:
    """`init_process_group` does this, which in a fork copies every page that they refer to."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.trace_rules.clear_lru_cache()


def compile_without_codegen(inductor: Any, graph: Any, inputs: Any, **options: object) -> Any:
    """Trace and partition a graph as Inductor would, and run its operators one by one."""
    return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)


def has_gpu() -> bool:
    """Asks NVML where it can, since a process that has started CUDA cannot be forked."""
    return torch.cuda.device_count() > 0
