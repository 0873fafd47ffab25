"""Softmax and the norms over the last axis: a task reads one row a few times, from the cache."""

import functools
from collections.abc import Callable

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import expressions, maths
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, across_lanes, apply, literal, masked
from nncomp.ir.ops.kinds import COMBINERS, identity
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices

_CHAINS = 4  # independent accumulators, which hide the latency of an addition
Function = Callable[[Expr], Expr]


def _reduce_row(kernel: KernelBuilder, x: Value, row: Shape, combiner: str, term: Function) -> Expr:
    lanes, start, combine = kernel.target.lanes, identity(combiner, "float32"), COMBINERS[combiner]
    totals = [kernel.variable(literal(start), lanes) for _ in range(_CHAINS)]
    for turn, (column, mask) in enumerate(kernel.vectors(x.shape[-1], lanes, _CHAINS)):
        element = kernel.let(masked(mask, term(kernel.load(x, (*row, column), mask)), start))
        kernel.assign(totals[turn % _CHAINS], combine(totals[turn % _CHAINS], element))
    chains: list[Expr] = [*totals]
    return kernel.let(across_lanes(combiner, functools.reduce(combine, chains)))


def _store_row(kernel: KernelBuilder, x: Value, row: Shape, function: Function) -> None:
    for column, mask in kernel.vectors(x.shape[-1], kernel.target.lanes):
        kernel.store((*row, column), function(kernel.load(x, (*row, column), mask)), mask)


class RowSoftmax(ops.Scheduled, ops.Softmax):
    def emit(self, kernel: KernelBuilder) -> None:
        with kernel.parallel(self.shape[:-1], 20 * self.type.size // kernel.target.lanes) as row:
            peak = _reduce_row(kernel, self.x, row, "max", lambda x: x)

            def power(x: Expr) -> Expr:
                return maths.exp(x - peak)

            scale = kernel.let(1.0 / _reduce_row(kernel, self.x, row, "sum", power))
            _store_row(kernel, self.x, row, lambda x: power(x) * scale)


class RowNormalize(ops.Scheduled, ops.Normalize):
    def flops(self) -> Dim:
        return 6 * self.type.size

    def emit(self, kernel: KernelBuilder) -> None:
        x, length = self.x, self.shape[-1]
        count = expressions.index(length).cast("float32")
        with kernel.parallel(self.shape[:-1], 8 * self.type.size // kernel.target.lanes) as row:
            if self.centered:
                # Measured from the first element, a mean far from zero costs no digits.
                origin = kernel.load(x, (*row, 0), expressions.below(0, length))
                mean = kernel.let(_reduce_row(kernel, x, row, "sum", lambda e: e - origin) / count)

            def deviation(element: Expr) -> Expr:
                return element - origin - mean if self.centered else element

            squares = _reduce_row(kernel, x, row, "sum", lambda e: (d := deviation(e)) * d)
            scale = kernel.let(1.0 / apply("sqrt", squares / count + self.epsilon))
            _store_row(kernel, x, row, lambda element: deviation(element) * scale)


def _is_over_rows(node: ops.Softmax | ops.Normalize) -> bool:
    return node.axis == node.rank - 1 and not dims.at_most(node.shape[-1], 3)


def row_softmax(node: ops.Softmax, target: Target, choices: Choices) -> Value | None:
    return RowSoftmax(**node.arguments()) if _is_over_rows(node) else None


def row_normalize(node: ops.Normalize, target: Target, choices: Choices) -> Value | None:
    return RowNormalize(**node.arguments()) if _is_over_rows(node) else None
