"""The findings about values, data, memory and saves, each with its correct twin."""

import itertools
import os
import random
import tempfile

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from test_check import (  # noqa: F401
    average,
    batch,
    checked,
    enter,
    in_an_empty_folder,
    leave,
    linear,
    only_finding,
    parts,
    read,
    tensor_parallel,
    train,
    train_on,
    write,
)
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, get_worker_info

from fakepg._check.judge import repeats

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a real GPU is used as it is")
slow = pytest.mark.slow
ROWS = torch.arange(64 * 8.0).view(64, 8).sin()


def only_warning(job, kind, size=2):
    found = only_finding(job, kind, size)
    assert found.severity == "warning"
    return found


@slow
def test_a_data_set_that_each_rank_has_in_another_order():
    def job(is_broken):
        rows = [*torch.cat([ROWS + each for each in range(4)])]
        random.Random(dist.get_rank() if is_broken else 0).shuffle(rows)
        rows = rows if is_broken else rows[:128] * 2  # Its own duplicates are no fault.
        sampler = DistributedSampler(rows)  # here
        model = DistributedDataParallel(linear())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for x in DataLoader(rows, 16, sampler=sampler):
            model(x.cuda()).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()

    assert "different indices" in only_finding(job, "same-data").advice


@slow
@pytest.mark.parametrize("scales_the_norm", [False, True])
def test_a_clip_before_the_gradients_are_unscaled(scales_the_norm):
    def job(is_broken):
        model, scaler = DistributedDataParallel(linear()), torch.amp.GradScaler()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            scaler.scale(model(batch(step)).square().mean()).backward()
            if not (is_broken or scales_the_norm):
                scaler.unscale_(optimizer)
            norm = scaler.get_scale() if scales_the_norm and not is_broken else 1
            nn.utils.clip_grad_norm_(model.parameters(), 0.1 * norm)  # here
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()

    assert only_warning(job, "wrong-gradient").factor < 1e-4


# non-finite


@pytest.mark.parametrize("at", [pytest.param(0, marks=slow), 4])
def test_a_loss_of_zero_over_zero(at):
    def job(is_broken):
        model = DistributedDataParallel(linear())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(6):
            mask = torch.ones(6, 1, device="cuda") * ((step, dist.get_rank()) != (at, 1))
            count = mask.sum() if is_broken else torch.tensor(6.0, device="cuda")
            loss = (model(batch(step)).square() * mask).sum() / count  # here
            (loss / 2).backward()
            optimizer.step(), optimizer.zero_grad()

    found = only_finding(job, "non-finite")
    assert (found.step, found.ranks, found.evidence[0].about) == (at + 1, (1,), "div, on rank 1")


@slow
def test_a_backward_that_is_not_finite_behind_a_mask_of_infinities():
    def job(is_broken):
        def forward(x):
            scores = model(x).masked_fill(x > 1, -torch.inf).softmax(1)
            return (scores + (0 if is_broken else 1e-6)).sqrt()  # here

        train(model := DistributedDataParallel(linear()), forward)

    assert only_finding(job, "non-finite").evidence[0].about.startswith("the backward of sqrt")


@slow
def test_adam_in_float16():
    def job(is_broken):
        model = DistributedDataParallel(linear().to(torch.half if is_broken else torch.float))
        optimizer = torch.optim.Adam(model.parameters())
        (model(batch(0).to(model.module.weight.dtype)).mean() / 1000).backward()
        optimizer.step()  # here

    assert "the update did it" in only_finding(job, "non-finite").advice


# same-data and same-order


def test_ranks_that_each_shuffle_the_whole_data_set():
    def job(is_broken):
        torch.manual_seed(dist.get_rank())
        sampler, seed = (
            DistributedSampler(ROWS[:63]),
            torch.Generator().manual_seed(dist.get_rank()),
        )
        options = {"shuffle": True, "generator": seed} if is_broken else {"sampler": sampler}
        train_on(DataLoader(ROWS[:63], batch_size=8, **options))  # here

    assert "within one pass" in only_finding(job, "same-data").summary


@slow
def test_a_sampler_that_is_given_the_local_rank():
    def job(is_broken):
        rank, size = (dist.get_rank() % 2, 2) if is_broken else (dist.get_rank(), 4)
        sampler = DistributedSampler(ROWS, size, rank)  # here
        train_on(DataLoader(ROWS, batch_size=8, sampler=sampler))

    only_finding(job, "same-data", 4)


