import pytest
import torch

import fakepg

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is used as it is")

# It makes the calls of PyTorch's tutorials and of nanoGPT.
SCRIPT = """
    import os, sys, threading, torch, torch.distributed as dist
    from torch import nn
    from torch.distributed import init_process_group
    from torch.nn.attention import SDPBackend, sdpa_kernel
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.checkpoint import checkpoint
    from torch.utils.data import DataLoader, TensorDataset

    local = int(os.environ["LOCAL_RANK"])
    assert torch.cuda.is_available() and torch.cuda.device_count() == 2
    assert torch.accelerator.current_accelerator().type == "cuda"
    torch.cuda.set_device(local)
    assert torch.cuda.current_device() == local
    device = torch.device("cuda", local)
    init_process_group("nccl", device_id=device)
    dist.barrier(device_ids=[local])
    torch.cuda.manual_seed_all(1)
    noise = torch.Generator("cuda").manual_seed(2)
    assert isinstance(noise, torch.Generator)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(64, 64), nn.Linear(64, 4, device="cuda:0")

        def attend(self, x):
            x = self.first(x + torch.zeros(1, device="cuda"))[:, None, None]
            with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
                return nn.functional.scaled_dot_product_attention(x, x, x).flatten(1)

        def forward(self, x):
            return self.last(checkpoint(self.attend, x, use_reentrant=False))

    model = DistributedDataParallel(Net().to(local).cuda(), device_ids=[local], output_device=local)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)
    scaler, side = torch.amp.GradScaler("cuda", init_scale=4.0), torch.cuda.Stream()
    data = TensorDataset(torch.randn(8, 64, generator=noise, device=device), torch.arange(8) % 4)
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    losses = []
    for x, y in [*DataLoader(data, batch_size=8, pin_memory=True)] * 4:
        with torch.cuda.stream(side):
            x, y = x.pin_memory().to(device, non_blocking=True), y.cuda(non_blocking=True)
        torch.cuda.current_stream().wait_stream(side)
        x.record_stream(side)
        with torch.autocast("cuda"):
            logits = model(x)
        assert logits.dtype == torch.float16 and scaler.is_enabled()
        loss = nn.functional.cross_entropy(logits.float(), y)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        losses.append(loss.item())
        torch.save(model.state_dict(), f"{local}.pt")
        model.load_state_dict(torch.load(f"{local}.pt", map_location=f"cuda:{local}"))
        end.record()
        torch.cuda.synchronize()
        assert start.elapsed_time(end) > 0
        assert 0 < torch.cuda.memory_allocated() <= torch.cuda.max_memory_allocated()
        assert torch.cuda.mem_get_info()[1] == torch.cuda.get_device_properties(0).total_memory
        made = []
        thread = threading.Thread(target=lambda: made.append(torch.ones(1, pin_memory=True).cuda()))
        thread.start()
        thread.join()
        with torch.device("cuda"):
            assert made[0] + torch.ones(1) == 2
    print("learns:", losses[-1] < losses[0])
"""


@pytest.mark.parametrize("launch", [("run", "--nproc-per-node=2"), ("mirror", "--world-size=2")])
def test_a_script_for_gpus_trains(cli, launch):
    done = cli(*launch, "train.py", script=SCRIPT)
    assert done.returncode == 0, done.stderr
    assert "learns: True" in done.stdout
    assert "cuda runs on the CPU" in done.stderr.splitlines()[0]
    assert "Warning" not in done.stderr


def test_the_same_script_plans_and_writes_no_checkpoint(cli, tmp_path):
    done = cli("plan", "--world-size=2", "train.py", script=SCRIPT)
    assert done.returncode == 0, done.stderr
    assert "a checkpoint was not written" in done.stdout
    assert not list(tmp_path.glob("*.pt"))


@pytest.mark.slow
def test_it_is_on_only_for_a_script_that_asks(cli, tmp_path):
    ask = "import torch; print(getattr(torch, 'cu' + 'da').is_available())"
    (tmp_path / "settings.py").write_text("DEVICE = 'cuda'")
    for flags, script, expected in [
        ((), f"'''Not for cuda.'''\n{ask}  # cuda", "False"),
        ((), f"import settings\n{ask}", "True"),
        ((), f"import torch; getattr(torch, 'cu' + 'da').set_device(0)\n{ask}", "True"),
        (("--cuda=off",), f"import settings\n{ask}", "False"),
        (("--cuda=emulate",), ask, "True"),
    ]:
        done = cli("mirror", "--world-size=1", *flags, "train.py", script=script)
        assert done.stdout.split()[0] == expected, script
        assert ("cuda runs on the CPU" in done.stderr) == (expected == "True")


def test_fsdp_and_tensor_parallel_attention_on_a_cuda_mesh_equal_one_process():
    def train():
        import torch.nn.functional as F
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
        from torch.distributed.tensor import Shard, distribute_tensor

        torch.manual_seed(0)
        mesh, x = init_device_mesh("cuda", (2,)), torch.randn(2, 4, 3, 8, device="cuda")
        whole, split = x.clone().requires_grad_(), distribute_tensor(x, mesh, [Shard(1)])
        for q in (whole, split.requires_grad_()):
            F.scaled_dot_product_attention(q, q, q, is_causal=True).square().sum().backward()
        torch.testing.assert_close(split.grad.full_tensor(), whole.grad)
        for wrap in (fully_shard, lambda m: FullyShardedDataParallel(m, device_id=0)):
            layer = torch.nn.Linear(8, 8).cuda()
            expected = layer(x)
            torch.testing.assert_close(wrap(layer)(x), expected)

    fakepg.spawn(train, 2, cuda=True)


