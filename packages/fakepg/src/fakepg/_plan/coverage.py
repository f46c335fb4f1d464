"""What a planned run has been seen to do, and so what its verdict does not cover."""

import collections
from dataclasses import dataclass, field

from fakepg._model import text
from fakepg._plan.device import Step

_MOST_SHAPES = 3


@dataclass
class Coverage:
    has_evaluated: bool = False
    has_saved: bool = False
    is_cut_short: bool = False
    """Whether the script was stopped before its end."""
    shapes: dict[str, dict[tuple[int, ...], None]] = field(
        default_factory=lambda: collections.defaultdict(dict)
    )
    """Of the batches that each model was trained on."""
    without_gradient: dict[int, tuple[str, int]] = field(default_factory=dict)
    """The name and the bytes of each trainable parameter that has never had one."""
    others: dict[str, None] = field(default_factory=dict)

    def add(self, caveat: str) -> None:
        self.others[caveat] = None

    def unused_parameters(self) -> str:
        names = [name for name, _ in self.without_gradient.values()]
        count = text.counted(len(names), "trainable parameter")
        return f"{count} got no gradient: {text.names(names, 4)}"

    def caveats(self, steps: list[Step], fits: bool) -> list[str]:
        """`steps` are those that have ended."""
        found = []
        missed = ["evaluation"] * (not self.has_evaluated) + ["saving"] * (not self.has_saved)
        if self.is_cut_short:
            what = f"never reached {' or '.join(missed)}" if missed else "never reached the rest"
            found.append(
                f"The run stopped after {text.counted(len(steps), 'step')}, and {what}. Whatever "
                "comes later may need more memory: raise --steps, or evaluate and save sooner."
            )
        for shapes in self.shapes.values():
            if len(shapes) > 1:
                sizes = ["x".join(map(str, each)) for each in shapes]
                found.append(
                    f"Batch shapes vary ({text.names(sizes, _MOST_SHAPES)}), and a larger one may "
                    "come later. Plan with every batch padded to the longest."
                )
        if self.without_gradient:
            found.append(f"{self.unused_parameters()}. They have no optimizer state either.")
        if len(steps) > 2:
            growth = min(
                b.allocated - a.allocated for a, b in zip(steps[-3:-1], steps[-2:], strict=True)
            )
            if growth > 2**20:
                found.append(
                    f"Memory grows by {text.size(growth)} a step, so it will run out later."
                )
            if abs(steps[-1].flops - steps[-2].flops) > 0.05 * steps[-1].flops:
                found.append("The steps differ in their work. Times are those of the last.")
        if fits and len(steps) > 1 and (retries := steps[-1].retries - steps[-2].retries):
            found.append(
                f"The allocator runs out and empties its cache {text.counted(retries, 'time')} a "
                "step, which can be far slower than planned."
            )
        return [*found, *self.others]
