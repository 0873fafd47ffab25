"""GPU kernels against the evaluator. The sizes are small, because the simulator is slow."""

import math

import numpy as np
import pytest
import strategies
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_compiles, graph_of, program_of, random_inputs, tensor, weights
from test_elementwise import assert_each_element, every_op_in
from test_onnx_semantics import TRAPS, assert_passes_trap

from nncomp.examples import small_cnn, small_transformer
from nncomp.ir import ops, symbol
from nncomp.runtime.dtypes import DTYPE_NAMES
from nncomp.schedules.gpu import matmul

TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
each_precision = pytest.mark.parametrize("precision", TOLERANCES)


def check(graph, *feeds, precision="float32"):
    options = {"precision": precision, "tolerance": TOLERANCES[precision]}
    return assert_compiles(graph, *feeds, target="cuda", **options)


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_elementwise(any_gpu, dtype):
    assert_each_element(*every_op_in(dtype), "cuda")


@pytest.mark.parametrize("text", TRAPS, ids=lambda text: text.parent.name)
def test_trap(any_gpu, text):
    assert_passes_trap(text, "cuda")


@given(strategies.graphs(most_elements=600))
def test_any_small_graph(any_gpu, graph):
    assert_compiles(graph, target="cuda", tolerance=1e-4)


@each_precision
@pytest.mark.parametrize(
    ("sides", "splits", "rows", "depth", "columns"),
    [
        ((32, 32), 1, 33, 136, 40),
        ((32, 64), 2, 5, 75, 19),
        ((64, 64), 1, 40, 32, 64),
        ((128, 64), 1, 70, 16, 33),
    ],
)
def test_matmul(any_gpu, monkeypatch, precision, sides, splits, rows, depth, columns):
    tile = (*sides, 16 if precision == "float32" else 32)
    monkeypatch.setattr(matmul, "_choose", lambda *_: (tile, splits))
    x = tensor("x", symbol("n"), depth)
    graph = graph_of(ops.Maximum(x @ weights(depth, columns) + weights(columns), x.like(0)))
    check(graph, random_inputs(graph, n=rows), random_inputs(graph, n=0), precision=precision)
    assert precision in {step.arithmetic for step in program_of(graph, "cuda", precision).steps}


@each_precision
def test_matmul_of_views(any_gpu, precision):
    left, right = (
        ops.Slice(tensor("a", 2, 9, 25), 2, 1, 24),
        ops.swap_last_axes(tensor("b", 1, 7, 24)),
    )
    check(graph_of(left @ ops.broadcast(right, (2, 24, 7))), precision=precision)


@each_precision
@pytest.mark.parametrize(
    ("channels", "groups", "stride"), [(3, 1, 2), (8, 1, 1), (16, 2, 2), (8, 8, 1), (5, 5, 2)]
)
def test_convolution(any_gpu, precision, channels, groups, stride):
    x, filters = tensor("x", 1, channels, 5, symbol("w")), channels if groups == channels else 12
    w = weights(filters, channels // groups, 3, 3)
    graph = graph_of(ops.Conv(x, w, (stride, 1), (1, stride), (1, 2), (1, 0), groups) + 1)
    module = check(graph, random_inputs(graph, w=6), precision=precision)
    assert ["Pad"] not in [step["ops"] for step in module._variant["steps"]][1:]  # no im2col


@each_precision
@pytest.mark.parametrize(("queries", "keys", "depth", "width"), [(35, 70, 16, 8), (3, 5, 6, 35)])
def test_attention(any_gpu, precision, queries, keys, depth, width):
    length = symbol("n")
    scores = tensor("q", 1, queries, depth) @ ops.swap_last_axes(tensor("k", 1, length, depth))
    shown = ops.along(ops.Iota(queries), 0, 2) * 2 >= ops.Iota(length)
    scores = ops.Where(
        shown, scores / math.sqrt(depth) + tensor("b", length), scores.like(-math.inf)
    )
    graph = graph_of(ops.Softmax(scores, 2) @ tensor("v", 1, length, width))
    module = check(
        graph, random_inputs(graph, n=keys), random_inputs(graph, n=0), precision=precision
    )
    assert "BlockAttention" in module._variant["steps"][-1]["ops"]


@pytest.mark.parametrize("length", [5, 132])
def test_softmax_and_norms(any_gpu, length):
    x = tensor("x", 5, length)
    check(
        graph_of(ops.Softmax(x, 1), ops.Normalize(x, 1, 1e-5) * weights(length), ops.Softmax(x, 0))
    )


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_reductions_that_threads_share(any_gpu, dtype):
    x, kind = tensor("x", 70, 67, dtype=dtype), "max" if dtype == "bool" else "sum"
    small = ops.Slice(x, 0, 0, 5)
    check(
        graph_of(
            ops.reduce(small, kind, [1]), ops.reduce(x, kind, [0]), ops.reduce(x, "min", [0, 1])
        )
    )


# The rest are too large for the simulator.


@pytest.mark.gpu
@settings(max_examples=3 * settings().max_examples)
@given(strategies.graphs())
def test_any_graph(real_gpu, graph):
    assert_compiles(graph, target="cuda", tolerance=1e-4)


@pytest.mark.gpu
@settings(max_examples=10)
@given(st.sampled_from(list(TOLERANCES)), *[st.sampled_from([4099, 768, 129, 1])] * 3)
def test_large_matmul(real_gpu, precision, rows, depth, columns):
    check(graph_of(tensor("x", rows, depth) @ weights(depth, columns)), precision=precision)


@pytest.mark.gpu
@each_precision
@pytest.mark.parametrize("make", [small_cnn, small_transformer])
def test_whole_models(real_gpu, make, precision):
    graph = make()
    feeds = [random_inputs(graph, batch=batch, length=n) for batch, n in ((1, 7), (9, 200))]
    module = check(graph, *feeds, precision=precision)
    first, *others = (next(iter(module.run(feeds[1]).values())).numpy() for _ in range(20))
    assert all(np.array_equal(first, other) for other in others)  # a race would move the result
