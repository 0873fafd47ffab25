"""Converters that read or write an image at computed positions."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from nncomp.frontend.common.convolutions import multiply_patches
from nncomp.frontend.common.norms import affine
from nncomp.frontend.common.resizing import clamped, cubic_weight, real
from nncomp.frontend.onnx.node import Node, converts
from nncomp.frontend.onnx.windows import declared_window
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.ops.elementwise import in_floats
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

Tap = tuple[Value, Value]  # positions along one axis, and their weights


def _weighted_corners(x: Value, image: Value, taps: Sequence[Sequence[Tap]]) -> Iterator[Value]:
    """For each combination of taps, [positions..., channels] from the numbered images of `x`."""
    rows = ops.move_axis(x, 1, -1)
    rows = ops.Reshape(rows, (dims.product(rows.shape[:-1]), x.shape[1]))
    for corner in itertools.product(*taps):
        row = image
        for (position, _), size in zip(corner, x.shape[2:]):
            row = row * ops.sizes([size]) + position
        weight = ops.cast(functools.reduce(ops.Mul, (weight for _, weight in corner)), x.dtype)
        weight = ops.Reshape(weight, (*weight.shape, 1))
        yield ops.Where(ops.Equal(weight, x.like(0)), weight, ops.Gather(rows, row, 0) * weight)


def _inside(tap: Value, weight: Value, size: Dim) -> Tap:
    """A tap that lies outside the image has no weight."""
    exists = (tap >= 0) & (tap <= real(size - 1, tap.dtype))
    return clamped(tap, size), ops.Where(exists, weight, tap.like(0))


def _grid_taps(node: Node, coordinate: Value, size: Dim) -> list[Tap]:
    mode, padding = node.get("mode", "linear").removeprefix("bi"), node.get("padding_mode", "zeros")
    last, margin = real(size - 1, coordinate.dtype), 0 if node.get("align_corners") else 0.5
    span = last + 2 * margin

    def bordered(position: Value) -> Value:
        if padding == "reflection":
            phase = ops.Fmod(ops.Abs(position + margin), ops.Maximum(2 * span, span.like(1)))
            position = ops.Minimum(phase, 2 * span - phase) - margin
        return position if padding == "zeros" else ops.clip(position, 0, last)

    position = (coordinate + 1) / 2 * span - margin
    position = position if mode == "cubic" else bordered(position)
    taps: list[Tap] = []
    for offset in {"nearest": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}[mode]:
        tap = ops.Round(position) if mode == "nearest" else ops.Floor(position) + offset
        distance = ops.Abs(tap - position)
        weight = cubic_weight(distance, -0.75) if mode == "cubic" else 1 - distance
        weight, tap = tap.like(1) if mode == "nearest" else weight, bordered(tap)
        taps.append(_inside(tap, weight, size))
    return taps


@converts("GridSample")
def grid_sample(node: Node, x: Value, grid: Value) -> Value:
    coordinates = (ops.pick(ops.widened(grid), -1, axis) for axis in reversed(range(x.rank - 2)))
    taps = [_grid_taps(node, *axis) for axis in zip(coordinates, x.shape[2:])]
    wide = in_floats(x)
    corners = _weighted_corners(wide, ops.along(ops.Iota(x.shape[0]), 0, x.rank - 1), taps)
    return ops.cast(ops.move_axis(functools.reduce(ops.Add, corners), -1, 1), x.dtype)


@converts("DeformConv")
def deformable_conv(
    node: Node,
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
) -> Value:
    """Positions have the axes [batch, results..., taps..., offset group]."""
    window, (batch, channels, *sizes) = declared_window(node, x, w.shape[2:]), x.shape
    groups, rank, counts = node.get("offset_group", 1), len(sizes), offsets.shape[2:]

    def arranged(y: Value, *last: int) -> Value:
        y = ops.Reshape(ops.widened(y), (batch, groups, *window.taps, *last, *counts))
        results, rest = range(y.rank - rank, y.rank), range(2 + rank, y.rank - rank)
        return ops.Transpose(y, (0, *results, *range(2, 2 + rank), 1, *rest))

    shifts, taps = arranged(offsets, rank), []
    for axis, (size, count) in enumerate(zip(sizes, counts, strict=True)):
        room = window.before[axis] + size + window.after[axis] - window.spans[axis]
        shifts.require_equal(count, room // window.strides[axis] + 1, "the offsets do not fit")
        shift = ops.pick(shifts, -1, axis)
        start = ops.positions(shift, 1 + axis) * window.strides[axis] - window.before[axis]
        regular = start + ops.positions(shift, 1 + rank + axis) * window.dilations[axis]
        position = ops.cast(regular, shift.dtype) + shift
        low = ops.Floor(position)
        pairs = (low, 1 + low - position), (low + 1, position - low)
        taps.append([_inside(tap, weight, size) for tap, weight in pairs])
    planes = ops.Reshape(ops.widened(x), (batch * groups, channels // groups, *sizes))
    images = ops.positions(shift, 0) * groups + ops.Iota(groups)
    y: Value = functools.reduce(ops.Add, _weighted_corners(planes, images, taps))
    y = y * arranged(mask, 1) if mask else y
    patches = ops.Reshape(y, (*y.shape[:-2], channels))
    y = multiply_patches(patches, ops.widened(w), node.get("group", 1))
    return ops.cast(affine(y, None, bias, 1), x.dtype)


@converts("AffineGrid")
def affine_grid(node: Node, matrices: Value, shape: Value) -> Value:
    """The standard's own definition squeezes every axis of size 1, and so a batch of one."""
    batch, _, *sizes = node.computed(shape, "size")
    wide, rank = ops.widened(matrices), len(sizes)
    wide = ops.Reshape(wide, (batch, *[1] * rank, rank, rank + 1))
    y = ops.pick(wide, -1, rank)
    for axis, size in enumerate(sizes):
        steps = ops.cast(ops.Iota(size), wide.dtype) * 2
        if node.get("align_corners"):
            places = steps / real(dims.maximum(size - 1, 1), wide.dtype) - 1
        else:
            places = (steps + 1) / real(size, wide.dtype) - 1
        y = y + ops.pick(wide, -1, rank - 1 - axis) * ops.along(places, 1 + axis, rank + 2)
    return ops.cast(y, matrices.dtype)


