"""Depthwise convolution. A thread takes a vector of channels, so a warp reads whole lines."""

from nncomp.ir import dims, ops
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import below, lane, pick
from nncomp.ir.target import Target
from nncomp.ir.types import unflatten
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.depthwise import ScheduledDepthwise, even_run, is_depthwise
from nncomp.schedules.gpu.loops import each_thread, emit_reduction
from nncomp.schedules.order import written_axis

_BUSY_THREADS = 512  # for each multiprocessor, whose registers hold that many with long runs
_LONGEST_RUN = 8
_MOST_PRODUCTS = 64  # of a run and a row of taps, which are unrolled


class ThreadDepthwiseConv(ScheduledDepthwise):
    """If there are threads to spare, each takes a run of results, and so loads less for each."""

    def emit(self, kernel: KernelBuilder) -> None:
        batch, channels, *rows, width = self.shape
        lanes = kernel.target.lanes if channels % kernel.target.lanes == 0 else 1
        if (run := self._run_length(kernel, lanes)) == 1:
            emit_reduction(kernel, self)
            return
        extents = batch, *rows, dims.ceildiv(width, run), channels // lanes
        with each_thread(kernel, dims.product(extents)) as number:
            image, *row, piece, vector = map(kernel.bind, unflatten(number, extents), extents)
            first = image, vector * lanes + lane(lanes), *row, piece * run
            sums = self.convolve(kernel, first, run, interior=False, mask=None)
            # As one vector, so that no load of the epilogue waits for a store.
            step, channel = unflatten(lane(run * lanes), (run, lanes))
            results = pick([(total, at) for total in sums for at in range(lanes)])
            index = image, vector * lanes + channel, *row, piece * run + step
            kernel.store(index, results, below(index[-1], width))

    def _run_length(self, kernel: KernelBuilder, lanes: int) -> int:
        busy = lanes * kernel.target.multiprocessors * _BUSY_THREADS
        spare, width = dims.typical(self.type.size) // busy, dims.typical(self.shape[-1])
        longest = min(_LONGEST_RUN, _MOST_PRODUCTS // self.window.taps[-1], spare, width)
        if longest < 2 or written_axis(kernel, self.shape, self.dtype) != 1:
            return 1
        return even_run(width, longest)


def depthwise_conv(node: ops.Conv, target: Target, choices: Choices) -> Value | None:
    return ThreadDepthwiseConv(**node.arguments()) if is_depthwise(node) else None
