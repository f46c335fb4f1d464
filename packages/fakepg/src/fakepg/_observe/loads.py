"""What a load has taken from a checkpoint, and what it has dropped."""

from collections.abc import Mapping, Sequence
from typing import Any

from fakepg._observe.events import Load


def of_module(given: Mapping[str, Any], missing: Sequence[str], unexpected: Sequence[str]) -> Load:
    # A key that differs from a missing one only in its prefix, such as "module.", is for it.
    ends = {key.split(".", n)[-1] for key in missing for n in range(key.count("."))}
    dropped = [
        key
        for key in unexpected
        if key in ends or any(key.split(".", n + 1)[-1] in missing for n in range(key.count(".")))
    ]
    taken = frozenset(given.keys() - {*unexpected})
    dropped = dropped if len(dropped) > len(taken) else []  # A few may match by chance.
    return Load(kind="module", dropped=(*dropped,), taken=taken, lacking=(*missing,))


def of_checkpoint(planner: Any) -> Load:
    """A distributed checkpoint fills only the keys that it is given."""
    held = planner.metadata
    taken, paths = frozenset(planner.state_dict), held.planner_data or {}
    left = (key for key in held.state_dict_metadata if key not in taken and key in paths)
    dropped = tuple(key for key in left if _has_place(planner.original_state_dict, paths[key]))
    name = getattr(held.storage_meta, "save_id", None)
    return Load(kind="checkpoint", dropped=dropped, taken=taken, checkpoint=name)


def _has_place(state: Any, path: tuple[Any, ...]) -> bool:
    """Whether a load asked for the part of a checkpoint that has this entry, and gave it no room.

    To leave out a whole part, or some of a model's weights, is a choice.
    """
    for depth, name in enumerate(path):
        if not isinstance(state, dict):
            return depth > 0 and not state
        if (key := next((each for each in state if str(each) == str(name)), None)) is None:
            return depth > 0 and (not state or "state" in path[1:depth])
        state = state[key]
    return False
