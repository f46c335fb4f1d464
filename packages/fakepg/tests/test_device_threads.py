import os
import shlex
import subprocess
from pathlib import Path

import pytest
import torch

from fakepg._backend.core import build, sources


@pytest.mark.slow
def test_two_threads_share_a_tensor(tmp_path):
    """`nox -s sanitize` builds this with ThreadSanitizer, which then fails it on any data race."""
    home, program = Path(torch.__file__).parent, tmp_path / "threads"
    flags = ["-std=c++20", "-O1", "-pthread", *shlex.split(os.environ.get("FAKEPG_CXXFLAGS", ""))]
    paths = [f"-I{sources()}", f"-isystem{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
    source = Path(__file__).with_name("device_threads.cpp")
    libraries = ["-lc10", "-ltorch_cpu"]
    subprocess.run(
        [*build.compiler(), *flags, *paths, source, *libraries, "-o", program], check=True
    )
    done = subprocess.run([program], capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout) == (0, "0 wrong, total 64000\n"), done.stderr
