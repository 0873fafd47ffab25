"""Packed tokens against the graph as it was, on masks of every kind."""

import math

import numpy as np
import pytest
from support import assert_close, random_array, tensor, weights

import nncomp
from nncomp.ir import Graph, dims, evaluate, ops, symbol
from nncomp.ir.graph import substituted, walk
from nncomp.passes import default_pipeline

LOWEST, WIDTH, HEADS = float(np.finfo("float32").min), 16, 2
MASKS = np.array(
    [
        [1, 1, 1, 1, 1, 1, 1],
        [1, 1, 1, 0, 0, 0, 0],
        [0, 0, 0, 0, 1, 1, 1],
        [1, 0, 0, 1, 1, 0, 0],
        [0, 0, 0, 0, 0, 0, 0],
        [0, 0, 1, 0, 0, 0, 0],
    ]
)


def encoder(hide="lowest", sizes=None, merged=False, width=WIDTH):
    """The ids, the mask and two layers' states."""
    batch, length = sizes or (symbol("b"), symbol("n", 1, 200))
    ids, mask = (tensor(name, batch, length, dtype="int64") for name in ("ids", "mask"))
    x = ops.Gather(weights(9, width), ids, 0) + ops.Slice(weights(200, width), 0, 0, length)
    keys = ops.reshape(ops.cast(mask, "bool"), (batch, 1, 1, length))
    later = ops.Iota(length) - ops.along(ops.Iota(length), 0, 2)
    bias, visible, hidden = ops.constant(0, "float32"), ops.constant(True), -math.inf
    if hide in ("lowest", "ten thousand"):
        bias = (1 - ops.cast(keys, "float32")) * (LOWEST if hide == "lowest" else -10_000)
    else:
        visible = keys & {"causal": later <= 0, "earlier": later < 0, "fill": keys}[hide]
        hidden = -1e9
    for layer in range(2):
        split = (batch, length, HEADS, width // HEADS)
        parts = [
            ops.Reshape(x @ weights(width, width, seed=3 * layer + n), split) for n in range(3)
        ]
        parts = [ops.Transpose(part, (0, 2, 1, 3)) for part in parts] + [bias, visible]
        if merged:  # as a batched product of rank 3 has them
            grids = (ops.broadcast(y, (batch, HEADS, *y.shape[2:])) if y.rank else y for y in parts)
            parts = [ops.reshape(y, (batch * HEADS, *y.shape[2:])) if y.rank else y for y in grids]
        y = ops.reshape(ops.Attention(*parts, 0.02, hidden), (batch, HEADS, *split[1::2]))
        x = ops.Normalize(x + ops.reshape(ops.Transpose(y, (0, 2, 1, 3)), x.shape), 2, 1e-5)
    return ids, mask, x


def weighted(mask):
    return ops.reshape(ops.cast(mask, "float32"), (*mask.shape, 1))


HEADS_BY_NAME = {
    "mean": lambda x, mask: ops.reduce(x * weighted(mask), "sum", [1]),
    "max": lambda x, mask: ops.reduce(ops.Where(weighted(mask) <= 0, x.like(-9), x), "max", [1]),
    "product": lambda x, mask: ops.swap_last_axes(weighted(mask)) @ x,
    "first": lambda x, mask: ops.pick(x, 1, 0) @ weights(WIDTH, 3),
    "last real": lambda x, mask: ops.GatherND(x, ops.reduce(mask, "sum", [1]) - 1, 1),
    "convolved": lambda x, mask: ops.Conv(
        ops.swap_last_axes(x * weighted(mask)), weights(4, WIDTH, 3), (1,), (1,), (1,), (1,), 1
    ),
}


def model(head, **options):
    ids, mask, x = encoder(**options)
    return Graph([ids, mask], {"y": HEADS_BY_NAME[head](x, mask)})


def inputs_for(mask):
    return {"ids": np.abs(random_array(mask.shape, "int64")) % 9, "mask": mask}


def optimized(graph):
    return default_pipeline()[:"merge_projections"].run(graph)


def tokens_computed(graph, inputs):
    (total,) = graph.binds
    return int(evaluate(graph.with_outputs({"total": total}), inputs)["total"])


@pytest.mark.parametrize("hide", ["lowest", "fill", "causal", "earlier"])
@pytest.mark.parametrize("head", HEADS_BY_NAME)
def test_no_result_changes(head, hide):
    packed = optimized(graph := model(head, hide=hide))
    layers = sum(isinstance(x, ops.PackedAttention) for x in packed.values)
    assert layers == (1 if head == "first" else 2)  # there the last layer has one query
    random = np.random.default_rng(0)
    for mask in (MASKS, MASKS[4:5], MASKS[:0], *random.integers(0, 2, (2, 8, 4))):
        inputs = inputs_for(mask)
        assert_close(evaluate(packed, inputs)["y"], evaluate(graph, inputs)["y"])


def test_a_mask_whose_batch_may_broadcast_only_in_the_pooling():
    ids, mask, x = encoder()
    wide = tensor("mask", rows := symbol("rows", 1), ids.shape[1], dtype="int64")
    x = substituted(walk([x]), {}, {mask: ops.Slice(wide, 0, 0, ids.shape[0])})[x]
    pooled = ops.Stretch(x, (rows, *x.shape[1:])) * weighted(wide)
    packed = optimized(graph := Graph([ids, wide], {"y": ops.reduce(pooled, "sum", [1])}))
    assert tokens_computed(packed, inputs_for(MASKS[:4])) == 7 + 3 + 3 + 5
    for count in (1, 3):
        inputs = inputs_for(MASKS[1:4])
        inputs["ids"] = inputs["ids"][:count]
        assert_close(evaluate(packed, inputs)["y"], evaluate(graph, inputs)["y"])


@pytest.mark.parametrize("sizes", [None, (6, 7), (7, 7), (1, 7)])
@pytest.mark.parametrize("merged", [False, True])
def test_only_the_spans_are_computed(sizes, merged):
    packed = optimized(graph := model("mean", sizes=sizes, merged=merged))
    rows = [1, 2, 3, 5, 0, 1, 1][: sizes[0] if sizes else 4]
    inputs = inputs_for(MASKS[rows])
    assert tokens_computed(packed, inputs) == sum([7, 3, 3, 5, 0, 1][row] for row in rows)
    products = (x for x in packed.values if isinstance(x, ops.MatMul))
    assert all(dims.symbols(x.shape[0]) == dims.symbols(packed.binds[0].size) for x in products)
    assert_close(evaluate(packed, inputs)["y"], evaluate(graph, inputs)["y"])


@pytest.mark.parametrize(
    ("head", "hide", "options"),
    [
        ("mean", "lowest", {}),
        ("first", "causal", {}),
        ("max", "fill", {"passes": default_pipeline().without("select_schedules")}),
    ],
)
def test_compiled_code(head, hide, options):
    module = nncomp.compile(graph := model(head, hide=hide), **options).load()
    long = np.arange(150) < np.array([[150], [1], [73], [0], [64]])
    for mask in (MASKS, MASKS[4:5], MASKS[:0], long.astype(int), long[:, ::-1].astype(int)):
        assert_close(module(**inputs_for(mask)), evaluate(graph, inputs_for(mask))["y"])


def test_a_graph_that_reads_the_padding_is_left_alone():
    ids, mask, x = encoder()
    for y in (x, ops.reduce(x, "mean", [1]), ops.reduce(x * weights(WIDTH), "sum", [1])):
        assert not optimized(Graph([ids, mask], {"y": y})).binds


def test_a_mild_mask_counts_only_if_it_is_named():
    graph, inputs = model("mean", hide="ten thousand"), inputs_for(MASKS[1:3])
    assert tokens_computed(optimized(graph), inputs) == 14
    runs = []
    nncomp.compile(graph, padding="mask", hooks=[runs.append])
    assert tokens_computed(next(x.after for x in runs if x.name == "skip_padding"), inputs) == 6


def test_named_padding_comes_back_as_zeros():
    """The pooled output is as wide as the sequence is long, and is no output for each token."""
    ids, mask, x = encoder(sizes=(2, WIDTH))
    outputs = {"states": x, "scores": ops.pick(x, 2, 0), "pooled": ops.pick(x, 1, 0)}
    graph, real = Graph([ids, mask], outputs), np.arange(WIDTH) < np.array([[5], [9]])
    artifact, inputs = nncomp.compile(graph, padding="mask"), inputs_for(real.astype(int))
    actual, expected = artifact.load().run(inputs), evaluate(graph, inputs)
    assert not artifact.notes
    assert_close(actual["states"], expected["states"] * real[..., None])
    assert_close(actual["scores"], expected["scores"] * real)
    assert_close(actual["pooled"], expected["pooled"])


def test_named_padding_that_cannot_be_skipped_or_found():
    x, mask = tensor("x", 2, 3, 4), tensor("mask", 2, 3, dtype="bool")
    graph = Graph([x, mask], {"y": ops.cumulate(x, "sum", 1)})
    artifact = nncomp.compile(graph, padding="mask")
    assert "still computed" in artifact.notes[0]
    y = artifact.load()(np.ones((2, 3, 4), "float32"), [[True, False, True]] * 2)
    assert y.numpy()[0, :, 0].tolist() == [1, 0, 3]
    for name, message in (("masks", "did you mean 'mask'"), ("x", r"\[batch, length\]")):
        with pytest.raises(nncomp.NncompError, match=message):
            nncomp.compile(graph, padding=name)
