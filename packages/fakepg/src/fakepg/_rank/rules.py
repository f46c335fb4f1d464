"""Whose rules a new group follows: those of the backends that torch would have given it."""

import torch
import torch.distributed as dist

from fakepg._backend import BACKEND
from fakepg._backend.groups import Rules, RulesByDevice
from fakepg._compat import internals
from fakepg._device import switch
from fakepg._model import Config

_ON_GPUS = Rules(nccl=True, takes_host=False)


def rules_for(asked: str, config: Config) -> RulesByDevice:
    if "nccl" in asked:
        switch.before_nccl(config)
    has_gpus = switch.is_on()
    if asked == dist.Backend.UNDEFINED and torch.cuda.is_available():
        asked = "nccl"
    if ":" in asked:
        names = dict(pair.split(":") for pair in asked.split(","))
    else:
        names = {"cuda": asked} if "nccl" in asked else {"cpu": asked, "cuda": asked}

    if semantics := config.semantics:
        shown = (names.get("cuda") or asked) if has_gpus and ":" not in asked else BACKEND
        return RulesByDevice(*[Rules(shown, semantics == "nccl")] * 2)
    if asked == BACKEND and has_gpus:  # Nobody has asked for NCCL, or for a GPU for each rank.
        return RulesByDevice(Rules(), _ON_GPUS._replace(shares_gpus=True))

    def rules(name: str | None) -> Rules | None:
        if name is None:
            return None
        is_nccl = "nccl" in name
        return Rules(name, is_nccl, not is_nccl) if has_gpus else Rules(nccl=is_nccl)

    host, gpu = rules(names.get("cpu")), rules(names.get("cuda"))
    if has_gpus or (config.cuda != "off" and internals.has_gpu()):
        return RulesByDevice(host, gpu)
    # With no GPU, host tensors stand in for a GPU's.
    return RulesByDevice(host or gpu or Rules(), gpu or host or Rules())
