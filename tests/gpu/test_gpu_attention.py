"""Attention on a GPU, against the evaluator."""

import math

import numpy as np
import pytest
from gpu_checks import check, each_unit
from support import assert_close, graph_of, program_of, random_inputs, tensor

from nncomp.ir import evaluate, ops, symbol
from nncomp.passes import Pipeline
from nncomp.passes.select import select_schedules
from nncomp.schedules.gpu import attention, masks

HOPPER = {"target": "cuda:sm_90a", "precision": "float16"}


def attended(heads, queries, keys, depth, visible=True, hidden=-math.inf, scale=None):
    q, k, v = (tensor(x, heads, n, depth) for x, n in zip("qkv", (queries, keys, keys)))
    visible = ops.constant(True) if visible is True else visible
    return graph_of(ops.Attention(q, k, v, q.like(0), visible, scale or depth**-0.5, hidden))


def distance(queries, keys):
    """From each key on to each query, with the last two at one place."""
    return ops.along(ops.Iota(queries), 0, 2) + ops.sizes([keys - queries]) - ops.Iota(keys)


def kernels_of(graph, **options):
    return [step.ops[-1] for step in program_of(graph, **options).steps]


@each_unit()
@pytest.mark.parametrize(("queries", "keys", "depth", "width"), [(35, 70, 16, 8), (3, 5, 70, 67)])
def test_any_sizes(unit, queries, keys, depth, width):
    length = symbol("n", 0, 256)
    scores = tensor("q", 1, queries, depth) @ ops.swap_last_axes(tensor("k", 1, length, depth))
    shown = ops.along(ops.Iota(queries), 0, 2) * 2 >= ops.Iota(length)
    scores = ops.Where(
        shown, scores / math.sqrt(depth) + tensor("b", length), scores.like(-math.inf)
    )
    graph = graph_of(ops.Softmax(scores, 2) @ tensor("v", 1, length, width))
    module = check(graph, random_inputs(graph, n=keys), random_inputs(graph, n=0), **unit)
    assert "BlockAttention" in module._variant["steps"][-1]["ops"]


@pytest.mark.parametrize("hidden", [-math.inf, -3e38])
def test_the_spans_of_each_query(any_gpu, hidden):
    visible = np.zeros((5, 150), bool)
    visible[0, :1] = visible[1, 7:140] = visible[2, [3, 4, 149]] = visible[3] = True
    bias = np.zeros((5, 150), np.float32)
    bias[3, :20] = 0.5
    flags = tensor("visible", 5, 150, dtype="bool")
    graph = graph_of(masks.KeySpans(tensor("bias", 5, 150), flags, 150, hidden))
    spans = abs(check(graph, feeds := {"visible": visible, "bias": bias}).run(feeds)["y0"].numpy())
    assert spans[:4].tolist() == [[0, 1, 0, 1], [7, 140, 7, 140], [3, 150, 3, 0], [0, 150, 20, 150]]
    assert spans[4, :2].tolist() == ([150, 0] if hidden == -math.inf else [0, 150])


@each_unit(simulated=["float16 wgmma"])
@pytest.mark.parametrize("hidden", [-math.inf, -3e38])
def test_hidden_keys_are_left_out_unless_a_query_sees_none(unit, monkeypatch, hidden):
    monkeypatch.setattr(attention, "FEW_KEYS", 0)
    q, k, v = (tensor(name, 1, count, 16) for name, count in zip("qkv", (17, 140, 140)))
    shown = ops.Iota(140) < tensor("limits", 17, 1, dtype="int64")
    bias = ops.Where(shown, q.like(0), q.like(hidden))
    graph = graph_of(ops.Softmax(q @ ops.swap_last_axes(k) + bias, 2) @ v)
    limits = [[1, 64, 9], [0, 70, 2]]
    feeds = [random_inputs(graph) | {"limits": np.resize(x, (17, 1))} for x in limits]
    module = check(graph, *feeds, **unit)
    expected = evaluate(graph, feeds[0])["y0"]
    feeds[0]["v"][:, 64:] = np.nan  # it would spread, even with a weight of zero
    assert_close(module.run(feeds[0])["y0"], expected, 2e-3)


LONG = [{"tile": (128, 128), "stages": 3, "pipeline": "stagger"}]
WIDE = [{"tile": (128, 64), "stages": 2, "pipeline": "overlap"}]


