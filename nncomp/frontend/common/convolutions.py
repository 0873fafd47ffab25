"""Convolutions whose filters may have a symbolic shape, as when a tracker slides its template."""

from dataclasses import replace

from nncomp.ir import dims, ops
from nncomp.ir.ops.views import SlidingWindows
from nncomp.ir.types import replaced
from nncomp.ir.value import Value


def convolve(x: Value, weights: Value, window: ops.Window, groups: int) -> Value:
    if not dims.symbols(*weights.shape):
        steps = window.strides, window.dilations
        return ops.Conv(x, weights, *steps, window.before, window.after, groups)
    y, rank = ops.pad(x, (0, 0, *window.before), (0, 0, *window.after)), x.rank - 2
    for at, (taps, span, stride) in enumerate(zip(window.taps, window.spans, window.strides)):
        room = y.shape[2 + 2 * at] - span
        y = SlidingWindows(
            y, 2 + 2 * at, 0, (room // stride + 1, taps), (stride, window.dilations[at])
        )
        y.require_at_most(0, room, "the window is larger than the padded input")
    order = 0, *range(2, 2 + 2 * rank, 2), *range(3, 3 + 2 * rank, 2), 1
    return multiply_patches(ops.Transpose(y, order), weights, groups)


def multiply_patches(patches: Value, weights: Value, groups: int) -> Value:
    """This finishes a convolution from its im2col: [batch, positions..., taps..., channels]."""
    filters, channels, *taps = weights.shape
    outer, count = patches.shape[: 1 + len(taps)], dims.product(taps)
    rows = ops.Reshape(patches, (dims.product(outer), count, groups, channels))
    rows.require_equal(patches.shape[-1], groups * channels, "the channels do not fit the weights")
    left = ops.Reshape(ops.move_axis(rows, 2, 0), (groups, rows.shape[0], count * channels))
    right = ops.Reshape(ops.move_axis(weights, 1, -1), (groups, filters // groups, left.shape[2]))
    y = ops.move_axis(left @ ops.swap_last_axes(right), 0, 1)
    return ops.move_axis(ops.Reshape(y, (*outer, filters)), -1, 1)


def convolve_transposed(x: Value, weights: Value, window: ops.Window, groups: int) -> Value:
    """With symbolic sizes, flipped filters slide over the input with zeros between its pixels."""
    if not dims.symbols(*weights.shape):
        return ops.conv_transpose(x, weights, window, groups)
    channels, each, *taps = weights.shape
    grouped = ops.move_axis(ops.Reshape(weights, (groups, channels // groups, each, *taps)), 1, 2)
    weights = ops.Reshape(grouped, (groups * each, channels // groups, *taps))
    parts = zip(window.strides, window.spans, window.before, window.after)
    for axis, (stride, span, before, after) in enumerate(parts, 2):
        weights, size = ops.flip(weights, axis), x.shape[axis]
        split = ops.Reshape(x, (*x.shape[: axis + 1], 1, *x.shape[axis + 1 :]))
        spaced = ops.crop_or_pad(split, axis + 1, 0, stride)
        x = ops.Reshape(spaced, replaced(x.shape, axis, size * stride))
        length = (size - 1) * stride + 2 * span - 1 - before - after
        x = ops.crop_or_pad(x, axis, before + 1 - span, length)
    zeros = (0,) * len(taps)
    plain = replace(window, strides=(1,) * len(taps), before=zeros, after=zeros)
    return convolve(x, weights, plain, groups)
