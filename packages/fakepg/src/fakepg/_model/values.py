"""A run's values, in a form that does not depend on how its model was split."""

from dataclasses import dataclass, field

from fakepg._model.schema import Signed

PROJECTIONS = 8

Sketch = tuple[Signed, ...]
"""Sums over a parameter's elements, so that its shards add up in any order: of the squares, of the
absolute values, of the values, and then of the values with each of `PROJECTIONS` choices of signs.
An element's signs come from a hash of the weight that it started with, and not from its place.
It is empty if a value is not finite."""

Moments = tuple[Signed, ...]
"""The first three sums of a sketch, which do not depend on the weights that a run started with."""

SQUARES, ABSOLUTE, TOTAL = range(3)
MOMENTS = 3
SKETCH_LENGTH = MOMENTS + PROJECTIONS


@dataclass(frozen=True)
class Start:
    """A parameter before the first step."""

    size: int
    weights: Sketch
    is_constant: bool


@dataclass(frozen=True)
class Step:
    loss: Signed | None
    """The sum of what a rank called backward on, as a mean over the ranks that did."""
    gradients: dict[str, Sketch]
    """As the optimizer got them."""
    changes: dict[str, Sketch]
    """Of the parameters since the start, after this step. Each element's is multiplied by the size
    of its gradient, since Adam makes a full step even of a gradient that is only rounding."""
    weights: dict[str, Moments] = field(default_factory=dict)
    """The parameters after this step. An older file has none."""
    updates: dict[str, Moments] = field(default_factory=dict)
    """As `changes`, but of this step alone. An older file has none."""
    rates: tuple[Signed, ...] = ()
    """The different learning rates, from the least. An older file has none."""
    samples: int | None = None
    """A digest of the set of samples that the ranks' loaders gave since the last step, if any did.
    A sample is known by its index, or else by its contents."""


@dataclass(frozen=True)
class Values:
    dtype: str
    """The least precise that the model was seen to compute in."""
    parameters: dict[str, Start]
    steps: tuple[Step, ...]

    def is_whole(self) -> bool:
        sketched = [each for step in self.steps for each in (step.gradients, step.changes)]
        sketched.append({name: each.weights for name, each in self.parameters.items()})
        summed = [each for step in self.steps for each in (step.weights, step.updates)]
        return all(
            name in self.parameters
            and (not sums or (len(sums) == length and min(sums[:TOTAL]) >= 0))
            for tables, length in ((sketched, SKETCH_LENGTH), (summed, MOMENTS))
            for table in tables
            for name, sums in table.items()
        )
