"""Softmax and the norms over the last axis: a task takes one row."""

import functools
from collections.abc import Callable, Iterator

from nncomp.ir import ops
from nncomp.ir.dims import Dim
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, across_lanes, literal, masked
from nncomp.ir.ops.kinds import COMBINERS, identity
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules import rows
from nncomp.schedules.choices import Choices

_CHAINS = 4  # independent accumulators, which hide the latency of an addition


class _VectorRow(rows.Row):
    def columns(self) -> Iterator[tuple[Dim, Mask]]:
        return self.kernel.vectors(self.x.shape[-1], self.kernel.target.lanes)

    def reduce(self, combiner: str, term: Callable[[Expr], Expr]) -> Expr:
        kernel, start, combine = self.kernel, identity(combiner, "float32"), COMBINERS[combiner]
        totals = [kernel.variable(literal(start), kernel.target.lanes) for _ in range(_CHAINS)]
        columns = kernel.vectors(self.x.shape[-1], kernel.target.lanes, _CHAINS)
        for turn, (column, mask) in enumerate(columns):
            element = kernel.let(masked(mask, term(self.load(column, mask)), start))
            kernel.assign(totals[turn % _CHAINS], combine(totals[turn % _CHAINS], element))
        chains: list[Expr] = [*totals]
        return kernel.let(across_lanes(combiner, functools.reduce(combine, chains)))


class RowSoftmax(ops.Scheduled, ops.Softmax):
    def emit(self, kernel: KernelBuilder) -> None:
        with kernel.parallel(self.shape[:-1], 20 * self.type.size // kernel.target.lanes) as index:
            rows.emit_softmax(_VectorRow(kernel, self.x, index))


class RowNormalize(ops.Scheduled, ops.Normalize):
    def flops(self) -> Dim:
        return 6 * self.type.size

    def emit(self, kernel: KernelBuilder) -> None:
        with kernel.parallel(self.shape[:-1], 8 * self.type.size // kernel.target.lanes) as index:
            rows.emit_normalize(_VectorRow(kernel, self.x, index), self)


def row_softmax(node: ops.Softmax, target: Target, choices: Choices) -> Value | None:
    return RowSoftmax(**node.arguments()) if rows.is_over_rows(node) else None


def row_normalize(node: ops.Normalize, target: Target, choices: Choices) -> Value | None:
    return RowNormalize(**node.arguments()) if rows.is_over_rows(node) else None
