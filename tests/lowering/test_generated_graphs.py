"""Compiled code against the evaluator, on generated graphs."""

import math

import numpy as np
import pytest
import strategies
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from strategies import maybe_symbolic, positive_sizes, sizes, small_sizes, targets
from support import (
    RUNNABLE_TARGETS,
    assert_close,
    assert_compiles,
    graph_of,
    op_names,
    program_of,
    random_array,
    random_inputs,
    scheduled,
    tensor,
    weights,
)

import nncomp
from nncomp.ir import dims, evaluate, format_graph, ops, parse_graph, symbol
from nncomp.ir.kernel.expressions import is_contiguous
from nncomp.ir.kernel.statements import memory_accesses


@settings(max_examples=4 * settings().max_examples)
@given(strategies.graphs(), targets)
def test_any_graph(graph, target):
    assert_compiles(graph, target=target, tolerance=1e-4)


@given(strategies.graphs())
def test_text_form_round_trips(graph):
    text = format_graph(graph)
    assert format_graph(parse_graph(text)) == text


@given(st.data(), sizes, positive_sizes | sizes, positive_sizes | sizes, targets)
def test_matmul(data, rows, depth, columns, target):
    batch = data.draw(st.sampled_from([(), (2,), (2, 3)]))
    left = tensor("left", *batch, maybe_symbolic(data.draw, "rows", rows), depth)
    if data.draw(st.booleans()):
        right = weights(depth, columns)
    else:
        shared = [size if data.draw(st.booleans()) else 1 for size in batch]
        sides = depth, maybe_symbolic(data.draw, "columns", columns)
        right = tensor("right", *shared, *sides)
        if data.draw(st.booleans()):
            right = ops.swap_last_axes(tensor("right", *shared, *sides[::-1]))
    graph = graph_of(ops.Maximum(left @ right + 1, left.like(0)))
    feeds = [random_inputs(graph, rows=rows + more, columns=columns + more) for more in (0, 1, 70)]
    assert_compiles(graph, *feeds, target=target)


@pytest.mark.parametrize(
    ("left", "right", "transposed"),
    [
        ((3, 1, 70), (3, symbol("n"), 70), True),
        ((2, 1, 9, symbol("n")), (3, symbol("n"), 1), False),
        ((5, 70), (symbol("n"), 70), True),
        ((3, 7, symbol("n")), (3, symbol("n"), 77), False),
        ((1, 33), (33, symbol("n")), False),
        ((1, symbol("n")), (symbol("n"), 1030), False),
    ],
)
def test_a_thin_product_reads_a_computed_operand_in_place(left, right, transposed):
    left, right = tensor("left", *left), tensor("right", *right)
    graph = graph_of(ops.Tanh(left @ (ops.swap_last_axes(right) if transposed else right) / 8))
    assert_compiles(graph, *(random_inputs(graph, n=n) for n in (0, 1, 45)))
    *packing, _ = program_of(graph).steps
    assert len(packing) == (left.shape[0] == 5)  # which packs the five rows instead


def test_a_formula_of_weights_is_packed_at_compile_time_even_for_one_row():
    graph = graph_of(tensor("x", 1, 300) @ (weights(300, 16) @ weights(16, 400)))
    assert [step.ops for step in program_of(graph).steps] == [("TiledMatMul",)]