@slow
def test_loaders_are_compared_across_a_sync_batch_norm():
    def job(is_broken):
        options = {"num_replicas": 1, "rank": 0, "seed": dist.get_rank()} if is_broken else {}
        loader = DataLoader(ROWS, 8, sampler=DistributedSampler(ROWS, **options))  # here
        model = DistributedDataParallel(nn.Sequential(linear(), nn.SyncBatchNorm(8, device="cuda")))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for x in loader:
            F.mse_loss(model(x.cuda()), x.cuda()).backward()
            optimizer.step(), optimizer.zero_grad()

    only_finding(job, "same-data")


@slow
def test_batches_are_compared_where_the_optimizer_averages():
    class Averaging(torch.optim.SGD):
        def step(self):
            average(self.param_groups[0]["params"])
            super().step()

    def job(is_broken):
        optimizer = Averaging((model := linear()).parameters(), 0.1)
        train(model, optimizer=optimizer, of=0 if is_broken else None)

    assert [[each.kind for each in checked(job, e).findings] for e in (0, 1)] == [[], ["same-data"]]


def test_inputs_that_ask_for_a_gradient_are_data_beside_equal_noise():
    def job(is_broken):
        model = DistributedDataParallel(linear())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(2):
            real = batch(step, 0 if is_broken else None).requires_grad_()
            model(torch.cat([real, batch(step, of=7)])).square().mean().backward()
            optimizer.step(), optimizer.zero_grad()

    assert [[each.kind for each in checked(job, e).findings] for e in (0, 1)] == [[], ["same-data"]]


class Stream(IterableDataset):
    def __init__(self, is_broken):
        self.rows, self.is_broken = ROWS[dist.get_rank() :: 2], is_broken

    def __iter__(self):  # here
        return iter(self.rows if self.is_broken else self.rows[get_worker_info().id :: 2])


def test_workers_that_each_give_the_whole_stream():
    def job(is_broken):
        train_on(DataLoader(Stream(is_broken), batch_size=4, num_workers=2))

    assert only_finding(job, "same-data").summary.startswith("workers 0 and 1 of rank 0")


@slow
def test_one_batch_that_the_ranks_share_out_and_an_evaluation_are_not_the_same_data():
    def job():
        train_on(x[dist.get_rank() :: 2] for x in DataLoader(ROWS, batch_size=8))
        torch.manual_seed(dist.get_rank())
        assert len([*DataLoader(ROWS, batch_size=8, shuffle=True)]) == 8

    assert not checked(job).findings


@slow
def test_an_evaluation_that_takes_one_batch_after_each_step_is_not_training():
    def job():
        def batches():
            seed = torch.Generator().manual_seed(dist.get_rank())
            held_out = DataLoader(-ROWS[:32], batch_size=4, shuffle=True, generator=seed)
            loader = DataLoader(ROWS, batch_size=4, sampler=DistributedSampler(ROWS))
            yield from (x for _, x in zip(held_out, loader, strict=True))

        train_on(batches())

    assert not checked(job).findings


def batched(samples, size):
    return [samples[start : start + size] for start in range(0, len(samples), size)]


@given(
    st.integers(8, 300), st.integers(2, 5), st.integers(1, 9), st.integers(1, 4), st.integers(0, 99)
)
def test_torchs_sampler_never_repeats_with_its_padding_and_epochs(count, ranks, size, epochs, seed):
    def epoch(rank, number):
        sampler = DistributedSampler(range(count), ranks, rank, seed=seed)
        sampler.set_epoch(number)
        return [*sampler]

    streams = [[each for e in range(epochs) for each in epoch(rank, e)] for rank in range(ranks)]
    assert not repeats.among([batched(each, size) for each in streams], are_whole=epochs == 1)


@given(st.integers(8, 2000), st.integers(2, 4), st.integers(1, 9), st.integers(0, 999))
def test_draws_with_replacement_and_a_cycle_do_not_repeat(count, ranks, size, seed):
    source = random.Random(seed)
    drawn = [source.choices(range(count), k=200) for _ in range(ranks)]
    cycled = [
        [*itertools.islice(itertools.cycle(range(count)), r, 400, ranks)] for r in range(ranks)
    ]
    for streams in (drawn, cycled):
        assert not repeats.among([batched(each, size) for each in streams], are_whole=False)


@given(st.integers(20, 300), st.integers(1, 9), st.integers(0, 999))
def test_whole_passes_in_other_orders_repeat(count, size, seed):
    source = random.Random(seed)
    streams = [batched(source.sample(range(count), count), size) for _ in range(2)]
    assert [each[:2] for each in repeats.among(streams, are_whole=True)] == [(0, 1)]


