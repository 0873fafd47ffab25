"""Compiled code against the evaluator, on generated graphs."""

import math

import numpy as np
import strategies
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import maybe_symbolic, positive_sizes, sizes, small_sizes, targets
from support import assert_compiles, graph_of, random_array, random_inputs, tensor, weights

from nncomp.ir import format_graph, ops, parse_graph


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
        right = tensor("right", *shared, depth, maybe_symbolic(data.draw, "columns", columns))
    graph = graph_of(ops.Maximum(left @ right + 1, left.like(0)))
    feeds = [random_inputs(graph, rows=rows + more, columns=columns + more) for more in (0, 1, 70)]
    assert_compiles(graph, *feeds, target=target)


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
    graph = graph_of(ops.Softmax(x, 1), ops.Normalize(x, 1, 1e-2), ops.Normalize(x, 1, 1e-2, False))
    offset = {"x": random_array((rows, length)) + np.float32(1000)}
    feeds = offset, random_inputs(graph, n=1), random_inputs(graph, n=0)
    assert_compiles(graph, *feeds, target=target, tolerance=1e-4)
