"""What is to run."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

Semantics = Literal["gloo", "nccl"]


@dataclass(frozen=True)
class Job:
    body: Callable[[], Any]
    """What every rank calls."""
    world_size: int
    per_node: int
    semantics: Semantics | None = None
    """Whose rules its groups are held to. None follows the backend that each asks for."""
    forks: bool = True
    """Whether its workers, such as a DataLoader's, are forks whatever Python's default is."""

    def __post_init__(self) -> None:
        if self.semantics not in (None, "gloo", "nccl"):
            raise ValueError(f"expected semantics to be 'gloo' or 'nccl', got {self.semantics!r}")

    def variables(self, rank: int) -> dict[str, str]:
        """The environment that torchrun gives to a rank."""
        values = {
            "RANK": rank,
            "WORLD_SIZE": self.world_size,
            "LOCAL_RANK": rank % self.per_node,
            "LOCAL_WORLD_SIZE": self.per_node,
            "GROUP_RANK": rank // self.per_node,
            "GROUP_WORLD_SIZE": self.world_size // self.per_node,
            "ROLE_NAME": "default",
            "ROLE_RANK": rank,
            "ROLE_WORLD_SIZE": self.world_size,
            # Nothing listens here. Scripts and frameworks only expect the variables to be set.
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": os.environ.get("MASTER_PORT", "29500"),
            "TORCHELASTIC_RESTART_COUNT": 0,
            "TORCHELASTIC_MAX_RESTARTS": 0,
            "TORCHELASTIC_RUN_ID": "none",
            "TORCHELASTIC_USE_AGENT_STORE": False,
        }
        return {name: str(value) for name, value in values.items()}
