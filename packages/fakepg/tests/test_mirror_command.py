import json

import pytest

import fakepg
from fakepg._cli import main


def test_an_unchanged_script_gets_torchruns_world(cli, tmp_path):
    (tmp_path / "beside.py").write_text("VALUE = 7")
    script = """
        import os, sys, torch, torch.distributed as dist
        from torch.distributed import init_process_group
        from beside import VALUE
        init_process_group("nccl", device_id=torch.device("cuda", 3))
        names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK".split()
        print(__name__, VALUE, sys.argv[1:], dist.get_backend(), *(os.environ[n] for n in names))
        side = dist.new_group(backend="gloo")
        dist.monitored_barrier(side)
        half = dist.split_group(split_ranks=[[*range(32)], [*range(32, 64)]], group_desc="half")
        store = dist.TCPStore("localhost", 1, 64, False)
        store.set("key", "value")
        x = torch.ones(4, device="cuda:3")
        dist.all_reduce(x, group=half)
        batch = dist.batch_isend_irecv([dist.P2POp(dist.isend, x, 0), dist.P2POp(dist.isend, x, 1)])
        print(x[0].item(), side._get_sequence_number_for_group(), len(batch), store.get("key"))
        os.chdir("/")
        sys.exit(3)
    """
    flags = ("--world-size", 64, "--rank", 43, "--out", "run.fakepg")
    done = cli("mirror", *flags, "train.py", "--", "--rank", "x", script=script)
    assert done.returncode == 3, done.stderr
    first, second, *table = done.stdout.splitlines()
    assert first == "__main__ 7 ['--rank', 'x'] nccl 43 64 3 8 5"
    assert second == "32.0 1 1 b'value'"
    row = "half 32 all_reduce 1 16 B 16 B train.py:13 dist.all_reduce(x, group=half)"
    assert row in [" ".join(line.split()) for line in table]

    assert cli("report", "run.fakepg").stdout.splitlines() == table[2:]
    report = json.loads(cli("report", "run.fakepg", "--json").stdout)
    assert (report["calls"], report["sent_bytes"], report["job"]["world_size"]) == (4, 48, 64)


def test_a_module_that_raises_still_gets_its_table_and_recording(cli, tmp_path):
    script = """
        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        init_device_mesh("cpu", (2, 3))
        dist.barrier()
        raise KeyError("lost")
    """
    done = cli("mirror", "--world_size=6", "--out", "run.fakepg", "-m", "train", script=script)
    assert done.returncode == 1
    assert done.stderr.endswith("KeyError: 'lost'\n")
    assert "runpy" not in done.stderr
    assert "train.py:4" in done.stdout
    assert [op.kind for op in fakepg.load(tmp_path / "run.fakepg").ops] == ["barrier"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("mirror train.py", "expected --world-size"),
        ("mirror --world-size 4", "expected a script"),
        ("mirror --world-size 4 --rank 4 train.py", "a rank from 0 to 3, got 4"),
        ("mirror --world-size 4 --nproc-per-node 3 train.py", "to divide 4, got 3"),
        ("mirror --world-size 4 missing.py", "no script 'missing.py'"),
        ("mirror --world-size 4 -m missing.thing", "no module 'missing.thing'"),
        ("mirror --world-size 4 --out no/run.fakepg train.py", "--out cannot be written"),
        ("mirror --world-size 4 --out train.py train.py", "would overwrite the script"),
        ("report train.py", "train.py is not a fakepg recording"),
        ("report missing.fakepg", "No such file"),
    ],
)
def test_a_wrong_command_line_is_refused_before_anything_runs(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("print('ran')")
    assert main(arguments.split()) == 2
    out, error = capsys.readouterr()
    assert (out, message in error) == ("", True)


@pytest.mark.slow
def test_a_sharded_checkpoint_is_not_written_and_an_older_one_stays(cli, tmp_path):
    script = """
        import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
        from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor
        dist.init_process_group("gloo")
        weight = torch.arange(8.0) + dist.get_world_size()
        mesh = DeviceMesh("cpu", range(dist.get_world_size()))
        dcp.save({"weight": distribute_tensor(weight, mesh, [Shard(0)])}, checkpoint_id="saved")
    """
    whole = cli("mirror", "--world-size=1", "--no-dry-run", "train.py", script=script)
    before = {path: path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    part = cli("mirror", "--world-size=4", "--no-dry-run", "train.py")
    assert (whole.returncode, part.returncode) == (0, 0), part.stderr
    assert ["was not written" in each.stderr for each in (whole, part)] == [False, True]
    assert {path: path.read_bytes() for path in (tmp_path / "saved").iterdir()} == before != {}
