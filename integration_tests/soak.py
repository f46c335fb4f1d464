"""Runs world after world, and kills a process of each at a random moment. `nox -s soak -- N SEED`.

Each world would go on for ever, so each must end in a verdict. After it, there must be no more
processes, descriptors or shared memory than after the first.
"""

import collections
import contextlib
import gc
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

import fakepg


def for_ever(seed: int, has_child: bool) -> None:
    same, rank, size = random.Random(seed), dist.get_rank(), dist.get_world_size()
    if has_child and os.fork() == 0:  # As a DataLoader's worker.
        time.sleep(60)
        os._exit(0)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))

    def ring(x):
        calls = [dist.P2POp(dist.isend, x, (rank + 1) % size)]
        calls.append(dist.P2POp(dist.irecv, x.clone(), (rank - 1) % size))
        for work in dist.batch_isend_irecv(calls):
            work.wait()

    steps = [
        dist.all_reduce,
        ring,
        lambda x: dist.all_to_all_single(x.clone(), x),
        lambda x: dist.broadcast(x, 0, async_op=True).get_future().wait(),
        lambda x: model(torch.ones(64)).sum().backward(),
        lambda x: dist.all_gather_object([None] * size, "text"),
        lambda x: dist.barrier(dist.new_group()),
    ]
    while True:
        same.choice(steps)(torch.zeros(size * same.choice([1, 1, 10**4, 10**6])))


def children(process: int) -> list[int]:
    with contextlib.suppress(OSError):
        lists = Path(f"/proc/{process}/task").glob("*/children")
        return [int(word) for each in lists for word in each.read_text().split()]
    return []


def living(session: int) -> list[int]:
    """A template leads a session, which its ranks and their children stay in."""
    found = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            state, _, _, own_session = path.read_text().rpartition(")")[2].split()[:4]
            found += [int(path.parent.name)] * (int(own_session) == session and state != "Z")
    return found


def held(template: int) -> dict[str, int]:
    gc.collect()
    counts = {"processes": len(living(template)), "files in /dev/shm": len(os.listdir("/dev/shm"))}
    for name, process in (("supervisor", os.getpid()), ("template", template)):
        counts[f"descriptors of the {name}"] = len(os.listdir(f"/proc/{process}/fd"))
        counts[f"threads of the {name}"] = len(os.listdir(f"/proc/{process}/task"))
        maps = Path(f"/proc/{process}/maps").read_text()
        counts[f"shared memory of the {name}"] = maps.count("/memfd:")
    return counts


def strike(template: int, draw: random.Random, at_template: bool, over: threading.Event) -> None:
    while not children(template) and not over.wait(0.001):
        pass
    over.wait(draw.choice([0.02, 0.1, 0.4]) * draw.random())  # Some die as they start.
    ranks = children(template)
    victims = [template] if at_template else draw.sample(ranks, min(len(ranks), draw.randint(1, 2)))
    for victim in victims:
        with contextlib.suppress(ProcessLookupError):
            os.kill(victim, signal.SIGKILL)


def warm() -> int:
    fakepg.spawn(dist.barrier, 2)
    (template,) = children(os.getpid())
    return template


def settles(check) -> bool:
    """The kernel takes a moment to end what has been killed."""
    return any(check() or time.sleep(0.02) for _ in range(100))


def one_world(template: int, draw: random.Random, at_template: bool) -> str:
    size, over = draw.randint(2, 8), threading.Event()
    striker = threading.Thread(target=strike, args=(template, draw, at_template, over))
    arguments = (draw.getrandbits(32), draw.random() < 0.2)
    settings = {"semantics": draw.choice(["gloo", "nccl"]), "timeout": 30}
    striker.start()
    try:
        fakepg.spawn(for_ever, size, arguments, **settings)
    except fakepg.WorldError as error:
        expected = "forks the ranks has ended" if at_template else "killed by SIGKILL"
        if expected not in str(error):
            raise
        return type(error).__name__
    finally:
        over.set()
        striker.join()
    raise AssertionError("the world ended with no verdict")


def main(worlds: int = 1000, seed: int = 0) -> None:
    template, verdicts, times = warm(), collections.Counter(), []
    before = held(template)
    gc.freeze()
    for number in range(worlds):
        at_template, start = number % 100 == 50, time.monotonic()
        verdicts[one_world(template, random.Random(f"{seed} {number}"), at_template)] += 1
        times.append(time.monotonic() - start)
        if at_template:
            assert settles(lambda old=template: not living(old)), f"{living(template)} live on"
            template = warm()
        assert settles(lambda now=template: held(now) == before), (number, before, held(template))
        if number % 100 == 99:
            print(f"{number + 1} worlds: {dict(verdicts)}, the slowest in {max(times):.2f} s")
    print(f"After each of {worlds} worlds: {before}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
