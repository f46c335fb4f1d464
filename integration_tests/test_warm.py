"""A fork of the warm process must behave as a new interpreter does."""

import subprocess

import pytest
import warm

PROBE = """
import atexit, json, os, sys, threading
print(json.dumps([__name__, sys.argv[1:], sys.orig_argv, sys.path[0], os.getcwd()]))
print(os.environ["GREETING"], sorted(os.listdir("/proc/self/fd")), sys.stdout.seekable())
print(len(sys.stdin.read()), "to stderr", file=sys.stderr)
atexit.register(print, "exit handler")
threading.Timer(0.05, print, ["thread"]).start()
"""


@pytest.mark.parametrize("words", [["probe.py"], ["-m", "probe"]], ids=["script", "module"])
@pytest.mark.parametrize(
    "ending", ["", "sys.exit(3)", "sys.exit('why')", "sys.stdout.flush(); os.kill(os.getpid(), 9)"]
)
def test_a_fork_has_the_streams_surroundings_and_status_of_a_new_process(tmp_path, words, ending):
    (tmp_path / "probe.py").write_text(PROBE + ending)
    settings = {"cwd": tmp_path, "env": {"GREETING": "hello"}, "stdin": "x" * 200_000}
    forked, new = (warm.python(*words, "a b", fresh=each, **settings) for each in (False, True))
    assert "200000 to stderr" in new.stderr
    assert vars(forked) == vars(new)


@pytest.mark.parametrize(
    ("settings", "is_fork"),
    [
        ({}, True),
        ({"env": {"GREETING": "hello"}}, True),
        ({"fresh": True}, False),
        ({"env": {"PYTHONHASHSEED": "7"}}, False),
        ({"env": {"FAKEPG_COMMAND": ""}}, False),  # `import torch` reads it.
    ],
)
def test_a_new_process_runs_what_a_fork_cannot(tmp_path, monkeypatch, settings, is_fork):
    monkeypatch.delenv("FAKEPG_TEST_FRESH", raising=False)
    (tmp_path / "probe.py").write_text("import sys; print('torch' in sys.modules)")
    assert warm.python("probe.py", cwd=tmp_path, **settings).stdout == f"{is_fork}\n"


def test_a_command_that_runs_too_long_is_killed_and_the_next_one_runs(tmp_path):
    (tmp_path / "probe.py").write_text("import sys, time; time.sleep(int(sys.argv[1])); print(1)")
    with pytest.raises(subprocess.TimeoutExpired):
        warm.python("probe.py", 1000, cwd=tmp_path, timeout=0.1)
    assert warm.python("probe.py", 0, cwd=tmp_path).stdout == "1\n"
