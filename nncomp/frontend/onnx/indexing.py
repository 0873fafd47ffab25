"""Converters that slice, join, pad and gather."""

from collections.abc import Sequence

from nncomp.frontend.onnx import computed_axes
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value


def _clamped(position: Dim, size: Dim, low: int, high: Dim) -> Dim:
    """A bound of a slice. A negative one counts from the end."""
    position += size * dims.is_negative(position)
    return dims.minimum(dims.maximum(position, low), high)


@converts("Slice")
def slice_axes(
    node: Node,
    x: Value,
    starts: Value | None = None,
    ends: Value | None = None,
    axes: Value | None = None,
    steps: Value | None = None,
) -> Value:
    if starts and ends and axes and dims.symbols(starts.type.size, ends.type.size):
        starts, ends = ops.reshape(starts, axes.shape), ops.reshape(ends, axes.shape)
    if starts and ends and any(computed_axes.are_computed(node, y) for y in (axes, steps)):
        return _slice_as_computed(node, x, starts, ends, axes, steps)
    firsts, lasts = node.computed(starts, "starts", True), node.computed(ends, "ends", True)
    chosen = node.axes(axes, x.rank) or range(len(firsts))
    strides = dims.static(node.sizes(steps, "steps")) if steps else [1] * len(firsts)
    for axis, first, last, step in zip(chosen, firsts, lasts, strides, strict=True):
        size = x.shape[axis]
        if step > 0:
            first, last = _clamped(first, size, 0, size), _clamped(last, size, 0, size)
            distance = last - first
        else:
            first, last = _clamped(first, size, 0, size - 1), _clamped(last, size, -1, size - 1)
            distance = first - last
        step = max(-dims.MAX_SYMBOLIC_SIZE, min(step, dims.MAX_SYMBOLIC_SIZE))
        x = ops.Slice(x, axis, first, dims.ceildiv(dims.maximum(distance, 0), abs(step)), step)
    return x


def _slice_as_computed(
    node: Node, x: Value, starts: Value, ends: Value, axes: Value | None, steps: Value | None
) -> Value:
    """The axes or the steps are known only at run time, so each axis is looked up."""
    axes, sizes = axes or ops.Iota(starts.type.size), ops.sizes(x.shape, (x.rank,))
    zero, one, far = ops.sizes([0]), ops.sizes([1]), dims.MAX_SYMBOLIC_SIZE + 1
    first, last, step = (
        ops.clip(computed_axes.by_axis(axes, ops.cast(y, "int64"), default, x.rank), -far, far)
        for y, default in ((starts, zero), (ends, sizes), (steps or one, one))
    )
    first, last = (ops.Where(y < 0, y + sizes, y) for y in (first, last))
    back = ops.cast(step < 0, "int64")
    first, last = ops.clip(first, zero, sizes - back), ops.clip(last, -back, sizes - back)
    counts = ops.Maximum(-ops.floor_divide(first - last, step), zero)
    moved = range(x.rank) if computed_axes.are_computed(node, axes) else node.axes(axes, x.rank)
    for axis in moved:
        start, by, count = (ops.pick(y, 0, axis) for y in (first, step, counts))
        x = ops.Gather(x, start + ops.Iota(node.size(count)) * by, axis)
    return x


@converts("Split")
def split(node: Node, x: Value, lengths: Value | None = None) -> list[Value]:
    axis, count = node.axis(x.rank), node.output_count
    size, sizes = x.shape[axis], node.computed(lengths, "split")
    if not sizes:
        share = dims.ceildiv(size, count)
        sizes = [dims.maximum(dims.minimum(share, size - share * part), 0) for part in range(count)]
    pieces: list[Value] = []
    start: Dim = 0
    for length in sizes:
        pieces.append(ops.Slice(x, axis, start, length))
        start += length
    pieces[-1].require_equal(start, size, "the pieces do not add up to the axis")
    return pieces


@converts("Concat")
def concat(node: Node, *pieces: Value) -> Value:
    return ops.Concat(pieces, node.axis(pieces[0].rank))


@converts("Pad")
def pad(
    node: Node,
    x: Value,
    amounts: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
) -> Value:
    if amounts and axes and computed_axes.are_computed(node, axes):
        count, zero = axes.type.size, ops.sizes([0])
        sides = (ops.Slice(amounts, 0, start, count) for start in (0, count))
        spread = tuple(computed_axes.by_axis(axes, side, zero, x.rank) for side in sides)
        amounts, axes = ops.Concat(spread, 0), None
    chosen = node.axes(axes, x.rank) or range(x.rank)
    given, mode = node.computed(amounts, "pads", True), node.get("mode", "constant")
    before: list[Dim] = [0] * x.rank
    after, cuts = before.copy(), {}
    for axis, start, end in zip(chosen, given[: len(chosen)], given[len(chosen) :], strict=True):
        before[axis], after[axis] = dims.maximum(start, 0), dims.maximum(end, 0)
        cuts[axis] = before[axis] - start, after[axis] - end  # a negative amount crops

    def cropped(y: Value) -> Value:
        for axis, (first, last) in cuts.items():
            if (first, last) != (0, 0):
                y = ops.Slice(y, axis, first, y.shape[axis] - first - last)
        return y

    if mode == "constant":  # padded first, so that a crop may go past the elements
        fill = ops.reshape(fill, ()) if fill else x.like(node.get("value", 0))
        x = cropped(ops.Pad(x, fill, tuple(before), tuple(after)))
    else:
        x = ops.PadByBorder(cropped(x), mode, tuple(before), tuple(after))
    return _with_named_sizes(node, x, given)


def _with_named_sizes(node: Node, x: Value, amounts: Sequence[Dim]) -> Value:
    """Amounts from data may have either sign. A formula of them would grow in every later slice."""
    signed = {symbol for symbol in dims.symbols(*amounts) if symbol.lower < 0}
    for axis, size in enumerate(x.shape):
        if signed.intersection(dims.symbols(size)):
            x = ops.Slice(x, axis, 0, node.bind(ops.sizes([size]), 0))
    return x


@converts("Gather", "GatherElements")
def gather(node: Node, x: Value, indices: Value) -> Value:
    return getattr(ops, node.op_type)(x, indices, node.axis(x.rank))


@converts("GatherND")
def gather_points(node: Node, x: Value, indices: Value) -> Value:
    return ops.GatherND(x, indices, node.get("batch_dims", 0))


@converts("OneHot")
def one_hot(node: Node, indices: Value, depth: Value, values: Value) -> Value:
    count = node.size(ops.cast(depth, "int64"))
    axis, shape = node.axis(indices.rank + 1, -1), indices.shape
    indices = ops.reshape(ops.cast(indices, "int64"), (*shape[:axis], 1, *shape[axis:]))
    if node.opset >= 11:
        indices = ops.Where(indices < 0, indices + ops.sizes([count]), indices)
    off, on = (ops.reshape(ops.Slice(values, 0, position, 1), ()) for position in (0, 1))
    return ops.Where(ops.Equal(indices, ops.along(ops.Iota(count), axis, indices.rank)), on, off)
