"""What each release wrote still opens whole, and what was written for it still runs."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from released import capture

import fakepg
from disttypes import PartialTensor, ReplicatedTensor

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("released/*/names.json"))
FILES = [
    path for each in RELEASES for path in each.iterdir() if path.suffix in (".fakepg", ".toml")
]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def within(new, old):
    """`new`, less the keys that have been added since `old`."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: within(new[key], old[key]) for key in old if key in new}
    if isinstance(new, list) and isinstance(old, list) and len(new) == len(old):
        return list(map(within, new, old))
    return new


def accepts(new, old):
    """Whether each call that fits the parameters `old` means the same with `new`."""
    if old is None or new is None:
        return old is None
    positional = [each for each in old if "POSITIONAL" in each[1]]
    added = [each for each in new if each not in old]
    return (
        new[: len(positional)] == positional
        and all(each in new for each in old)
        and all(kind.startswith("VAR") or default for _, kind, *default in added)
    )


@pytest.mark.parametrize("path", sorted(FILES), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_file_opens_whole(path, tmp_path):
    expected = json.loads(path.with_name("contents.json").read_text())[path.name]
    if path.suffix == ".fakepg":  # Whatever a load drops is missing after a save too.
        fakepg.load(path).save(path := tmp_path / path.name)
    assert within(capture.contents(path), expected) == expected


@each_release
def test_pickled_tensors_load(release):
    with fakepg.init(1, 2):
        saved = torch.load(release / "tensors.pt", weights_only=True)
        assert list(map(type, saved.values())) == [ReplicatedTensor] * 2 + [PartialTensor] * 2
        assert [each.to_local().tolist() for each in saved.values()] == [[[1, 2]], [3], [4, 5], 6]
        assert (saved["replicated"].dtype, saved["replicated"].note) == (
            torch.bfloat16,
            "set by the user",
        )
        assert isinstance(saved["parameter"], torch.nn.Parameter)
        assert saved["parameter"].requires_grad
        assert [saved[name].reduce_op for name in ("sum", "max")] == [
            dist.ReduceOp.SUM,
            dist.ReduceOp.MAX,
        ]


@each_release
def test_every_name_is_there_and_takes_its_arguments(release):
    released, present = json.loads((release / "names.json").read_text()), capture.names()
    assert not released.keys() - present.keys()
    assert not {
        name: present[name] for name in released if not accepts(present[name], released[name])
    }


@each_release
def test_every_flag_is_there_and_means_the_same(release):
    released, present = json.loads((release / "flags.json").read_text()), capture.flags()
    for flag, old in released.items():
        new = present[flag]
        assert set(old["choices"] or ()) <= set(new["choices"] or old["choices"] or ()), flag
        assert {**new, "choices": None} == {**old, "choices": None}, flag
    assert not [flag for flag in present.keys() - released.keys() if present[flag]["required"]]


@pytest.mark.parametrize(
    ("new", "is_accepted"),
    [
        (lambda a, b=1, d=3, *, c=2, e=4: 0, True),
        (lambda a, b=1, *, c=2, e: 0, False),
        (lambda a, d=3, b=1, *, c=2: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda x, b=1, *, c=2: 0, False),
        (lambda a, b=1: 0, False),
    ],
)
def test_only_an_optional_addition_counts_as_compatible(new, is_accepted):
    old = capture.parameters(lambda a, b=1, *, c=2: 0)
    assert accepts(capture.parameters(new), old) == is_accepted
