"""Whose rules a new group follows: those of the backends that torch would have given it."""

import torch
import torch.distributed as dist

from fakepg._backend import BACKEND
from fakepg._backend.groups import Rules, Sides
from fakepg._device import switch
from fakepg._launch.job import Semantics

_ON_GPUS = Rules(nccl=True, takes_host=False)


def sides_for(asked: str, semantics: Semantics | None) -> Sides:
    if "nccl" in asked:
        switch.start_if_waiting()
    has_gpus = switch.is_on()
    if asked == dist.Backend.UNDEFINED and torch.cuda.is_available():
        asked = "nccl"
    if ":" in asked:
        names = dict(pair.split(":") for pair in asked.split(","))
    else:
        names = {"cuda": asked} if "nccl" in asked else {"cpu": asked, "cuda": asked}

    if semantics:
        shown = (names.get("cuda") or asked) if has_gpus and ":" not in asked else BACKEND
        return Sides(*[Rules(shown, semantics == "nccl")] * 2)
    if asked == BACKEND and has_gpus:  # Nobody has asked for NCCL, or for a GPU for each rank.
        return Sides(Rules(), _ON_GPUS._replace(shares_gpus=True))
    if asked == dist.Backend.UNDEFINED and switch.is_waiting():
        return Sides(Rules(), _ON_GPUS)

    def rules(name: str | None) -> Rules | None:
        if name is None:
            return None
        is_nccl = "nccl" in name
        return Rules(name, is_nccl, not is_nccl) if has_gpus else Rules(nccl=is_nccl)

    host, gpu = rules(names.get("cpu")), rules(names.get("cuda"))
    # With no virtual GPU, a tensor's device says nothing, so the group takes any.
    return Sides(host, gpu) if has_gpus else Sides(host or gpu or Rules(), gpu or host or Rules())
