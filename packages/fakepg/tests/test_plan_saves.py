"""A planned script saves and loads checkpoints that have no values."""

from pathlib import Path

import pytest
from dry_running import tree
from planning import plan

import fakepg

BEFORE = {
    "best.pt": "the real best",
    "notes.txt": "notes",
    "empty.txt": "",
    "out/step-1/model.pt": "the real step 1",
    "out/step-1/deep/config.json": "{}",
    "out/step-2/model.pt": "the real step 2",
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    for name, content in BEFORE.items():
        (path := tmp_path / "work" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    (tmp_path / "work/out/latest").symlink_to("step-2")
    monkeypatch.chdir(tmp_path / "work")
    Path("train.py").touch()
    before = tree(".")
    yield
    assert tree(".") | {"train.py": None} == before | {"train.py": None}


def test_a_script_loads_what_it_saved_and_no_checkpoint_is_left():
    found = plan("""
        import io, tempfile
        for step in range(3, 99):
            model(x).sum().backward()
            state = {"model": model.state_dict(), "step": step, "seen": torch.tensor([step, 7])}
            torch.save(state, "best.tmp")
            os.replace("best.tmp", "best.pt")
            os.makedirs(f"out/step-{step}")
            Path(f"out/step-{step}/trainer_state.json").write_text("{}")
            shutil.copy("best.pt", f"out/step-{step}/model.pt")
            Path("out/last").write_text(f"step-{step}")
            shutil.rmtree(f"out/step-{step - 2}")
            with tempfile.NamedTemporaryFile(dir=".", delete=False) as file:
                torch.save(state, file)
            shutil.move(file.name, "other.pt")
            torch.save(state, buffer := io.BytesIO())
            assert buffer.tell() < 1000
            Path("whole.pt").write_bytes(buffer.getvalue())
            state["model"].clear()
            for name in ("best.pt", Path("other.pt"), open("whole.pt", "rb")):
                loaded = torch.load(name, map_location="cpu")
                assert loaded["step"] == step and loaded["seen"].tolist() == [step, 7]
                assert loaded["model"]["weight"].is_cpu
                model.load_state_dict(loaded["model"])
            assert torch.load("best.pt")["model"]["weight"].is_cuda
            print(step, file=open("train.log", "a"), flush=True)
            optimizer.step()
    """)
    assert found.steps == 3
    assert not any("saving" in each for each in found.caveats)


def test_a_checkpoint_that_is_loaded_onto_the_gpu_takes_its_memory():
    body = 'torch.save(torch.empty(2**32, device="cuda"), "big.pt")\n'
    body += 'kept = [torch.load("big.pt", sys.argv[1]) for _ in range(6)]'
    assert plan(body, "cpu").fits
    assert not plan(body, "cuda").fits


def test_a_copy_of_a_state_takes_planned_memory():
    body = 'import copy; state = {"weight": torch.empty(12 * 2**30, device="cuda")}\n'
    assert plan(body).fits
    assert not plan(f"{body}best = copy.deepcopy(state)").fits


def test_a_failed_plan_leaves_no_checkpoint():
    with pytest.raises(fakepg.PlanError, match="status -9"):
        plan('torch.save(model.state_dict(), "new.pt"); os.kill(os.getpid(), 9)')


def test_safetensors():
    pytest.importorskip("safetensors")
    plan("""
        import safetensors.numpy, safetensors.torch as st
        from safetensors import safe_open
        st.save_file(model.state_dict(), "best.pt", metadata={"format": "pt"})
        model.load_state_dict(st.load_file("best.pt"))
        with safe_open("best.pt", framework="pt") as file:
            assert file.keys() == ["bias", "weight"] and file.metadata() == {"format": "pt"}
            part = file.get_slice("weight")
            assert (part.get_dtype(), part[:5].shape) == ("F32", (5, 4096))
        st.save_model(model, "model.safetensors")
        Path("model.index.json").write_text('{"weight": "model.safetensors"}')
        st.load_model(model, "model.safetensors")
        assert st.load(st.save(model.state_dict()))["weight"].shape == (4096, 4096)
        safetensors.numpy.save_file({"a": torch.ones(2).numpy()}, "notes.txt")
        assert safetensors.numpy.load_file("notes.txt")["a"].tolist() == [1, 1]
    """)


def test_distributed_checkpoints():
    plan("""
        import torch.distributed.checkpoint as dcp
        from torch.distributed.checkpoint.state_dict_saver import async_save
        torch.distributed.fsdp.fully_shard(model)
        dcp.save({"model": model, "progress": {"step": 5}}, checkpoint_id="out/step-1")
        writer = dcp.FileSystemWriter("out/step-3")
        async_save({"model": model.state_dict(), "step": 6}, storage_writer=writer).result()
        dcp.load(state := {"model": model, "progress": {"step": 0}}, checkpoint_id="out/step-1")
        assert state["progress"] == {"step": 5}
        dcp.load(state := {"step": 0}, storage_reader=dcp.FileSystemReader("out/step-3"))
        assert state == {"step": 6}
    """)
