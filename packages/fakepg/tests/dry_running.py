"""What the tests of dry runs share."""

import os
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from fakepg._launch import command
from fakepg._sandbox.dry_run import sandbox_for


def tree(root):
    """All that a change to any file would change. Reading changes none of it."""
    found = {}
    for path in (Path(root), *Path(root).rglob("*")):
        facts = path.lstat()
        inside = path.read_bytes() if stat.S_ISREG(facts.st_mode) else None
        times = facts.st_mtime_ns, facts.st_ctime_ns
        found[os.path.relpath(path, root)] = (facts.st_ino, facts.st_mode, times, inside)
    return found


def dry(*words, keep=None, **variables):
    """The status and the output of a command, in a dry run of this process's."""
    with sandbox_for(True, keep) as sandbox:
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        with command.start([*map(str, words)], variables, sandbox, **streams) as job:
            printed = job.communicate(timeout=200)[0]
    return job.returncode, printed.decode()


def restricted(how):
    """The words to put before a command. See restricted.py."""
    words = [sys.executable, "-IS", str(Path(__file__).with_name("restricted.py")), how]
    if subprocess.run([*words, "true"]).returncode:
        pytest.skip(f"this machine cannot run a command {how}")
    return words


def until(condition):
    deadline = time.monotonic() + 60
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
