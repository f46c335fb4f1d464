"""What counts as a step."""

from collections.abc import Hashable

_MOST_REPEATS = 4096
"""Of an update with no backward pass. Past that, the script is taken to do nothing but step."""


class StepCounter:
    """A step ends when one of its optimizers comes round again, with new gradients.

    So a GAN's two updates are one step, and so are the parts into which ZeRO cuts an update.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.has_new_pass = False
        self._has_had_pass = False
        self._repeats = 0
        self._updaters: set[Hashable] = set()  # Those that would begin the next step.
        self._parts: set[Hashable] = set()  # Updated since the last backward pass.

    def backward_started(self) -> None:
        self.has_new_pass = self._has_had_pass = True

    def optimizer_made(self, optimizer: Hashable) -> None:
        """One that is made during training starts another phase of it."""
        self._updaters.add(optimizer)

    def count(self, updater: Hashable, part: Hashable) -> tuple[bool, bool]:
        """Whether an update begins a step, and whether it has new gradients."""
        is_repeat = (updater, part) in self._parts
        self._repeats += is_repeat
        # A script may work out its gradients with no backward pass.
        is_by_hand = is_repeat and (not self._has_had_pass or self._repeats > _MOST_REPEATS)
        is_new = self.has_new_pass or is_by_hand or not self.steps
        if is_new:
            self.has_new_pass, self._repeats, self._parts = False, 0, set()
        begins_step = is_new and (updater in self._updaters or not self.steps)
        if begins_step:
            self.steps, self._updaters = self.steps + 1, set()
        self._updaters.add(updater)
        self._parts.add((updater, part))
        return begins_step, is_new
