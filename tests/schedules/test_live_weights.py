"""Products and convolutions whose weights are inputs, as under torch.compile."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import (
    RUNNABLE_TARGETS,
    assert_close,
    assert_compiles,
    beside_a_wall,
    graph_of,
    random_inputs,
    tensor,
)

import nncomp
from nncomp.ir import evaluate, ops, symbol
from nncomp.passes import default_pipeline

targets = st.sampled_from(RUNNABLE_TARGETS)
weight_types = st.sampled_from(["float32", "float32", "bfloat16"])


def check(graph, target, *sizes):
    """Gives the scheduled ops, whose NumPy forms are checked too."""
    feeds = [random_inputs(graph, **each) for each in sizes or [{}]]
    feeds = [{name: beside_a_wall(x) for name, x in each.items()} for each in feeds]
    assert_compiles(graph, *feeds, target=target, tolerance=3e-5)
    scheduled = default_pipeline().run(graph, target)
    assert_close(evaluate(scheduled, feeds[0])["y0"], evaluate(graph, feeds[0])["y0"], 3e-5)
    return {x.op for x in scheduled.values}


@pytest.mark.parametrize("by_column", [False, True])
@given(
    st.sampled_from([2, 7, 45, symbol("n")]),
    st.sampled_from([3, 16, 77]),
    st.sampled_from([5, 64, 131]),
    weight_types,
    targets,
)
def test_a_product_packs_its_panels_as_it_goes(by_column, rows, depth, columns, dtype, target):
    stored = tensor("w", *(columns, depth)[:: 1 if by_column else -1], dtype=dtype)
    right = ops.widened(ops.swap_last_axes(stored) if by_column else stored)
    graph = graph_of(ops.Tanh(tensor("x", rows, depth) @ right * 0.1 + tensor("b", columns)))
    assert "PackingMatMul" in check(graph, target, {"n": 1}, {"n": 0}, {"n": 600})


@pytest.mark.parametrize("depth", [9000, 40_000])
def test_a_deep_product_keeps_within_the_stack(depth):
    right = ops.swap_last_axes(tensor("w", 70, depth))
    assert ("PackingMatMul" in check(graph_of(tensor("x", 9, depth) @ right), "cpu")) == (
        depth < 2e4
    )


def convolution(shape, filters, taps, stride=1, groups=1, dtype="float32"):
    w = ops.widened(tensor("w", filters, shape[1] // groups, *taps, dtype=dtype))
    ones, padding = (1,) * len(taps), tuple(n // 2 for n in taps)
    y = ops.Conv(tensor("x", *shape), w, (stride,) * len(taps), ones, padding, padding, groups)
    return graph_of(ops.Maximum(y, 0))


@given(
    st.sampled_from([(1, 1), (3, 3), (2, 5), (4,)]),
    st.sampled_from([(26, 38, 1), (26, 38, 2), (64, 32, 1)]),
    weight_types,
    targets,
)
def test_direct_convolutions(taps, widths, dtype, target):
    (channels, filters, groups), sides = widths, (9, 12)[: len(taps)]
    graph = convolution((2, channels, *sides), filters, taps, 2, groups, dtype)
    assert "PackingMatMul" in check(graph, target)


@pytest.mark.parametrize(
    ("shape", "filters", "groups", "op"),
    [
        ((1, 64, 28, 26), 128, 1, "WinogradOutput"),
        ((1, 86, 30, 21), 122, 2, "WinogradOutput"),
        ((1, 40, 90, 77), 52, 1, "WinogradBlocks"),
    ],
)
def test_winograd(shape, filters, groups, op):
    graph = convolution(shape, filters, (3, 3), groups=groups)
    assert {"WinogradWeights", op} <= check(graph, "cpu")


def test_winograd_refuses_weights_that_would_overflow():
    inputs = random_inputs(graph := convolution((1, 64, 28, 28), 64, (3, 3)))
    inputs["w"][63, 63, 2, 2] = -np.inf
    with pytest.raises(nncomp.NncompError, match=r"below 2\^40"):
        nncomp.compile(graph).load().run(inputs)
