"""Converters for the attention in language models that were built for ONNX Runtime."""

import math

from nncomp.frontend.onnx.contrib import joined_heads, split_heads
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


def _rotated(x: Value, positions: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """The tables have a column for each pair that turns. Any further depth stays as it is."""
    rows: Value = ops.Reshape(positions, (positions.shape[0], 1, positions.shape[1]))
    rows = ops.Where(rows < 0, ops.sizes([cos.shape[0]], (), rows.dtype), rows)  # none wraps around
    cos, sin, pairs = ops.Gather(cos, rows, 0), ops.Gather(sin, rows, 0), cos.shape[1]
    starts, step = ((0, 1), 2) if interleaved else ((0, pairs), 1)
    real, imaginary = (ops.Slice(x, 3, start, pairs, step) for start in starts)
    parts = [real * cos - imaginary * sin, imaginary * cos + real * sin]
    if interleaved:
        paired = ops.Concat(tuple(ops.Reshape(y, (*y.shape, 1)) for y in parts), 4)
        parts = [ops.Reshape(paired, (*x.shape[:3], 2 * pairs))]
    return ops.Concat((*parts, ops.Slice(x, 3, 2 * pairs, x.shape[3] - 2 * pairs)), 3)


def _counted_from_first(positions: Value, length: Dim) -> Value:
    return ops.Slice(ops.reshape(positions, (1, positions.type.size)), 1, 0, 1) + ops.Iota(length)


@converts("com.microsoft.RotaryEmbedding")
def rotary_embedding(node: Node, x: Value, positions: Value, cos: Value, sin: Value) -> Value:
    node.refuse("is_packed_batching")
    turned = node.get("rotary_embedding_dim")
    y = split_heads(x, node.get("num_heads") if turned else x.shape[-1] // (2 * cos.shape[1]))
    positions = positions if positions.rank == 2 else _counted_from_first(positions, y.shape[2])
    pairs = (turned or y.shape[3]) // 2
    cos.require_equal(cos.shape[1], pairs, "the tables need one column for each pair that turns")
    y = _rotated(y, positions, cos, sin, node.flag("interleaved"))
    return y if x.rank == 4 else joined_heads(y)


def _projections(node: Node, queries: Value, keys: Value | None, values: Value | None) -> list:
    """The first input may hold all three."""
    heads, key_heads = node.attributes["num_heads"], node.attributes["kv_num_heads"]
    if keys and values:
        keys.require_equal(keys.shape[1], queries.shape[1], "each query needs one new key")
        return list(map(split_heads, (queries, keys, values), (heads, key_heads, key_heads)))
    packed = split_heads(queries, heads + 2 * key_heads)
    places = (0, heads), (heads, key_heads), (heads + key_heads, key_heads)
    return [ops.Slice(packed, 1, start, count) for start, count in places]


def _normalized(node: Node, name: str, x: Value, gain: Value | None) -> Value:
    epsilon = node.get(f"{name}_norm_epsilon", node.get("qk_norm_epsilon", 1e-6))
    return ops.Normalize(x, 3, epsilon, centered=False) * gain if gain else x


def _positions(given: Value | None, starts: Value, length: Dim, longest: Dim) -> Value:
    """Of the given positions, a first prompt has only the first."""
    if not given:
        return starts + ops.Iota(length)
    is_first = ops.Equal(ops.sizes([longest]), ops.sizes([length]))
    return ops.Where(is_first, _counted_from_first(given, length), given)


def _appended(past: Value | None, new: Value, starts: Value, capacity: Dim) -> Value:
    """For each sequence, the cache up to its start, then the new rows, then zeros."""
    batch, heads, length, depth = new.shape
    shape, starts = (batch, heads, capacity, depth), ops.along(starts, 0, 4)
    if past:
        for axis in (0, 1, 3):  # so that an empty state knows a size that the file only names
            past.require_equal(past.shape[axis], new.shape[axis], "the cache must fit its new rows")
        kept = ops.pad(past, [0, 0], [capacity - past.shape[2], 0])
        kept = ops.Trimmed(kept, ops.along(ops.Iota(capacity), 2, 4) < starts)
    else:
        kept = ops.broadcast(new.like(0), shape)
    firsts = ops.reshape(ops.Iota(batch * heads), (batch, heads, 1, 1)) * ops.sizes([capacity])
    rows = ops.reshape(firsts + starts + ops.positions(new, 2), (count := batch * heads * length,))
    matrix, part = (
        ops.reshape(kept, (batch * heads * capacity, depth)),
        ops.reshape(new, (count, depth)),
    )
    return ops.reshape(ops.ScatterRows(matrix, rows, part, ascending=True), shape)


def _softmax(node: Node, scores: Value, sinks: Value | None) -> Value:
    """A sink is one more score in each row, whose weight goes to no value."""
    if not (sinks or node.get("smooth_softmax") == 1):
        return ops.Softmax(scores, 4)
    sinks = ops.Reshape(ops.widened(sinks), (*scores.shape[1:3], 1, 1)) if sinks else scores.like(0)
    scores = ops.Concat((scores, ops.broadcast(sinks, (*scores.shape[:4], 1))), 4)
    return ops.Slice(ops.Softmax(scores, 4), 4, 0, scores.shape[4] - 1)


def _attend(
    node: Node, parts: list[Value], last: Value, bias: Value | None, sinks: Value | None
) -> Value:
    """`last` is the last key that each query sees."""

    def grouped(x: Value) -> Value:
        """Its heads as two axes: those of the keys, and the queries that share each."""
        groups = 1 if x.shape[1] == 1 else node.attributes["kv_num_heads"]
        return ops.widened(ops.Reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:])))

    queries, keys, values = map(grouped, parts)
    scale = node.get("scale") or 1 / math.sqrt(*dims.static(queries.shape[4:]))
    scores = queries @ ops.swap_last_axes(keys) * scale
    if (cap := node.get("softcap", 0)) > 0:
        scores = ops.Tanh(scores / cap) * cap
    if bias:
        scores += grouped(ops.pad(bias, [0], [keys.shape[3] - bias.shape[3]]))
    key, last = ops.Iota(keys.shape[3]), ops.Reshape(last, (last.shape[0], 1, 1, last.shape[1], 1))
    visible = key <= last
    if (window := node.get("local_window_size", -1)) >= 0:
        scores.require(window, "the window must hold at least one key")
        visible &= key > last - window
    weights = _softmax(node, ops.Where(visible, scores, scores.like(-math.inf)), sinks)
    return ops.cast(joined_heads(weights @ values), parts[0].dtype)