@converts("RoiAlign")
def align_regions(node: Node, x: Value, regions: Value, images: Value) -> Value:
    usual = "half_pixel" if node.opset > 15 else "output_half_pixel"
    shifted = node.get("coordinate_transformation_mode", usual) == "half_pixel"
    corners = ops.widened(regions) * node.get("spatial_scale", 1.0) - (0.5 if shifted else 0)
    taps, used, counts = [], [], []  # their axes are [region, y, x, sample y, sample x]
    for axis, name in enumerate(("output_height", "output_width")):
        start, end = (ops.along(ops.pick(corners, 1, at - axis), 0, 5) for at in (1, 3))
        bins, size, samples = node.get(name, 1), x.shape[2 + axis], node.get("sampling_ratio", 0)
        step = (end - start if shifted else ops.Maximum(end - start, start.like(1))) / bins
        wanted = ops.Maximum(ops.Ceil(step), start.like(1))
        counts.append(start.like(samples) if samples else wanted)
        if not samples:  # as many as the largest region wants
            most = ops.Maximum(ops.reshape(ops.reduce(counts[-1], "max", [0]), ()), start.like(1))
            samples = node.size(ops.cast(most, "int64"))
        cell, sample = (
            ops.along(ops.cast(ops.Iota(n), start.dtype), at + axis, 5)
            for n, at in ((bins, 1), (samples, 3))
        )
        position = start + cell * step + (sample + 0.5) * step / counts[-1]
        used.append(sample < counts[-1])
        inside = ops.cast((position >= -1) & (position <= real(size, start.dtype)), start.dtype)
        position = ops.clip(position, 0, real(size - 1, start.dtype))
        low = ops.Floor(position)
        pairs = (low, 1 + low - position), (low + 1, position - low)
        taps.append([(clamped(tap, size), weight * inside) for tap, weight in pairs])
    numbers = ops.along(ops.checked_positions(images, x.shape[0]), 0, 5)
    parts = _weighted_corners(ops.widened(x), numbers, taps)
    average, counted = node.get("mode", "avg") == "avg", used[0] & used[1]
    y = functools.reduce(ops.Add if average else ops.Maximum, parts)
    nothing = y.like(0 if average else -float("inf"))
    y = ops.Where(ops.Reshape(counted, (*counted.shape, 1)), y, nothing)
    y = ops.reduce(y, "sum" if average else "max", [3, 4])
    y = y / ops.along(counts[0] * counts[1], 0, 6) if average else y
    return ops.cast(ops.move_axis(ops.Reshape(y, (*y.shape[:3], x.shape[1])), -1, 1), x.dtype)


@converts("Col2Im")
def fold_columns(node: Node, x: Value, image: Value, block: Value) -> Value:
    sizes, taps = node.computed(image, "image_shape"), node.computed(block, "block_shape")
    rank, pads = len(sizes), node.get("pads", [0] * 2 * len(sizes))
    padded = [size + pads[axis] + pads[rank + axis] for axis, size in enumerate(sizes)]
    points = []
    for axis, (size, tap) in enumerate(zip(padded, taps, strict=True)):
        stride, dilation = (node.get(name, [1] * rank)[axis] for name in ("strides", "dilations"))
        starts = ops.Iota((size - dilation * (tap - 1) - 1) // stride + 1) * stride
        points.append(
            ops.along(ops.Iota(tap) * dilation, axis, 2 * rank)
            + ops.along(starts, rank + axis, 2 * rank)
        )
    planes = x.shape[0], x.shape[1] // dims.product(taps)
    grid = (*taps, *(point.shape[-rank + axis] for axis, point in enumerate(points)))
    updates = ops.Transpose(ops.Reshape(x, (*planes, *grid)), (*range(2, 2 + 2 * rank), 0, 1))
    y = ops.scatter_points(ops.broadcast(x.like(0), (*padded, *planes)), points, updates, "sum")
    for axis, size in enumerate(sizes):
        y = ops.Slice(y, axis, pads[axis], size)
    return ops.Transpose(y, (rank, rank + 1, *range(rank)))


@converts("MaxUnpool")
def unpool(node: Node, x: Value, indices: Value, wanted: Value | None = None) -> Value:
    taps, rank = node.attributes["kernel_shape"], x.rank - 2
    strides, pads = node.get("strides", [1] * rank), node.get("pads", [0] * 2 * rank)
    sizes = (
        (n - 1) * strides[a] + taps[a] - pads[a] - pads[rank + a] for a, n in enumerate(x.shape[2:])
    )
    shape = (*x.shape[:2], *sizes)
    if wanted and tuple(node.sizes(wanted, "output_shape")) != shape:
        raise ModelError("an output_shape that changes the size is read differently by each engine")
    zeros = ops.broadcast(x.like(0), (dims.product(shape),))
    return ops.reshape(ops.scatter_points(zeros, [indices], x), shape)
