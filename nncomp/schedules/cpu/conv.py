"""Direct convolution: the tiled matrix product, reading its rows through a view of the image."""

import math
from collections.abc import Callable

from nncomp.ir import dims, ops
from nncomp.ir.target import Target
from nncomp.ir.types import FLOATS
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import microkernels
from nncomp.schedules.cpu.matmul import packed_product
from nncomp.schedules.cpu.packing import is_live, packing_product

_FEW_CHANNELS = 4  # as in an image, which is not worth moving to channels-last


def as_product(
    node: ops.Conv, x: Value, weights: Value, unit: Callable[[int], int]
) -> tuple[Value, Value]:
    """The innermost axis of the depth is contiguous in `x`, and is filled up to a multiple of the
    `unit` for its size."""
    x = ops.pad(x, node.before, node.after)
    channels, *_, last_taps = dims.static(weights.shape[1:])
    few_channels = channels * node.groups <= _FEW_CHANNELS
    extra = -last_taps % unit(last_taps)
    harmless = not extra or x.dtype not in FLOATS  # a tap of zero would still pass on a NaN
    if taps_innermost := few_channels and harmless and last_taps > 1 == node.dilations[-1]:
        x, weights = (products.lengthened(v, v.rank - 1, extra) for v in (x, weights))
    else:
        x, weights = products.with_whole_channels(x, weights, node.groups, unit(channels))
    return products.conv_as_product(node, x, weights, taps_innermost)


def direct_conv(node: ops.Conv, target: Target, choices: Choices) -> Value:
    x, filters = microkernels.operands_for(node.x, node.weights, target)
    patches, weights = as_product(node, x, filters, lambda _: products.packing(x.dtype))
    product = None
    # With more than a few channels, those are the innermost axis of the patches.
    if is_live(node.weights) and dims.typical(x.shape[1]) > _FEW_CHANNELS:
        (groups, depth, count), taps = weights.shape, math.prod(node.window.taps)
        as_stored = ops.Reshape(filters, (groups, count, depth))
        product = packing_product(patches, as_stored, taps, target, choices)
    return products.as_image(node, product or packed_product(patches, weights, target, choices))