def epochs_of(samples, seeds, size, count):
    """For each epoch, each rank's batches."""

    def batches(rank, epoch):
        sampler = DistributedSampler(samples, len(seeds), rank, seed=seeds[rank])
        sampler.set_epoch(epoch)
        return batched([samples[each] for each in sampler], size)

    return [[batches(rank, epoch) for rank in range(len(seeds))] for epoch in range(count)]


@given(
    st.integers(8, 200),
    st.integers(2, 4),
    st.integers(1, 9),
    st.integers(0, 60),
    st.integers(0, 99),
)
def test_padding_duplicates_and_replacement_do_not_add_up_over_epochs(
    count, ranks, size, duplicates, seed
):
    source, samples = random.Random(seed), [*range(count), *range(min(duplicates, count))]
    assert not repeats.over_passes(epochs_of(samples, [seed] * 2, size, 6))
    assert not repeats.over_passes(epochs_of(range(count), [seed] * ranks, size, 6))
    drawn = [[batched(source.choices(range(count), k=24), size) for _ in "ab"] for _ in range(6)]
    assert not repeats.over_passes(drawn)


def test_a_seed_for_each_rank_shows_over_the_epochs_of_a_small_data_set():
    epochs = epochs_of(range(64), [0, 100], 8, 3)
    assert not any(repeats.among(each, are_whole=True) for each in epochs)
    assert [each[:2] for each in repeats.over_passes(epochs)] == [(0, 1)]


def test_a_split_that_each_rank_draws_itself_is_blamed():
    def job(is_broken):
        def batches():
            for epoch in range(4):
                loader.sampler.set_epoch(epoch)
                yield from loader

        rows = torch.cat([ROWS, ROWS[:8] + 2])
        generator = torch.Generator().manual_seed(dist.get_rank() * is_broken)
        part, _ = torch.utils.data.random_split(rows, [64, 8], generator)  # here
        loader = DataLoader(part, batch_size=8, sampler=DistributedSampler(part))
        train_on(batches())

    assert "different indices" in only_finding(job, "same-data").advice


def test_a_list_that_each_rank_shuffles_itself_is_blamed():
    def job(is_broken):
        random.seed(dist.get_rank() * is_broken)
        random.shuffle(rows := [*ROWS, *(ROWS + 2)])  # here
        train_on(DataLoader(rows, batch_size=8, sampler=DistributedSampler(rows)))

    only_finding(job, "same-data")


@slow
def test_persistent_workers_that_never_see_the_new_epoch():
    def job(is_broken):
        class Shifted(torch.utils.data.Dataset):
            def __init__(self):
                self.epoch, self.for_the_log = 0 if is_broken else torch.zeros(1).share_memory_(), 0

            def __len__(self):
                return len(ROWS)

            def __getitem__(self, index):
                return ROWS[index] + self.epoch

        def batches():
            for epoch in range(2):
                sampler.set_epoch(epoch)
                yield from loader
                data.epoch += 1
                data.for_the_log += 1

        sampler = DistributedSampler(data := Shifted())
        loader = DataLoader(data, 8, sampler=sampler, **workers)  # here
        train_on(batches())

    workers = {"num_workers": 1, "persistent_workers": True}
    assert "`epoch`" in only_warning(job, "same-order").summary


def test_a_sampler_that_is_never_told_the_epoch():
    def job(is_broken):
        def batches():
            for epoch in range(3):
                is_broken or loader.sampler.set_epoch(epoch)
                yield from loader  # here

        loader = DataLoader(ROWS, batch_size=16, sampler=DistributedSampler(ROWS))
        train_on(batches())

    assert only_warning(job, "same-order").step == 3


@slow
def test_a_data_set_that_is_not_shuffled_may_keep_its_order():
    def job():
        loader = DataLoader(ROWS, batch_size=16, sampler=DistributedSampler(ROWS, shuffle=False))
        train_on(itertools.chain(loader, loader))

    assert not checked(job).findings


# same-shards, uneven-weights, lost-update and stray-memory


def test_shards_from_one_seed():
    def job(is_broken):
        seed = 0 if is_broken else dist.get_rank()
        model = parts(stem=linear(0), up=linear(1 + seed), down=linear(9 + seed), head=linear(20))
        inner = lambda x: model.down(model.up(enter(x)).tanh())  # noqa: E731
        train(model, lambda x: model.head(leave(inner(model.stem(x)))), of=0)

    found = only_warning(job, "same-shards")
    assert {name.split(".")[0] for name in found.parameters} == {"up", "down"}


def by_reduction(logits, labels, count):
    if count is None:
        return F.cross_entropy(logits, labels)  # here
    return F.cross_entropy(logits, labels, reduction="sum") / count


