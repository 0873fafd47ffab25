"""Puts matrix products and convolutions into the one form that every target multiplies."""

from collections.abc import Callable

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Shape
from nncomp.ir.ops.views import behind_views
from nncomp.ir.target import Target
from nncomp.ir.types import HALVES, TensorType, bits, replaced, unflatten
from nncomp.ir.value import Value


def sum_type(dtype: str) -> str:
    return "int32" if "int" in dtype else "float32"


def packing(dtype: str) -> int:
    """The elements in a word: the 32 bits of the depth that one lane multiplies in one step."""
    return 32 // bits(dtype)


def narrowest(x: Value) -> Value:
    """The 16-bit tensor that `x` only widens, if there is one. Loads widen by themselves."""
    return x.x if isinstance(x, ops.Cast) and x.x.dtype in HALVES and x.dtype == "float32" else x


def stored_type(x: Value) -> str:
    return narrowest(x).dtype


def kept_narrow(x: Value, view: Callable[[Value], Value]) -> Value:
    """`view(x)`, with any widening still on the outside, where schedules look for it."""
    return ops.cast(view(narrowest(x)), x.dtype)


def operands_for(left: Value, right: Value, target: Target) -> tuple[Value, Value]:
    """The operands as narrow as the target takes them. The left one sets the arithmetic."""
    narrow_left, right = narrowest(left), narrowest(right)
    native = narrow_left.dtype == right.dtype and target.dot_extension(right.dtype)
    return narrow_left if native else left, right


def _distance(x: Value, axis: int) -> int:
    """Between neighbours along an axis, if what `x` is a view of were row-major."""
    source, first = behind_views(x, origin := (0,) * x.rank)
    _, second = behind_views(x, replaced(origin, axis, 1))
    return abs(dims.typical(source.type.offset(second) - source.type.offset(first)))


def is_by_column(matrix: Value) -> bool:
    return _distance(matrix, matrix.rank - 2) < _distance(matrix, matrix.rank - 1)


def with_equal_rank(left: Value, right: Value) -> tuple[Value, Value]:
    if all(size == 1 for size in right.shape[:-2]):  # one matrix, so the batch is only more rows
        left = ops.reshape(left, (dims.product(left.shape[:-1]), left.shape[-1]))
        right = ops.reshape(right, right.shape[-2:])
    rank = max(left.rank, right.rank)
    left, right = (ops.reshape(x, (1,) * (rank - x.rank) + x.shape) for x in (left, right))
    return left, right


class Patches(ops.View):
    """Implicit im2col. What each position sees, as [groups, positions, taps..., channels]."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    groups: int
    positions: Shape  # the result's batch and spatial sizes
    rereads = True

    @property
    def window(self) -> ops.Window:
        nothing = (0,) * len(self.taps)
        return ops.Window(self.taps, self.strides, self.dilations, nothing, nothing)

    def infer(self) -> TensorType:
        channels = self.x.shape[1] // self.groups
        shape = (self.groups, dims.product(self.positions), *self.taps, channels)
        return TensorType(self.x.dtype, shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        views = self.window.arrays(operands[0], self.positions[1:], 0)
        stacked = np.moveaxis(np.stack([seen for _, seen in views], -1), 1, -1)
        groups, *sizes, channels = dims.static(self.shape)
        return np.moveaxis(stacked.reshape(*sizes, groups, channels), -2, 0)

    def source_index(self, index: Shape) -> Shape:
        group, row, *tap, channel = index
        batch, *position = unflatten(row, self.positions)
        return batch, group * self.shape[-1] + channel, *self.window.source(position, tap)


def lengthened(x: Value, axis: int, extra: int) -> Value:
    """With zeros after the end of one axis."""
    return ops.pad(x, [0] * (x.rank - axis), [extra] + [0] * (x.rank - axis - 1))


def with_whole_channels(x: Value, weights: Value, groups: int, unit: int) -> tuple[Value, Value]:
    """A convolution's operands, with each group's channels filled up to a multiple of `unit`."""
    (batch, _, *sizes), (channels,) = x.shape, dims.static(weights.shape[1:2])
    if not (extra := -channels % unit):
        return x, weights
    grouped = lengthened(ops.Reshape(x, (batch, groups, channels, *sizes)), 2, extra)
    x = ops.Reshape(grouped, (batch, groups * (channels + extra), *sizes))
    return x, lengthened(weights, 1, extra)


def conv_as_product(
    node: ops.Conv, padded: Value, weights: Value, taps_innermost: bool = False
) -> tuple[Value, Value]:
    """[groups, positions, depth...] and [groups, depth, filters]."""
    (batch, filters, *sizes), groups, rank = node.shape, node.groups, node.rank
    taps = dims.static(weights.shape[2:])
    patches: Value = Patches(padded, taps, node.strides, node.dilations, groups, (batch, *sizes))
    weights = ops.Reshape(weights, (groups, filters // groups, *weights.shape[1:]))
    if taps_innermost:
        patches = ops.Transpose(patches, (0, 1, rank, *range(2, rank)))
        weights = ops.Transpose(weights, (0, *range(2, rank + 1), 1))
    else:
        weights = ops.Transpose(weights, (0, *range(3, rank + 1), 2, 1))
    depth = dims.product(patches.shape[2:])
    return patches, ops.Reshape(weights, (groups, depth, filters // groups))


def as_image(node: ops.Conv, product: Value) -> Value:
    """The convolution's result, from [groups, positions, filters]."""
    batch, filters, *sizes = node.shape
    y = ops.Reshape(product, (node.groups, batch, *sizes, filters // node.groups))
    return ops.Reshape(ops.Transpose(y, (1, 0, node.rank, *range(2, node.rank))), node.shape)
