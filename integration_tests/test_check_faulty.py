"""A sample of mutation.py's faults, and the examples, which have none."""

from pathlib import Path

import mutation
import pytest
import torch
import torch.distributed as dist
from backends import checked

import fakepg

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.parametrize(
    ("layout", "fault", "finder", "kinds"),
    [
        ("sp", "sequence-norms:omit", "check", ["replica-drift"]),
        ("sp", "enter-back:misdirect", "check", ["wrong-gradient"]),
        ("sp", "tokens:omit", "diff", []),
        ("pp", "tie:omit", "check", ["replica-drift"]),
        ("pp", "send:misdirect", "check", ["wrong-gradient"]),
        ("pp", "norm-pp:omit", "check", ["wrong-gradient"]),
        ("pp", "stages:misdirect", "diff", []),
        ("zero", "data-norms:omit", "check", ["wrong-gradient"]),
        ("zero", "share:omit", "check", ["replica-drift"]),
        pytest.param(
            "dp+tp", "data-norms:omit", "check", ["replica-drift"], marks=pytest.mark.slow
        ),
        pytest.param("dp+tp", "sampler:omit", "check", ["same-data"], marks=pytest.mark.slow),
    ],
)
def test_a_planted_fault_is_found(layout, fault, finder, kinds):
    assert mutation.fate(layout, fault) == (finder, kinds)


@pytest.mark.parametrize("has_barrier", [True, False])
def test_a_model_that_one_rank_saves_as_safetensors(tmp_path, has_barrier):
    def job():
        from safetensors import safe_open
        from safetensors.torch import load_file, save_file

        if dist.get_rank() == 0:
            save_file({"x": torch.ones(2)}, tmp_path / "model")
        if has_barrier:
            dist.barrier()
        assert load_file(tmp_path / "model")["x"].tolist() == [1, 1]
        assert isinstance(safe_open(tmp_path / "model", "pt"), safe_open)

    assert {each.kind for each in checked(job).findings} == (
        {"file-race"} if not has_barrier else set()
    )


@pytest.mark.parametrize(
    ("script", "size", "words"),
    [
        pytest.param("llama.py", 4, "--tp=2 --layers=1", marks=pytest.mark.slow),
        ("megatron_block.py", 4, ""),
        pytest.param("three_dimensions.py", 8, "--schedule=zb_v", marks=pytest.mark.slow),
        pytest.param("gpt2_pipeline.py", 2, "--schedule=dualpipe_v", marks=pytest.mark.slow),
        ("summed_twice.py", 2, "--fixed"),
    ],
)
def test_the_examples_are_checked_whole(script, size, words):
    check = fakepg.check(EXAMPLES / script, words.split(), world_size=size, steps=2)
    assert (check.findings, check.not_checked, check.steps) == ((), (), 2), str(check)
