"""`fakepg plan --sweep` and `--largest`: several plans of one script."""

import dataclasses
import itertools
import math
import re
import sys
from collections.abc import Callable, Sequence

from fakepg._cli.arguments import UsageError
from fakepg._model import Plan, PlanError, Run, text
from fakepg._model.plan import throughput
from fakepg._rank.script import Script

MOST_CONFIGURATIONS = 1000

Values = dict[str, str]
Planner = Callable[[Values], Run]


def filled(word: str, values: Values) -> str:
    for name, value in values.items():
        word = word.replace(f"{{{name}}}", value)
    return word


def with_values(script: Script, values: Values) -> Script:
    return dataclasses.replace(script, arguments=[filled(w, values) for w in script.arguments])


class Search:
    def __init__(self, sweeps: list[str], largest: str | None, words: Sequence[str]) -> None:
        """`words` are those in which a name may stand."""
        self.swept: dict[str, list[str]] = {}
        for each in sweeps:
            name, _, listed = each.partition("=")
            values = [value.strip() for value in listed.split(",")]
            if not name.isidentifier() or not all(values) or name in self.swept:
                raise UsageError(f"expected --sweep as tp=1,2,4, once for each name; got {each!r}")
            self.swept[name] = values
        if (total := math.prod(map(len, self.swept.values()))) > MOST_CONFIGURATIONS:
            raise UsageError(
                f"a sweep has at most {MOST_CONFIGURATIONS:,} configurations, got {total:,}"
            )
        self.largest, self._range = "", range(1)
        if largest is not None:
            found = re.fullmatch(r"\s*(\w+)\s*=\s*(\d{1,12})\s*\.\.\s*(\d{1,12})\s*", largest)
            if not found or int(found[2]) > int(found[3]) or found[1] in self.swept:
                raise UsageError(
                    f"expected --largest as batch=1..64, with a name of its own; got {largest!r}"
                )
            self.largest, self._range = found[1], range(int(found[2]), int(found[3]) + 1)
        for name in filter(None, [*self.swept, self.largest]):
            if not any(f"{{{name}}}" in word for word in words):
                raise UsageError(
                    f"no argument of the script has {{{name}}}. Write --{name} {{{name}}}"
                )

    def _configurations(self) -> list[Values]:
        every = itertools.product(*self.swept.values())
        return [dict(zip(self.swept, values, strict=True)) for values in every]

    def corners(self) -> list[Values]:
        """Each configuration, with the lowest value of `largest`."""
        lowest = {self.largest: str(self._range[0])} if self.largest else {}
        return [values | lowest for values in self._configurations()]

    def bisect(self, plan: Planner, others: Values) -> tuple[Values, Run, str]:
        """The largest value that fits, or else the lowest; its plan; and a sentence about it."""
        name, low, high = self.largest, self._range[0] - 1, self._range[-1] + 1
        runs: dict[int, Run] = {}
        while high - low > 1:
            middle = (low + high) // 2
            try:
                runs[middle] = run = plan(others | {name: str(middle)})
            except PlanError as error:
                raise PlanError(f"with {name}={middle}: {error}") from None
            assert run.plan is not None
            print(f"fakepg: {name}={middle} {_room(run.plan)}", file=sys.stderr, flush=True)
            low, high = (middle, high) if run.plan.fits else (low, middle)
        if low not in runs:
            return {name: str(high)}, runs[high], f"Nothing fits, not even {name}={high}."
        beyond = f"{high} does not" if high in runs else "No larger one was tried"
        return {name: str(low)}, runs[low], f"The largest that fits is {name}={low}. {beyond}."

    def sweep(self, plan: Planner, total_tokens: float | None) -> int:
        """Prints a table, and gives the exit status."""
        configurations = self._configurations()
        names = [*filter(None, [*self.swept, self.largest])]
        plans: list[tuple[list[str], Plan]] = []
        failures = []
        for done, values in enumerate(configurations):
            _progress(done, len(configurations))
            try:
                found, run = self.bisect(plan, values)[:2] if self.largest else ({}, plan(values))
                assert run.plan is not None
                plans.append(([*(values | found).values()], run.plan))
            except PlanError as error:
                failures.append(([*values.values()], _gist(error)))
        _progress(len(configurations), len(configurations))

        # A larger batch has a longer step, so MFU is what says which trains faster.
        plans.sort(key=lambda pair: (0, -pair[1].mfu) if pair[1].fits else (1, -pair[1].room))
        has_rates = any(throughput(each) for _, each in plans)
        heading = [*names, "MFU", "step", "reserved", *["throughput"] * has_rates]
        heading += ["days", "GPU-hours"] if total_tokens and has_rates else []
        rows = [[*heading, ""]]
        for cells, each in plans:
            cells += [f"{each.mfu:.1%}", text.duration(each.step_seconds)]
            cells += [text.size(each.worst.peak_reserved), *[throughput(each)] * has_rates]
            if total_tokens and each.tokens:
                hours = total_tokens / each.tokens * each.step_seconds / 3600
                cells += [_rounded(hours / 24), _rounded(hours * each.world_size)]
            rows.append([*cells, *[""] * (len(heading) - len(cells)), _room(each)])
        for cells, why in failures:
            rows.append([*cells, *[""] * (len(heading) - len(cells)), f"failed: {why}"])
        print("\n".join(text.columns(rows, range(len(heading)))))
        for caveat in dict.fromkeys(c for _, each in plans if each.fits for c in each.caveats):
            print(text.plain(caveat, 600))
        return 2 if not plans else 0 if plans[0][1].fits else 1


def _rounded(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _gist(error: PlanError) -> str:
    """A refusal's reason and line, or the end of a traceback."""
    lines = [line.strip() for line in str(error).splitlines()]
    return ": ".join(lines[:2]) if "cannot plan" in lines[0] else lines[-1]


def _room(plan: Plan) -> str:
    room = text.size(abs(plan.room))
    return f"fits, {room} to spare" if plan.fits else f"{room} over"


def _progress(done: int, total: int) -> None:
    bar = f"[{'#' * (30 * done // total):<30}] {done} of {total}"
    in_place = sys.stderr.isatty() and done < total
    print(bar, end="\r" if in_place else "\n", file=sys.stderr, flush=True)
