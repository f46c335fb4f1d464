"""`fakepg.spawn`, and worlds from a template that stays warm."""

import functools
import operator
import os
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from fakepg._compat import internals, versions
from fakepg._device import switch
from fakepg._launch import forked, template
from fakepg._model import Config, Fault
from fakepg._model import cluster as clusters
from fakepg._model.config import Cuda, Semantics
from fakepg._rank import pickling, raised
from fakepg._sandbox.dry_run import Sandbox
from fakepg._world import forking
from fakepg._world.result import Result
from fakepg._world.supervisor import RankRaised

Returned = TypeVar("Returned")


@versions.noted_on_errors()
def spawn(
    fn: Callable[..., Returned],
    world_size: int,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    semantics: Semantics | None = None,
    *,
    faults: Sequence[Fault] = (),
    shuffle: int | None = None,
    timeout: float | None = None,
    cuda: bool = False,
    cluster: str | os.PathLike[str] = clusters.USUAL,
    ignore: Sequence[str] = (),
) -> list[Returned]:
    """Call `fn(*args, **kwargs)` on every rank of a world, and return the results by rank.

    The default group is ready inside `fn`. It follows gloo's rules, unless `semantics` is "nccl" or
    `fn` makes a group that asks for NCCL. A rank that was killed on purpose gives None. If there is
    no real GPU, then with `cuda`, or once a group asks for NCCL, each rank sees a virtual GPU for
    each rank. CUDA tensors then follow NCCL's rules, and reach the caller as host tensors.
    `cluster` names their card, as `--cluster` does. `ignore=["stream-race"]` waives races.

    A rank's exception is raised here with its own type and traceback, and its rank as `.rank`. A
    fault raises a `WorldError`, as does running for more than `timeout` seconds.
    """
    if not callable(fn):
        raise TypeError(f"expected a function to run on each rank, got {fn!r}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"expected args to be a tuple, got a {type(args).__name__}. Pass (value,)")
    if isinstance(ignore, str) or {*ignore} - {"stream-race"}:
        raise ValueError(f"expected ignore to be a list from ['stream-race'], got {ignore!r}")
    config = config_for(
        world_size,
        semantics=semantics,
        faults=tuple(faults),
        shuffle=shuffle,
        timeout=timeout,
        cuda=cuda_for(cuda),
        cluster=clusters.load(cluster),
        ignore=tuple(ignore),
    )
    return returned_by(run_function(functools.partial(fn, *args, **(kwargs or {})), config))


def config_for(world_size: int, **options: Any) -> Config:
    """For a function, whose default group is ready."""
    forking.check_room(world_size)
    return Config(world_size=operator.index(world_size), provides_group=True, **options)


def cuda_for(wants_gpus: bool) -> Cuda:
    return "virtual" if wants_gpus and not internals.has_gpu() else "for nccl"


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def run_function(
    body: Callable[[], Any],
    config: Config,
    modules_by_value: Sequence[str] = (),
    warn: Callable[[str], None] = _warn,
) -> Result:
    try:
        pickled = pickling.Pickled(pickling.dumps(body), modules_by_value)
    except Exception as error:
        raise TypeError(
            f"the function, its arguments or a variable that it uses cannot be pickled ({error}). "
            "Make that value inside the function"
        ) from error
    return run_warm(pickled, config, Sandbox(), warn)


def run_warm(
    body: Callable[[], Any], config: Config, sandbox: Sandbox, warn: Callable[[str], None] = _warn
) -> Result:
    preload = [switch.PRELOAD, forked.__name__, *internals.HEAVY_MODULES]
    preload.append("fakepg._drills.rank.inspector")
    if "pytest" in sys.modules:
        preload.append("pytest_fakepg._on_rank")
    with template.borrowed(preload) as borrowed:
        result = forking.run(body, config, borrowed, sandbox, warn)
    if isinstance(result.ending, KeyboardInterrupt):
        raise result.ending
    return result


@versions.noted_on_errors()
def returned_by(result: Result) -> list[Any]:
    """Each rank's value. Raises the world's verdict, or a rank's own exception."""
    if isinstance(ending := result.ending, RankRaised):
        raise raised.unpack(ending.raised, ending.rank, result.world_size)
    if ending:
        raise ending
    return [pickle.loads(each) if each else None for each in result.returned]
