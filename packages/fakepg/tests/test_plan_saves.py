"""What a plan does to files. Plain Python, on a copy of them, says what a script should see."""

import contextlib
import os
import shutil
import textwrap
from pathlib import Path

import pytest
import torch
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
    before = {path: described(path) for path in Path().rglob("*")}
    yield
    assert {path: described(path) for path in before} == before


def described(path):
    found = path.lstat()
    if path.is_symlink() or path.is_dir():
        return found.st_ino, found.st_mode, path.is_symlink() and os.readlink(path)
    return found.st_ino, found.st_mode, found.st_mtime_ns, path.read_bytes()


def new_files():
    names = {str(path) for path in Path().rglob("*") if path.is_symlink() or path.is_file()}
    return names - {*BEFORE, "out/latest", "train.py"}


VIEW = """
def view(folder="."):
    found = {}
    for entry in os.scandir(folder):
        if entry.is_symlink():
            found[entry.name] = (os.readlink(entry.path), os.path.exists(entry.path))
        elif entry.is_dir():
            found[entry.name] = view(entry.path)
        elif entry.name != "train.py":
            found[entry.name] = (Path(entry.path).read_text(), entry.stat().st_size)
    return sorted(found.items())

def tried(line):
    try:
        exec(line)
    except OSError as error:
        return type(error).__name__, view()
    return view()
"""
CHANGES = {
    "overwrite": """
        Path("best.pt").write_text("new")
        with open("notes.txt", "r+") as file: file.write("N"); assert file.name == "notes.txt"
        Path("empty.txt").write_text("full")
        os.truncate("out/step-1/model.pt", 3)
        Path("out/latest/model.pt").write_text("through a link")
        open("best.pt", "x")
        with open("best.pt", "a") as file: file.write("er")
    """,
    "copy": """
        Path("new").write_text("new"); os.chmod("new", 0o600); shutil.copy2("new", "best.pt")
        shutil.copytree("out/step-1", "out/step-2", dirs_exist_ok=True)
        Path("notes.txt").touch(); os.chmod("notes.txt", 0o600)
        os.link("notes.txt", "again"); os.remove("notes.txt"); Path("again").write_text("other")
    """,
    "replace": """
        Path("best.tmp").write_text("new"); os.replace("best.tmp", "best.pt")
        os.replace("best.tmp", "best.pt")
        Path("best.pt").rename("old.pt")
        os.rename("notes.txt", "notes.old"); Path("notes.old").write_text("other")
        os.rename("empty.txt", "best.pt"); os.rename("best.pt", "empty.txt")
        os.rename("old.pt", "out")
        Path("best.pt").unlink()
        open("best.pt", "x").close()
    """,
    "rotate": """
        os.rmdir("out/step-1")
        os.remove("out/step-1")
        shutil.rmtree("out/step-1"); assert not os.access("out/step-1", os.F_OK)
        Path("out/step-1/model.pt").write_text("no folder")
        os.makedirs("out/step-1/deep"); Path("out/step-1/other").write_text("new")
        os.mkdir("tmp"); Path("tmp/model.pt").write_text("new"); os.rename("tmp", "out/step-2")
        shutil.move("out/step-2", "out/old"); os.rename("tmp", "out/step-2")
        shutil.rmtree("out/old")
        assert sorted(p.name for p in Path("out").glob("step-*")) == ["step-1", "step-2"]
        shutil.rmtree("out"); os.makedirs("out/step-2")
    """,
    "link": """
        os.symlink("step-1", "out/latest")
        os.remove("out/latest"); os.symlink("step-1", "out/latest")
        assert Path("out/latest/model.pt").read_text() == "the real step 1"
        os.symlink("step-2", "out/next"); os.replace("out/next", "out/latest")
        Path("out/latest/model.pt").write_text("new")
    """,
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_script_sees_its_changes_to_files_that_stay_as_they_were(kind, tmp_path):
    lines = textwrap.dedent(CHANGES[kind]).strip().splitlines()
    work = os.getcwd()
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, work)
        os.chdir(shutil.copytree(work, tmp_path / "copy", symlinks=True))
        exec(VIEW, names := {"os": os, "shutil": shutil, "Path": Path})
        expected = [(line, names["tried"](line)) for line in lines]
    plan(f"{VIEW}\nfor line, view_ in {expected}: assert (v := tried(line)) == view_, (line, v)")
    assert not any(name.startswith("out/step-1/") for name in new_files())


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
    assert new_files() == {"train.log"}
    assert sorted(os.listdir("out")) == ["latest", "step-1", "step-2"]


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
    assert not new_files()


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
    assert not new_files()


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
    assert not new_files()
    assert not os.path.exists("out/step-3")


@pytest.mark.skipif(not hasattr(torch.jit, "save"), reason="this torch cannot save TorchScript")
def test_a_scripted_module_does_not_replace_a_file():
    plan('torch.jit.save(torch.jit.script(nn.Linear(2, 2)), "best.pt")')
