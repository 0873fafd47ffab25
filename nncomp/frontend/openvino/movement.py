"""Converters for layers that compute shapes or move elements."""

import functools
import itertools

from nncomp.frontend.common.sizes import checked_axis
from nncomp.frontend.openvino.layer import Layer, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.types import replaced
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


def _vector(x: Value) -> Value:
    return ops.cast(ops.flat(x), "int64")


@converts("ShapeOf-1-3")
def shape(layer: Layer, x: Value) -> Value:
    return ops.sizes(x.shape, (x.rank,), layer.dtype("output_type", "i64"))


@converts("Range-1-4")
def arange(layer: Layer, *limits: Value) -> Value:
    dtype = layer.dtype("output_type") if layer.opset > 1 else limits[0].dtype
    return layer.onnx("Range", *(ops.cast(limit, dtype) for limit in limits))


@converts("Eye-9")
def eye(layer: Layer, rows: Value, columns: Value, diagonal: Value, *batch: Value) -> Value:
    sizes = [size for x in (*batch, rows, columns) for size in layer.onnx.known(x, "shape")]
    row, column = ops.along(ops.Iota(sizes[-2]), 0, 2), ops.Iota(sizes[-1])
    return ops.broadcast(layer.as_output(ops.Equal(column - row, _vector(diagonal))), sizes)


@converts("OneHot-1-16")
def one_hot(layer: Layer, indices: Value, depth: Value, on: Value, off: Value) -> Value:
    wraps = {"ignore_negative": False, "normalize": True}
    if not layer.choose("negative_indices_mode", wraps, "ignore_negative"):
        indices = ops.Where(indices < 0, ops.cast(depth, indices.dtype), indices)
    values = ops.Concat((ops.reshape(off, (1,)), ops.reshape(on, (1,))), 0)
    return layer.onnx("OneHot", indices, depth, values, axis=layer.integer("axis"))


@converts("Reshape")
def reshape(layer: Layer, x: Value, sizes: Value) -> Value:
    return layer.onnx("Reshape", x, _vector(sizes), allowzero=not layer.flag("special_zero"))


@converts("Squeeze-1-15")
def squeeze(layer: Layer, x: Value, axes: Value | None = None) -> Value:
    chosen = set(layer.onnx.axes(axes, x.rank) if axes else ())
    # An axis that is known not to be 1 stays, which ONNX does not allow.
    kept = {axis for axis in chosen if isinstance(x.shape[axis], int) and x.shape[axis] != 1}
    return x if chosen and chosen == kept else layer.onnx("Squeeze", x, axes=sorted(chosen - kept))


@converts("Unsqueeze Tile")
def with_counts(layer: Layer, x: Value, counts: Value) -> Value:
    if layer.type == "Tile":  # the shorter of the shape and the repeats gets leading ones
        (extra,) = dims.static([counts.type.size - x.rank])
        x = ops.reshape(x, (1,) * extra + x.shape)
        counts = ops.Concat((ops.constant([1] * -extra, "int64"), _vector(counts)), 0)
    return layer.onnx(layer.type, x, counts)


@converts("Transpose")
def transpose(layer: Layer, x: Value, order: Value) -> Value:
    return layer.onnx("Transpose", x, perm=layer.static(order, "order") or range(x.rank)[::-1])


@converts("Broadcast-1-3")
def broadcast(layer: Layer, x: Value, sizes: Value, axes: Value | None = None) -> Value:
    if layer.choose("mode", {"numpy": False, "bidirectional": False, "explicit": True}, "numpy"):
        assert axes
        given = dict(zip(layer.static(axes, "axes"), x.shape, strict=True))
        x = ops.reshape(x, [given.get(axis, 1) for axis in range(*dims.static(sizes.shape))])
    return layer.onnx("Expand", x, _vector(sizes))


@converts("Concat")
def concat(layer: Layer, *pieces: Value) -> Value:
    return layer.onnx("Concat", *pieces, axis=layer.integer("axis"))


@converts("Split VariadicSplit")
def split(layer: Layer, x: Value, axis: Value, lengths: Value | None = None) -> list[Value]:
    along = layer.axis(axis, x.rank)
    sizes = layer.onnx.computed(lengths, "lengths") if lengths else []
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.shape[along] - sum(sizes) - 1
    return layer.onnx.several("Split", layer.output_count, x, axis=along, split=sizes)


@converts("Slice-8")
def slice_axes(
    layer: Layer, x: Value, start: Value, stop: Value, step: Value, axes: Value | None = None
) -> Value:
    return layer.onnx("Slice", x, start, stop, axes, step)


