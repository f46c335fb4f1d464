"""When each action runs, if transfers take no time."""

from collections.abc import Mapping

from pipecomm._actions import BACKWARD, FORWARD, INPUT, WEIGHT, Action, deadlock
from pipecomm._work import Work

# What must have run before on the same stage.
_AFTER = {BACKWARD: FORWARD, INPUT: FORWARD, WEIGHT: INPUT}


def ends(work: Work, costs: Mapping[str, float]) -> dict[Action, float]:
    """The time at which each action ends."""
    ended: dict[Action, float] = {}
    waiting: dict[Action, int] = {}
    positions, clocks = [0] * len(work.actions), [0.0] * len(work.actions)
    ready, source_of = list(range(len(work.actions))), work.sources.get
    stuck: dict[int, tuple[Action, Action]] = {}
    while ready:
        rank = ready.pop()
        actions, position, clock = work.actions[rank], positions[rank], clocks[rank]
        stuck.pop(rank, None)
        while position < len(actions):
            kind, stage, microbatch = action = actions[position]
            if kind != FORWARD and (_AFTER[kind], stage, microbatch) not in ended:
                stuck[rank] = (action, Action(_AFTER[kind], stage, microbatch))
                break
            if (source := source_of(action)) is not None:
                if (arrives := ended.get(source)) is None:
                    waiting[source], stuck[rank] = rank, (action, source)
                    break
                clock = max(clock, arrives)
            ended[action] = clock = clock + costs[kind]
            position += 1
            if action in waiting:
                ready.append(waiting.pop(action))
        positions[rank], clocks[rank] = position, clock
    if stuck:
        waits = {
            rank: (work.owners[needed.stage], f"at {action}, which needs {needed}")
            for rank, (action, needed) in stuck.items()
        }
        raise deadlock(
            waits, "Move one of the actions that are needed ahead of the wait on its rank."
        )
    return ended


def peak_activations(actions: list[Action], trains: bool) -> int:
    """The most forward passes whose backward pass, weights included, has not run."""
    live = peak = 0
    for kind, _, _ in actions:
        if kind == FORWARD:
            live += 1
            peak = max(peak, live)
        elif kind != INPUT:
            live -= 1
    return peak if trains else min(peak, 1)
