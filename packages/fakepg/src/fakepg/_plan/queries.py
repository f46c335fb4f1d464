"""What a script learns when it asks about the planned GPU's memory."""

from typing import Any

from fakepg._compat import driver
from fakepg._plan import storage
from fakepg._plan.device import PlannedGpu


class PlannedMemory(driver.Memory):
    def __init__(self, gpu: PlannedGpu) -> None:
        self.name = f"NVIDIA {gpu.cluster.name.upper()} (planned)"
        self._accounts, self._total = gpu.accounts, int(gpu.cluster.gpu_memory)

    def _current(self, which: str) -> int:
        self._accounts.settle()
        return int(getattr(self._accounts.allocator, which))

    def stats(self, gpu: int) -> Any:
        stats = driver.Memory.stats(gpu)
        for name, which in (("allocated",) * 2, ("active", "allocated"), ("reserved",) * 2):
            figures = {"current": self._current(which), "peak": self._accounts.peaks[which]}
            stats[f"{name}_bytes"]["all"].update(figures)
        return stats

    def free_and_total(self, gpu: int) -> tuple[int, int]:
        return max(self._total - self._current("reserved"), 0), self._total

    def reset_peaks(self, gpu: int) -> None:
        self._accounts.peaks = {which: self._current(which) for which in self._accounts.peaks}

    def empty_cache(self) -> None:
        self._accounts.settle()
        self._accounts.allocator.empty_cache()

    def resize(self, real: Any, resized: Any, size: int) -> object:
        return storage.resize(real, resized, size)
