"""Convolution as a matrix product."""

from nncomp.ir import dims, ops
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.gpu import matmul
from nncomp.schedules.gpu.tiles import per_copy


def implicit_gemm_conv(node: ops.Conv, target: Target, choices: Choices) -> Value:
    """The rows are read through a view of the image, whose padding is not stored if it is zeros."""
    given, weights = matmul.operands_of(node, target)
    x, unit = given, per_copy(given.dtype)
    if _has_thin_pixels(node, unit):
        node = _with_rows_as_channels(node, given, weights)
        x, weights = node.operands
    x, weights = products.with_whole_channels(x, weights, node.groups, unit)
    has_zero_point = isinstance(x, ops.Pad) and ops.scalar(x.fill) != 0
    x = x if x is given and not has_zero_point else ops.Store(x)
    patches, weights = products.conv_as_product(node, ops.pad(x, node.before, node.after), weights)
    return products.as_image(node, matmul.product(patches, weights, target, choices))


def _has_thin_pixels(node: ops.Conv, unit: int) -> bool:
    """Whether a row of taps fills fewer copies together than apart, in at most twice the memory."""
    _, channels, *_, taps = dims.static(node.weights.shape)
    copies = -(-channels * taps // unit)
    return node.groups == 1 and channels < unit and copies < taps and copies <= 2 * node.strides[-1]


class RowPatches(products.Patches):
    """Patches of one row of taps. They overlap so little that what they read need not be stored."""

    rereads = False


def _with_rows_as_channels(node: ops.Conv, x: Value, weights: Value) -> ops.Conv:
    """The same convolution, with the taps of its last axis as more channels."""
    (filters, channels, *others, taps), ones = dims.static(weights.shape), (1,) * (node.rank - 3)
    positions = (x.shape[0], *x.shape[2:-1], node.shape[-1])
    window = (*ones, taps), (*ones, node.strides[-1]), node.dilations
    rows = RowPatches(ops.pad(x, node.before[-1:], node.after[-1:]), *window, 1, positions)
    last_as_second = (0, node.rank - 1, *range(1, node.rank - 1))
    return ops.Conv(
        ops.Transpose(ops.Reshape(rows, (*positions, taps * channels)), last_as_second),
        ops.Reshape(ops.Transpose(weights, last_as_second), (filters, taps * channels, *others, 1)),
        (*node.strides[:-1], 1),
        node.dilations,
        (*node.before[:-1], 0),
        (*node.after[:-1], 0),
        1,
    )
