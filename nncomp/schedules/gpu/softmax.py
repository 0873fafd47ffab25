"""FlashAttention's online softmax, in the registers of the product that gives the scores."""

import functools
from collections.abc import Sequence

from nncomp.ir.kernel import maths
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, across_lanes, fma, literal, maximum
from nncomp.schedules.attention import LOWEST
from nncomp.schedules.gpu.accumulators import Accumulator
from nncomp.schedules.gpu.rows import across_threads

# A peak cancels in one fused multiply-add only up to its rounding, which must stay far below 1.
_LARGEST_FUSED_PEAK = 2.0**14


class OnlineSoftmax:
    """The largest score so far in each of a thread's rows, and its share of their weights' sum."""

    def __init__(self, kernel: KernelBuilder, rows: int) -> None:
        self._kernel = kernel
        self.peaks = [kernel.variable(literal(LOWEST)) for _ in range(rows)]
        self.totals = [kernel.variable(literal(0.0)) for _ in range(rows)]

    def weigh(self, scores: Accumulator, scale: Expr | None) -> list[Expr]:
        """Turn scores, which may still lack a positive `scale`, into weights in place. It gives the
        factors that bring each row's earlier sums to the new peak."""
        kernel, peaks = self._kernel, []
        for row, earlier in zip(scores.by_row(), self.peaks):
            own = across_lanes("max", row)
            own = kernel.let(maximum(earlier, own if scale is None else own * scale))
            peaks.append(across_threads(kernel, maximum, own, scores.sharing))
        if scale is None:
            exponents = [(row - peak) * maths.LOG2_E for row, peak in zip(scores.by_row(), peaks)]
        else:
            exponents = self._fused_exponents(scores, scale, peaks)
        weights = [kernel.let(maths.exp2_up_to_128(x)) for x in exponents]
        scores.replace(weights)
        corrections = []
        for earlier, peak, total, row in zip(self.peaks, peaks, self.totals, weights):
            corrections.append(kernel.let(maths.exp_of_nonpositive(earlier - peak)))
            kernel.assign(earlier, peak)
            kernel.assign(total, fma(total, corrections[-1], across_lanes("sum", row)))
        return corrections

    def _fused_exponents(
        self, scores: Accumulator, scale: Expr, peaks: Sequence[Expr]
    ) -> list[Expr]:
        kernel = self._kernel
        factor = kernel.variable(scale * maths.LOG2_E)
        offsets = [kernel.variable(peak * -maths.LOG2_E) for peak in peaks]
        with kernel.when(functools.reduce(maximum, map(abs, peaks)) > _LARGEST_FUSED_PEAK):
            scores.replace([row * scale - peak for row, peak in zip(scores.by_row(), peaks)])
            kernel.assign(factor, literal(maths.LOG2_E))
            for offset in offsets:
                kernel.assign(offset, literal(0.0))
        return [fma(row, factor, offset) for row, offset in zip(scores.by_row(), offsets)]
