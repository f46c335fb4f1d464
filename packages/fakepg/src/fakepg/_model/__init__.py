"""Plain data and its files: options, calls, recordings, plans and reports. None needs torch."""

from fakepg._model.config import Config, Fault
from fakepg._model.errors import (
    DeadlockError,
    DesertionError,
    MismatchError,
    RankState,
    StreamRaceError,
    WorldError,
)
from fakepg._model.op import Frame, Group, Op
from fakepg._model.plan import Plan, PlanError
from fakepg._model.rank_plan import Holder, RankPlan, Sample, Span, Traffic
from fakepg._model.ranks import describe_ranks
from fakepg._model.recording import Recording, Run
from fakepg._model.report import Check, Drill, Evidence, Finding, Report
from fakepg._model.spool import Packed, Spool
