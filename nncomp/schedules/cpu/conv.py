"""Direct convolution: the tiled matrix product, reading its rows through a view of the image."""

from nncomp.ir import dims, ops
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import tiles
from nncomp.schedules.cpu.matmul import packed_product

_FEW_CHANNELS = 4  # as in an image, which is not worth moving to channels-last


def direct_conv(node: ops.Conv, target: Target, choices: Choices) -> Value:
    x, weights = tiles.operands_for(node.x, node.weights, target)
    x, pack = ops.pad(x, node.before, node.after), tiles.packing(x.dtype)
    channels, *_, last_taps = dims.static(weights.shape[1:])
    # The innermost axis of the depth is contiguous in `x`, and is filled up to whole words.
    few_channels = channels * node.groups <= _FEW_CHANNELS
    if taps_innermost := few_channels and last_taps > 1 == node.dilations[-1]:
        x, weights = (products.lengthened(v, v.rank - 1, -last_taps % pack) for v in (x, weights))
    else:
        x, weights = products.with_whole_channels(x, weights, node.groups, pack)
    patches, weights = products.conv_as_product(node, x, weights, taps_innermost)
    return products.as_image(node, packed_product(patches, weights, target, choices))
