"""Softmax and the norms over the last axis: a warp takes a row, and reduces it with shuffles."""

from collections.abc import Callable, Iterator

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, across_lanes, below, lane, literal, shuffle
from nncomp.ir.ops.kinds import COMBINERS, identity
from nncomp.ir.target import Target
from nncomp.ir.types import unflatten
from nncomp.ir.value import Value
from nncomp.schedules import rows
from nncomp.schedules.choices import Choices
from nncomp.schedules.gpu.tiles import THREADS, WARP


def across_threads(kernel: KernelBuilder, combiner: str, value: Expr, count: int) -> Expr:
    """The combination over each aligned group of `count` threads of a warp, in all of them."""
    while count := count // 2:
        value = kernel.let(COMBINERS[combiner](value, kernel.let(shuffle(value, count))))
    return value


class _WarpRow(rows.Row):
    def __init__(self, kernel: KernelBuilder, x: Value, index: Shape, thread: Dim) -> None:
        super().__init__(kernel, x, index)
        self._thread = thread
        self._lanes = kernel.target.lanes if x.shape[-1] % kernel.target.lanes == 0 else 1

    def columns(self) -> Iterator[tuple[Dim, Mask]]:
        count = self.x.shape[-1] // self._lanes
        with self.kernel.loop(dims.ceildiv(count, WARP)) as turn:
            number = turn * WARP + self._thread
            with self.kernel.when(below(number, count)):
                yield self.kernel.bind(number, count) * self._lanes + lane(self._lanes), None

    def reduce(self, combiner: str, term: Callable[[Expr], Expr]) -> Expr:
        kernel = self.kernel
        total = kernel.variable(literal(identity(combiner, "float32")), self._lanes)
        for column, _ in self.columns():
            kernel.assign(total, COMBINERS[combiner](total, kernel.let(term(self.load(column)))))
        return across_threads(kernel, combiner, kernel.let(across_lanes(combiner, total)), WARP)


def _each_row(kernel: KernelBuilder, x: Value) -> Iterator[rows.Row]:
    count, per_block = dims.product(x.shape[:-1]), THREADS // WARP
    with kernel.blocks([dims.ceildiv(count, per_block)], THREADS) as ((block,), thread):
        number = block * per_block + thread // WARP
        with kernel.when(below(number, count)):  # a whole warp takes the branch, or none of it
            index = unflatten(kernel.bind(number, count), x.shape[:-1])
            yield _WarpRow(kernel, x, index, thread % WARP)


class WarpSoftmax(ops.Scheduled, ops.Softmax):
    def emit(self, kernel: KernelBuilder) -> None:
        for row in _each_row(kernel, self.x):
            rows.emit_softmax(row)


class WarpNormalize(ops.Scheduled, ops.Normalize):
    def emit(self, kernel: KernelBuilder) -> None:
        for row in _each_row(kernel, self.x):
            rows.emit_normalize(row, self)


def warp_softmax(node: ops.Softmax, target: Target, choices: Choices) -> Value | None:
    return WarpSoftmax(**node.arguments()) if rows.is_over_rows(node) else None


def warp_normalize(node: ops.Normalize, target: Target, choices: Choices) -> Value | None:
    return WarpNormalize(**node.arguments()) if rows.is_over_rows(node) else None
