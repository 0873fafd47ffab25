"""What the depthwise schedules of all targets share: the channels are innermost."""

from collections.abc import Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, both, fma, literal, masked, pick
from nncomp.ir.ops.indexing import within

_MOST_FILTERS = 8  # for each channel; more fill the tiles of a product


class ScheduledDepthwise(ops.Scheduled, ops.Conv):
    def contiguous_axes(self) -> Sequence[int | None]:
        return 1, 0

    def vector_axis(self) -> int:
        return 1

    def flops(self) -> Dim:
        return 2 * self.type.size * dims.product(self.extents)

    def convolve(
        self, kernel: KernelBuilder, first: Shape, count: int, interior: bool, mask: Mask
    ) -> Sequence[Expr]:
        """A run of results along the last axis, which share the inputs and weights they load."""
        (image, channel, *position), window = first, self.window
        stride, dilation, taps = window.strides[-1], window.dilations[-1], window.taps[-1]
        sums = [kernel.variable(literal(0, self.dtype), dims.lanes(channel)) for _ in range(count)]
        source = channel // (self.shape[1] // self.groups // members_of(self))
        uses: dict[int, list[tuple[int, int]]] = {}
        for output, last in np.ndindex(count, taps):
            uses.setdefault(output * stride + last * dilation, []).append((output, last))
        with kernel.loops(window.taps[:-1]) as tap:
            *row, start = window.source(position, (*tap, 0))
            with kernel.when(window.inside(row, self.x.shape[2:-1])):
                for member in range(members_of(self)):
                    weights = [
                        kernel.load(self.weights, (channel, member, *tap, at), mask).cast(
                            self.dtype
                        )
                        for at in range(taps)
                    ]
                    for offset in sorted(uses):
                        inside = None if interior else within([start + offset], self.x.shape[-1:])
                        index = (image, source, *row, start + offset)
                        element = self._input(kernel, index, both(mask, inside))
                        seen = kernel.let(self._spread(masked(inside, element, 0), member))
                        for output, last in uses[offset]:
                            kernel.assign(sums[output], fma(seen, weights[last], sums[output]))
        return sums

    def _input(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        return kernel.load(self.x, index, mask).cast(self.dtype)

    def _spread(self, vector: Expr, member: int) -> Expr:
        if (members := members_of(self)) == 1 or vector.lanes == 1:
            return vector
        return pick([(vector, at - at % members + member) for at in range(vector.lanes)])


def even_run(width: int, longest: int) -> int:
    """The shortest run that covers a row in as few runs as the `longest` would."""
    return dims.ceildiv(width, dims.ceildiv(width, longest))


def members_of(node: ops.Conv) -> int:
    return dims.static(node.weights.shape[1:2])[0]


def is_depthwise(node: ops.Conv) -> bool:
    filters, channels = dims.static(node.weights.shape[:2])
    most = _MOST_FILTERS * node.groups if node.groups > 1 else 1
    return channels == 1 and filters <= most