@converts("StridedSlice")
def strided_slice(
    layer: Layer, x: Value, begin: Value, end: Value, step: Value | None = None
) -> Value:
    firsts, lasts = (layer.onnx.computed(bound, "bounds", True) for bound in (begin, end))
    steps = layer.static(step, "strides") if step else [1] * len(firsts)
    whole_start, whole_end, new, dropped, ellipsis = (
        set(itertools.compress(range(len(firsts)), layer.integers(f"{name}_mask", "")))
        for name in ("begin", "end", "new_axis", "shrink_axis", "ellipsis")
    )
    axis = 0
    for at, (first, last, by) in enumerate(zip(firsts, lasts, steps, strict=True)):
        if at in ellipsis:
            axis = x.rank - sum(later not in new for later in range(at + 1, len(firsts)))
        elif at in new:
            x, axis = layer.onnx("Unsqueeze", x, axes=[axis]), axis + 1
        elif at in dropped:
            first = 0 if at in whole_start else first
            x = ops.pick(x, axis, first + x.shape[axis] * dims.is_negative(first))
        else:
            far = dims.MAX_SYMBOLIC_SIZE * 2 * (1 if by > 0 else -1)
            first, last = -far if at in whole_start else first, far if at in whole_end else last
            x = layer.onnx("Slice", x, *(ops.sizes([n], (1,)) for n in (first, last, axis, by)))
            axis += 1
    return x


@converts("Reverse")
def reverse(layer: Layer, x: Value, axes: Value) -> Value:
    masked = layer.choose("mode", {"index": False, "mask": True})
    chosen = layer.static(axes, "axes")
    return functools.reduce(
        ops.flip, itertools.compress(range(x.rank), chosen) if masked else set(chosen), x
    )


@converts("ReverseSequence")
def reverse_sequence(layer: Layer, x: Value, lengths: Value) -> Value:
    axes = {"batch_axis": layer.integer("batch_axis", 0), "time_axis": layer.integer("seq_axis", 1)}
    return layer.onnx("ReverseSequence", x, _vector(lengths), **axes)


@converts("Roll-7")
def roll(layer: Layer, x: Value, shifts: Value, axes: Value) -> Value:
    chosen, amounts = layer.static(axes, "axes"), layer.onnx.known(shifts, "shifts")
    for given, amount in zip(
        chosen, amounts if shifts.rank else amounts * len(chosen), strict=True
    ):
        size = x.shape[axis := checked_axis(given, x.rank)]
        moved = amount % dims.maximum(size, 1)
        pieces = ops.Slice(x, axis, size - moved, moved), ops.Slice(x, axis, 0, size - moved)
        x = ops.Concat(pieces, axis)
    return x


@converts("Pad-1-12")
def pad(layer: Layer, x: Value, before: Value, after: Value, fill: Value | None = None) -> Value:
    amounts = ops.Concat((_vector(before), _vector(after)), 0)
    return layer.onnx("Pad", x, amounts, fill, mode=layer.word("pad_mode"))


def _indices(indices: Value) -> Value:
    return indices if indices.dtype == "int32" else ops.cast(indices, "int64")


@converts("Gather-1-7-8")
def gather(layer: Layer, x: Value, indices: Value, axis: Value) -> Value:
    """An index that is out of range gives zeros."""
    along, shared = layer.axis(axis, x.rank), layer.integer("batch_dims", 0)
    shared += indices.rank if shared < 0 else 0
    size, indices = x.shape[along], _indices(indices)
    if isinstance(known := layer.onnx.fold(indices), ops.Constant) and not shared:
        reach = max(int(known.data.max(initial=-1)) + 1, -int(known.data.min(initial=0)))
        if dims.at_most(reach, size):
            return ops.Gather(x, indices, along)
    limit = ops.sizes([size], (), indices.dtype)
    valid = (indices >= -limit) & (indices < limit)
    found = _take(x, ops.Where(valid, indices, indices.like(0)), along, shared)
    sizes: list[Dim] = [*valid.shape[:shared], *[1] * (along - shared), *valid.shape[shared:]]
    return ops.Where(ops.reshape(valid, sizes + [1] * (x.rank - along - 1)), found, x.like(0))


