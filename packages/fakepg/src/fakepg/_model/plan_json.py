"""Reads a plan from a recording, where it stands as `dataclasses.asdict` gives it."""

import math
import types
import typing
from typing import Any

from fakepg._model.plan import Plan
from fakepg._model.rank_plan import KINDS


def from_json(value: Any) -> Plan:
    """Raises ValueError, TypeError or KeyError for anything that is not a whole plan."""
    plan: Plan = _read(Plan, value)
    if not plan.ranks or any(len(s.allocated) != len(KINDS) for r in plan.ranks for s in r.memory):
        raise ValueError("its plan is incomplete")
    return plan


def _read(kind: Any, value: Any) -> Any:
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _read(parts[0], value)
    if origin is tuple and isinstance(value, list):
        return tuple(_read(parts[0], item) for item in value)
    if origin is dict and isinstance(value, dict):
        return {key: _read(parts[1], item) for key, item in value.items()}
    if fields := getattr(kind, "__annotations__", None):
        named = value if isinstance(value, dict) else dict(zip(fields, value, strict=True))
        return kind(**{name: _read(each, named[name]) for name, each in fields.items()})
    is_kind = type(value) is kind or (kind is float and type(value) is int)
    if not is_kind or (kind in (int, float) and not 0 <= value < math.ldexp(1, 100)):
        raise ValueError(f"expected {getattr(kind, '__name__', kind)}, got {value!r}")
    return value
