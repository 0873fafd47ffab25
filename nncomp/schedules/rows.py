"""Softmax and the norms over the last axis, on any target that can walk and reduce a row."""

from collections.abc import Callable, Iterator

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import expressions, maths
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, apply
from nncomp.ir.value import Value


class Row:
    """One row of a tensor, which a schedule reads a few times, from the cache."""

    def __init__(self, kernel: KernelBuilder, x: Value, index: Shape) -> None:
        self.kernel, self.x, self.index = kernel, x, index
        self._function: Callable[[Expr], Expr] = lambda x: x

    def columns(self) -> Iterator[tuple[Dim, Mask]]:
        raise NotImplementedError

    def reduce(self, combiner: str, term: Callable[[Expr], Expr]) -> Expr:
        raise NotImplementedError

    def read(self, column: Dim, mask: Mask) -> Expr:
        return self.kernel.load(self.x, (*self.index, column), mask)

    def load(self, column: Dim, mask: Mask = None) -> Expr:
        return self._function(self.read(column, mask))

    def transform(self, function: Callable[[Expr], Expr]) -> None:
        """From here on, each element stands for this function of it."""
        self._function = function

    def store(self, function: Callable[[Expr], Expr]) -> None:
        for column, mask in self.columns():
            self.kernel.store((*self.index, column), function(self.load(column, mask)), mask)


def emit_softmax(row: Row) -> None:
    peak = row.reduce("max", lambda x: x)
    row.transform(lambda x: maths.raised_exp(x - peak))
    scale = row.kernel.let(1.0 / row.reduce("sum", lambda x: x))
    row.store(lambda x: x * scale)


def emit_log_softmax(row: Row) -> None:
    peak = row.reduce("max", lambda x: x)
    total = row.reduce("sum", lambda x: maths.raised_exp(x - peak))
    shift = row.kernel.let(maths.log(total * 2.0**-maths.RAISE))
    row.store(lambda x: x - peak - shift)


def emit_normalize(row: Row, node: ops.Normalize) -> None:
    kernel, length = row.kernel, node.shape[-1]
    count = expressions.index(length).cast("float32")
    if node.centered:
        # Measured from the first element, a mean far from zero costs no digits.
        origin = row.load(0, expressions.below(0, length))
        mean = kernel.let(row.reduce("sum", lambda x: x - origin) / count)

    def deviation(x: Expr) -> Expr:
        return x - origin - mean if node.centered else x

    squares = row.reduce("sum", lambda x: (d := deviation(x)) * d)
    scale = kernel.let(1.0 / apply("sqrt", squares / count + node.epsilon))
    row.store(lambda x: deviation(x) * scale)


def is_over_rows(node: ops.Softmax | ops.LogSoftmax | ops.Normalize) -> bool:
    return node.axis == node.rank - 1 and not dims.at_most(node.shape[-1], 3)
