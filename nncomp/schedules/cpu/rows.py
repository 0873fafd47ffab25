"""Softmax and the norms over the last axis: a task takes one row."""

import functools
from collections.abc import Callable, Iterator

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    Buffer,
    Expr,
    Mask,
    across_lanes,
    lane,
    literal,
    masked,
    pick,
)
from nncomp.ir.ops.kinds import COMBINERS, identity
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules import rows
from nncomp.schedules.choices import Choices

_LONGEST_KEPT = 1 << 14
_CHAINS = 4  # vectors taken as one, which hides the latency of an addition or an exponential


class _VectorRow(rows.Row):
    def columns(self) -> Iterator[tuple[Dim, Mask]]:
        length, lanes = self.x.shape[-1], self.kernel.target.lanes
        long = _CHAINS * lanes
        for step in self.kernel.unrolled(length // long, 1):
            yield step * long + lane(long), None
        for column, mask in self.kernel.vectors(length % long, lanes):
            yield length // long * long + column, mask

    def reduce(self, combiner: str, term: Callable[[Expr], Expr]) -> Expr:
        kernel, start, combine = self.kernel, identity(combiner, "float32"), COMBINERS[combiner]
        lanes = kernel.target.lanes
        totals = {n: kernel.variable(literal(start), n) for n in (lanes, _CHAINS * lanes)}
        for column, mask in self.columns():
            element = kernel.let(masked(mask, term(self.load(column, mask)), start))
            total = totals[dims.lanes(column)]
            kernel.assign(total, combine(total, element))
        short, long = totals.values()
        parts = [pick([(long, at + n) for n in range(lanes)]) for at in range(0, long.lanes, lanes)]
        return kernel.let(across_lanes(combiner, functools.reduce(combine, [short, *parts])))


class _KeptRow(_VectorRow):
    """It fits on the stack, so it is transformed once."""

    _kept: Buffer | None = None

    def read(self, column: Dim, mask: Mask) -> Expr:
        return self.kernel.read(self._kept, column) if self._kept else super().read(column, mask)

    def transform(self, function: Callable[[Expr], Expr]) -> None:
        longest = min(dims.bounds(self.x.shape[-1])[1], _LONGEST_KEPT)
        kept = self.kernel.allocate(longest + self.kernel.target.lanes)
        for column, mask in self.columns():
            self.kernel.write(kept, column, function(self.load(column, mask)))
        self._kept = kept


class RowSoftmax(ops.Scheduled, ops.Softmax):
    def emit(self, kernel: KernelBuilder) -> None:
        fits = dims.is_negative(self.shape[-1] - _LONGEST_KEPT - 1)
        with kernel.parallel(self.shape[:-1], 20 * self.type.size // kernel.target.lanes) as index:
            for case in kernel.cases(fits, sorted(set(dims.bounds(fits)))):
                rows.emit_softmax((_KeptRow if case else _VectorRow)(kernel, self.x, index))


class RowLogSoftmax(ops.Scheduled, ops.LogSoftmax):
    def emit(self, kernel: KernelBuilder) -> None:
        with kernel.parallel(self.shape[:-1], 12 * self.type.size // kernel.target.lanes) as index:
            rows.emit_log_softmax(_VectorRow(kernel, self.x, index))


class RowNormalize(ops.Scheduled, ops.Normalize):
    def flops(self) -> Dim:
        return 6 * self.type.size

    def emit(self, kernel: KernelBuilder) -> None:
        with kernel.parallel(self.shape[:-1], 8 * self.type.size // kernel.target.lanes) as index:
            rows.emit_normalize(_VectorRow(kernel, self.x, index), self)


def row_softmax(node: ops.Softmax, target: Target, choices: Choices) -> Value | None:
    return RowSoftmax(**node.arguments()) if rows.is_over_rows(node) else None


def row_log_softmax(node: ops.LogSoftmax, target: Target, choices: Choices) -> Value | None:
    return RowLogSoftmax(**node.arguments()) if rows.is_over_rows(node) else None


def row_normalize(node: ops.Normalize, target: Target, choices: Choices) -> Value | None:
    return RowNormalize(**node.arguments()) if rows.is_over_rows(node) else None
