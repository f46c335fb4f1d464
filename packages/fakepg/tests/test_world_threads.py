"""Which of a rank's threads hold a verdict back, also where the kernel hides what they wait for."""

import asyncio
import concurrent.futures
import gc
import logging
import multiprocessing
import os
import queue
import signal
import subprocess
import threading
import time
import weakref
from datetime import datetime

import pytest
import torch
import torch.distributed as dist

import fakepg
from fakepg._world.rest import RestDetector

PAUSE = 0.4
FORK = multiprocessing.get_context("fork")


def in_background(target, *args):
    threading.Thread(target=target, args=args, daemon=True).start()


def by_timer(act):
    timer = threading.Timer(PAUSE, act)
    timer.daemon = True
    timer.start()


def by_alarm(act):
    signal.signal(signal.SIGALRM, lambda *_: act())
    signal.setitimer(signal.ITIMER_REAL, PAUSE)


def by_process_pool(act):
    pool = concurrent.futures.ProcessPoolExecutor(1, FORK)
    pool.submit(time.sleep, PAUSE).add_done_callback(lambda _: act())
    return pool


def by_old_pool(act):
    pool = FORK.Pool(1)
    pool.apply_async(time.sleep, [PAUSE], callback=lambda _: act())
    return pool


def by_event_loop(act):
    loop = asyncio.new_event_loop()
    loop.call_later(PAUSE, act)
    in_background(loop.run_forever)


def by_pipe(act):
    child = subprocess.Popen(["sleep", str(PAUSE)], stdout=subprocess.PIPE)
    in_background(lambda: (child.stdout.read(), act()))


def by_heartbeat_that_also_acts(act):
    store = dist.group.WORLD.get_group_store()

    def beat():
        while store.add("beats", 1) < 8:
            time.sleep(PAUSE / 8)
        act()

    in_background(beat)


def by_attribute(act):
    class Watchdog(threading.Thread):
        def run(self):
            time.sleep(PAUSE)
            self.bark()

        def __getattr__(self, name):
            return act

    Watchdog(daemon=True).start()


HELPERS = [
    *(by_timer, by_alarm, by_process_pool, by_old_pool, by_event_loop, by_pipe),
    *(by_heartbeat_that_also_acts, by_attribute),
]


def is_helped(helper):
    """Rank 0 waits on a queue that only `helper` fills, with a future pending."""
    x, box = torch.ones(1), queue.SimpleQueue()
    if dist.get_rank() == 0:
        future = dist.all_reduce(x, async_op=True).get_future()
        kept = helper(lambda: box.put(0))  # noqa: F841
        box.get()
        dist.send(x.clone(), 1)
        future.wait()
    else:
        dist.recv(x.clone(), 0)
        dist.all_reduce(x)
    return x.item()


@pytest.mark.parametrize("helper", HELPERS)
def test_no_verdict_while_help_may_come(helper):
    assert fakepg.spawn(is_helped, 2, (helper,), timeout=60) == [2, 2]


def test_a_heartbeat_may_set_the_key_that_a_rank_waits_for():
    def train():
        store = dist.group.WORLD.get_group_store()

        def beat():
            for count in range(99):
                store.set(f"beat {count}", "1")
                time.sleep(0.05)

        if dist.get_rank() == 0:
            in_background(beat)
        return store.get("beat 8")

    assert fakepg.spawn(train, 2, timeout=60) == [b"1"] * 2


@pytest.mark.slow
def test_a_daemon_that_listens_to_a_rank_which_has_ended():
    def train():
        if dist.get_rank() == 0:
            in_background(dist.recv, torch.ones(1), 1)
            time.sleep(3.5)

    assert fakepg.spawn(train, 2, timeout=60) == [None] * 2


def idle_process_pool():
    pool = concurrent.futures.ProcessPoolExecutor(1, FORK)
    pool.submit(int).result()
    return pool


def idle_thread_pool():
    pool = concurrent.futures.ThreadPoolExecutor(2)
    pool.submit(int).result()
    return pool


def idle_event_loop():
    loop = asyncio.new_event_loop()
    loop.call_later(99, int).cancel()
    in_background(loop.run_forever)


