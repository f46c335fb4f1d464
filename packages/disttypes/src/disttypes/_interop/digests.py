"""Compares the gradients that claim to be replicated, since `r.chunk(n)[rank]` fools every rule.

A gradient's digest is its length and a few projections on random signs. Two digests are about as
far apart as their gradients, so rounding stays small in them, as it would not in a hash.
"""

from __future__ import annotations

import functools
import weakref
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F

from disttypes import _torch
from disttypes._autograd.ledger import WHOLE, Account
from disttypes._interop.experts import DTensorAccount
from disttypes._spec import Axis
from disttypes._tensor import callers, meshes

_PROJECTIONS, _WIDTH = 4, 1024
_ROWS = 64
"""Of a digest. Parameters share them, so that the call has one size whatever a rank holds."""
_TOLERANCE = 0.03
"""Of a gradient's length. Kernels that add in any order stay below it, also in bfloat16."""

Named = tuple[Account, str]


@dataclass
class _Schedule:
    first: int = 3
    every: int = 250


_schedule = _Schedule()
_steps = weakref.WeakKeyDictionary[torch.optim.Optimizer, int]()


def compare_gradients(*, first: int = 3, every: int = 250) -> None:
    """Choose the steps of each optimizer in which the ranks compare their replicated gradients.

    Those are the `first` ones, and each whose number `every` divides. 0 is none. Call it alike on
    every rank.
    """
    if not all(type(each) is int and each >= 0 for each in (first, every)):
        raise ValueError(f"first and every count steps, from 0. Got {first!r} and {every!r}")
    _schedule.first, _schedule.every = first, every


def is_due(optimizer: torch.optim.Optimizer) -> bool:
    """Counts a step. An optimizer inside another may have other parameters on each rank."""
    step = _steps[optimizer] = _steps.get(optimizer, 0) + 1
    is_chosen = step <= _schedule.first or (_schedule.every > 0 and step % _schedule.every == 0)
    return is_chosen and callers.optimizer_steps() == 1 and not _torch.is_capturing()


def require_equal(named: Sequence[Named]) -> None:
    """One all-reduce for each axis. A rank that has found a difference still makes them all."""
    by_group: dict[dist.ProcessGroup, list[tuple[Account, str, Axis]]] = {}
    for account, which in named:
        for axis in account.spec.replicated():
            if account.group(axis).size() > 1 and account.device().type != "meta":
                by_group.setdefault(account.group(axis), []).append((account, which, axis))
    problem = None
    with _torch.untyped(), torch.no_grad():
        digest_of = functools.cache(_digest)
        for group, members in by_group.items():
            rows = torch.zeros(_ROWS, _PROJECTIONS + 2, device=members[0][0].device())
            shared = [index * _ROWS // max(len(members), _ROWS) for index in range(len(members))]
            for row, (account, _, axis) in zip(shared, members, strict=True):
                if account.kind(axis) == WHOLE:
                    rows[row] += digest_of(account).to(rows.device)
            layout = zlib.crc32(repr([which for _, which, _ in members]).encode()) >> 8
            found = _differing(rows, layout, group)
            suspects = [each for each, row in zip(members, shared, strict=True) if row == found]
            if suspects and not problem:
                problem = _broken_promise(suspects)
    if problem:
        raise RuntimeError(problem)


@functools.lru_cache(64)
def _signs(count: int, seed: int, device: torch.device) -> torch.Tensor:
    generator, shape = torch.Generator().manual_seed(seed), (count, _PROJECTIONS)
    bits = torch.randint(2, shape, generator=generator, dtype=torch.float32, device="cpu")
    return bits.mul_(2).sub_(1).to(device)


def _digest(account: Account) -> torch.Tensor:
    """The projections, the squared length and the number of elements."""
    gradient = account.gradient()
    assert gradient is not None
    flat = gradient.to_dense().resolve_conj()
    flat = (torch.view_as_real(flat) if flat.is_complex() else flat).reshape(-1).float()
    matrix = F.pad(flat, (0, -len(flat) % _WIDTH)).view(-1, _WIDTH)
    columns, rows = _signs(_WIDTH, 0, flat.device), _signs(len(matrix), 1, flat.device)
    rest = torch.stack([flat.dot(flat), flat.new_full((), len(flat))])
    return torch.cat([(matrix @ columns * rows).sum(0), rest])


def _differing(rows: torch.Tensor, layout: int, group: dist.ProcessGroup) -> int | None:
    """The first row in which the ranks differ, if their optimizers have the same parameters."""
    is_broken = ~rows.isfinite().all(1, keepdim=True)  # A backend's maximum may drop a NaN.
    table = torch.cat([rows.masked_fill(is_broken, 0), is_broken], 1)
    table = F.pad(table, (0, 1), value=layout)
    both = meshes.to_device_of(group, torch.stack([table, -table]))
    dist.all_reduce(both, op=dist.ReduceOp.MAX, group=group)
    spread, (squares, counts) = both.sum(0), both[0, :, _PROJECTIONS : _PROJECTIONS + 2].T
    # A gradient that is zero but for rounding, as a key's bias is, is measured against the others.
    usual = counts * (squares.sum() / counts.sum().clamp(min=1))
    distance = spread[:, :_PROJECTIONS].square().mean(1)
    differs = (distance > _TOLERANCE**2 * squares.maximum(usual)) | (spread[:, -2] > 0)
    found = (differs & (spread[:, -1] == 0)).tolist()
    return found.index(True) if any(found) else None


def _broken_promise(suspects: list[tuple[Account, str, Axis]]) -> str:
    account, which, axis = suspects[0]
    others = f", or of one of the {len(suspects) - 1} after it," if suspects[1:] else ""
    cause = (
        "Some tensor is typed as replicated and is not. A common cause is a choice by rank, as in "
        "x.chunk(n)[rank]: write x.shard(dim) there. To find the line, run the forward and "
        "backward passes inside `with disttypes.checked():`"
    )
    if isinstance(account, DTensorAccount):
        cause = (
            "If its to_local() meets rank-local data, write disttypes.local_shard(parameter) "
            "there. Otherwise some DTensor is placed as Replicate() and differs by rank"
        )
    return (
        f"the gradient of replicated {which}{others} differs between the ranks"
        f"{account.spec.over(axis)}, so this step would part the replicas. {cause}"
    )
