"""A rank's answer to the question whether any of its threads may yet get it moving."""

import signal
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from types import FrameType

from fakepg._backend import sites
from fakepg._compat import cpython, linux, threads
from fakepg._rank.threads.heartbeat import Reading

_OWN_NATIVE_THREADS = ("fakepg", "pt_autograd")


@dataclass
class Judgement:
    """A thread that is in none of these sleeps until another thread or rank wakes it."""

    may_act: list[str] = field(default_factory=list)
    """Each as the subject of a sentence."""
    harmless: set[int] = field(default_factory=set)
    """Threads that wake by themselves, and can wake no other."""
    writes_to_store: bool = False
    """Whether one of those does, which could end a wait for a key."""
    test: str | None = None
    awaits_test: bool = False
    """See `_compat.threads.test_of`."""


def judge(
    states: Mapping[int, str],
    known: Mapping[int, threading.Thread],
    waiting: Collection[int],
    has_futures: bool,
) -> Judgement:
    """Threads go by the kernel's numbers. Those in `waiting` wait for other ranks or the store."""
    frames, found = cpython.frames_by_thread(), Judgement()
    main = frames[threading.main_thread().ident]
    found.test, found.awaits_test = threads.test_of(main)
    joined = {threads.joined(frame) for frame in frames.values()}
    # A native thread that is in Python code, as in a future's callback, has frames and no number.
    idents = {threading.get_ident(), *(thread.ident for thread in known.values())}
    borrowed = [frame for ident, frame in frames.items() if ident not in idents]
    is_borrowed = not all(map(threads.waits_without_timeout, borrowed))
    for number, state in states.items():
        thread = known.get(number)
        frame = frames.get(thread.ident) if thread else None
        is_parked = state in ("parked", "waiting") or (state == "asleep" and number in waiting)
        # A heartbeat is one also while it waits for the store's reply.
        is_helper = (
            frame is not main and thread not in joined and (number in waiting or not is_parked)
        )
        if thread and frame and is_helper and _is_harmless(thread, frame, found):
            found.harmless.add(number)
        elif is_parked:
            continue
        elif thread is None or frame is None:
            # CUDA and allocators keep such threads. One may serve a wait, but makes no call.
            name = linux.thread_name(number)
            is_own = state == "asleep" and name.startswith(_OWN_NATIVE_THREADS)
            if is_borrowed or not (is_own or waiting or has_futures or found.awaits_test):
                found.may_act.append(f"the native thread {name!r}")
        elif _is_parked(state, frame) or (frame is main and found.awaits_test):
            continue
        else:
            where = "".join(f" at {each}" for each in sites.stack_of(frame)[:1])
            kind = "timer" if isinstance(thread, threading.Timer) else "thread"
            found.may_act.append(
                f"the main thread{where}" if frame is main else f"the {kind} {thread.name!r}{where}"
            )
    if signal.getitimer(signal.ITIMER_REAL)[0]:
        found.may_act.append("a pending alarm")
    return found


def _is_parked(state: str, frame: FrameType) -> bool:
    is_untimed = state == "asleep" and threads.waits_without_timeout(frame)
    return is_untimed or threads.is_idle_server(frame)


def _is_harmless(thread: threading.Thread, frame: FrameType, found: Judgement) -> bool:
    if threads.is_monitor(frame):
        return True
    is_harmless = (reading := Reading()).is_harmless(thread, frame)
    found.writes_to_store |= is_harmless and reading.uses_store
    return is_harmless