@settings(max_examples=settings().max_examples * 3 // 4)
@given(st.data(), st.sampled_from([2, 1, 3]), targets)
def test_convolution(data, rank, target):
    window, shape = data.draw(strategies.windows(rank))
    groups, channels, filters = data.draw(
        st.tuples(st.sampled_from([1, 2, 3]), small_sizes | st.just(17), positive_sizes)
        | st.tuples(positive_sizes, st.just(1), st.sampled_from([1, 1, 2]))
    )
    axes = [maybe_symbolic(data.draw, f"s{axis}", size) for axis, size in enumerate(shape)]
    x = tensor("x", maybe_symbolic(data.draw, "batch", 2), groups * channels, *axes)
    y = ops.Conv(
        x,
        weights(groups * filters, channels, *window.taps),
        *(window.strides, window.dilations, window.before, window.after, groups),
    )
    graph = graph_of(y + weights(groups * filters, *[1] * rank))
    feeds = [
        random_inputs(graph, batch=batch, **{f"s{a}": n + more for a, n in enumerate(shape)})
        for batch, more in ((1, 0), (3, 5), (0, 1))
    ]
    assert_compiles(graph, *feeds, target=target)


@given(st.data(), st.sampled_from([4, 2]), positive_sizes, positive_sizes, targets)
def test_winograd(data, side, channels, filters, target):
    assume(channels * filters > 1)  # or it is depthwise
    before, after = (data.draw(st.tuples(*[st.integers(0, 2)] * 2)) for _ in range(2))
    height, width = data.draw(st.tuples(*[st.sampled_from([3, 4, 6, 7, 13])] * 2))
    x = tensor(
        "x", 2, channels, *(maybe_symbolic(data.draw, *a) for a in (("h", height), ("w", width)))
    )
    graph = graph_of(
        ops.Conv(x, weights(filters, channels, 3, 3), (1, 1), (1, 1), before, after) + 1
    )
    other = scheduled(graph, target, winograd=side, schedule="winograd_conv")
    assert "WinogradInput" in op_names(other)
    feeds = [random_inputs(graph, h=height + more, w=width + more) for more in (0, 5)]
    assert_close(evaluate(other, feeds[0])["y0"], evaluate(graph, feeds[0])["y0"])
    assert_compiles(other, *feeds, target=target)


@pytest.mark.parametrize("form", ["visible", "lowest", "infinite"])
def test_attention_skips_only_what_a_computed_mask_hides(form):
    length = symbol("n")
    x, keep = tensor("x", 2, length, 8), tensor("keep", 2, 1, length, dtype="bool")
    distance = ops.along(ops.Iota(length), 0, 2) - ops.Iota(length)
    shown, scores = keep & (distance >= 0) & (distance < 150), x @ ops.swap_last_axes(x)
    hidden = x.like(np.finfo(np.float32).min if form == "lowest" else -math.inf)
    if form == "visible":
        scores = ops.Where(shown, scores, hidden)
    else:
        scores += ops.Where(shown, x.like(0), hidden)
    graph = graph_of(ops.Softmax(scores, 2) @ x)
    padded = np.arange(400) >= np.array([[[0]], [[170]]])  # the first rows of one see no key
    assert_compiles(
        graph, random_inputs(graph, n=400) | {"keep": padded}, random_inputs(graph, n=9)
    )
    stored = [size for slot in program_of(graph).slots for size in slot]
    (n,) = dims.symbols(length)
    assert sum(dims.substitute(size, {n: 100_000}) for size in stored) < 1000 * 100_000  # no n x n


@given(st.data(), st.sampled_from([2, 1, 3]), st.sampled_from(["max", "sum"]), sizes, targets)
def test_pooling(data, rank, kind, channels, target):
    window, shape = data.draw(strategies.windows(rank))
    y = ops.Pool(tensor("x", 2, channels, *shape), kind, **vars(window))
    assert_compiles(graph_of(y), target=target)


@given(st.data(), positive_sizes, positive_sizes, positive_sizes, positive_sizes, targets)
def test_attention(data, queries, keys, depth, width, target):
    rows, columns = maybe_symbolic(data.draw, "q", queries), maybe_symbolic(data.draw, "k", keys)
    masks = st.sampled_from([None, (2, 1, 1, columns), (rows, columns), (2, 3, rows, columns)])
    bias, visible = data.draw(masks), data.draw(masks)
    heads = data.draw(st.sampled_from([1, 3]))
    y = ops.Attention(
        tensor("queries", 2, 3, rows, depth),
        tensor("keys", 2, heads, columns, depth),
        tensor("values", 2, heads, columns, width),
        tensor("bias", *bias) if bias else ops.constant(0, "float32"),
        tensor("visible", *visible, dtype="bool") if visible else ops.constant(True),
        1 / math.sqrt(depth),
        data.draw(st.sampled_from([-math.inf, -1e4])),
        data.draw(st.booleans()),
    )
    graph = graph_of(y)
    feeds = [random_inputs(graph, q=q, k=k) for q, k in ((queries, keys), (1, 200), (70, 0))]
    assert_compiles(graph, *feeds, target=target)


@given(st.data(), sizes, positive_sizes, targets)
def test_softmax_and_norms(data, rows, length, target):
    x = tensor("x", rows, maybe_symbolic(data.draw, "n", length))
    norms = ops.Normalize(x, 1, 1e-2), ops.Normalize(x, 1, 1e-2, False)
    graph = graph_of(ops.Softmax(x, 1), ops.LogSoftmax(x, 1), *norms)
    offset = {"x": random_array((rows, length)) + np.float32(1000)}
    feeds = offset, random_inputs(graph, n=1), random_inputs(graph, n=0)
    assert_compiles(graph, *feeds, target=target, tolerance=1e-4)


@pytest.mark.parametrize("shape", [(50, 3), (5, 7, 9)])  # too short for a row, and several axes
def test_a_decomposed_norm_loses_no_digits_to_a_large_mean(shape):
    graph = graph_of(ops.Normalize(tensor("x", *shape), 1, 1e-2))
    assert_compiles(graph, {"x": random_array(shape) + np.float32(1e5)})


@pytest.mark.parametrize("length", [16_383, 16_385])  # kept on the stack, and computed twice
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_each_element_of_a_softmax_is_exact_down_to_denormals(length, is_symbolic):
    data = np.tile(-np.linspace(0, 140, length, dtype=np.float32), (5, 1))
    data[1, 1:], data[2], data[3, -1], data[4, 7] = -np.inf, -np.inf, np.nan, np.inf
    x = tensor("x", 5, symbol("n") if is_symbolic else length)
    module = nncomp.compile(graph_of(ops.Softmax(x, 1), ops.LogSoftmax(x, 1))).load()
    with np.errstate(invalid="ignore"):
        shifted = data.astype(np.float64) - data.max(1, keepdims=True)
    logarithms = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
    for actual, expected in zip(module(data), (np.exp(logarithms), logarithms)):
        np.testing.assert_allclose(actual.numpy(), expected, rtol=1e-6, atol=2.0**-149)
    assert not module(data)[0].numpy()[1, 1:].any()


def test_rows_of_three_move_as_whole_vectors():
    points = tensor("points", 9, 3200, 3)
    graph = graph_of(ops.Concat((points, points), 1), ops.pad(points, [1, 0, 0], [1, 0, 0]))
    phases = [phase for step in program_of(graph).steps for phase in step.kernel.phases]
    for access in memory_accesses(phase.tasks for phase in phases):
        assert is_contiguous(access.offset) and (access.mask is None or access.mask.lanes == 1)
    assert_compiles(graph)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize(
    ("dtype", "width", "before", "after"),
    [("float32", 4, 0, 12), ("float32", 20, 0, 12), ("int32", 8, 8, 0), ("int64", 2, 4, 2)],
)
def test_padding_of_rows_that_span_registers(target, dtype, width, before, after):
    """Left to itself, LLVM loses the mask of one register's load."""
    data = 1 + np.arange(9 * width, dtype=dtype).reshape(3, 3, width)
    graph = graph_of(ops.pad(tensor("x", *data.shape, dtype=dtype), (1, before), (1, after)))
    expected = np.pad(data, [(0, 0), (1, 1), (before, after)])
    assert_close(nncomp.compile(graph, target).load()(data), expected)