def test_compiled_code_may_name_cuda():
    def run():
        with pytest.raises((AssertionError, RuntimeError)):  # torch's own code is not fooled.
            eval(
                "torch.cuda.get_device_properties(0)",
                {"__name__": "torch._inductor", "torch": torch},
            )
        add = torch.compile(
            lambda x: x + torch.arange(2, device="cuda"), backend="aot_eager", fullgraph=True
        )

        @torch.compile(backend="aot_eager", fullgraph=True)
        def square(x):
            with torch.autocast("cuda", torch.bfloat16):
                return x @ x

        assert square(torch.ones(2, 2).cuda()).dtype is torch.bfloat16
        return add(torch.ones(2).cuda()).tolist()

    assert fakepg.spawn(run, 1, cuda=True) == [[1, 2]]


def test_a_kernel_that_only_cuda_has_is_named():
    def run():
        x = torch.ones(1, 1, 8, 8, device="cuda")
        torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, False)

    with pytest.raises(NotImplementedError, match="_efficient_attention has no kernel for the CPU"):
        fakepg.spawn(run, 1, cuda=True)
    with pytest.raises(RuntimeError, match="invalid device ordinal 2: a node has 2 GPUs"):
        fakepg.spawn(lambda: torch.cuda.set_device(2), 2, cuda=True)
    assert fakepg.spawn(torch.cuda.is_available, 1) == [False]


def test_what_goes_to_the_host_is_a_copy():
    def run():
        from torch.distributed.fsdp import FullStateDictConfig, FullyShardedDataParallel
        from torch.distributed.fsdp import StateDictType as Type

        x = torch.zeros(2, device="cuda")
        snapshots = [x.cpu(), x.to("cpu"), x.to(device="cpu", non_blocking=True)]
        assert x.to(x.device) is x.cuda() is x
        x += 1
        assert [each.tolist() for each in snapshots] == [[0, 0]] * 3

        torch.manual_seed(0)
        layer = torch.nn.Linear(64, 64).cuda()
        expected = {name: each.clone() for name, each in layer.state_dict().items()}
        model = FullyShardedDataParallel(layer, device_id=0, use_orig_params=True)
        with model.state_dict_type(model, Type.FULL_STATE_DICT, FullStateDictConfig(True)):
            torch.testing.assert_close(model.state_dict(), expected)

    fakepg.spawn(run, 2, cuda=True)


def test_the_older_and_lower_spellings_that_frameworks_use():
    def run():
        from torch.cuda import _lazy_call, _lazy_init

        _lazy_init()
        state, first = torch.cuda.random.get_rng_state("cuda"), torch.rand(3, device="cuda")
        _lazy_call(lambda: torch.cuda.default_generators[1].set_state(state))
        assert torch.equal(torch.rand(3, device="cuda"), first)
        x = torch.cuda.LongTensor([3]).type("torch.cuda.HalfTensor")
        assert (x.type(), x.type(dtype=x.type()).tolist()) == ("torch.cuda.HalfTensor", [3])
        for capture in (torch.cuda.CUDAGraph, torch.cuda.graph_pool_handle):
            with pytest.raises(NotImplementedError, match="CUDA graphs need a GPU"):
                capture()

    fakepg.spawn(run, 2, cuda=True)


def test_flex_attention_gives_torchs_result_and_has_a_backward():
    def attend(has_backward):
        from torch.nn.attention import flex_attention as flex

        torch.manual_seed(0)
        q, k = torch.randn(2, 4, 160, 16), torch.randn(2, 2, 160, 16)
        documents, slopes = torch.arange(320).view(2, 160) // 50, torch.rand(4)

        def sees(b, h, i, j):  # The first query sees nothing.
            return (j < i) & (documents[b, i] == documents[b, j])

        def biased(score, b, h, i, j):
            return score + slopes[h] * (j - i)

        mask = flex.create_block_mask(sees, 2, None, 160, 160, device="cpu", BLOCK_SIZE=16)
        results = [
            flex.flex_attention(q, k, k, enable_gqa=True, **settings)
            for settings in ({}, {"block_mask": mask}, {"score_mod": biased, "scale": 0.1})
        ]
        if has_backward:
            q.requires_grad_()
            dense = flex.create_mask(sees, 2, 1, 160, 160, "cpu")
            ours = torch.compile(flex.flex_attention)(q, k, k, block_mask=mask, enable_gqa=True)
            true = torch.nn.functional.scaled_dot_product_attention(q, k, k, dense, enable_gqa=True)
            gradients = (torch.autograd.grad(y.square().sum(), q) for y in (ours, true))
            torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)

            def layer(q):
                return flex.flex_attention(q, k, k, block_mask=mask, enable_gqa=True)

            compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
            torch.testing.assert_close(compiled(q), ours)
        return results

    emulated, real = (fakepg.spawn(attend, 1, (on,), cuda=on) for on in (True, False))
    torch.testing.assert_close(emulated, real)
