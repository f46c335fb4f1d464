"""Warnings, the budget, and the reports for continuous integration."""

import json
import re
from urllib.parse import unquote
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_exec import TORCHRUN

from fakepg._model import Config, Evidence, Finding, Frame, Report
from fakepg._report import ci
from fakepg._world import pace

WARNS = """
import itertools, sys, torch, torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler
dist.init_process_group("gloo")
rows = torch.arange(256.0).view(64, 4).sin()
loader = DataLoader(rows, batch_size=16, sampler=DistributedSampler(rows))
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for epoch in itertools.count() if "for ever" in sys.argv else range(2):
    for x in loader:
        model(x).square().mean().backward()
        optimizer.step(), optimizer.zero_grad()
"""


@pytest.mark.slow
def test_the_last_line_of_exec_counts_the_warnings(cli):
    done = cli("exec", "--check", "--", *TORCHRUN, "train.py", script=WARNS)
    assert (done.returncode, "fakepg: Passed, with 1 warning.\n" in done.stderr) == (0, True)


def test_a_warning_fails_only_a_strict_check(cli, tmp_path):
    done = cli("check", "--junit=plain.xml", "train.py", script=WARNS, GITHUB_ACTIONS="true")
    assert (done.returncode, "Passed, with 1 warning.\n" in done.stdout) == (0, True), done.stdout
    assert "\n::warning file=train.py,line=9,title=fakepg%3A same-order::same-order" in done.stdout
    strict = cli("check", "--strict", "--junit=strict.xml", "--json=j", "train.py")
    assert (strict.returncode, "::" in strict.stdout) == (1, False)
    report = json.loads((tmp_path / "j").read_text())
    assert (report["outcome"], report["findings"][0]["severity"]) == ("failed", "warning")
    suites = [ElementTree.parse(tmp_path / f"{each}.xml").find("*") for each in ("plain", "strict")]
    assert [(each.get("tests"), each.get("failures")) for each in suites] == [
        ("2", "0"),
        ("2", "2"),
    ]


@pytest.mark.parametrize(
    "command",
    [
        ["check"],
        pytest.param(["exec", "--check"], marks=pytest.mark.slow),
    ],
)
def test_a_job_that_trains_for_ever_is_stopped(cli, command):
    launcher = ["--", "torchrun", "--nproc-per-node=2"] if "exec" in command else []
    done = cli(*command, "--budget=0.5", *launcher, "train.py", "for ever", script=WARNS)
    said = " ".join(done.stdout.split())
    assert done.returncode == 0, done.stdout + done.stderr
    assert "stopped after 0.5 s of training, and never reached a save or its own end" in said


@pytest.mark.parametrize(
    "limit", ["--steps=3", pytest.param("--budget=0.2", marks=pytest.mark.slow)]
)
def test_replicas_that_were_never_averaged_do_not_pass_when_the_job_is_stopped(cli, limit):
    done = cli(
        "check", limit, "train.py", "for ever", script=WARNS.replace("model(x)", "model.module(x)")
    )
    assert (done.returncode, "gradients were never reduced" in done.stdout) == (2, True)


@pytest.mark.slow
def test_an_earlier_junit_pass_does_not_stand_and_an_input_is_kept(cli, tmp_path):
    assert cli("check", "--junit=a.xml", "train.py", script=WARNS).returncode == 0
    assert cli("exec", "--check", "--junit=a.xml", "--", "true").returncode == 2
    assert ElementTree.parse(tmp_path / "a.xml").find("*").get("errors") == "1"
    (tmp_path / "data.xml").write_text("<data/>")
    done = cli("check", "--junit=data.xml", "train.py", script="open('data.xml').read()")
    assert (done.returncode, (tmp_path / "data.xml").read_text()) == (2, "<data/>")


@given(st.text(), st.text(min_size=1).filter(lambda each: "\0" not in each))
def test_a_users_text_stays_text(words, file):
    evidence = (Evidence("at", words, (Frame(file, 3, "f", words),)),)
    report = Report(findings=(Finding(kind="same-data", summary=words, evidence=evidence),))
    cases = ElementTree.fromstring(ci.junit(report, False).encode()).findall("*/testcase")
    assert [each[0].tag for each in cases] == ["failure", "failure"]
    (line,) = ci.annotations(report)
    found = re.fullmatch(r"::error file=[^,:\n]*,line=3,title=[^,:\n]*::([^\r\n]*)", line)
    assert unquote(found[1]) == str(report.findings[0])


@given(st.lists(st.tuples(st.integers(0, 2), st.booleans(), st.integers(0, 3)), max_size=80))
def test_every_rank_gets_the_same_turn_whichever_asks_first(events):
    decider, updates, turns = pace.Pace(Config(budget=1e-4), print), [0, 0, 0], {}
    for rank, wants, ahead in events:
        updates[rank] += 1
        first = updates[rank] + ahead
        turn = decider.turn(updates[rank], updates[rank], [first, first + 1] if wants else [])
        assert turns.setdefault(updates[rank], turn) == turn


def test_a_terminal_shows_progress(monkeypatch):
    monkeypatch.setattr(pace, "has_terminal", lambda: True)
    monkeypatch.setattr(pace.time, "monotonic", iter(range(1, 100, 6)).__next__)
    decider = pace.Pace(Config(budget=300), (shown := []).append)
    for update in range(1, 5):
        decider.turn(update, update, [])
    assert shown == ["3 steps so far. It is at 12 s, and stops at 300 s"]