def by_mask(logits, labels, count):
    mask = labels >= 0
    return (logits[:, 0].square() * mask).sum() / (count or mask.sum())  # here


@pytest.mark.parametrize(
    ("loss", "where"),
    [
        (by_reduction, "rank"),
        pytest.param(by_reduction, "microbatch", marks=slow),
        pytest.param(by_mask, "rank", marks=slow),
    ],
)
def test_a_mean_over_each_parts_own_tokens(loss, where):
    def job(is_broken):
        model = DistributedDataParallel(linear())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for count in (2, 6) if where == "microbatch" else (2 + 4 * dist.get_rank(),):
            labels = torch.tensor([1] * count + [-100] * (6 - count), device="cuda")
            loss(model(batch(count)), labels, None if is_broken else 8).backward()
        optimizer.step()

    found = only_warning(job, "uneven-weights")
    assert (found.factor, f"in one {where} as" in found.summary) == (3, True)


def test_updates_that_round_away():
    def job(is_broken):
        model = nn.Sequential(nn.RMSNorm(8, device="cuda"), linear())
        model.to(torch.bfloat16 if is_broken else torch.float32)  # here
        model, dtype = DistributedDataParallel(model), model[0].weight.dtype
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        train(model, lambda x: model(x.to(dtype)).float(), optimizer=optimizer)

    assert only_warning(job, "lost-update").parameters == ("0.weight",)


@slow
def test_a_layer_that_is_replaced_after_the_optimizer_is_made():
    def job(is_broken):
        model, head = nn.Sequential(linear(0), linear(1)), linear(2)
        is_broken or model.append(head)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)  # here
        is_broken and model.append(head)
        train(DistributedDataParallel(model), optimizer=optimizer)

    assert only_warning(job, "lost-update").parameters == ("2.weight", "2.bias")


def test_a_checkpoint_that_every_rank_loads_onto_the_first_gpu():
    def job(is_broken):
        torch.save(torch.ones(2**18, device="cuda:0"), name := f"{dist.get_rank()}.pt")
        kept = torch.load(name, map_location=None if is_broken else "cpu")  # here
        kept.sum().item(), kept.sum().item()
        train(DistributedDataParallel(linear()))
        return kept.shape

    found = only_warning(job, "stray-memory", 3)
    assert (found.ranks, found.summary.startswith("2.0 MiB of cuda:0")) == ((1, 2), True)


# lost-state and file-race


def test_shards_that_are_saved_under_one_key():
    def job(is_broken):
        model, forward = tensor_parallel(enter, leave)
        train(model, forward, of=0)
        key = "model" if is_broken else f"model of rank {dist.get_rank()}"
        dcp.save({key: model.state_dict()}, checkpoint_id="saved")  # here

    found = only_finding(job, "lost-state")
    assert {name.split(".")[1] for name in found.parameters} == {"up", "down"}


@slow
def test_one_random_state_is_a_warning_and_a_batch_norms_statistics_are_nothing():
    def job(is_broken):
        train(model := DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(8).cuda(), linear())))
        torch.manual_seed(dist.get_rank())
        state = {"random" if is_broken else f"random {dist.get_rank()}": torch.get_rng_state()}
        dcp.save({"model": model.state_dict(), **state}, checkpoint_id="saved")  # here

    assert only_warning(job, "lost-state").parameters == ("random",)


def test_a_temporary_file_is_a_ranks_own():
    def job():
        with tempfile.NamedTemporaryFile("wb", dir=".") as file:
            file.write(b"x")

    assert not checked(job).findings


def test_no_path_is_waived_by_its_name_but_by_a_glob():
    def job():
        os.makedirs(".cache", exist_ok=True)
        write(".cache/index")
        write("log.txt")

    assert [each.kind for each in checked(job).findings] == ["file-race"]
    assert "log.txt" not in str((left := checked(job, ignore=["file-race:*.txt"])).findings[0])
    assert (".cache/index" in str(left.findings[0]), len(left.ignored)) == (True, 1)


# Long runs


@slow
def test_a_drift_and_a_race_are_found_long_after_the_first_blocks():
    def job():
        model = DistributedDataParallel(linear())
        optimizer = torch.optim.SGD(model.parameters(), 0.01)

        def before(step):
            for _ in range(60):
                dist.all_reduce(torch.ones(1))
            if (step, dist.get_rank()) == (41, 1):
                optimizer.param_groups[0]["lr"] /= 2

        write() if dist.get_rank() == 0 else None
        train(model, before=before, optimizer=optimizer, steps=range(50))
        read(), write("last")

    race, drift = checked(job).findings
    assert (race.evidence[0].about, drift.step) == ("last", 42)
