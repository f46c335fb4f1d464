"""Random programs of threads, timers and pools. A model of them says which are stuck."""

import asyncio
import concurrent.futures
import functools
import os
import random
import threading
import time

import pytest
import test_world_threads as cases
import torch
import torch.distributed as dist

import fakepg
from fakepg._world import spawn

COUNT = int(os.environ.get("FAKEPG_FUZZ", 24))


def on_timer(work, delay, daemon):
    timer = threading.Timer(delay, work)
    timer.daemon = daemon
    timer.start()


def on_thread(work, delay, daemon):
    threading.Thread(target=lambda: (time.sleep(delay), work()), daemon=daemon).start()


def on_pool(work, delay, _):
    pool = concurrent.futures.ThreadPoolExecutor(2)
    pool.submit(lambda: (time.sleep(delay), work()))
    return pool


def after_a_process(work, delay, _):
    pool = cases.FORK.Pool(1)
    pool.apply_async(time.sleep, [delay], callback=lambda _: work())
    return pool


def on_event_loop(work, delay, _):
    (loop := asyncio.new_event_loop()).call_later(delay, work)
    cases.in_background(loop.run_forever)


STARTERS = [on_timer, on_thread, on_pool, after_a_process, on_event_loop]
IDLERS = [int, cases.idle_thread_pool, cases.idle_event_loop, cases.heartbeat, cases.Heartbeat]


def program(seed):
    """The steps of each thread, by its rank and number. Thread 0 is the main one."""
    chance = random.Random(seed)
    size = chance.choice([2, 3])
    steps = {(rank, thread): [] for rank in range(size) for thread in range(chance.randint(1, 3))}
    for tag in range(chance.randint(3, 9)):
        first, second = chance.sample([*steps], 2)
        give, take = ("set", "wait") if first[0] == second[0] else ("send", "recv")
        steps[first].append((give, tag, second[0]))
        steps[second].append((take, tag, first[0]))
    odd = chance.choice([each for each in steps.values() if each])
    chance.choice([odd.reverse, odd.reverse, odd.pop, int])()
    return size, steps


def is_stuck(steps):
    left, events, size = [[*each] for each in steps.values()], set(), None
    while size != (size := sum(map(len, left))):
        heads = {each[0][:2] for each in left if each}
        events |= {tag for kind, tag in heads if kind == "set"}
        met = {tag for kind, tag in heads if kind == "send" and ("recv", tag) in heads}
        for each in left:
            del each[: bool(each) and each[0][1] in events | met]
    return size > 0


def play(seed):
    (_, steps), rank = program(seed), dist.get_rank()
    chance, events = random.Random(f"{seed} {rank}"), [threading.Event() for _ in range(9)]
    done = {actor: threading.Event() for actor in steps if actor[0] == rank}

    def work(actor):
        for kind, tag, peer in steps[actor]:
            if kind in ("set", "wait"):
                getattr(events[tag], kind)()
            else:
                getattr(dist, kind)(torch.ones(1), peer, tag=tag)
        done[actor].set()

    kept = []
    for actor in [*done][1:]:
        delay, daemon = chance.choice([0, 0.03, 0.1]), chance.random() < 0.7
        kept.append(chance.choice(STARTERS)(functools.partial(work, actor), delay, daemon))
    kept.append(chance.choice(IDLERS)())
    work((rank, 0))
    for each in done.values():
        each.wait()
    dist.barrier()


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_program_gets_a_verdict_only_if_it_is_stuck(seed):
    size, steps = program(seed)
    if is_stuck(steps):
        with pytest.raises(fakepg.DeadlockError):
            fakepg.spawn(play, size, (seed,), timeout=30)
    else:
        assert fakepg.spawn(play, size, (seed,), timeout=30) == [None] * size


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(COUNT))
def test_the_model_agrees_with_gloo(seed, tmp_path):
    size, steps = program(seed)
    gloo = ("gloo", f"file://{tmp_path}/store")

    def run(timeout):
        config = spawn.config_for(size, real_backend=gloo, timeout=timeout)
        return spawn.returned_by(spawn.run_function(functools.partial(play, seed), config))

    if is_stuck(steps):
        with pytest.raises(fakepg.WorldError, match="after its timeout"):
            run(timeout=1.5)
    else:
        assert run(timeout=30) == [None] * size


def test_there_are_programs_of_both_kinds():
    assert 0.25 < sum(is_stuck(program(seed)[1]) for seed in range(COUNT)) / COUNT < 0.75
