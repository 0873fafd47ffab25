"""Turns volumes and dilated convolutions into plain ones over a larger batch of images."""

from collections.abc import Callable

from nncomp.ir import dims, ops
from nncomp.ir.value import Value
from nncomp.schedules import products

Attempt = Callable[[ops.Conv], Value | None]
_MOST_PLANES = 5  # each is a copy of the volume


def by_planes(node: ops.Conv, attempt: Attempt) -> Value | None:
    """Each plane of the result is an image, with the channels of all the planes that it sees."""
    (batch, filters, planes, *sizes), x = node.shape, products.narrowest(node.x)
    taps, stride, dilation = node.window.taps[0], node.strides[0], node.dilations[0]
    if node.rank > 5 or node.groups > 1 or taps > _MOST_PLANES:
        return None
    seen = []
    for tap in range(taps):
        start, span = tap * dilation - node.before[0], (planes - 1) * stride + 1
        seen.append(ops.Slice(ops.crop_or_pad(x, 2, start, span), 2, 0, planes, stride))
    channels = taps * x.shape[1]
    images = ops.move_axis(ops.Concat(tuple(seen), 1), 2, 1)
    images = ops.Reshape(images, (batch * planes, channels, *x.shape[3:]))
    weights = ops.move_axis(products.narrowest(node.weights), 2, 1)
    weights = ops.Reshape(weights, (filters, channels, 3, 3))
    window = node.strides[1:], node.dilations[1:], node.before[1:], node.after[1:]
    y = attempt(
        ops.Conv(ops.cast(images, node.x.dtype), ops.cast(weights, node.weights.dtype), *window)
    )
    return y and ops.move_axis(ops.Reshape(y, (batch, planes, filters, *sizes)), 1, 2)


def by_phases(node: ops.Conv, attempt: Attempt) -> Value | None:
    """Pixels that are a dilation apart form an image of their own."""
    (batch, filters, *sizes), x, steps = node.shape, products.narrowest(node.x), node.dilations
    height, width = (dims.ceildiv(size, step) for size, step in zip(sizes, steps))
    ends = zip(node.after, (height, width), steps, sizes)
    x = ops.pad(x, node.before, [after + count * step - size for after, count, step, size in ends])
    x = ops.Reshape(x, (*x.shape[:2], height + 2, steps[0], width + 2, steps[1]))
    shape = batch * steps[0] * steps[1], x.shape[1], height + 2, width + 2
    images = ops.cast(ops.Reshape(ops.Transpose(x, (0, 3, 5, 1, 2, 4)), shape), node.x.dtype)
    y = attempt(ops.Conv(images, node.weights, (1, 1), (1, 1), (0, 0), (0, 0), node.groups))
    if y is None:
        return None
    y = ops.Transpose(ops.Reshape(y, (batch, *steps, filters, height, width)), (0, 3, 4, 1, 5, 2))
    y = ops.Reshape(y, (batch, filters, height * steps[0], width * steps[1]))
    return ops.Slice(ops.Slice(y, 2, 0, sizes[0]), 3, 0, sizes[1])
