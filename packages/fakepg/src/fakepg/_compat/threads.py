"""What the threads of Python and of common libraries are doing, by their private names."""

import dis
import multiprocessing
import threading
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any

Place = tuple[str, str]
"""A module and a function."""

_TORCH_TESTS = "torch.testing._internal.common_distributed"
_LIGHTNING = "strategies.launchers.subprocess_script"
_WAITS = ("threading", "selectors", "socket")

_MONITORS: set[Place] = {
    ("tqdm._monitor", "run"),
    ("rich.live", "run"),
    ("rich.progress", "run"),
    ("lightning.pytorch.callbacks.progress.rich_progress", "run"),
    ("pytorch_lightning.callbacks.progress.rich_progress", "run"),
    ("tensorboard.summary.writer.event_file_writer", "run"),
    ("tensorboardX.event_file_writer", "run"),
    ("torch.utils.data._utils.pin_memory", "_pin_memory_loop"),
    ("torch._inductor.compile_worker.timer", "check"),
    ("multiprocessing.resource_sharer", "_serve"),
    (f"lightning.fabric.{_LIGHTNING}", "run"),
    (f"lightning_fabric.{_LIGHTNING}", "run"),
    (_TORCH_TESTS, "_event_listener"),
}
"""They wake now and then, but never to end a wait that has no timeout."""


def _is_idle_loop(loop: Any) -> bool:
    has_timers = any(not timer.cancelled() for timer in loop._scheduled)
    others = [key for key in loop._selector.get_map().values() if key.fd != loop._ssock.fileno()]
    return not (loop._ready or has_timers or others)


_SERVERS: dict[Place, Callable[[Any], bool]] = {
    ("concurrent.futures.process", "wait_result_broken_or_wakeup"): (
        lambda names: not names["self"].pending_work_items
    ),
    ("multiprocessing.pool", "_handle_workers"): lambda _: True,  # It only replaces workers.
    ("multiprocessing.pool", "_handle_results"): lambda names: not names["cache"],
    ("asyncio.base_events", "_run_once"): lambda names: _is_idle_loop(names["self"]),
    ("torch._inductor.compile_worker.subproc_pool", "_read_thread"): (
        lambda names: not names["self"].pending_futures
    ),
}
"""Each tells from the function's variables that it has no work, and so waits for another thread."""
_READS = (*_WAITS, "multiprocessing.connection", "multiprocessing.queues", "queue")

_UNTIMED: dict[Place, Callable[[Any], bool]] = {
    ("threading", "wait"): lambda names: names["timeout"] is None,
    ("threading", "join"): lambda names: names["timeout"] is None,
    ("threading", "_wait_for_tstate_lock"): lambda names: names["timeout"] == -1,
    ("concurrent.futures.thread", "_worker"): lambda _: True,
    ("multiprocessing.pool", "worker"): lambda _: True,
    ("multiprocessing.pool", "_handle_tasks"): lambda _: True,
    ("torch.futures", "wait_all"): lambda _: True,
    ("torch.autograd.graph", "_engine_run_backward"): lambda _: True,
}


def place(frame: FrameType) -> Place:
    return frame.f_globals.get("__name__", ""), frame.f_code.co_name


def outward(frame: FrameType) -> list[FrameType]:
    return [each for each, _ in traceback.walk_stack(frame)]


def is_monitor(frame: FrameType) -> bool:
    is_asleep = place(frame)[0] in _WAITS or place(frame) in _MONITORS
    return is_asleep and any(place(each) in _MONITORS for each in outward(frame))


def is_idle_server(frame: FrameType) -> bool:
    """Whether the thread runs a pool or an event loop that has nothing to do."""
    for each in outward(frame):
        if has_no_work := _SERVERS.get(place(each)):
            return has_no_work(each.f_locals)
        module, function = place(each)
        if module not in _READS and function not in ("_wait_for_updates", "_recv_msg"):
            break
    return False


def waits_without_timeout(frame: FrameType) -> bool:
    """Whether a thread that is asleep in this frame can be woken only by another thread."""
    if is_untimed := _UNTIMED.get(place(frame)):
        return is_untimed(frame.f_locals)
    done = [each for each in dis.get_instructions(frame.f_code) if each.offset <= frame.f_lasti]
    if not done:  # On Python 3.10, a thread that has only just entered the frame.
        return False
    words = [
        each.argrepr if each.opname == "LOAD_SPECIAL" else each.argval
        for each in done
        if each.opname not in ("PRECALL", "PUSH_NULL")
    ]
    if done[-1].opname in ("BEFORE_WITH", "SETUP_WITH"):  # Of what is written in C: a lock.
        return True
    # A method in C that is given no argument. A lock may be shared with a child.
    methods = ("wait", "get", *["acquire", "__enter__"] * (not multiprocessing.active_children()))
    is_call = done[-1].opname.startswith(("CALL", "PRECALL")) and not done[-1].arg
    names = [word for word in words[-3:] if isinstance(word, str)]
    return is_call and bool(names) and names[-1] in methods and "os" not in names


def waits_for_work(frame: FrameType) -> bool:
    """Whether the thread is at a lock, a queue, a pipe or a socket. A sleep is none of these."""
    module, function = place(frame)
    is_in_wait = module in _READS and (module != "threading" or function == "wait")
    return is_in_wait or waits_without_timeout(frame)


def is_native(thread: threading.Thread) -> bool:
    """Whether something other than `threading` has started it."""
    return type(thread).__name__ == "_DummyThread"


def joined(frame: FrameType) -> threading.Thread | None:
    """The thread whose end this one waits for."""
    joins = (each for each in outward(frame)[:2] if place(each) == ("threading", "join"))
    return next((each.f_locals["self"] for each in joins), None)


def target_of(thread: threading.Thread) -> tuple[object, ...]:
    """The function that the standard `run` calls, and then its arguments."""
    if isinstance(thread, threading.Timer):
        return thread.function, *thread.args, *thread.kwargs.values()
    names = vars(thread)
    return names.get("_target"), *names.get("_args", ()), *names.get("_kwargs", {}).values()


def test_of(frame: FrameType) -> tuple[str | None, bool]:
    """In a worker of `MultiProcContinuousTest`: its latest test, and whether it awaits the next.

    Its parent sends the next only when every worker has finished this one.
    """
    frames = outward(frame)
    for index, each in enumerate(frames):
        if place(each) == (_TORCH_TESTS, "_worker_loop"):
            reads = index > 0 and all(place(inner)[0] in _READS for inner in frames[:index])
            return each.f_locals.get("test_id", ""), reads and place(frames[index - 1])[1] == "get"
    return None, False
