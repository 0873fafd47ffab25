"""The loops around a micro-kernel, which matmul, convolution and attention share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, lane, literal
from nncomp.ir.kernel.statements import Rows
from nncomp.schedules import products
from nncomp.schedules.cpu.microkernels import FLOAT32, MicroKernel

LINE_BITS = 512  # of a cache


@dataclass(frozen=True)
class Partition:
    """`total` items in the fewest parts of at most `largest`, as even as they can be.

    128 rows become tiles of 6 and 5; a last tile of 2 would leave the FMA units waiting.
    """

    total: Dim
    largest: int

    @property
    def count(self) -> Dim:
        return dims.ceildiv(self.total, self.largest)

    @property
    def sizes(self) -> Sequence[int]:
        """The sizes that parts can have."""
        if not isinstance(self.total, int) or not isinstance(self.count, int):
            return range(self.largest, 0, -1)
        return sorted(
            {dims.ceildiv(self.total, self.count), self.total // self.count}, reverse=True
        )

    def locate(self, part: Dim) -> tuple[Dim, Dim]:
        """The first item and the size of a part. The larger parts come first."""
        size = self.total // self.count
        larger = self.total - size * self.count
        return part * size + dims.minimum(part, larger), size + dims.is_negative(part - larger)


@dataclass(frozen=True)
class Product:
    """Rows of `results` become `initial(row, vector)`, or 0, plus the sum over the steps of `depth`
    of `left(row, step) * right(step, vector)`. Both give words, and `depth` counts words."""

    results: Rows
    vectors: int
    depth: Shape
    left: Callable[[Dim, Shape], Expr]
    right: Callable[[Shape, int], Expr]
    micro: MicroKernel = FLOAT32
    initial: Callable[[Dim, int], Expr] | None = None

    def emit_rows(self, kernel: KernelBuilder, rows: Dim, tallest: int) -> None:
        parts = Partition(rows, tallest)
        with kernel.loop(parts.count) as tile:
            first, height = parts.locate(tile)
            first = kernel.bind(first, rows)
            for case in kernel.cases(height, parts.sizes):
                self.emit_tile(kernel, first, case)

    def emit_tile(self, kernel: KernelBuilder, first: Dim, rows: int) -> None:
        lanes, zero = kernel.target.lanes, literal(0, products.sum_type(self.micro.dtype))
        initial = self.initial or (lambda row, vector: zero)
        sums = [
            [kernel.variable(initial(first + row, vector), lanes) for vector in range(self.vectors)]
            for row in range(rows)
        ]
        with kernel.loops(self.depth[:-1]) as outer:

            def left(row: int, position: Dim) -> Expr:
                return self.left(first + row, (*outer, position))

            def right(position: Dim, vector: int) -> Expr:
                return self.right((*outer, position), vector)

            for position in kernel.unrolled(self.depth[-1], self.micro.unroll):
                self.micro.step(kernel, sums, left, right, position)
        for row, totals in enumerate(sums):
            start = self.results.offset + (first + row) * self.results.pitch
            for vector, total in enumerate(totals):
                kernel.write(self.results.buffer, start + vector * lanes + lane(lanes), total)