@pytest.mark.parametrize("layout", [LONG, WIDE], ids=["stagger", "overlap"])
def test_the_pipelines_as_ptx(emulated_gpu, monkeypatch, layout):
    """One to five steps, a window that skips keys at both ends, and scores too large to fuse."""
    monkeypatch.setattr(attention, "layouts", lambda *_: layout)
    emulated_gpu.capability, length = (9, 0), symbol("n")
    behind = distance(130, length)
    graph = attended(1, 130, length, 64, (behind >= 0) & (behind < 440))
    feeds = [random_inputs(graph, n=n) for n in (130, 700)]
    huge = {name: np.round(x) * 512 for name, x in feeds[1].items()}
    check(graph, *feeds, huge, **HOPPER)


def test_the_staggered_pipeline_in_the_simulator(fake_driver, monkeypatch):
    monkeypatch.setattr(attention, "layouts", lambda *_: [LONG[0] | {"tile": (128, 64)}])
    fake_driver.capability = (9, 0)
    check(attended(1, 70, 250, 16), **HOPPER)


def repeated(name, batch, heads, group, keys, depth):
    x = ops.Reshape(tensor(name, batch, heads, keys, depth), (batch, heads, 1, keys, depth))
    x = ops.broadcast(x, (batch, heads, group, keys, depth))
    return ops.Reshape(x, (batch, heads * group, keys, depth))


def decoding(batch, heads, group, queries, keys, depth):
    q = tensor("q", batch, heads * group, queries, depth)
    k, v = (repeated(name, batch, heads, group, keys, depth) for name in "kv")
    visible = distance(queries, keys) >= tensor("unused", batch, 1, 1, 1, dtype="int64")
    bias = tensor("slopes", heads * group, 1, 1)
    return graph_of(ops.Attention(q, k, v, bias, visible, depth**-0.5, zero_hidden=True))


@each_unit(simulated=["float16 mma"])
def test_grouped_heads_share_their_keys_and_split_them(unit):
    graph = decoding(1, 1, 3, 2, symbol("n", 0, 300), 6)
    feeds = [random_inputs(graph, n=n) | {"unused": np.full((1,) * 4, 9)} for n in (140, 9)]
    check(graph, *feeds, **unit)
    assert kernels_of(graph, **unit)[-1] == "MergeAttention"
    scheduled = Pipeline([select_schedules]).run(graph, "cuda")
    (split,) = (x for x in scheduled.values if x.op == "SplitAttention")
    assert (split.queries.shape[1:3], split.keys.shape[1]) == ((1, 6), 1)
    assert_close(evaluate(scheduled, feeds[0])["y0"], evaluate(graph, feeds[0])["y0"])


def test_decoding_as_ptx(emulated_gpu):
    emulated_gpu.capability, graph = (9, 0), decoding(2, 2, 2, 1, 400, 64)
    unused = np.reshape([0, 300], (2, 1, 1, 1))
    check(graph, random_inputs(graph) | {"unused": unused}, **HOPPER)


def test_layers_share_the_spans_of_their_mask():
    x, visible = tensor("x", 2, 512, 16), distance(512, 512) >= 0
    for _ in range(2):
        x = ops.Attention(x, x, x, x.like(0), visible, 0.25)
    steps = program_of(graph_of(x), "cuda:sm_80").steps
    assert sum("KeySpans" in step.ops for step in steps) == 1
    assert max(step.bytes for step in steps) < 512 * 512  # the mask is never stored


# The rest are too large for the simulator.


@each_unit(simulated=[])
@pytest.mark.parametrize(
    ("queries", "keys", "head"), [(197, 197, 64), (1, 1000, 128), (300, 256, 80)]
)
def test_large_attention(unit, queries, keys, head):
    scores = tensor("q", 2, 3, queries, head) @ ops.swap_last_axes(tensor("k", 2, 1, keys, head))
    scores = scores / math.sqrt(head) + tensor("b", 2, 1, 1, keys)
    check(graph_of(ops.Softmax(scores, 3) @ tensor("v", 2, 1, keys, head)), **unit)


@each_unit(simulated=[])
@pytest.mark.parametrize("depth", [64, 128, 256])
def test_long_packed_sequences(unit, depth):
    sequence = tensor("sequence", 1100, dtype="int64")
    same = ops.Equal(ops.along(sequence, 0, 2), sequence)
    graph = attended(8, 1100, 1100, depth, same & (distance(1100, 1100) >= 0), -3e38)
    check(graph, random_inputs(graph) | {"sequence": np.arange(1100) // 700}, **unit)
