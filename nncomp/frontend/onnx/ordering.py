"""Converters that sort, accumulate, scatter, or keep a number of elements that depends on data."""

import math
from collections.abc import Callable

from nncomp.frontend.common.sizes import checked_axis
from nncomp.frontend.common.unique import unique
from nncomp.frontend.onnx import computed_axes
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import dims, ops
from nncomp.ir.types import FLOATS
from nncomp.ir.value import Value

_KINDS = {"none": "replace", "add": "sum", "mul": "product", "max": "max", "min": "min"}


def _scatter(node: Node, x: Value, updates: Value, scatter: Callable[..., Value]) -> Value:
    """`scatter` takes a tensor, its updates, and the way to combine them."""
    if (name := node.get("reduction", "none")) != "mean":
        return scatter(x, updates, _KINDS[name])
    wide = "float64" if x.dtype in FLOATS else "uint64" if x.dtype == "uint64" else "int64"
    x, updates, dtype = ops.cast(x, wide), ops.cast(updates, wide), x.dtype
    counts = scatter(ops.broadcast(x.like(1), x.shape), x.like(1), "sum")
    if dtype in FLOATS:
        return ops.cast(scatter(x, updates, "sum") / counts, dtype)
    # The sums of the high and of the low 32 bits do not overflow.
    high = scatter(*(ops.floor_divide(y, x.like(1 << 32)) for y in (x, updates)), "sum")
    low = scatter(x & 0xFFFFFFFF, updates & 0xFFFFFFFF, "sum") + ops.Mod(high, counts) * (1 << 32)
    return ops.cast(ops.floor_divide(high, counts) * (1 << 32) + low / counts, dtype)


@converts("CumSum", "CumProd")
def cumulate(node: Node, x: Value, axis: Value) -> Value:
    kind = "sum" if node.op_type == "CumSum" else "product"
    options = bool(node.get("exclusive")), bool(node.get("reverse"))
    if computed_axes.are_computed(node, axis):
        lines = computed_axes.around(node, x, axis, x.rank)
        return ops.Reshape(ops.cumulate(lines, kind, 1, *options), x.shape)
    return ops.cumulate(x, kind, node.axes(axis, x.rank)[0], *options)


@converts("TopK")
def top(node: Node, x: Value, count: Value | None = None) -> tuple[Value, Value]:
    wanted = node.size(count) if count else node.attributes["k"]
    return ops.top(x, wanted, node.axis(x.rank, -1), bool(node.get("largest", 1)))


@converts("ScatterElements", "Scatter")
def scatter_elements(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    def scatter(y: Value, given: Value, kind: str) -> Value:
        return ops.scatter_elements(y, indices, given, node.axis(x.rank), kind)

    return _scatter(node, x, updates, scatter)


@converts("ScatterND")
def scatter_points(node: Node, x: Value, indices: Value, updates: Value) -> Value:
    points = [ops.pick(indices, -1, axis) for axis in range(*dims.static(indices.shape[-1:]))]
    return _scatter(node, x, updates, lambda y, *rest: ops.scatter_points(y, points, *rest))


@converts("TensorScatter")
def update_cache(node: Node, cache: Value, update: Value, starts: Value | None = None) -> Value:
    axis = node.axis(cache.rank, -2)
    places = ops.positions(update, axis) + (ops.along(starts, 0, update.rank) if starts else 0)
    if node.get("mode") == "circular":
        places = ops.Mod(places, ops.sizes([cache.shape[axis]]))
    return ops.scatter_elements(cache, ops.broadcast(places, update.shape), update, axis)


@converts("ReverseSequence")
def reverse_sequence(node: Node, x: Value, lengths: Value) -> Value:
    time = checked_axis(node.get("time_axis", 0), x.rank)
    batch = checked_axis(node.get("batch_axis", 1), x.rank)
    steps, ends = ops.positions(x, time), ops.along(lengths, batch, x.rank)
    sources = ops.Where(steps < ends, ends - 1 - steps, steps)
    return ops.GatherElements(x, ops.broadcast(sources, x.shape), time)


@converts("NonZero")
def nonzero(node: Node, x: Value) -> Value:
    flat = node.true_positions(x)
    rows = [ops.Reshape(row, (1, *flat.shape)) for row in ops.coordinates(flat, x.shape)]
    return ops.Concat(tuple(rows), 0) if rows else ops.broadcast(flat.like(0), (0, *flat.shape))


@converts("Compress")
def compress(node: Node, x: Value, flags: Value) -> Value:
    x = x if "axis" in node.attributes else ops.flat(x)
    return ops.Gather(x, node.true_positions(flags), node.axis(x.rank))


@converts("Unique")
def distinct(node: Node, x: Value) -> list[Value]:
    x = x if "axis" in node.attributes else ops.flat(x)
    axis, is_sorted = node.axis(x.rank), node.get("sorted", 1)
    return unique(node, x, axis, "value" if is_sorted else "appearance", merges_nans=True)


@converts("NonMaxSuppression")
def suppress(node: Node, boxes: Value, scores: Value, *limits: Value | None) -> Value:
    defaults = ops.sizes([0]), scores.like(0), scores.like(-math.inf)
    most, overlap, least = (
        ops.reshape(x or default, ()) for x, default in zip((*limits, None, None, None), defaults)
    )
    first: Value = ops.Slice(boxes, 2, 0, 2)
    second: Value = ops.Slice(boxes, 2, 2, 2)
    if node.get("center_point_box"):
        first, second = first - second / 2, first + second / 2
    corners = ops.Concat((ops.Minimum(first, second), ops.Maximum(first, second)), 2)
    ranked, order = ops.top(scores, scores.shape[2], 2, largest=True)
    ordered = ops.GatherND(corners, ops.Reshape(order, (*order.shape, 1)), 1)
    flat = node.true_positions(ops.Suppress(ordered, ranked > least, overlap, most))
    columns = [*ops.coordinates(flat, scores.shape)[:2], ops.Gather(ops.flat(order), flat, 0)]
    return ops.Concat(tuple(ops.along(column, 0, 2) for column in columns), 1)
