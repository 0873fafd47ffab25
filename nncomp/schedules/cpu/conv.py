"""Direct convolution: the tiled matrix product, reading its rows through a view of the image."""

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Shape
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType, unflatten
from nncomp.ir.value import Value
from nncomp.schedules.cpu.matmul import packed_product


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


def direct_conv(node: ops.Conv, target: Target) -> Value:
    (batch, filters, *sizes), groups, window = node.shape, node.groups, node.window
    padded = ops.pad(node.x, node.before, node.after)
    patches = Patches(padded, window.taps, node.strides, node.dilations, groups, (batch, *sizes))
    spatial = range(2, node.rank)
    weights: Value = ops.Reshape(node.weights, (groups, filters // groups, *node.weights.shape[1:]))
    weights = ops.Transpose(weights, (0, *(axis + 1 for axis in spatial), 2, 1))
    weights = ops.Reshape(weights, (groups, dims.product(patches.shape[2:]), filters // groups))
    y = ops.Reshape(
        packed_product(patches, weights, target), (groups, batch, *sizes, filters // groups)
    )
    return ops.Reshape(ops.Transpose(y, (1, 0, node.rank, *spatial)), node.shape)
