"""Slice pushdown: what it narrows, what it leaves whole, and which checks it keeps."""

import numpy as np
import pytest
from support import assert_close, assert_compiles, graph_of, random_inputs, tensor, weights

from nncomp.ir import evaluate, ops, symbol, verify
from nncomp.passes.slices import push_slices
from nncomp.runtime.errors import InputError

B, N = symbol("b"), symbol("n")


def dense(x, columns=8):
    """With the tokens merged into the batch, as exporters write it."""
    *leading, depth = x.shape
    rows = ops.Reshape(x, (np.prod(leading, dtype=object), depth))
    return ops.Reshape(rows @ weights(depth, columns, scale=0.3), (*leading, columns))


def block(x):
    batch, length, _ = x.shape
    normal = ops.Normalize(x, 2, 1e-5)
    heads = [ops.Reshape(dense(normal), (batch, length, 2, 4)) for _ in range(3)]
    causal = ops.along(ops.Iota(length), 0, 2) >= ops.Iota(length)
    mixed = ops.Attention(*(ops.move_axis(y, 2, 1) for y in heads), x.like(0), causal, 0.5)
    x = x + dense(ops.Reshape(ops.move_axis(mixed, 1, 2), x.shape))
    return x + dense(ops.Gelu(dense(ops.Normalize(x, 2, 1e-5), 16)))


def pushed(*outputs, **sizes):
    graph = graph_of(*outputs)
    verify(result := push_slices(graph))
    expected = evaluate(graph, inputs := random_inputs(graph, **sizes))
    for name, actual in evaluate(result, inputs).items():
        assert_close(actual, expected[name])
    return result


def product_shapes(graph):
    return [x.shape for x in graph.values if isinstance(x, ops.MatMul)]


@pytest.mark.parametrize(("batch", "length"), [(3, 10), (B, N)])
@pytest.mark.parametrize(
    ("take", "count"),
    [
        (lambda y: ops.Slice(y, 1, y.shape[1] - 1, 1), 1),
        (lambda y: ops.Slice(y, 1, 7, 3, -2), 3),
        (lambda y: ops.Gather(y, ops.constant(0), 1), 1),
        (lambda y: ops.Gather(y, ops.constant([[-1, 2], [2, 0]]), 1), 4),
        (lambda y: ops.Gather(y, -tensor("at", 2, dtype="int64"), 1), 2),
    ],
)
def test_only_keys_and_values_need_every_token(batch, length, take, count):
    graph = pushed(take(block(tensor("x", batch, length, 8))), b=3, n=10)
    few, every = batch * count, batch * length
    assert [rows for rows, _ in product_shapes(graph)] == [few, every, every, few, few, few]


def test_one_artifact_serves_every_length():
    graph = graph_of(ops.Gather(block(block(tensor("x", B, N, 8))), ops.constant(-1), 1))
    feeds = (random_inputs(graph, b=b, n=n) for b, n in [(1, 1), (2, 37), (0, 3)])
    module = assert_compiles(graph, *feeds)
    with pytest.raises(InputError, match="index -1 is out of range"):
        module.run(random_inputs(graph, b=1, n=0))


def test_a_shared_mask_is_still_computed_in_place():
    x, causal = tensor("x", N, 8), ops.along(ops.Iota(N), 0, 2) >= ops.Iota(N)
    for _ in range(2):
        x = ops.Attention(x @ weights(8, 8), x, x, x.like(0), causal, 0.5)
    graph = pushed(ops.Gather(x, ops.constant(-1), 0), n=5)
    (mask,) = [y for y in graph.values if y.shape == (N, N)]
    assert [user.op for user in graph.users[mask]] == ["Attention"]


def test_rows_and_then_columns():
    logits = tensor("x", 2, 10, 8) @ weights(8, 100)
    answers = ops.Gather(ops.pick(logits, 1, 9), ops.constant([3, 77]), 1)
    assert product_shapes(pushed(answers)) == [(2, 1, 2)]


def test_what_others_need_stays_whole():
    x, shared = tensor("x", 10, 8), weights(8, 8)
    y = x @ weights(8, 8)
    assert product_shapes(pushed(ops.pick(y, 0, 0), y)) == [(10, 8)]
    assert product_shapes(pushed(ops.pick(y, 0, 0) + ops.pick(y, 0, 9))) == [(10, 8)]
    assert product_shapes(pushed(ops.pick(ops.Softmax(y, 0), 0, 0))) == [(10, 8)]
    assert product_shapes(pushed(ops.pick(x @ shared @ shared, 0, 0))) == [(10, 8)] * 2
    assert product_shapes(pushed(ops.Slice(y, 0, 1, 9))) == [(10, 8)]
    by_edge = ops.Gather(tensor("x", 500, 8) @ shared, tensor("edges", N, dtype="int64"), 0)
    assert product_shapes(pushed(by_edge, n=900)) == [(500, 8)]


@pytest.mark.parametrize(
    ("source", "bad", "message"),
    [
        (lambda ids: ops.Gather(weights(20, 8), ids, 0), 20, "index 20 is out of range"),
        (lambda ids: ops.along(ops.cast(7 / ids, "float32"), 0, 2) * weights(8), 0, "by zero"),
    ],
)
def test_a_bad_token_that_is_not_read_still_fails(source, bad, message):
    y = ops.Normalize(source(tensor("ids", 6, dtype="int64")) + 1, 1, 1e-5) @ weights(8, 8)
    graph, ids = graph_of(ops.pick(y, 0, 0)), np.arange(1, 7)
    assert product_shapes(push_slices(graph)) == [(1, 8)]
    module = assert_compiles(graph, {"ids": ids})
    ids[4] = bad
    with pytest.raises(InputError, match=message):
        module.run({"ids": ids})


def test_random_chains_keep_their_results():
    random, narrowed = np.random.default_rng(0), 0

    def axis(x):
        return int(random.integers(x.rank))

    def regrouped(x):
        first = int(random.choice([n for n in (1, 2, 3, 4, 6) if x.type.size % n == 0]))
        second = int(random.choice([n for n in (1, 2, 4, 6) if x.type.size // first % n == 0]))
        return ops.Reshape(x, (first, second, x.type.size // first // second))

    def taken(x):
        size = x.shape[at := axis(x)]
        if random.integers(2):
            return ops.Gather(x, ops.constant(random.integers(-size, size, 2)), at)
        return ops.Slice(x, at, int(random.integers(size // 2 + 1)), max(size // 3, 1))

    steps = [
        regrouped,
        taken,
        lambda x: ops.move_axis(x, axis(x), axis(x)),
        lambda x: x @ weights(x.shape[-1], 4, scale=0.5),
        lambda x: ops.Tanh(x @ ops.swap_last_axes(x)),
        lambda x: x + ops.Tanh(x) * weights(*x.shape[axis(x) :]),
        lambda x: x - ops.reduce(x, "mean", [axis(x)]) / 2,
        lambda x: ops.Softmax(x, axis(x)),
        lambda x: ops.Normalize(x, axis(x), 1.0),
        lambda x: ops.Concat((x, -x), axis(x)),
        lambda x: ops.Attention(x, -x, x * x, weights(x.shape[-2], 1), ops.constant(True), 0.5),
    ]
    for _ in range(300):
        x = tensor("x", 4, 6, 4)
        for number in random.integers(len(steps), size=4):
            x = steps[number](x)
        narrowed += pushed(y := taken(x)).outputs["y0"] is not y
    assert narrowed > 100
