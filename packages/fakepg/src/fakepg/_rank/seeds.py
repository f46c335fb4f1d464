"""Makes the random numbers of a script that sets no seed the same in each run of a check.

They still differ between ranks, and between a rank's workers, as they would.
"""

import multiprocessing
import os
import random

import numpy as np
import torch

from fakepg._compat import internals
from fakepg._compat.patching import Patch, apply_for_good, by

_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")


def seed_all(rank: int) -> None:
    """Call this before the script starts."""
    entropy = random.Random(f"rank {rank}")
    random.seed(entropy.getrandbits(64))
    np.random.seed(entropy.getrandbits(32))
    torch.manual_seed(entropy.getrandbits(63))
    why = "A generator with no seed, such as `default_rng()`, takes one from there"
    apply_for_good([Patch(*internals.NUMPY_ENTROPY, by(entropy.getrandbits), why)])
    os.register_at_fork(
        after_in_parent=entropy.random, after_in_child=lambda: entropy.seed(entropy.random())
    )


def seed_torch() -> None:
    """For a process that has just imported torch. It may have seeded the other generators."""
    known = (multiprocessing.current_process().name, *map(os.environ.get, _RANK_VARIABLES))
    torch.manual_seed(random.Random(repr(known)).getrandbits(63))
