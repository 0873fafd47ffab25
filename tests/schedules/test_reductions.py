"""Reductions that are long, or that read a tensor against the order of its axes."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import maybe_symbolic, targets
from support import (
    RUNNABLE_TARGETS,
    assert_close,
    assert_compiles,
    beside_a_wall,
    graph_of,
    program_of,
    random_array,
    random_inputs,
    tensor,
)

import nncomp
from nncomp.ir import dims, format_graph, ops, parse_graph, symbol
from nncomp.ir.kernel.expressions import Load, is_contiguous
from nncomp.ir.kernel.statements import memory_accesses
from nncomp.passes.pipeline import run_passes
from nncomp.passes.select import select_schedules
from nncomp.passes.settings import Settings
from nncomp.schedules import reductions
from nncomp.targets import resolve_target

NUMPY = {"sum": np.sum, "max": np.max, "min": np.min, "mean": np.mean}


def assert_reduces(data, sizes, target):
    order = tuple(data.draw(st.permutations(range(len(sizes)))))
    axes = tuple(sorted(data.draw(st.sets(st.sampled_from(order), min_size=len(sizes) - 1))))
    kind, declared = (
        data.draw(st.sampled_from(list(NUMPY))),
        maybe_symbolic(data.draw, "n", sizes[0]),
    )
    y = ops.reduce(ops.Transpose(tensor("x", declared, *sizes[1:]), order) + 1, kind, axes)
    x = random_array(sizes)
    expected = NUMPY[kind](x.transpose(order).astype(float) + 1, axes, keepdims=True)
    assert_close(nncomp.compile(graph_of(y), target).load()(x).numpy(), expected.astype("float32"))


@given(
    st.data(), st.sampled_from([(37, 61, 48), (2, 24, 41, 40), (3, 40_000), (1, 9, 8191)]), targets
)
def test_long_reductions_in_any_order(data, sizes, target):
    assert_reduces(data, sizes, target)


@settings(max_examples=settings().max_examples * 2)
@given(
    st.data(),
    st.sampled_from(
        [
            ((19, 1027), (0,)),
            ((5, 18, 263), (1,)),
            ((2, 9, 1, 1100), (0, 1, 2)),
            ((4, 33, 7, 41), (1,)),
            ((17, 2, 4608), (0,)),
            ((2052, 300), (0,)),
        ]
    ),
    st.sampled_from(["float32", "float32", "float16", "float64", "int8", "int64", "bool"]),
    targets,
)
def test_the_columns_of_a_wide_matrix(data, case, dtype, target):
    sizes, axes = case
    kind = data.draw(st.sampled_from(["max", "min"] + ["sum", "sum"] * (dtype != "bool")))
    declared = [maybe_symbolic(data.draw, f"n{at}", n) for at, n in enumerate(sizes[:-1])]
    module = nncomp.compile(
        graph_of(ops.reduce(tensor("x", *declared, sizes[-1], dtype=dtype), kind, axes)), target
    ).load()
    x = random_array(sizes, dtype)
    if dtype == "bool":  # few enough that the columns differ
        x = (random_array(sizes) > 2) == (kind == "max")
    if "float" in dtype:
        x.flat[-1] = np.nan
    expected = NUMPY[kind](x.astype(float if "float" in dtype else dtype), axes, keepdims=True)
    assert_close(module(beside_a_wall(x)).numpy(), expected.astype(dtype))


def test_columns_are_added_along_the_rows_for_any_number_of_them():
    x, scales = tensor("x", symbol("n"), 2100), tensor("scales", symbol("n"), 1)
    graph = graph_of(ops.Tanh(ops.reduce(x * scales, "sum", [0]) / 8))
    assert_compiles(graph, *(random_inputs(graph, n=n) for n in (0, 1, 4, 7)))
    (step,) = program_of(graph).steps
    assert step.kernel.phases[0].tasks.extent == 9  # of 256 columns


@given(st.data(), st.sampled_from([(9, 5, 12), (2, 3, 8, 10), (3, 96)]))
def test_two_stages_on_a_gpu(any_gpu, monkeypatch, data, sizes):
    for limit in ("_LEAST_TERMS", "_LEAST_ELEMENTS", "_TERMS_IN_A_PART"):  # the simulator is slow
        monkeypatch.setattr(reductions, limit, 4)
    assert_reduces(data, sizes, "cuda")


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_the_largest_and_the_smallest_keep_a_nan_from_any_place(target):
    x = random_array((38, 37))
    np.fill_diagonal(x, np.nan)
    cases = [(kind, axis) for kind in ("max", "min") for axis in (0, 1)]
    rows = tensor("x", *x.shape)
    graph = graph_of(*(ops.reduce(rows, kind, [axis]) for kind, axis in cases))
    for y, (kind, axis) in zip(nncomp.compile(graph, target).load()(x), cases, strict=True):
        np.testing.assert_array_equal(y.numpy(), NUMPY[kind](x, axis, keepdims=True))


def test_two_stages_keep_a_nan_and_take_an_empty_tensor():
    rows = tensor("x", symbol("n"), 4096)
    graph = graph_of(*(ops.reduce(rows, kind, [0, 1]) for kind in ("sum", "max")))
    scheduled = run_passes([select_schedules], graph, Settings(resolve_target("cpu")))
    assert [x.op for x in scheduled.values].count("PartialReduce") == 2
    module = nncomp.compile(parse_graph(format_graph(scheduled))).load()
    x = random_array((5, 4096))
    assert [y.numpy().item() for y in module(x[:0])] == [0, -np.inf]
    x[3, 77] = np.nan
    assert np.isnan(module(x)).all()


@pytest.mark.parametrize("target", ["cpu:x86-64-v3", "cuda:sm_90"])
def test_a_whole_image_is_shared_out(target):
    y = ops.reduce(tensor("x", 1, 96, 112, 112), "max", range(4))
    first, _ = program_of(graph_of(y), target).steps
    assert first.kernel.phases[0].tasks.extent >= 100


@pytest.mark.parametrize(("kind", "channels"), [("max", 32), ("pad", 144)])
def test_a_channels_last_image_is_read_in_plain_vectors(kind, channels):
    x = ops.Transpose(tensor("x", 1, 12, 12, channels), (0, 3, 1, 2))
    padded = ops.Transpose(ops.pad(x, [1, 1], [1, 1]), (0, 2, 3, 1))
    y = ops.reduce(x, kind, range(4)) if kind == "max" else padded
    (step,) = program_of(graph_of(y), "cpu:x86-64-v3").steps
    loads = [x for x in memory_accesses(step.kernel.phases[0].tasks.body) if isinstance(x, Load)]
    assert all(is_contiguous(x.offset) and dims.lanes(x.offset) > 1 for x in loads)
    assert loads[0].mask is None or loads[0].mask.lanes == 1


@pytest.mark.parametrize("depth", [2701, 2816, symbol("k")])
def test_one_row_times_a_deep_input_matrix(depth):
    graph = graph_of(tensor("row", 2, 1, depth) @ tensor("matrix", 2, depth, 101))
    assert all("TiledMatMul" not in step.ops for step in program_of(graph).steps)
    assert_compiles(graph, *(random_inputs(graph, k=k) for k in (0, 5, 128, 700)))
