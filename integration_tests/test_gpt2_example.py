import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch.distributed as dist

EXAMPLE = str(Path(__file__).parents[1] / "examples/gpt2_pipeline.py")
pytest.importorskip("transformers")


@pytest.mark.world(4, semantics="nccl")
@pytest.mark.slow
def test_gpt2_has_the_loss_and_gradients_of_one_process():
    example = runpy.run_path(EXAMPLE)
    for schedule in example["SCHEDULES"]:
        with (
            mock.patch.object(sys, "argv", [EXAMPLE, "--steps=2", f"--schedule={schedule}"]),
            mock.patch.multiple(
                dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT
            ),
            mock.patch("builtins.print") as printed,
        ):
            example["main"]()  # It makes the comparison, and says how many gradients it had.
        compared = int(printed.call_args_list[0].args[0].split()[2])
        assert compared >= 2 * 12, "each rank has two blocks"
