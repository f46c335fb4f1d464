"""What needs a real GPU, apart from the matrix."""

import subprocess
import sys
import textwrap

import backends
import pytest
import torch
import torch.distributed as dist

import fakepg
from fakepg._compat.internals import has_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not has_gpu(), reason="needs a GPU")]


def test_cuda_tensors_in_mirror_mode():
    with fakepg.init(1, 3):
        x, out = torch.ones(2, device="cuda"), torch.zeros(6, device="cuda")
        dist.all_reduce(x, async_op=True).get_future().wait()
        dist.all_gather_into_tensor(out, x)
    assert out.is_cuda
    assert out.tolist() == [3] * 6


@pytest.mark.parametrize("semantics", ["gloo", "nccl"])
def test_a_future_of_cuda_tensors_in_world_mode(semantics):
    def train():
        x = torch.ones(10**5, device="cuda") * dist.get_rank()
        return dist.all_reduce(x, async_op=True).get_future().wait()[0][-1].item()

    assert fakepg.spawn(train, 3, semantics=semantics) == [3] * 3


def test_two_ranks_of_nccl_share_one_gpu():
    assert backends.sum_on_one_gpu() == [3, 3]


def test_the_planned_peak_is_what_the_allocator_reports(tmp_path):
    script = """
        import torch
        layer = torch.nn.TransformerEncoderLayer(2048, 16, 8192, batch_first=True)
        model = torch.nn.TransformerEncoder(layer, 4).to("cuda", torch.bfloat16)
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            model(torch.ones(8, 1024, 2048, device="cuda", dtype=torch.bfloat16)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        print(torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
    """
    (path := tmp_path / "train.py").write_text(textwrap.dedent(script))
    allocated, reserved = map(int, subprocess.check_output([sys.executable, path]).split())
    planned = fakepg.plan(path, world_size=1).worst
    assert planned.peak_allocated == pytest.approx(allocated, rel=0.03)
    assert planned.peak_reserved == pytest.approx(reserved, rel=0.1)
