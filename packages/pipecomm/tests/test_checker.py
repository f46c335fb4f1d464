import collections
import itertools
import random
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist
import warm

import fakepg
import pipecomm
from pipecomm import (
    Action,
    Backward,
    BackwardInput,
    BackwardWeight,
    Batch,
    Forward,
    Recv,
    Send,
    check,
)

NAMES = ("gpipe", "one_f_one_b", "interleaved", "zb_h1", "zb_v", "dualpipe_v")
SIZES = [(p, m) for p in (1, 2, 3, 4, 8) for m in (2 * p, 4 * p, 7 * p)]


@pytest.mark.parametrize("name", NAMES)
def test_every_schedule_is_sound_at_every_size(name):
    for ranks, microbatches in itertools.product(range(1, 9), range(1, 20)):
        report = check(getattr(pipecomm, name)(ranks, microbatches))
        assert check(report.program).time == report.time  # As a user's own, with its batches.
    with pytest.raises(ValueError, match="microbatches must be an integer of 1 or more, got 0"):
        getattr(pipecomm, name)(2, 0)


@pytest.mark.parametrize(("p", "m"), SIZES)
def test_bubbles_and_memory_equal_the_papers(p, m):
    # GPipe and Megatron: idle time over busy time is (p - 1) / m, and a v-th of that interleaved.
    for costs in ({}, {"forward": 3, "backward_input": 4, "backward_weight": 2.5}):
        for schedule, v in [
            (pipecomm.gpipe(p, m), 1),
            (pipecomm.one_f_one_b(p, m), 1),
            *((pipecomm.interleaved(p, m, v), v) for v in (2, 3)),
        ]:
            bubble = check(schedule, **costs).bubble
            assert bubble / (1 - bubble) == pytest.approx((p - 1) / (v * m))
    assert max(check(pipecomm.interleaved(p, m, 3)).peak_activations) == 4 * p - 1
    assert check(pipecomm.gpipe(p, m)).peak_activations == (m,) * p
    assert check(pipecomm.one_f_one_b(p, m)).peak_activations == tuple(range(p, 0, -1))

    # Zero bubble: H1 idles for (p - 1)(F + B - W), in the memory of 1F1B.
    for f, b, w in ((1, 1, 1), (4, 5, 3)):
        report = check(pipecomm.zb_h1(p, m), forward=f, backward_input=b, backward_weight=w)
        assert report.time - m * (f + b + w) == (p - 1) * (f + b - w)
        assert report.peak_activations == (p,) * p
    # V never idles between a rank's first action and its last. Its stages are half as large.
    report = check(pipecomm.zb_v(p, m))
    assert all(s[-1][1] - s[0][0] == 6 * m for s in map(report.spans, range(p)))
    assert report.time - 6 * m == p - 1
    assert max(report.peak_activations) == 2 * p


def time_in_pairs(schedule):
    """The time of a V schedule if a forward and the backward after it are one block."""
    last, ends, clocks = 2 * len(schedule) - 1, {}, [0] * len(schedule)
    queues = [collections.deque(actions) for actions in schedule]
    while any(queues):
        for rank, queue in enumerate(queues):
            block = list(itertools.islice(queue, 2))
            # DualPipeV leaves the innermost rank's first pair apart.
            is_first = rank == len(schedule) - 1 and block[1:] == [Backward(last - rank, 0)]
            if [action.kind for action in block] != ["Forward", "Backward"] or is_first:
                block = block[:1]
            needs = [
                (kind == "Forward", stage + (-1 if kind == "Forward" else 1), microbatch)
                for kind, stage, microbatch in block
                if kind != "BackwardWeight"
            ]
            needs = [need for need in needs if 0 <= need[1] <= last]
            if all(need in ends for need in needs):
                clocks[rank] = max([clocks[rank], *map(ends.get, needs)])
                clocks[rank] += sum(2 if action.kind == "Backward" else 1 for action in block)
                for kind, stage, microbatch in [queue.popleft() for _ in block]:
                    ends.setdefault((kind == "Forward", stage, microbatch), clocks[rank])
    return max(clocks)


@pytest.mark.parametrize(("p", "m"), SIZES[3:])
def test_dualpipe_v_equals_its_formula_when_a_pair_is_one_block(p, m):
    schedule, stages, (f, b, w) = pipecomm.dualpipe_v(p, m), 2 * p, (1, 2, 1)
    assert time_in_pairs(schedule) - 6 * m == (stages / 2 - 1) * ((f + b) + b - 3 * w)
    report = check(schedule)
    assert max(report.peak_activations) == stages + 1
    # Here a forward's result leaves before the backward starts, which saves half of that.
    assert report.time - 6 * m == p - 1


def test_receives_are_posted_before_the_action_that_they_overlap():
    program = check(pipecomm.gpipe(2, 2)).program[1]
    assert program[:3] == [Batch([Recv(0, Forward(0, m))]) for m in (0, 1)] + [Forward(1, 0)]


