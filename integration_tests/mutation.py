"""Plants each fault that trainers.py offers, and says what finds it. Arguments choose layouts.

A mutant counts if its weights end otherwise than those of one process, or if it does not end.
"""

import collections
import functools
import os
import sys
import tempfile
import unittest.mock
from pathlib import Path
from typing import NamedTuple

import torch
import trainers

import fakepg
from fakepg._model import Config, value_difference
from fakepg._model.values import Values
from fakepg._rank.script import Script
from fakepg._sandbox.dry_run import Sandbox
from fakepg._world import spawn

LAYOUTS = ("dp", "tp", "sp", "pp", "zero", "dp+tp", "pp+sp")

# Kinds of silent bug in Megatron-LM, after TTrace (arXiv 2506.09280).
KNOWN = {
    "a wrong embedding mask": ("tp+vocabulary", "mask:misdirect"),
    "recomputation from a wrong input": ("dp+recompute", "saved:misdirect"),
    "a wrong loss scale under context parallelism": ("sp", "tokens:omit"),
    "a wrong loss scale under data parallelism": ("dp", "microbatches:double"),
    "an embedding and a head that come untied": ("pp", "tie:omit"),
    "a replicated weight that is not summed over the sequence": ("sp", "sequence-others:omit"),
    "float8's scale from a wrong group": ("tp+float8", "amax:misdirect"),
    "recomputation from a float8 cast": ("dp+recompute", "saved-cast:misdirect"),
    "a ZeRO update that does not arrive": ("zero", "share:omit"),
    "a wrong division into stages": ("pp", "stages:misdirect"),
    "an overlapped sum that is not waited for": ("tp+overlap", "wait:omit"),
    "layer norms that are not summed over the sequence": ("sp", "sequence-norms:omit"),
    "attention's gradients that stay on their rank": ("sp", "enter-back:omit"),
    "layer norms that are summed over a wrong group": ("dp+sp", "sequence-norms:misdirect"),
}


class Outcome(NamedTuple):
    check: fakepg.Check
    values: Values
    verdict: Exception | None
    ranks: list
    """Each one's last weights, its place on the tensor axis and the mutations that it offers."""


def run(layout, mutation="", clips=False):
    with tempfile.TemporaryDirectory() as folder:
        config = Config(
            world_size=trainers.size_of(layout),
            environment={"RESULTS": folder, "CLIP": "1" * clips},
            cuda="virtual",
            checks=True,
            keeps_values=True,
        )
        result = spawn.run_warm(Script(trainers.__file__, [layout, mutation]), config, Sandbox())
        report, verdict = result.report, result.ending
        if report.failure and report.failure.kind == "exception":
            spawn.returned_by(result)
        ranks = [] if verdict else [torch.load(each) for each in Path(folder).iterdir()]
    return Outcome(report, result.values, verdict, ranks)


def trains_as(outcome, reference):
    """By the weights themselves, and with nothing of fakepg's checks."""
    whole = reference.ranks[0][0]
    for weights, place, _ in outcome.ranks:
        for name, found in weights.items():
            dims = [dim for dim, size in enumerate(found.shape) if size != whole[name].shape[dim]]
            expected = whole[name].chunk(2, dims[0])[place] if dims else whole[name]
            if not torch.allclose(found, expected, atol=2e-4, rtol=0):
                return False
    return outcome.check.has_finished


def finder(outcome, reference):
    if outcome.verdict or outcome.check.findings:
        return "check"
    return "diff" if value_difference.compare(reference.values, outcome.values).exists else "missed"


@functools.cache
def baseline(layout, clips=False):
    """The run on one process and the correct run, which must agree and be checked whole."""
    reference = run("one+float8" if "float8" in layout else "one", clips=clips)
    correct = run(layout, clips=clips)
    assert trains_as(correct, reference)
    assert finder(correct, reference) == "missed", correct.check
    assert correct.check.passed, correct.check
    assert not correct.check.not_checked, correct.check
    return reference, correct


def fate(layout, mutation):
    """What finds a mutant, or "harmless"; and the kinds of its findings."""
    reference, _ = baseline(layout, clips := mutation.startswith("norm"))
    outcome = run(layout, mutation, clips)
    kinds = [each.kind for each in outcome.check.findings]
    return "harmless" if trains_as(outcome, reference) else finder(outcome, reference), kinds


def drilled(layout, mutation):
    """The kinds of finding of a plain check, with its drills."""
    with unittest.mock.patch.dict(os.environ, CLIP="1" * mutation.startswith("norm")):
        size = trainers.size_of(layout)
        check = fakepg.check(trainers.__file__, [layout, mutation], world_size=size, drills="all")
    return [each.kind for each in check.findings]


def mutations_of(layout):
    return [*dict.fromkeys(each for *_, offered in baseline(layout)[1].ranks for each in offered)]


def main():
    for layout in sys.argv[1:] or LAYOUTS:
        assert not drilled(layout, ""), layout
    mutants = [(each, m) for each in sys.argv[1:] or LAYOUTS for m in sorted(mutations_of(each))]
    for title, cases in (("mutants", mutants), ("known bugs", KNOWN.values())):
        counts = collections.Counter()
        for case in cases:
            found, kinds = fate(*case)
            if found in ("diff", "missed") and (kinds := drilled(*case)):
                found = "drills"
            counts[found] += 1
            print(*case, found, *kinds, flush=True)
        total = counts.total() - counts["harmless"]
        print(
            f"Of {total} {title} that change the result, one run of check finds {counts['check']}, "
            f"its drills {counts['drills']} more, diff --values {counts['diff']} more, and "
            f"{counts['missed']} are missed.\n"
        )
        if counts["missed"] > 0.05 * total:
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