def _evicted(count: Value, room: Dim, window: int) -> Value:
    """How many of `count` tokens a sliding cache has dropped. When full it keeps one window."""
    at_once = ops.sizes([room - window + 1])
    return ops.clip(count - window, 0, None) / at_once * at_once


@converts("com.microsoft.GroupQueryAttention")
def group_query_attention(node: Node, *inputs: Value) -> list[Value]:
    """Sequences are padded on the right, and `ends` has the position of each one's last token."""
    past_keys, past_values, ends, total = inputs[3:7]
    optional: list[Value | None] = [*inputs[9:], *[None] * 8]
    given_positions, bias, sinks, k_scale, v_scale, query_gain, key_gain, lengths = optional[:8]
    node.refuse(
        "qk_output", "kv_cache_bit_width", k_scale=k_scale, v_scale=v_scale, query_seqlens=lengths
    )
    if {node.get(f"{part}_quant_type", "NONE") for part in "kv"} != {"NONE"}:
        raise ModelError("a quantised cache is not supported")
    queries, keys, values = _projections(node, *inputs[:3])
    queries = _normalized(node, "q", queries, query_gain)
    keys = _normalized(node, "k", keys, key_gain)

    (batch, _, length, _), (longest,) = queries.shape, node.computed(total, "total length")
    queries.require_at_most(length, longest, "the total length must include the new tokens")
    ends = ops.clip(ops.Reshape(ops.cast(ends, "int64"), (batch, 1)), 0, None)
    starts = ops.clip(ends - ops.sizes([length - 1]), 0, None)
    if node.flag("do_rotary"):
        positions = _positions(given_positions, starts, length, longest)
        (cos, sin), interleaved = inputs[7:9], node.flag("rotary_interleaved")
        queries, keys = (_rotated(x, positions, cos, sin, interleaved) for x in (queries, keys))

    room = past_keys.shape[2] if past_keys else 0
    capacity, kept, latest = dims.maximum(longest, room), None, dims.minimum(room, longest - length)
    if node.flag("sliding_window_cache"):  # from here on, positions count from its first row
        node.refuse(attention_bias=bias)
        window, capacity, latest = node.attributes["local_window_size"], room + length, room
        queries.require_at_most(window, room, "the cache must hold one window")
        before, after = (_evicted(count, room, window) for count in (starts, ends + 1))
        starts, ends = starts - before, ends - before
        kept = ops.along(after - before, 0, 4) + ops.positions(past_keys, 2)
        kept = ops.broadcast(ops.clip(kept, None, ops.sizes([capacity - 1])), past_keys.shape)
    starts = ops.checked_positions(starts, latest + 1)
    last = ops.Minimum(starts + ops.Iota(length), ends) if node.flag("causal", True) else ends
    keys = _appended(past_keys, keys, starts, capacity)
    values = _appended(past_values, values, starts, capacity)
    y = _attend(node, [queries, keys, values], last, bias, sinks)
    return [y, *(ops.GatherElements(x, kept, 2) if kept else x for x in (keys, values))]
