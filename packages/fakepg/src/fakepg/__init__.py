"""A torch.distributed backend that runs a job of any size on one machine.

Importing this package registers the backend `fakepg`, and changes nothing else in torch.
"""

import importlib
from typing import TYPE_CHECKING

import torch as _torch  # noqa: F401  Under `fakepg exec`, this imports the modules below.

from fakepg._backend.registration import register as _register
from fakepg._compat import versions as _versions

if TYPE_CHECKING:
    from fakepg._backend.listeners import record
    from fakepg._backend.options import Options, forbid_collectives, options
    from fakepg._mirror.group import FakeProcessGroup
    from fakepg._mirror.init import init
    from fakepg._mirror.store import FakeStore
    from fakepg._model import (
        Check,
        DeadlockError,
        DesertionError,
        Drill,
        Fault,
        Finding,
        MismatchError,
        RankState,
        StreamRaceError,
        WorldError,
    )
    from fakepg._model.file import RecordingError
    from fakepg._model.op import Frame, Group, Op
    from fakepg._model.plan import Plan, PlanError
    from fakepg._model.rank_plan import RankPlan
    from fakepg._model.recording import Recording, load
    from fakepg._plan.planner import plan
    from fakepg._world.checker import check
    from fakepg._world.spawn import spawn

    __version__: str

__all__ = [
    "Check",
    "DeadlockError",
    "DesertionError",
    "Drill",
    "FakeProcessGroup",
    "FakeStore",
    "Fault",
    "Finding",
    "Frame",
    "Group",
    "MismatchError",
    "Op",
    "Options",
    "Plan",
    "PlanError",
    "RankPlan",
    "RankState",
    "Recording",
    "RecordingError",
    "StreamRaceError",
    "WorldError",
    "check",
    "forbid_collectives",
    "init",
    "load",
    "options",
    "plan",
    "record",
    "spawn",
]

# A name comes from the first of these that has it, on first use, so `import fakepg` is quick.
_MODULES = (
    *("_model", "_model.file", "_model.recording", "_backend.options", "_backend.listeners"),
    *("_mirror.store", "_mirror.init", "_mirror.group", "_world.spawn", "_plan.planner"),
    "_world.checker",
)

if not TYPE_CHECKING:

    @_versions.noted_on_errors()
    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _versions.of_fakepg()
        for module in _MODULES if name in __all__ else ():
            if callable(value := getattr(importlib.import_module(f"fakepg.{module}"), name, None)):
                return globals().setdefault(name, value)
        raise AttributeError(f"module 'fakepg' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


_register()