def test_a_deadlock_shows_its_cycle():
    crossing = [[Batch([Send(1 - r, "x")]), Batch([Recv(1 - r, "x")])] for r in (0, 1)]
    with pytest.raises(
        pipecomm.DeadlockError, match=r"rank 0 waits for rank 1 at Send\(1, 'x'\)"
    ) as raised:
        check(crossing)
    assert raised.value.cycle == (0, 1)

    schedule = pipecomm.one_f_one_b(3, 4)
    schedule[2].insert(0, schedule[2].pop(schedule[2].index(Forward(2, 3))))
    with pytest.raises(
        pipecomm.DeadlockError, match=r"Forward\(2, 3\), which needs Forward\(1, 3\)"
    ) as raised:
        check(schedule)
    assert raised.value.cycle == (1, 2)

    with pytest.raises(pipecomm.DeadlockError, match="rank 1 has ended") as raised:
        check([[Batch([Send(1, "x")])], []])
    assert raised.value.cycle == ()


F0, F1 = Forward(0, 0), Forward(1, 0)


@pytest.mark.parametrize(
    ("schedule", "text"),
    [
        ([], "a list of actions for each rank"),
        (pipecomm.gpipe, "a list of actions for each rank"),
        ([F0], "expected a list of actions for rank 0"),
        ([["F0"]], "neither an action nor a Batch"),
        ([[Send(1, F0)], []], "neither an action nor a Batch"),
        ([[Forward(0, -1)]], "count from 0"),
        ([[F0, F0]], "twice"),
        ([[F0], [Forward(0, 1)]], "stage 0 is on ranks 0 and 1"),
        ([[F0], [Forward(10**9, 0)]], r"no rank has Forward\(1, 0\)"),
        ([[F0, BackwardInput(0, 0)]], "needs a Backward, or else"),
        ([[F0, Backward(0, 0), BackwardWeight(0, 0)]], "needs a Backward, or else"),
        ([[Backward(0, 0), F0]], r"Backward\(0, 0\), which needs Forward\(0, 0\)"),
        ([[Batch([Send(0, "x")])]], "A peer is another"),
        ([[Batch([Send(1, F0)]), F0], [Batch([Recv(0, F0)]), F1]], "before that action"),
        ([[F0, Batch([Send(1, F0)])], [F1, Batch([Recv(0, F0)])]], "before it has a Recv"),
        ([[F0, Batch([Send(1, F0)] * 2)], [Batch([Recv(0, F0)] * 2), F1]], "twice"),
        ([[F0, Batch([Send(1, F0)])], [Batch([Recv(0, F0)])]], "no use for it"),
        (
            [[Batch([Send(1, "a"), Send(1, "b")])], [Batch([Recv(0, "b"), Recv(0, "a")])]],
            "by order",
        ),
    ],
)
def test_a_faulty_schedule_is_refused_with_the_cause(schedule, text):
    with pytest.raises(pipecomm.ScheduleError, match=text):
        check(schedule)


def verdict_of_checker(schedule):
    try:
        check(schedule)
    except pipecomm.DeadlockError:
        return "deadlock"
    except pipecomm.ScheduleError as error:
        return "mismatch" if "by order alone" in str(error) else "completes"
    return "completes"


def verdict_of_world(play, schedule, semantics):
    def run():
        ending = dist.new_group()
        for work in play(schedule):
            work.wait()
        dist.barrier(ending)  # So that waiting for a rank that is done is a deadlock too.

    try:
        fakepg.spawn(run, len(schedule), semantics=semantics)
    except fakepg.DeadlockError:
        return "deadlock"
    except fakepg.MismatchError:
        return "mismatch"
    return "completes"


def verdict_of_batches(schedule):
    """Make the batches with torch alone. Labels become tags, which world mode compares."""
    batches = [[list(map(tuple, b)) for b in items if isinstance(b, Batch)] for items in schedule]
    labels = sorted({str(label) for own in batches for batch in own for *_, label in batch})

    def play(batches):
        works, calls = [], {"Send": dist.isend, "Recv": dist.irecv}
        for batch in batches[dist.get_rank()]:
            works += dist.batch_isend_irecv(
                [
                    dist.P2POp(calls[kind], torch.ones(1), peer, tag=labels.index(str(label)))
                    for kind, peer, label in batch
                ]
            )
        return works

    return verdict_of_world(play, batches, "nccl")


def test_a_skip_connection_completes_for_both_or_for_neither():
    first = [Batch([Send(2, "skip")]), Batch([Send(1, "x")])]
    second = [Batch([Recv(0, "x")]), Batch([Send(2, "y")])]
    for last, expected in [
        ([Batch([Recv(1, "y"), Recv(0, "skip")])], "completes"),
        ([Batch([Recv(1, "y")]), Batch([Recv(0, "skip")])], "deadlock"),
    ]:
        schedule = [first, second, last]
        assert verdict_of_checker(schedule) == verdict_of_batches(schedule) == expected


