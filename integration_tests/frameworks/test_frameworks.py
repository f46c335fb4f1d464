"""Small real jobs that know nothing of fakepg. `nox -s frameworks` installs what they need."""

import importlib.metadata
import importlib.util
import json
import math
import re
from pathlib import Path

import pytest
from launching import on_gloo, under_fakepg

import fakepg

HERE = Path(__file__).parent
TITAN = [
    *("-m", "torchtitan.train", "--module=llama3", "--config=llama3_debugmodel", "--debug.seed=0"),
    *("--training.steps=3", "--training.seq_len=128", "--training.local_batch_size=4"),
    *("--training.disable_cuda_graphs", "--metrics.disable_color_printing"),
]
SPLIT = ["--parallelism.tensor_parallel_degree=2", "--parallelism.pipeline_parallel_degree=2"]


def script(name, *arguments):
    return [HERE / f"jobs/with_{name}.py", *arguments]


# Each job, the collective that shows how it is split, and how many parameters its model has.
MLP, GPT2 = 2 * 64 * 256 + 256 + 64, 109_312
JOBS = {
    "trainer-ddp": (script("trainer", "ddp"), "all_reduce", GPT2),
    "trainer-fsdp": (script("trainer", "fsdp"), "reduce_scatter", GPT2),
    "accelerate-ddp": (script("accelerate", "ddp"), "all_reduce", MLP),
    "accelerate-fsdp1": (script("accelerate", "fsdp1"), "reduce_scatter", MLP),
    "accelerate-fsdp2": (script("accelerate", "fsdp2"), "reduce_scatter", MLP),
    "lightning-ddp": (script("lightning", "ddp"), "all_reduce", MLP),
    "lightning-fsdp": (script("lightning", "fsdp"), "reduce_scatter", MLP),
    "deepspeed-1": (script("deepspeed", 1), "all_gather", MLP),
    "deepspeed-2": (script("deepspeed", 2), "all_gather", MLP),
    "deepspeed-3": (script("deepspeed", 3), "reduce_scatter", MLP),
    "megatron": (script("megatron", 2, 2), "send", None),
    "titan-fsdp": (TITAN, "reduce_scatter", 6_163_712),
    "titan-tp-pp": (TITAN + SPLIT, "send", None),
}
# What stops a job in mirror mode. docs/frameworks.md gives the causes.
IN_MIRROR_MODE = {
    "accelerate-fsdp1": "is not in the optimizer state",
    "lightning-fsdp": "is not in the optimizer state",
    "titan-tp-pp": "receives an object from a rank that does not run",
}


