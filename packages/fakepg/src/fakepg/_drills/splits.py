"""split-decision: whether ranks have parted after a choice, and at which of the user's lines."""

import collections
from collections.abc import Sequence
from typing import Any

from fakepg._backend import sites
from fakepg._drills.bench import Bench, Trial
from fakepg._model import Evidence, Finding, Frame, MismatchError, describe_ranks, text
from fakepg._model.variation import Choice, Variation


def run(bench: Bench, choices: Sequence[Choice], **settings: Any) -> Trial:
    """`settings` are other fields of the `Variation`."""
    books = bench.control.books
    passes = {rank: book.passes for rank, book in books.items() if book.is_cut_short}
    return bench.run(Variation(choices=choices, most_passes=passes, **settings))


def consequence(control: Trial, trial: Trial) -> str | None:
    """What has gone wrong. To end the whole job with an error is fine."""
    if has_failed(trial):
        return None
    if trial.ending == "hung":
        assert trial.report.failure
        return f"the job hangs: {trial.report.failure.summary}"
    if trial.ending == "finished" and (names := _drifted(control, trial)):
        return f"the replicas of {text.names(names, 4)} end with different weights"
    return None


def has_failed(trial: Trial) -> bool:
    """Whether a rank has raised. It may still wait in its clean-up, until NCCL's timeout."""
    is_failing = trial.ending == "hung" and any(each.is_failing for each in trial.books.values())
    return is_failing or trial.ending == "raised"


def is_of_sizes(trial: Trial) -> bool:
    """Whether the ranks are at one call, and differ only in how much they send."""
    if not isinstance(verdict := trial.verdict, MismatchError):
        return False
    return verdict.field != "kind" and len({op.stack for op in verdict.ops.values()}) == 1


def is_between_two(trial: Trial) -> bool:
    """Whether a rank waits in a send or a receive."""
    states = trial.verdict.states.values() if trial.verdict else ()
    return any(each.op and each.op.kind in ("send", "recv") for each in states)


def _drifted(control: Trial, trial: Trial) -> list[str]:
    replicas = collections.defaultdict(list)
    for rank, book in control.books.items():
        for key, digest in book.last.items():
            if book.steps and key in book.steps[0].gradients:
                replicas[key, digest].append(rank)
    names: dict[str, None] = {}
    for (key, _), ranks in replicas.items():
        books = [trial.books[rank] for rank in ranks if rank in trial.books]
        is_together = len({book.passes if book.is_cut_short else None for book in books}) == 1
        if is_together and len({book.last[key] for book in books if key in book.last}) > 1:
            names[key.name] = None
    return [*names]


def branch_line(bench: Bench, choices: Sequence[Choice]) -> Frame | None:
    """The last of the user's lines that the first choice's rank runs with and without them."""
    trials = [run(bench, choices, traces_lines=True, is_pretence=each) for each in (False, True)]
    books = [trial.books.get(choices[0].ranks[0]) for trial in trials]
    if not (books[0] and books[1]):
        return None
    pairs = enumerate(zip(books[0].lines, books[1].lines, strict=False))
    common = next((index for index, (ours, theirs) in pairs if ours != theirs), 0)
    if not common:
        return None
    line = books[0].lines[common - 1]
    if choices[0].place.kind == "memory":  # Where the error is caught.
        line = next((each for each in books[0].lines[common:] if not each.is_return), line)
    return sites.frame_at(line.file, line.number, line.function)


def finding(
    summary: str, trial: Trial, ranks: Sequence[int], lines: Sequence[Evidence], advice: str
) -> Finding:
    rows = [each for each in lines if each.stack]
    rows = [*rows[:1], *(each for each in rows[1:] if each.stack != rows[0].stack)]
    waits = collections.defaultdict(list)
    for rank, state in trial.verdict.states.items() if trial.verdict else ():
        if state.status == "waiting":
            waits[f"waits in {state.op.kind}" if state.op else "waits", state.stack[:1]].append(
                rank
            )
        elif state.status == "ended":
            waits["has ended", ()].append(rank)
    rows += [Evidence(describe_ranks(who), *what) for what, who in [*waits.items()][:4]]
    return Finding(
        kind="split-decision", summary=summary, ranks=(*ranks,), evidence=(*rows,), advice=advice
    )


def at(label: str, line: Frame | None) -> Evidence:
    return Evidence(label, stack=(line,) if line else ())
