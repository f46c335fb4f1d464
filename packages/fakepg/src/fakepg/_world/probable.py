"""What becomes of a deadlock that is probable, and not certain."""

import time
from dataclasses import replace

from fakepg._launch.output import has_terminal
from fakepg._model import Config, Finding, WorldError
from fakepg._model.report import explanation


class ProbableDeadlockError(WorldError):
    """It has lasted too long, with nobody there to end it. The outcome is inconclusive."""

    def reason(self) -> str:
        source = self.finding.source
        where = f", at {source}" if source else ""
        return f"a deadlock is probable{where}. {self.finding.advice}"


class Patience:
    """With no terminal and no timeout, a job that stays suspect is ended."""

    def __init__(self, config: Config) -> None:
        self._seconds = config.waits.probable_deadlock
        self._is_limited = config.timeout is None and not has_terminal()
        self._since: float | None = None

    def notice(self, suspicion: Finding) -> str:
        what_next = "If it is stuck, press Ctrl-C, or set a timeout."
        if self._is_limited:
            what_next = (
                f"There is no terminal, so it is ended if that lasts {self._seconds:g} s more."
            )
        return explanation(replace(suspicion, advice=f"{suspicion.advice} {what_next}"))

    def run_out(self, suspicion: Finding | None) -> ProbableDeadlockError | None:
        """Call this after each look, with what it found."""
        now = time.monotonic()
        self._since = (self._since or now) if suspicion else None
        if not (suspicion and self._is_limited and now - (self._since or now) >= self._seconds):
            return None
        advice = (
            f"The job was ended after {self._seconds:g} s of that, since there is no terminal. If "
            "it is only slow, give it a timeout, which takes the place of that limit."
        )
        return ProbableDeadlockError(replace(suspicion, advice=advice))
