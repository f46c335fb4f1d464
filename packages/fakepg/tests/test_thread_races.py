"""A thread that uses the weights while training goes on, and the ways to do that safely."""

import concurrent.futures
import contextlib
import io
import threading
import time

import pytest
import torch

import fakepg
from fakepg._model.waits import Waits
from fakepg._world import spawn

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is used as it is")


def save(state, delay=0.0, lock=None):
    time.sleep(delay)
    with lock or contextlib.nullcontext():
        torch.save(state, io.BytesIO())


def train(after_first_step, before_step=contextlib.nullcontext):
    model = torch.nn.Linear(4, 4, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(3):
        model(torch.ones(4, device="cuda")).sum().backward()
        with before_step():
            optimizer.step()
        if step == 0:
            after_first_step(model)


def started(*args):
    (thread := threading.Thread(target=save, args=args, name="saver")).start()
    return thread


def in_background(delay):
    train(lambda model: started(model.state_dict(), delay))


def in_pool():
    with concurrent.futures.ThreadPoolExecutor(thread_name_prefix="saver") as pool:
        train(lambda model: pool.submit(save, model.state_dict()))


@pytest.mark.parametrize("job", [lambda: in_background(0), lambda: in_background(0.1), in_pool])
def test_saving_the_live_weights_in_the_background_is_a_race(job):
    with pytest.raises(fakepg.StreamRaceError, match="a thread and an optimizer's step") as raised:
        fakepg.spawn(job, 1, cuda=True)
    assert [stack[0].code for stack in raised.value.stacks] == [
        "torch.save(state, io.BytesIO())",
        "optimizer.step()",
    ]
    assert raised.value.streams[0].startswith("the thread 'saver")
    assert raised.value.finding.source.code == "torch.save(state, io.BytesIO())"


def with_copies():
    train(lambda model: started({k: v.clone() for k, v in model.state_dict().items()}))


def joined_before_the_step():
    threads = []

    def join():
        for thread in threads:
            thread.join()
        return contextlib.nullcontext()

    train(lambda model: threads.append(started(model.state_dict())), join)


def under_a_lock():
    lock = threading.Lock()
    train(lambda model: started(model.state_dict(), 0, lock), lambda: lock)


def polled():
    def wait_for_save(model):
        thread = started(model.state_dict())
        while thread.is_alive():
            time.sleep(0.05)

    train(wait_for_save)


@pytest.mark.parametrize("job", [with_copies, joined_before_the_step, under_a_lock, polled])
def test_a_thread_that_is_kept_apart_from_the_step_is_no_race(job):
    assert fakepg.spawn(job, 1, cuda=True) == [None]


def gaps_of(job, **settings):
    return spawn.run_function(
        job, spawn.config_for(1, cuda="virtual", **settings)
    ).report.not_checked


def test_the_report_says_when_the_time_for_holding_threads_is_used_up():
    assert gaps_of(polled) == ()
    (gap,) = gaps_of(polled, waits=Waits(holding=0))
    assert "the time for holding threads was used up" in gap


@pytest.mark.slow
@pytest.mark.parametrize("has_thread", [True, False])
def test_the_report_says_that_a_compiled_step_is_not_held_against_threads(has_thread):
    def job():
        model = torch.nn.Linear(4, 4, device="cuda")
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(4, device="cuda")).sum().backward()
        torch.compile(lambda: optimizer.step(), backend="eager")()
        if has_thread:
            started(model.state_dict()).join()

    assert ["the step is compiled" in each for each in gaps_of(job)] == [True] * has_thread


def test_a_race_with_a_thread_can_be_waived():
    assert fakepg.spawn(in_pool, 1, cuda=True, ignore=["stream-race"]) == [None]