def heartbeat():
    def beat():
        store = dist.distributed_c10d._get_default_store()
        while True:
            store.add("beats", 1)
            time.sleep(0.002)

    in_background(beat)


def stamps():
    while dist.is_initialized():
        dist.group.WORLD.get_group_store().set("seen", datetime.now().isoformat())
        time.sleep(0.02)


class Heartbeat(threading.Thread):
    def __init__(self):
        super().__init__(daemon=True)
        self.store, self.stopped = dist.group.WORLD.get_group_store(), threading.Event()
        self.log, self.count = logging.getLogger("job"), 0
        self.start()

    def run(self):
        while not self.stopped.wait(0.05):
            self.beat()

    def beat(self):
        self.count += 1
        self.store.set(f"alive {dist.get_rank()}", str(time.time()).encode())
        self.log.debug("beat %d", self.count)


IDLERS = [
    *(idle_process_pool, idle_thread_pool, idle_event_loop, heartbeat, Heartbeat),
    *(lambda: FORK.Pool(1), lambda: in_background(stamps)),
]


def is_stuck_beside(idler, deserts=False):
    kept = idler()  # noqa: F841
    if not (deserts and dist.get_rank()):
        dist.recv(torch.ones(1), 1 - dist.get_rank())


@pytest.mark.parametrize("idler", IDLERS)
def test_a_deadlock_beside_a_thread_that_cannot_help(idler):
    with pytest.raises(fakepg.DeadlockError):
        fakepg.spawn(is_stuck_beside, 2, (idler,), timeout=20)


def test_a_desertion_beside_a_heartbeat():
    with pytest.raises(fakepg.DesertionError):
        fakepg.spawn(is_stuck_beside, 2, (heartbeat, True), timeout=20)


def test_a_deadlock_under_an_event_loop():
    async def train():
        await asyncio.to_thread(dist.recv, torch.ones(1), 1 - dist.get_rank())

    with pytest.raises(fakepg.DeadlockError, match=r"await asyncio\.to_thread"):
        fakepg.spawn(lambda: asyncio.run(train()), 2, timeout=20)


def test_a_call_on_a_helper_thread_shows_who_started_it():
    def listen():
        dist.recv(torch.ones(1), 1 - dist.get_rank())

    def train():
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(int).result()
            pool.submit(listen).result()

    with pytest.raises(fakepg.DeadlockError, match=r"thread started at .* pool\.submit\(listen\)"):
        fakepg.spawn(train, 2, timeout=20)


def polls(pause):
    work = dist.irecv(torch.ones(1), 1)
    while not work.is_completed():
        time.sleep(pause) if pause else None


def polls_the_store():
    while not dist.group.WORLD.get_group_store().check(["never"]):
        time.sleep(0.01)


def has_a_distant_timer():
    threading.Timer(999, dist.barrier).start()
    dist.recv(torch.ones(1), 1)


def computes():
    for _ in range(10**9):
        torch.ones(64, 64) @ torch.ones(64, 64)


SUSPECTS = {
    "polls, with recv float32[1] from rank 1": lambda: polls(0),
    "a loop that polls may still act": lambda: polls(0.05),
    "polls ": polls_the_store,
    "the timer 'Thread-": has_a_distant_timer,
    "computes": computes,
    "sleeps": lambda: time.sleep(99),
}


@pytest.mark.slow
@pytest.mark.parametrize("words", SUSPECTS)
def test_what_cannot_be_decided_is_called_probable(words, capsys, monkeypatch):
    monkeypatch.setenv("FAKEPG_WAIT_SCALE", "0.25")

    def train():
        dist.recv(torch.ones(1), 0) if dist.get_rank() else SUSPECTS[words]()

    with pytest.raises(fakepg.WorldError, match="after its timeout"):
        fakepg.spawn(train, 2, timeout=4)
    said = " ".join(capsys.readouterr().err.split())
    if words in ("computes", "sleeps"):
        assert said == ""
    else:
        assert said.count("a deadlock is probable, but not certain") == 1
        assert words in said
        assert "rank 1 recv float32[1] from rank 0" in said


