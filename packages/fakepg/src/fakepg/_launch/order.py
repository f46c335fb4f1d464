"""What fakepg tells each process of a command. A variable names the folder that holds it."""

import importlib.metadata
import os
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from fakepg._model import Config

VARIABLE = "FAKEPG_COMMAND"


@dataclass(frozen=True)
class Order:
    purpose: Literal["join", "watch", "capture"]
    """Whether a job becomes a world, is only reported, or is stopped to learn how it starts."""
    folder: str
    """Only this user can enter it."""
    config: Config = field(default_factory=Config)

    @classmethod
    def inherited(cls) -> "Order | None":
        """None in a process that has outlived the command."""
        try:
            order: Order = pickle.loads(Path(os.environ[VARIABLE], "order").read_bytes())
        except FileNotFoundError:
            return None
        return order

    def publish(self) -> dict[str, str]:
        """Gives the variables that lead a process to it."""
        Path(self.folder, "order").write_bytes(pickle.dumps(self))
        loading = {} if self.purpose == "watch" else {"TORCH_DEVICE_BACKEND_AUTOLOAD": "1"}
        return {VARIABLE: self.folder, **loading}

    @property
    def address(self) -> str:
        return os.path.join(self.folder, "hub")

    @property
    def notes(self) -> str:
        """A file to which the processes append."""
        return os.path.join(self.folder, "notes")


def check_installed() -> None:
    if "fakepg" not in importlib.metadata.entry_points(group="torch.backends").names:
        raise ValueError(
            "torch cannot find fakepg's entry point, so the command would run without fakepg. "
            "Install fakepg with pip"
        )
