"""Depthwise convolution, with the channels in the lanes and a run of outputs in registers.

It also takes groups of a few channels: each member in turn is spread over its group's lanes.
"""

from collections.abc import Iterator

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import below
from nncomp.ir.ops.indexing import within
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.depthwise import ScheduledDepthwise, even_run, is_depthwise, members_of

_MOST_TAPS = 64  # along the last axis, where they are unrolled
_WIDE_TAPS = 7
_MOST_MEMBERS = 8  # a wider group fills a register tile
_FEWEST_TASKS, _CHANNELS_OF_A_PART = 32, 64


class DepthwiseConv(ScheduledDepthwise):
    """A task is one row of the result or, if rows are few, some of its channels."""

    def emit(self, kernel: KernelBuilder) -> None:
        (batch, channels, *rows, width), lanes = self.shape, kernel.target.lanes
        run = self._run_length(kernel.target)
        extents = (batch, *rows, dims.ceildiv(width, 16 * run))
        few = dims.typical(dims.product(extents)) < _FEWEST_TASKS
        size = _CHANNELS_OF_A_PART if few else dims.static([channels])[0]
        extents += (dims.ceildiv(channels, size),)
        with kernel.parallel(extents, self.flops() // (2 * lanes)) as (image, *row, piece, part):
            for first, count, interior in self._runs(kernel, piece, run):
                for channel, mask in kernel.vectors_of_part(channels, size, part, lanes):
                    sums = self.convolve(
                        kernel, (image, channel, *row, first), count, interior, mask
                    )
                    for offset, total in enumerate(sums):
                        with kernel.when(None if interior else below(first + offset, width)):
                            kernel.store((image, channel, *row, first + offset), total, mask)

    def _run_length(self, target: Target) -> int:
        """A wide filter overhangs a short run so far that the loads hold up the arithmetic."""
        if not isinstance(width := self.shape[-1], int):
            return 8
        longest = 16 if _WIDE_TAPS <= self.window.taps[-1] < target.vector_registers - 16 else 8
        return even_run(width, longest)

    def _runs(self, kernel: KernelBuilder, piece: Dim, run: int) -> Iterator[tuple[Dim, int, bool]]:
        """The first output of each run in a piece of a row, how many it has, and whether it
        touches no edge."""
        width, window = self.shape[-1], self.window
        stride, span = window.strides[-1], (window.taps[-1] - 1) * window.dilations[-1] + 1
        runs = dims.ceildiv(width, run)
        low = dims.ceildiv(window.before[-1], stride * run)
        high = (self.x.shape[-1] + window.before[-1] - span + stride) // (stride * run)
        with kernel.loop(dims.minimum(16, runs - 16 * piece)) as step:
            number = 16 * piece + step
            interior = within([number - low], [high - low])
            if not dims.at_most(high, low):
                with kernel.when(interior):
                    yield number * run, run, True
            if interior is None:
                return
            edges: list[int] = []
            if isinstance(low, int) and isinstance(high, int) and isinstance(runs, int):
                edges = [*range(min(low, runs)), *range(max(high, low), runs)]
            if 0 < len(edges) <= 3:  # with constant positions, the tests for padding fold away
                for edge in edges:
                    with kernel.when(within([number - edge], [1])):
                        yield (
                            edge * run,
                            dims.static([dims.minimum(run, width - edge * run)])[0],
                            False,
                        )
            else:
                with kernel.when(~interior):
                    yield number * run, run, False


def _has_narrow_groups(node: ops.Conv, target: Target) -> bool:
    channels = (members := members_of(node)) * node.groups
    fits = members <= _MOST_MEMBERS and target.lanes % members == 0 and channels > target.lanes
    plain = products.stored_type(node.x) == "float32"  # or a word holds several channels
    return fits and plain and node.shape[1] == channels


def depthwise_conv(node: ops.Conv, target: Target, choices: Choices) -> Value | None:
    suits = is_depthwise(node) or _has_narrow_groups(node, target)
    if not suits or members_of(node) * node.window.taps[-1] > _MOST_TAPS:
        return None
    return DepthwiseConv(**node.arguments())