def random_schedule(rng):
    return getattr(pipecomm, rng.choice(NAMES))(rng.randint(2, 4), rng.randint(1, 4))


def damage_batches(program, rng):
    items = rng.choice(program)
    places = [index for index, item in enumerate(items) if isinstance(item, Batch)]
    at = rng.randrange(len(places) - 1)
    here, following = places[at : at + 2]
    how = rng.choice(["swap", "swap", "merge", "merge", "split", "drop"])
    if how == "swap":
        items[here], items[following] = items[following], items[here]
    elif how == "merge":
        items[here] = Batch([*items[here], *items.pop(following)])
    elif how == "split":
        here = max(places, key=lambda index: (len(items[index]), rng.random()))
        items[here : here + 1] = [
            Batch([each]) for each in rng.sample(items[here], len(items[here]))
        ]
    else:
        del items[here]


@pytest.mark.slow
def test_the_checker_and_world_mode_agree_on_random_batches():
    rng, seen = random.Random(0), collections.Counter()
    for _ in range(70):
        program = check(random_schedule(rng)).program
        for _ in range(rng.randint(0, 4)):
            if all(sum(isinstance(item, Batch) for item in items) > 1 for items in program):
                damage_batches(program, rng)
        verdict = verdict_of_checker(program)
        assert verdict == verdict_of_batches(program), program
        seen[verdict] += 1
    assert min(seen["deadlock"], seen["completes"], 4 * seen["mismatch"]) >= 12, seen


@pytest.mark.slow
def test_the_checker_and_world_mode_agree_on_random_orders_of_actions():
    def play(schedule):
        """Sends never block, and each message has its own tag, so only the order can deadlock."""
        owners = {stage: rank for rank, own in enumerate(schedule) for _, stage, _ in own}
        me, done, works = dist.get_rank(), set(), []
        for kind, stage, m in schedule[me]:
            step = 1 if kind == "Forward" else -1
            before = {"Forward": None, "BackwardWeight": (-1, stage, m)}.get(kind, (1, stage, m))
            needs = [before] * bool(before)
            is_pass = kind != "BackwardWeight"
            if is_pass and owners.get(stage - step) == me:
                needs.append((step, stage - step, m))
            elif is_pass and stage - step in owners:
                dist.recv(torch.ones(1), owners[stage - step], tag=100 * stage + 10 * m + 1 + step)
            if not done.issuperset(needs):
                dist.recv(torch.ones(1), (me + 1) % len(schedule), tag=10**6)  # Never sent.
            done.add((step * is_pass, stage, m))
            if is_pass and owners.get(stage + step, me) != me:
                tag = 100 * (stage + step) + 10 * m + 1 + step
                works.append(dist.isend(torch.ones(1), owners[stage + step], tag=tag))
        return works

    rng, seen = random.Random(1), collections.Counter()
    for _ in range(40):
        schedule = random_schedule(rng)
        for _ in range(2):
            actions = rng.choice(schedule)
            at = rng.randrange(len(actions))
            actions.insert(max(0, at - rng.randint(1, 2)), actions.pop(at))
        verdict = verdict_of_checker(schedule)
        plain = [list(map(tuple, actions)) for actions in schedule]
        assert verdict == verdict_of_world(play, plain, "gloo"), schedule
        if verdict == "completes":  # And then what is added to it runs by NCCL's rules.
            assert verdict_of_batches(check(schedule).program) == "completes"
        seen[verdict] += 1
    assert min(seen["deadlock"], seen["completes"]) >= 8, seen


def show(*arguments):
    return warm.python("-m", "pipecomm", "show", *arguments)


@pytest.mark.slow
def test_show_draws_text_and_svg(tmp_path):
    assert show("1F1B", "--stages", 2, "--microbatches", 3).stdout.splitlines() == [
        "rank 0  F0 F1 ..... B0--- F2 B1--- .. B2---",
        "rank 1  .. F0 B0--- F1 B1--- F2 B2--- .....",
        "time 12, bubble 25.0%, peak activations 2",
    ]
    assert show("zb_v", "--svg", tmp_path / "v.svg").returncode == 0
    labels = [
        e.text for e in ElementTree.parse(tmp_path / "v.svg").iter() if e.tag.endswith("text")
    ]
    assert labels.count("W7b") == 4
    assert len(labels) == 4 * (1 + 8 * 6) + 1
    refused = show("gpipe", "--stages", 0)
    assert (refused.returncode, "Traceback" in refused.stderr) == (2, False)
    assert "ranks must be an integer of 1 or more" in refused.stderr


def test_actions_are_plain_data():
    assert Forward(1, 2) == Action("Forward", 1, 2) != Backward(1, 2)
    program = check(pipecomm.zb_h1(2, 2)).program
    assert eval(repr(program), vars(pipecomm)) == program
