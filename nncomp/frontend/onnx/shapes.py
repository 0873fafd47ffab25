"""Converters that make tensors from sizes, or give a tensor another shape."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np

from nncomp.frontend.common.sizes import checked_axis
from nncomp.frontend.onnx import computed_axes, narrow
from nncomp.frontend.onnx.files import dtype_name
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.ops.stretching import expanded, stretchable, stretched
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


@converts("Constant")
def constant(node: Node) -> Value:
    ((kind, value),) = node.attributes.items()
    if kind in ("value", "sparse_value"):
        return narrow.constant(node.translation, value)
    if not kind.startswith(("value_int", "value_float")):
        raise ModelError(f"a constant given as {kind} is not supported")
    return ops.constant(value, "int64" if "int" in kind else "float32")


@converts("Shape")
def shape(node: Node, x: Value) -> Value:
    sizes = x.shape[node.get("start", 0) : node.get("end")]
    return ops.sizes(sizes, (len(sizes),))


@converts("Size")
def size(node: Node, x: Value) -> Value:
    return ops.sizes([x.type.size])


@converts("ConstantOfShape")
def constant_of_shape(node: Node, sizes: Value) -> Value:
    fill = ops.Constant(node.get("value", np.zeros(1, np.float32)).reshape(()))
    return ops.broadcast(fill, node.computed(sizes, "shape"))


@converts("Range")
def arange(node: Node, start: Value, limit: Value, delta: Value) -> Value:
    first, last, step = (node.entries(x)[0] for x in (start, limit, delta))
    if step == 0:
        raise ModelError("its step is zero")
    fractional = any(isinstance(x, float) and not x.is_integer() for x in (first, last, step))
    if (first, step) == (0, 1) and isinstance(last, Value) and "int" in last.dtype:
        length: Dim = node.bound(ops.Maximum(last, last.like(0)))
    elif any(
        isinstance(x, Value) or (fractional and isinstance(x, dims.Polynomial))
        for x in (first, last, step)
    ):
        low, high, by = (ops.cast(ops.reshape(x, ()), "float64") for x in (start, limit, delta))
        count = ops.cast(ops.Maximum(ops.Ceil((high - low) / by), by.like(0)), "int64")
        length = node.size(count)
    elif fractional:
        length = math.ceil((last - first) / step)
    else:
        first, last, step = (int(x) if isinstance(x, float) else x for x in (first, last, step))
        sign = 1 if dims.at_most(0, step) or dims.static([step])[0] > 0 else -1
        length = dims.ceildiv(sign * (last - first), sign * node.divisor(step))
    origin, stride = (ops.widened(ops.reshape(x, ())) for x in (start, delta))
    counts = ops.cast(ops.Iota(dims.maximum(length, 0)), stride.dtype)
    return ops.cast(counts * stride + origin, start.dtype)


def _diagonal_offsets(x: Value) -> Value:
    """For each element of a matrix, its column minus its row."""
    return ops.Iota(x.shape[-1]) - ops.along(ops.Iota(x.shape[-2]), 0, 2)


@converts("EyeLike")
def eye_like(node: Node, x: Value) -> Value:
    dtype = dtype_name(node.get("dtype")) if "dtype" in node.attributes else x.dtype
    return ops.cast(ops.Equal(_diagonal_offsets(x), ops.sizes([node.get("k", 0)])), dtype)


@converts("Trilu")
def triangle(node: Node, x: Value, diagonal: Value | None = None) -> Value:
    offsets, limit = _diagonal_offsets(x), ops.reshape(diagonal or ops.sizes([0]), ())
    return ops.Where(offsets >= limit if node.get("upper", 1) else offsets <= limit, x, x.like(0))


def _inferred_size(node: Node, old: Sequence[Dim], new: Sequence[Dim]) -> Dim:
    """What -1 stands for. Axes that keep their sizes play no part, so they may be empty."""
    kept = {axis for axis, (a, b) in enumerate(zip(old, new)) if a == b}
    total = dims.product(size for axis, size in enumerate(old) if axis not in kept)
    others = [size for axis, size in enumerate(new) if axis not in kept and size != -1]
    for size in others:
        # So may one that only moves, unless a 0 would ask for the size of the axis in its place.
        if not (node.get("allowzero") and size != 0 and total % size == 0):
            node.divisor(size)
    return total // dims.product(others)


@converts("Reshape")
def reshape(node: Node, x: Value, wanted: Value) -> Value:
    sizes = node.entries(wanted)
    for axis, size in enumerate(sizes[: 0 if node.get("allowzero") else x.rank]):
        if isinstance(size, Value):
            sizes[axis] = ops.Where(ops.Equal(size, size.like(0)), ops.sizes([x.shape[axis]]), size)
        elif size == 0:
            sizes[axis] = x.shape[axis]
    if -1 not in sizes and any(isinstance(size, Value) for size in sizes):  # one may turn out to be
        scalars = (size if isinstance(size, Value) else ops.sizes([size]) for size in sizes)
        others = ops.Abs(functools.reduce(ops.Mul, scalars))
        for axis, size in enumerate(sizes):
            if isinstance(size, Value):
                rest = ops.sizes([x.type.size]) / ops.Where(size < 0, others, others.like(1))
                sizes[axis] = ops.Where(size < 0, rest, size)
    sizes = list(map(node.bound, sizes))
    if sizes.count(-1) == 1:
        sizes[sizes.index(-1)] = _inferred_size(node, x.shape, sizes)
    result = ops.Reshape(x, tuple(sizes))
    for size in sizes:
        result.require_at_most(0, size, "a size is negative")
    return result


@converts("Flatten")
def flatten(node: Node, x: Value) -> Value:
    axis = x.rank if node.get("axis", 1) == x.rank else node.axis(x.rank, 1)
    return ops.reshape(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@converts("Squeeze")
def squeeze(node: Node, x: Value, axes: Value | None = None) -> Value:
    if axes and computed_axes.are_computed(node, axes):
        return computed_axes.squeezed(node, x, axes)
    chosen = node.axes(axes, x.rank)
    result = ops.Reshape(x, tuple(
        size for axis, size in enumerate(x.shape) if (axis not in chosen if chosen else size != 1)
    ))  # fmt: skip
    for size in result.shape if not chosen else ():
        problem = f"with no axes given, the rank changes if {size} is 1. Give that in `shapes`"
        result.require_at_most(1, dims.absolute(size - 1), problem)
    for axis in chosen:
        result.require_equal(x.shape[axis], 1, "a squeezed axis must have size 1")
    return result


@converts("Unsqueeze")
def unsqueeze(node: Node, x: Value, axes: Value | None = None) -> Value:
    if axes and computed_axes.are_computed(node, axes):
        return computed_axes.unsqueezed(node, x, axes)
    sizes = list(x.shape)
    for axis in sorted(node.axes(axes, x.rank + len(node.sizes(axes, "axes")))):
        sizes.insert(axis, 1)
    return ops.reshape(x, sizes)


@converts("Transpose")
def transpose(node: Node, x: Value) -> Value:
    permutation = node.get("perm", reversed(range(x.rank)))
    return ops.Transpose(x, tuple(checked_axis(axis, x.rank) for axis in permutation))


@converts("Expand")
def expand(node: Node, x: Value, wanted: Value) -> Value:
    sizes, asked = node.entries(wanted), []
    for axis in range(-min(len(sizes), x.rank), 0):
        given, own = sizes[axis], x.shape[axis]
        if isinstance(given, Value) and own != 1:  # it may be 1, and stretch
            sizes[axis] = ops.Where(ops.Equal(given, given.like(1)), ops.sizes([own]), given)
        elif own != 1 and not dims.at_most(given, 1) and not dims.at_most(own, 1):
            sizes[axis] = node.translation.broadcasting.meet(own, given)
            asked.append((given, sizes[axis]))
    shape = list(map(node.bound, sizes))
    kept = [own if dims.at_most(n, 1) else n for own, n in zip(x.shape[::-1], shape[::-1])]
    y = expanded(stretched(stretchable(x, shape), kept[::-1]), shape)
    for given, size in asked:
        y.require_fit(given, size)
    return y


@converts("Tile")
def tile(node: Node, x: Value, repeats: Value) -> Value:
    counts = node.computed(repeats, "repeats")
    for axis, (size, count) in enumerate(zip(x.shape, counts, strict=True)):
        if count != 1:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            spread = ops.Reshape(x, (*before, 1, size, *after))
            copies = ops.Broadcast(spread, (*before, count, size, *after))
            x = ops.Reshape(copies, (*before, count * size, *after))
    return x


@converts("DepthToSpace")
def depth_to_space(node: Node, x: Value) -> Value:
    (batch, channels, height, width), block = x.shape, node.attributes["blocksize"]
    depth = channels // block**2
    split, order = {
        "DCR": ((block, block, depth), (0, 3, 4, 1, 5, 2)),
        "CRD": ((depth, block, block), (0, 1, 4, 2, 5, 3)),
    }[node.get("mode", "DCR")]
    moved = ops.Transpose(ops.Reshape(x, (batch, *split, height, width)), order)
    return ops.Reshape(moved, (batch, depth, height * block, width * block))


@converts("SpaceToDepth")
def space_to_depth(node: Node, x: Value) -> Value:
    (batch, channels, *sizes), block = x.shape, node.attributes["blocksize"]
    order = {"DCR": (0, 3, 5, 1, 2, 4), "CRD": (0, 1, 3, 5, 2, 4)}[node.get("mode", "DCR")]
    pairs = itertools.chain(*((size // block, block) for size in sizes))
    moved = ops.Transpose(ops.Reshape(x, (batch, channels, *pairs)), order)
    return ops.Reshape(moved, (batch, channels * block**2, *moved.shape[4:]))
