"""What the depthwise schedules of all targets share: the channels are innermost."""

from collections.abc import Sequence

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim

_MOST_FILTERS = 8  # for each channel; more fill the tiles of a product


class ScheduledDepthwise(ops.Scheduled, ops.Conv):
    def contiguous_axes(self) -> Sequence[int | None]:
        return 1, 0

    def vector_axis(self) -> int:
        return 1

    def flops(self) -> Dim:
        return 2 * self.type.size * dims.product(self.extents)


def is_depthwise(node: ops.Conv) -> bool:
    filters, channels = dims.static(node.weights.shape[:2])
    most = _MOST_FILTERS * node.groups if node.groups > 1 else 1
    return channels == 1 and filters <= most