HIDING = """
#include <dlfcn.h>
#include <errno.h>
#include <string.h>
extern "C" int open(const char* path, int flags, int mode) {
  if (strstr(path, "/task/") && strstr(path, HIDDEN)) return errno = EACCES, -1;
  return ((int (*)(const char*, int, int))dlsym(RTLD_NEXT, "open"))(path, flags, mode);
}
"""


@pytest.mark.slow
def test_the_same_where_the_kernel_hides_system_calls(python, tmp_path):
    (tmp_path / "hide.cpp").write_text(HIDING)
    build = ["c++", "-shared", "-fPIC", '-DHIDDEN="/syscall"', "hide.cpp", "-o", "hide.so", "-ldl"]
    subprocess.run(build, cwd=tmp_path, check=True)
    script = """
        import os, threading, pytest, torch, torch.distributed as dist
        import fakepg, test_world_threads as cases
        from fakepg._backend.groups import native_core

        table = native_core().Table(native_core().make_memory_file(2**29), 1)
        threading.Thread(target=threading.Event().wait, daemon=True).start()
        assert fakepg.spawn(int, 1) == [0]
        assert {state for _, state, _ in table.threads(0, os.getpid())} == {"running", "asleep"}

        for helper in cases.HELPERS:
            assert fakepg.spawn(cases.is_helped, 2, (helper,), timeout=20) == [2, 2]
        for idler in cases.IDLERS:
            with pytest.raises(fakepg.DeadlockError):
                fakepg.spawn(cases.is_stuck_beside, 2, (idler,), timeout=20)
        for wait in cases.WAITS:
            with pytest.raises(fakepg.DeadlockError):
                fakepg.spawn(cases.waits_in, 2, (wait,), timeout=20)
    """
    preload = f"{os.environ.get('LD_PRELOAD', '')} {tmp_path / 'hide.so'}"
    path = os.pathsep.join([os.path.dirname(__file__), os.environ.get("PYTHONPATH", "")])
    done = python("train.py", script=script, LD_PRELOAD=preload, PYTHONPATH=path)
    assert done.returncode == 0, done.stderr


def test_the_same_where_it_counts_no_switches_either(monkeypatch):
    def look(detector, rank, real=RestDetector._look):
        seen = real(detector, rank).items()
        return {id: ("running" if state == "running" else "asleep", 0) for id, (state, _) in seen}

    monkeypatch.setattr(RestDetector, "_look", look)
    for helper in (by_timer, by_process_pool):
        assert fakepg.spawn(is_helped, 2, (helper,), timeout=20) == [2, 2]
    with pytest.raises(fakepg.DeadlockError):
        fakepg.spawn(is_stuck_beside, 2, (heartbeat,), timeout=20)


def test_an_error_of_a_pools_own_shutdown_fails_no_rank():
    def body():
        threading._register_atexit(os.close, -1)
        return dist.get_rank()

    assert fakepg.spawn(body, 2) == [0, 1]


def on_a_lock():
    with (lock := threading.Lock()), lock:
        pass


def in_ddp():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    if dist.get_rank() == 0:
        model(torch.ones(1)).backward()


def on_a_thread():
    (thread := threading.Thread(target=dist.barrier)).start()
    thread.join()


WAITS = [
    *(on_a_lock, in_ddp, on_a_thread),
    lambda: dist.barrier(async_op=True).get_future().wait(),
    lambda: queue.Queue().get(),
    lambda: dist.group.WORLD.get_group_store().get("never"),
]


def waits_in(wait):
    if dist.get_rank() == 0 or wait is in_ddp:
        wait()
    dist.recv(torch.ones(1), 1 - dist.get_rank())


def test_looking_at_a_waiting_rank_keeps_none_of_its_tensors():
    def wait():
        held = torch.ones(1)
        if dist.get_rank() == 1:
            threading.Event().wait(1)  # The supervisor asks both ranks about their threads.
        dist.barrier()
        return weakref.ref(held)

    def run():
        gc.disable()
        held = wait()
        for _ in range(1000):  # A look that is under way may hold it for a moment.
            if held() is not None:
                time.sleep(0.005)
        return held() is None

    assert fakepg.spawn(run, 2) == [True, True]
