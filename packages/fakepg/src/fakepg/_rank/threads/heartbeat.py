"""Tells from a thread's code that it can wake no other thread.

Only a call can wake one. So every name in the code must stand for plain data, for a function that
is known to be harmless, or for a function of which the same holds.
"""

import builtins
import dis
import inspect
import json
import logging
import os
import random
import re
import socket
import sys
import threading
import time
from collections.abc import Mapping
from datetime import datetime
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

import torch.distributed as dist

from fakepg._backend import sites
from fakepg._compat import c10d, threads

_DATA = (type(None), bool, int, float, str, bytes, range, dist.Store)
_FUNCTIONS = (
    *(time.sleep, time.time, time.monotonic, time.perf_counter, time.time_ns, time.strftime),
    *(print, str, repr, int, float, round, len, range, min, max, format, os.getpid, os.getenv),
    *(logging.debug, logging.info, logging.warning, dist.get_rank, dist.get_world_size),
    *(dist.is_initialized, c10d.default_store, vars(datetime)["now"], json.dumps),
    *(random.random, random.uniform, socket.gethostname),
)
_METHODS: list[tuple[type, tuple[str, ...]]] = [
    (dist.Store, ("set", "add", "append", "compare_set", "check", "delete_key")),
    (dist.ProcessGroup, ("get_group_store", "rank", "size")),
    (threading.Event, ("wait", "is_set")),
    (logging.Logger, ("debug", "info", "warning", "error")),
]
_OF_RESULTS = ("encode", "format", "isoformat", "strip", "add", "set")
"""Methods that may be called on what another call returns. That can only be data or a store."""
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
_NAMES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST", "STORE_FAST_LOAD_FAST")
_UNKNOWN_EFFECTS = ("IMPORT_NAME", "MAKE_FUNCTION", "LOAD_SUPER_ATTR")
_UNBOUND = object()


class Reading:
    def __init__(self) -> None:
        self.uses_store = False
        self._read: set[CodeType] = set()

    def is_harmless(self, thread: threading.Thread, frame: FrameType) -> bool:
        own = [each for each in threads.outward(frame) if each.f_globals is not vars(threading)]
        own = [each for each in own if threads.place(each)[0].partition(".")[0] != "fakepg"]
        if not own:  # It has yet to reach its own code, or that is a function in C.
            is_standard = type(thread).run in (threading.Thread.run, threading.Timer.run)
            return is_standard and all(map(self._is_harmless, threads.target_of(thread)))
        entry = own[-1]
        return self._code(entry.f_code, entry.f_globals, entry.f_locals, _loop_start(entry))

    def _code(
        self, code: CodeType, module: Mapping[str, Any], own: Mapping[str, Any], start: int = 0
    ) -> bool:
        if code in self._read:
            return False  # Its variables may stand for other things this time.
        self._read.add(code)
        path: list[Any] = []  # A name's value, and then the attributes that are taken of it.
        for step in dis.get_instructions(code):
            if step.offset < start or step.opname in ("COPY", "DUP_TOP", "EXTENDED_ARG"):
                continue
            if step.opname in _ATTRIBUTES:
                path = [*(path or [_UNBOUND]), step.argval]
                continue
            if step.opname == "STORE_ATTR":
                path = []
            if step.opname in _UNKNOWN_EFFECTS or (path and not self._path(*path)):
                return False
            path = []
            if step.opname.startswith(_NAMES):
                is_global = step.opname == "LOAD_GLOBAL"
                names = {**vars(builtins), **module} if is_global else own
                *others, last = step.argval if isinstance(step.argval, tuple) else [step.argval]
                if not all(self._path(names.get(name, _UNBOUND)) for name in others):
                    return False
                path = [names.get(last, _UNBOUND)]
        self._read.discard(code)
        return True

    def _path(self, value: Any, *attributes: str) -> bool:
        for index, name in enumerate(attributes):
            is_last = index == len(attributes) - 1
            if value is _UNBOUND:  # It can only come from something harmless.
                self.uses_store |= name in ("add", "set")
                return is_last and name in _OF_RESULTS
            for kind, methods in _METHODS:
                if isinstance(value, kind):
                    self.uses_store |= kind is dist.Store
                    return is_last and name in methods
            if type(value) in _DATA:
                return True
            look_up: Any = getattr if value is dist.group else inspect.getattr_static
            found = look_up(value, name, object())
            is_method = isinstance(found, FunctionType) and hasattr(type(value), name)
            value = MethodType(found, value) if is_method else found
        return self._is_harmless(value)

    def _is_harmless(self, value: Any) -> bool:
        if value is _UNBOUND or isinstance(value, _DATA) or value is sys.stderr:
            return True
        if any(value is each for each in _FUNCTIONS):
            return True
        if isinstance(value, type):
            return issubclass(value, BaseException)
        if type(value) in (tuple, list):
            return all(type(each) in _DATA for each in value)
        function = value.__func__ if isinstance(value, MethodType) else value
        if not isinstance(function, FunctionType):
            return False
        code = function.__code__
        if sites.owner(code.co_filename) != "user":
            return False
        known = dict(inspect.getclosurevars(function).nonlocals)
        if function is not value:
            known[code.co_varnames[0]] = value.__self__
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        return all(map(self._is_harmless, defaults)) and self._code(
            code, function.__globals__, known
        )


def _loop_start(frame: FrameType) -> int:
    """The offset of a `while` loop that the frame is in or past. What is before it cannot run."""
    steps = list(dis.get_instructions(frame.f_code))
    jumps = (each for each in steps if each.opcode in (*dis.hasjrel, *dis.hasjabs))
    start: int = min((each.argval for each in jumps if each.argval < each.offset), default=0)
    # An iterator or a context manager from before the loop would run again.
    is_held = any(
        each.offset <= start and re.search("GET_ITER|WITH|LOAD_SPECIAL", each.opname)
        for each in steps
    )
    return 0 if is_held or start > frame.f_lasti else start
