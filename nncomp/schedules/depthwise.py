"""What the depthwise schedules of all targets share: the channels are innermost."""

from collections.abc import Sequence

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim


class ScheduledDepthwise(ops.Scheduled, ops.Conv):
    def contiguous_axes(self) -> Sequence[int | None]:
        return 1, 0

    def vector_axis(self) -> int:
        return 1

    def flops(self) -> Dim:
        return 2 * self.type.size * dims.product(self.extents)


def is_depthwise(node: ops.Conv) -> bool:
    return node.weights.shape[:2] == (node.groups, 1)
