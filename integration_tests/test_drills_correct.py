"""The drills accuse none of the correct jobs that the first run is tested with."""

from pathlib import Path

import pytest
from test_check_correct import WHOLE

import fakepg

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
SCRIPT = """
import os, sys, torch, torch.distributed as dist
sys.path.insert(0, {folder!r})
from test_check_correct import WHOLE
dist.init_process_group("nccl")
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
WHOLE[sys.argv[1]]()
"""


def assert_held(check):
    print(*check.drills, sep="\n")
    assert (check.outcome, [each for each in check.findings if each.drill]) == ("passed", []), str(
        check
    )
    assert {each.name: each.outcome for each in check.drills}["branch"] == "held", str(check)


@pytest.mark.parametrize("name", [each for each in WHOLE if "compiled" not in each])
def test_a_correct_job(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("job.py").write_text(SCRIPT.format(folder=str(HERE)))
    assert_held(fakepg.check("job.py", [name], world_size=2, drills="all"))


@pytest.mark.parametrize(
    ("script", "size", "words"),
    [
        ("llama.py", 4, "--tp=2 --layers=1"),
        ("megatron_block.py", 4, ""),
        ("three_dimensions.py", 8, "--schedule=zb_v"),
        ("gpt2_pipeline.py", 2, "--schedule=dualpipe_v"),
        ("summed_twice.py", 2, "--fixed"),
    ],
)
def test_an_example(script, size, words):
    path = HERE.parent / "examples" / script
    assert_held(fakepg.check(path, words.split(), world_size=size, steps=3, drills="all"))
