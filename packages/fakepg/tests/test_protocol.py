import os
import shlex
import subprocess
from pathlib import Path

from fakepg import _core
from fakepg._core import build


def test_the_protocol_alone_gives_right_results_under_strain(tmp_path):
    source, program = Path(__file__).with_name("protocol_stress.cpp"), tmp_path / "stress"
    flags = ["-std=c++20", "-O1", "-pthread", f"-I{_core.sources()}"]
    flags += shlex.split(os.environ.get("FAKEPG_CXXFLAGS", ""))  # Those of a sanitizer.
    subprocess.run([*build.compiler(), *flags, source, "-o", program], check=True)
    done = subprocess.run([program, "2000"], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout) == (0, "0 wrong\n"), done.stderr