@pytest.fixture
def folder(tmp_path):
    """It has the tokenizer and the text that torchtitan's debug model looks for."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<s>", "</s>", *map(str, range(64))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(words[:2])
    # A prime count, so that no two ranks' shares start with the same text.
    texts = [" ".join(words[2 + (i + j) % 64] for j in range(40)) for i in range(509)]
    for name, text in {
        "tokenizer/tokenizer.json": tokenizer.to_str(),
        "tokenizer/tokenizer_config.json": json.dumps({"bos_token": "<s>", "eos_token": "</s>"}),
        "c4_test/data.json": "\n".join(json.dumps({"text": text}) for text in texts),
    }.items():
        (path := tmp_path / "tests/assets" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path


def losses_in(output):
    """torchtitan prints each step on every rank, and a negative loss where a rank has none."""
    by_step = dict(re.findall(r"step: +(\d+) +loss: +(\d\S+)", output))
    found = by_step.values() or re.findall(r"^(?:\[rank \d\] )?LOSS (\S+)$", output, re.MULTILINE)
    return [*map(float, found)]


def run(folder, size, *words):
    done = under_fakepg(folder, "run", f"--nproc-per-node={size}", "--out=run.fakepg", *words)
    assert done.returncode == 0, done.stdout
    losses = losses_in(done.stdout)
    assert len(losses) == 3, done.stdout
    return losses


def kinds_in(path):
    return {op.kind for op in fakepg.load(path)}


@pytest.mark.parametrize("framework", ["trainer", "accelerate", "lightning", "deepspeed"])
def test_run_gives_the_losses_of_gloo(folder, framework):
    """FSDP needs a GPU in these frameworks, and must give the losses of their DDP."""
    names = [name for name in JOBS if name.startswith(framework)]
    expected = losses_in(on_gloo(folder, 2, *JOBS[names[0]][0]))
    for name in names:
        words, kind, _ = JOBS[name]
        if framework == "deepspeed" and name != names[0]:
            expected = losses_in(on_gloo(folder, 2, *words))
        assert run(folder, 2, *words) == pytest.approx(expected, rel=1e-5), name
        assert kind in kinds_in(folder / "run.fakepg")


def test_megatrons_losses_do_not_depend_on_the_split(folder):
    assert run(folder, 2, *script("megatron", 2, 1)) == pytest.approx(
        run(folder, 1, *script("megatron", 1, 1)), rel=1e-5
    )
    losses = run(folder, 4, *script("megatron", 2, 2))
    assert "send" in kinds_in(folder / "run.fakepg")
    assert losses == pytest.approx(run(folder, 4, *script("megatron", 1, 2)), rel=1e-5)
    assert losses == sorted(losses, reverse=True)


@pytest.mark.parametrize(("name", "size"), [("titan-fsdp", 2), ("titan-tp-pp", 4)])
def test_torchtitan_learns(folder, name, size):
    words, kind, _ = JOBS[name]
    first, second, third = run(folder, size, *words)
    assert first == pytest.approx(math.log(2048), abs=1.5), "a guess among all of its tokens"
    assert first > second > third
    assert kind in kinds_in(folder / "run.fakepg")


def test_torchtitan_trains_the_same_in_its_cuda_graph(folder):
    graphed = [word for word in TITAN if word != "--training.disable_cuda_graphs"]
    assert run(folder, 2, *graphed) == pytest.approx(run(folder, 2, *TITAN), rel=1e-5)
    checked = under_fakepg(folder, "check", *graphed)
    assert (checked.returncode, "CUDA graph is captured" in checked.stdout) == (0, True), (
        checked.stdout
    )
    planned = under_fakepg(folder, "plan", "--world-size=8", *graphed)
    assert planned.returncode == 0, planned.stdout


@pytest.mark.parametrize("name", JOBS)
def test_check_finds_nothing_and_leaves_nothing_out(folder, name):
    words, kind, _ = JOBS[name]
    size = f"--nproc-per-node={4 if kind == 'send' else 2}"
    done = under_fakepg(folder, "check", size, "--out=r", *words)
    assert done.returncode == 0, done.stdout
    check = fakepg.load(folder / "r").check
    assert (check.outcome, check.steps, check.not_checked) == ("passed", 3, ()), done.stdout


@pytest.mark.parametrize("words", [(2, "frozen", "offloaded"), (3, "frozen"), (3, "offloaded")])
def test_check_follows_zero_with_frozen_weights_and_offloading(folder, words):
    done = under_fakepg(folder, "check", "--out=r", *script("deepspeed", *words))
    check = fakepg.load(folder / "r").check
    assert (check.outcome, check.not_checked) == ("passed", ()), done.stdout
    assert len(check.parameters) == (3 if "frozen" in words else 4)


@pytest.mark.parametrize(
    "jobs",
    [
        [(2, JOBS[f"accelerate-{mode}"][0]) for mode in ("ddp", "fsdp1", "fsdp2")],
        [(2, JOBS[f"deepspeed-{stage}"][0]) for stage in (1, 2, 3)],
        [(2, JOBS[f"trainer-{mode}"][0]) for mode in ("ddp", "fsdp")],
        [(tp, script("megatron", tp, 1)) for tp in (1, 2)],
    ],
    ids=["accelerate", "deepspeed", "trainer", "megatron"],
)
def test_values_do_not_depend_on_the_layout(folder, jobs):
    for index, (size, words) in enumerate(jobs):
        under_fakepg(
            folder, "run", f"--nproc-per-node={size}", "--values", f"--out={index}", *words
        )
        done = under_fakepg(folder, "diff", "--values", 0, index)
        assert (done.returncode, "agree in 3 steps" in done.stdout) == (0, True), done.stdout


@pytest.mark.parametrize("name", JOBS)
def test_mirror(folder, name):
    words, kind, _ = JOBS[name]
    rank = 63 if name == "megatron" else 0
    done = under_fakepg(folder, "mirror", "--world-size=64", f"--rank={rank}", "--out=r", *words)
    assert done.returncode == (name in IN_MIRROR_MODE), done.stdout
    assert IN_MIRROR_MODE.get(name, "") in done.stdout
    if name != "titan-tp-pp":
        assert [*map(math.isfinite, losses_in(done.stdout))] == [True] * 3, done.stdout
        assert kind in kinds_in(folder / "r")


@pytest.mark.parametrize("name", JOBS)
def test_plan(folder, name):
    words, kind, parameters = JOBS[name]
    done = under_fakepg(folder, "plan", "--world-size=8", "--out=r", *words)
    assert done.returncode == 0, done.stdout
    plan = fakepg.load(folder / "r").plan
    assert (plan.steps, len(plan.ranks)) == (3, 2 if kind == "send" else 1)
    assert kind in {each.kind for each in plan.ranks[0].traffic}
    if parameters:  # Adam keeps two floats for each parameter that the rank updates.
        share = parameters if name.endswith("ddp") else parameters / 8
        kind = [*plan.worst.at_peak].index("optimizer state")
        state = max(sample.allocated[kind] for sample in plan.worst.memory)
        assert 8 * share <= state <= 8 * share + 2**16, "and the allocator rounds"


@pytest.mark.parametrize(
    "name",
    ["trainer-ddp", "accelerate-fsdp2", "lightning-ddp", "deepspeed-2", "megatron", "titan-fsdp"],
)
def test_a_dry_run_resumes_from_a_real_checkpoint_and_leaves_it(folder, name):
    def go(steps, *command):
        words = script("megatron", 2, 1) if name == "megatron" else JOBS[name][0]
        if name.startswith("titan"):
            words = [*words, f"--training.steps={steps}", "--checkpoint.enable"]
            words += ["--checkpoint.no-last-save-model-only", "--training.seq_len=32"]
            words += ["--training.mixed_precision_param=float32"]
        done = under_fakepg(folder, *command, *words, STEPS=str(steps))
        assert done.returncode == 0, done.stdout
        return done.stdout

    def files():
        return {p: (p.stat().st_ctime_ns, p.is_dir() or p.read_bytes()) for p in folder.rglob("*")}

    first, before = losses_in(go(3, "run", "--nproc-per-node=2")), files()
    checked = go(6, "check")
    planned = go(6, "plan", "--world-size=2", "--steps=9")
    for printed in (checked, planned, go(6, "mirror", "--world-size=2")):
        assert "this dry run has changed none of your files" in printed, printed
    assert files() == before
    resumed = losses_in(go(6, "run", "--nproc-per-node=2"))[-3:]
    assert losses_in(checked)[-3:] == pytest.approx(resumed, rel=1e-5)
    assert resumed != pytest.approx(first, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "warnings"),
    [
        ("trainer-ddp", ["middle of its save"]),  # It would resume from the half-written folder.
        ("accelerate-fsdp2", ["other data"]),
        ("lightning-ddp", ["other data"]),  # Lightning starts an interrupted epoch's loader again.
        ("deepspeed-2", []),
    ],
)
def test_the_drills_find_only_what_a_job_that_saves_does_lose(folder, name, warnings):
    words = ("check", "--drills=all", "--out=r", *JOBS[name][0])
    done = under_fakepg(folder, *words, STEPS="3", SAVE_STEPS="2")
    check = fakepg.load(folder / "r").check
    print(check)
    assert (check.outcome, len(check.findings)) == ("passed", len(warnings)), done.stdout
    assert all(what in each.summary for what, each in zip(warnings, check.findings, strict=True))
    assert check.drills[0].note.startswith("resumed after step 2"), done.stdout


ACCELERATE = ("script", "ops", "sync", "distributed_data_loop", "ddp_comm_hook", "merge_weights")


@pytest.mark.parametrize("name", ACCELERATE)
def test_the_scripts_that_accelerate_ships(tmp_path, name):
    home = Path(importlib.util.find_spec("accelerate").origin).parent
    words = ("--nproc-per-node=2", "--out=r", home / f"test_utils/scripts/test_{name}.py")
    done = under_fakepg(tmp_path, "run", *words)
    assert done.returncode == 0, done.stdout
    assert kinds_in(tmp_path / "r"), "its ranks are one job"


def test_a_script_that_never_names_a_gpu_is_one_job(tmp_path):
    (tmp_path / "train.py").write_text(
        "import accelerate, torch\n"
        "it = accelerate.Accelerator()\n"
        "ranks = it.gather(torch.tensor([it.process_index], device=it.device))\n"
        "it.print(it.device, ranks.tolist())"
    )
    done = under_fakepg(
        tmp_path, "run", "--nproc-per-node=2", "train.py", ACCELERATE_DEBUG_MODE="1"
    )
    assert "[rank 0] cuda:0 [0, 1]" in done.stdout


def test_a_model_is_loaded_under_zero_3(tmp_path):
    words = ("run", "--nproc-per-node=2", *script("zero3_loading"))
    done = under_fakepg(tmp_path, *words)
    assert done.stdout.count("SHARDED True") == 2, done.stdout
    assert "MismatchError" in under_fakepg(tmp_path, *words, "one at a time").stdout


def test_the_docs_give_the_versions_that_ran():
    page = (HERE.parents[1] / "docs/frameworks.md").read_text()
    for name in re.findall(r"^(\S+)==", (HERE / "requirements.txt").read_text(), re.MULTILINE):
        assert f"{name} {importlib.metadata.version(name).partition('+')[0]}" in page
