"""Runs torch's own tests of a backend on real gloo, and then those that passed on fakepg.

The tests are `torch.testing._internal.distributed.distributed_test`, from the installed torch.
Arguments choose tests by a part of their names. The exit status is 1 if a test passes only on gloo
and is not in `ABOUT_GLOO`, or is in it and passes on fakepg.

With `--nccl` first, it runs them with that backend on virtual GPUs. Then the same holds of every
test that torch does not skip, and `ABOUT_NCCL`.
"""

import collections
import contextlib
import functools
import importlib
import multiprocessing
import os
import sys
import tempfile
import unittest
from pathlib import Path

from fakepg import WorldError
from fakepg._device import switch
from fakepg._launch import Template
from fakepg._model import Config
from fakepg._rank import pickling, raised
from fakepg._sandbox.dry_run import Sandbox
from fakepg._world import forking, supervisor

SUITE = "torch.testing._internal.distributed.distributed_test"
RANKS = 8  # With fewer, torch skips its tests of subgroups.

_TIMEOUT = (
    "needs a group's timeout to end a call while the other ranks poll a file. torch marks it as "
    "for gloo only; fakepg waits for a rank that is busy"
)
_WORDING = "expects the words of gloo's error; fakepg raises too, and names the same ranks"
ABOUT_GLOO = {
    "test_barrier_timeout_full_group": _TIMEOUT,
    "test_barrier_timeout_global": _TIMEOUT,
    "test_barrier_timeout_group": _TIMEOUT,
    "test_get_backend": "expects the backend to be named gloo",
    "test_monitored_barrier_failure_order": _WORDING,
    "test_monitored_barrier_gloo": _WORDING,
    "test_monitored_barrier_gloo_subgroup": _WORDING,
    "test_monitored_barrier_wait_all_ranks": _WORDING,
    "test_monitored_barrier_gloo_rank_0_timeout": (
        "expects gloo's error for a timeout of zero, which elsewhere in c10d means no timeout"
    ),
}
ABOUT_NCCL = {
    "test_ddp_buffer_hook_allreduce_return_future": (
        "has a stream-race: forward writes a buffer that a hook's all_reduce may still be using"
    ),
    "test_ddp_profiling_torch_profiler": "looks for NCCL's own kernels in the profiler's trace",
    "test_ddp_uneven_inputs": "convolves images of 1,000 by 1,000 for longer than the time limit",
    "test_monitored_barrier_allreduce_hang": _WORDING,
    "test_monitored_barrier_allreduce_hang_wait_all_ranks": "expects the words of NCCL's timeout",
    "test_nccl_high_priority_stream": "constructs a ProcessGroupNCCL by hand, which is refused",
}
# Its batches grow tenfold with each rank, and on 8 they take tens of GB.
LARGEST = "test_DistributedDataParallel_SyncBatchNorm_Diff_Input_Sizes_Running_Value"


def chosen() -> list[str]:
    return [word for word in sys.argv[1:] if word != "--nccl"]


def all_tests() -> type:
    return importlib.import_module(SUITE).DistributedTest._DistTestBase


def on_rank(name: str, folder: str) -> None:
    """What torch's MultiProcessTestCase does in each process that it starts."""
    suite = sys.modules[SUITE]
    case = type("Case", (suite.TestDistBackend, all_tests()), {})
    parent_end, own_end = multiprocessing.Pipe()
    suite.INIT_METHOD = f"file://{folder}/second_store"
    try:
        case._run(int(os.environ["RANK"]), name, f"{folder}/store", own_end)
    except SystemExit:
        with contextlib.suppress(EOFError):
            if parent_end.poll():  # The test's traceback.
                raise AssertionError(parent_end.recv().partition("To execute")[0][-600:]) from None
        raise


def outcome(template: Template, name: str, real: bool) -> tuple[str, str]:
    """Passed, skipped or failed, and why."""
    from torch.testing._internal.common_distributed import TEST_SKIPS

    if getattr(getattr(all_tests(), name), "__unittest_skip__", False):
        return "skipped", getattr(all_tests(), name).__unittest_skip_why__
    with tempfile.TemporaryDirectory() as folder:
        for part in ("barrier", "test_dir"):
            (Path(folder) / part).mkdir()
        body = pickling.Pickled(pickling.dumps(functools.partial(on_rank, name, folder)))
        size = 3 if name == LARGEST else RANKS
        config = Config(
            world_size=size,
            real_backend=("gloo", "") if real else None,
            timeout=120,
            shown_ranks=frozenset(range(RANKS) if chosen() else ()),
            environment={"TEMP_DIR": folder},
        )
        try:
            if ending := forking.run(body, config, template, Sandbox(), warn=len).ending:
                raise ending
        except supervisor.RankRaised as failure:
            skipped = isinstance(raised.unpack(failure.raised, 0, RANKS), unittest.SkipTest)
            return "skipped" if skipped else "failed", failure.raised.summary
        except WorldError as error:
            skips = {skip.exit_code for skip in TEST_SKIPS.values()}
            return "skipped" if getattr(error, "exit_status", 0) in skips else "failed", str(error)
    return "passed", ""


def against_gloo(template: Template, name: str) -> tuple[str, str]:
    on_gloo, why = outcome(template, name, real=True)
    if on_gloo != "passed":
        return f"{on_gloo} on gloo", why * (on_gloo == "failed")
    on_fakepg, why = outcome(template, name, real=False)
    if (on_fakepg == "passed") == (name in ABOUT_GLOO):
        return "WRONG", why
    return "passed on both" if on_fakepg == "passed" else "about gloo itself", ABOUT_GLOO.get(
        name, ""
    )


def on_virtual_gpus(template: Template, name: str) -> tuple[str, str]:
    result, why = outcome(template, name, real=False)
    if result != "skipped" and (result == "passed") == (name in ABOUT_NCCL):
        return "WRONG", why
    return result, ABOUT_NCCL.get(name, why)


def main() -> int:
    is_nccl = "--nccl" in sys.argv
    os.environ.update(BACKEND="nccl" if is_nccl else "gloo", OMP_NUM_THREADS="1")
    os.environ.update(Config(world_size=RANKS).variables(0))
    os.environ["INIT_METHOD"] = "file://"  # Read on import. Each test gets a file of its own.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    forking.check_room(RANKS)

    counts = collections.Counter()
    # The tests look for GPUs as they are imported, so the ranks inherit this process's.
    with switch.running(Config(cuda="virtual" if is_nccl else "off")):
        names = [name for name in dir(all_tests()) if name.startswith("test_")]
        with contextlib.closing(Template.forked(())) as template:
            for name in names:
                if any(part in name for part in chosen() or [""]):
                    result, why = (on_virtual_gpus if is_nccl else against_gloo)(template, name)
                    counts[result] += 1
                    print(f"{name}: {result}", f"({why})" * bool(why), flush=True)
    print(", ".join(f"{count} {result}" for result, count in counts.most_common()))
    return 1 if counts["WRONG"] or all(result.startswith("skipped") for result in counts) else 0


if __name__ == "__main__":
    sys.exit(main())
