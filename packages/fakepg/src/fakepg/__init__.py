"""A torch.distributed backend that runs a job of any size on one machine.

Importing this package registers the backend `fakepg`, and changes nothing else in torch.
"""

import importlib
from typing import TYPE_CHECKING

from fakepg._backend.registration import register as _register
from fakepg._compat import versions as _versions

if TYPE_CHECKING:
    from fakepg._backend.listeners import record
    from fakepg._backend.options import Options, forbid_collectives, options
    from fakepg._mirror.group import FakeProcessGroup
    from fakepg._mirror.init import init
    from fakepg._mirror.store import FakeStore
    from fakepg._model.errors import (
        DeadlockError,
        DesertionError,
        MismatchError,
        RankState,
        WorldError,
    )
    from fakepg._model.file import RecordingError
    from fakepg._model.op import Frame, Group, Op
    from fakepg._model.plan import Plan, PlanError
    from fakepg._model.rank_plan import RankPlan
    from fakepg._model.recording import Recording, load
    from fakepg._plan.planner import plan
    from fakepg._world.spawn import spawn
    from fakepg._world.spec import Fault

    __version__: str

__all__ = [
    "DeadlockError",
    "DesertionError",
    "FakeProcessGroup",
    "FakeStore",
    "Fault",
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
    "WorldError",
    "forbid_collectives",
    "init",
    "load",
    "options",
    "plan",
    "record",
    "spawn",
]

# Each is imported on first use, so that `import fakepg` costs next to nothing.
_HOMES = {
    "_backend.listeners": ("record",),
    "_backend.options": ("Options", "forbid_collectives", "options"),
    "_mirror.group": ("FakeProcessGroup",),
    "_mirror.init": ("init",),
    "_mirror.store": ("FakeStore",),
    "_model.errors": (
        "DeadlockError",
        "DesertionError",
        "MismatchError",
        "RankState",
        "WorldError",
    ),
    "_model.file": ("RecordingError",),
    "_model.op": ("Frame", "Group", "Op"),
    "_model.plan": ("Plan", "PlanError"),
    "_model.rank_plan": ("RankPlan",),
    "_model.recording": ("Recording", "load"),
    "_plan.planner": ("plan",),
    "_world.spawn": ("spawn",),
    "_world.spec": ("Fault",),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "__version__":
            return _versions.of_fakepg()
        for home, names in _HOMES.items():
            if name in names:
                with _versions.noted_on_errors():
                    globals()[name] = getattr(importlib.import_module(f"fakepg.{home}"), name)
                return globals()[name]
        raise AttributeError(f"module 'fakepg' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


_register()