def _take(x: Value, indices: Value, axis: int, shared: int) -> Value:
    """The first `shared` axes of the two go together."""
    if not shared:
        return ops.Gather(x, indices, axis)
    points = ops.Reshape(indices, (*indices.shape, 1))
    found = ops.GatherND(ops.move_axis(x, axis, shared), points, shared)
    between = range(indices.rank, indices.rank + axis - shared)
    order = *range(shared), *between, *range(shared, indices.rank), *range(between.stop, found.rank)
    return ops.Transpose(found, order)


@converts("GatherElements-6")
def gather_elements(layer: Layer, x: Value, indices: Value) -> Value:
    return layer.onnx("GatherElements", x, _indices(indices), axis=layer.integer("axis"))


@converts("GatherND-8")
def gather_points(layer: Layer, x: Value, indices: Value) -> Value:
    return ops.GatherND(x, _indices(indices), layer.integer("batch_dims", 0))


def _reduction(layer: Layer) -> str:
    if not layer.flag("use_init_val", True):
        raise ModelError("use_init_val must be true")
    kinds = {"none": "none", "sum": "add", "prod": "mul", "min": "min", "max": "max"}
    return layer.choose("reduction", kinds, "none")


@converts("ScatterNDUpdate-3-4-15")
def scatter_points(layer: Layer, x: Value, indices: Value, updates: Value) -> Value:
    return layer.onnx("ScatterND", x, _indices(indices), updates, reduction=_reduction(layer))


@converts("ScatterElementsUpdate-3-12")
def scatter_elements(layer: Layer, x: Value, indices: Value, updates: Value, axis: Value) -> Value:
    options = {"axis": layer.axis(axis, x.rank), "reduction": _reduction(layer)}
    return layer.onnx("ScatterElements", x, _indices(indices), updates, **options)


@converts("ScatterUpdate-3")
def scatter_slices(layer: Layer, x: Value, indices: Value, updates: Value, axis: Value) -> Value:
    along = layer.axis(axis, x.rank)
    indices = _vector(indices)
    updates = ops.reshape(updates, (*x.shape[:along], *indices.shape, *x.shape[along + 1 :]))
    if x.rank == 1 and isinstance(layer.onnx.fold(indices), ops.Constant):
        # Often this edits a shape, which stays known if it is only gathered from.
        sources = list(range(*dims.static(x.shape)))
        for number, position in enumerate(layer.static(indices, "indices"), len(sources)):
            sources[position] = number
        return ops.Gather(ops.Concat((x, updates), 0), ops.constant(sources, "int64"), 0)
    front = ops.move_axis(x, along, 0), [indices], ops.move_axis(updates, along, 0)
    return ops.move_axis(ops.scatter_points(*front), 0, along)


@converts("DepthToSpace SpaceToDepth")
def move_blocks(layer: Layer, x: Value) -> Value:
    mode = layer.choose("mode", {"blocks_first": "DCR", "depth_first": "CRD"})
    return layer.onnx(layer.type, x, mode=mode, blocksize=layer.integer("block_size", 1))


@converts("ShuffleChannels-1-3")
def shuffle(layer: Layer, x: Value) -> Value:
    axis, groups = checked_axis(layer.integer("axis", 1), x.rank), layer.integer("group", 1)
    split = ops.Reshape(x, (*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]))
    return ops.Reshape(ops.move_axis(split, axis, axis + 1), x.shape)


@converts("SpaceToBatch-2")
def space_to_batch(layer: Layer, x: Value, blocks: Value, before: Value, after: Value) -> Value:
    x = ops.pad(x, layer.onnx.known(before, "pads"), layer.onnx.known(after, "pads"))
    for axis, block in reversed(list(enumerate(layer.static(blocks, "blocks")))[1:]):
        rest = *x.shape[1:axis], x.shape[axis] // block, *x.shape[axis + 1 :]
        split = ops.Reshape(x, (x.shape[0], *rest[:axis], block, *rest[axis:]))
        x = ops.Reshape(ops.move_axis(split, axis + 1, 0), (block * x.shape[0], *rest))
    return x


@converts("BatchToSpace-2")
def batch_to_space(layer: Layer, x: Value, blocks: Value, before: Value, after: Value) -> Value:
    steps = zip(
        layer.static(blocks, "blocks"), *(layer.onnx.known(n, "crops") for n in (before, after))
    )
    for axis, (block, first, last) in list(enumerate(steps))[1:]:
        rest = x.shape[0] // block, *x.shape[1:]
        moved = ops.move_axis(ops.Reshape(x, (block, *rest)), 0, axis + 1)
        x = ops.Reshape(moved, replaced(rest, axis, rest[axis] * block))
        x = ops.Slice(x, axis, first, x.shape[axis] - first - last)
    return x
