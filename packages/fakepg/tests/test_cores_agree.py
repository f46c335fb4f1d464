"""The C++ core against the pure-Python backend."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from calls import DTYPES, FORMS, OPS, SHAPES, Call, assert_same, perform, values
from hypothesis import given, settings
from hypothesis import strategies as st

import fakepg
from fakepg._backend import groups

calls = st.builds(
    Call,
    form=st.sampled_from(FORMS),
    dtype=st.sampled_from(DTYPES),
    shape=st.sampled_from([*SHAPES, (5000,)]),
    op=st.sampled_from([*OPS, "SUM", "PREMUL_SUM"]),
    root=st.integers(0, 8),
    strided=st.booleans(),
    async_op=st.booleans(),
    seed=st.integers(0, 99),
)
places = st.sampled_from([1, 2, 3, 4, 7, 33]).flatmap(
    lambda size: st.tuples(st.integers(0, size - 1), st.just(size))
)


def assert_cores_agree(place, action, reductions="mirror"):
    outcomes = []
    for native in (groups.native_core(), None):
        with (
            mock.patch.object(groups, "native_core", lambda native=native: native),
            fakepg.init(*place, reductions=reductions) as group,
            fakepg.record() as recording,
        ):
            assert (type(group) is dist.ProcessGroup) == bool(native)
            try:
                outputs, error = action(group), None
            except (RuntimeError, ValueError) as refusal:
                outputs, error = [], str(refusal)
        ops = [dataclasses.replace(op, stack=()) for op in recording.ops]
        outcomes.append((outputs, error, ops))
    assert outcomes[0][1:] == outcomes[1][1:]
    assert_same(outcomes[0][0], outcomes[1][0])


@pytest.mark.parametrize("examples", [60, pytest.param(1200, marks=pytest.mark.slow)])
def test_outputs_errors_and_records_are_equal(examples):
    @settings(max_examples=examples)
    @given(calls, places, st.sampled_from(["mirror", "mirror", "identity"]))
    def compare(call, place, reductions):
        def splits(source, destination):
            return (3 * source + destination + call.seed) % 4

        assert_cores_agree(place, lambda group: perform(call, group, splits=splits), reductions)

    compare()


shapes = st.lists(st.integers(0, 4), max_size=2).map(tuple)
splits = st.lists(st.integers(-1, 3), max_size=3)


@pytest.mark.slow
@settings(max_examples=600)
@given(
    st.sampled_from(["all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single"]),
    st.integers(0, 1),
    st.tuples(shapes, shapes),
    st.tuples(splits, splits),
    st.tuples(st.integers(0, 4), st.integers(0, 4)),
    st.booleans(),
)
def test_any_sizes_and_any_overlap_give_one_outcome(form, rank, sizes, cuts, offsets, transposed):
    def action(group):
        memory = values((24,), torch.float32, seed=1) + torch.arange(24)
        out, x = (
            memory[offset : offset + torch.Size(shape).numel()].view(shape)
            for offset, shape in zip(offsets, sizes, strict=True)
        )
        extra = cuts if form == "all_to_all_single" else ()
        getattr(dist, form)(out, x.t() if transposed else x, *extra)
        return [memory]

    assert_cores_agree((rank, 2), action)
