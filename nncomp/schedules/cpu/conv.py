"""Direct convolution: the tiled matrix product, reading its rows through a view of the image."""

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Shape
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType, unflatten
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import tiles
from nncomp.schedules.cpu.matmul import packed_product

_FEW_CHANNELS = 4  # as in an image, which is not worth moving to channels-last


class Patches(ops.View):
    """What each position of a convolution sees: [groups, positions, taps..., channels]."""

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


def _lengthened(x: Value, axis: int, extra: int) -> Value:
    return ops.pad(x, [0] * (x.rank - axis), [extra] + [0] * (x.rank - axis - 1))


def direct_conv(node: ops.Conv, target: Target, choices: Choices) -> Value:
    (batch, filters, *sizes), groups, rank = node.shape, node.groups, node.rank
    x, weights = tiles.operands_for(node.x, node.weights, target)
    x = ops.pad(x, node.before, node.after)
    channels, *_, last_taps = dims.static(weights.shape[1:])
    # The innermost axis of the depth is contiguous in `x`, and is filled up to whole words.
    taps_innermost = channels * groups <= _FEW_CHANNELS and last_taps > 1 == node.dilations[-1]
    if taps_innermost:
        extra = -last_taps % tiles.packing(x.dtype)
        x, weights = _lengthened(x, rank - 1, extra), _lengthened(weights, rank - 1, extra)
    elif extra := -channels % tiles.packing(x.dtype):
        grouped = _lengthened(ops.Reshape(x, (batch, groups, channels, *x.shape[2:])), 2, extra)
        x = ops.Reshape(grouped, (batch, groups * (channels + extra), *x.shape[2:]))
        weights = _lengthened(weights, 1, extra)
    taps = dims.static(weights.shape[2:])
    patches: Value = Patches(x, taps, node.strides, node.dilations, groups, (batch, *sizes))
    weights = ops.Reshape(weights, (groups, filters // groups, *weights.shape[1:]))
    if taps_innermost:
        patches = ops.Transpose(patches, (0, 1, rank, *range(2, rank)))
        weights = ops.Transpose(weights, (0, *range(2, rank + 1), 1))
    else:
        weights = ops.Transpose(weights, (0, *range(3, rank + 1), 2, 1))
    weights = ops.Reshape(weights, (groups, dims.product(patches.shape[2:]), filters // groups))
    y = packed_product(patches, weights, target, choices)
    y = ops.Reshape(y, (groups, batch, *sizes, filters // groups))
    return ops.Reshape(ops.Transpose(y, (1, 0, rank, *range(2, rank))), node.shape)
