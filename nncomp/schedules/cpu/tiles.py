"""The register tile: the one inner loop behind matmul, convolution and attention.

        right: `vectors` loads a step
          +----+----+
left:     | a0 | a1 |     Each step of the depth broadcasts one element for each row and
`rows`    | a2 | a3 |     multiplies it by the vectors. The accumulators stay in registers
scalars   | .. | .. |     for the whole depth.
          +----+----+
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, fma, literal
from nncomp.ir.target import Target

UNROLL = 4
_MOST_ROWS = 8  # each row may need a pointer in a general register
_BUSY_ACCUMULATORS = 8  # two FMA units, each with a latency of four


def tallest_tile(target: Target, vectors: int) -> int:
    """The rows that fit in the registers, beside the vectors and one broadcast element."""
    return min(_MOST_ROWS, (target.vector_registers - vectors - 1) // vectors)


def choose_tile(target: Target, rows: Dim, columns: Dim) -> tuple[int, int]:
    """The rows and vectors of the tile that covers a product in the fewest cycles."""
    height, width = max(dims.typical(rows), 1), max(dims.typical(columns), 1)

    def cycles(vectors: int) -> float:
        tiles = -(-height // tallest_tile(target, vectors))
        mean_rows = height / tiles
        # The vectors stream from the second-level cache, so they cost more than broadcasts.
        loads = mean_rows + 2 * vectors
        step = max(mean_rows * vectors, loads, _BUSY_ACCUMULATORS) + loads / 8 + vectors / 8
        return step * tiles * -(-width // (vectors * target.lanes))

    vectors = min(range(1, 5), key=cycles)
    return tallest_tile(target, vectors), vectors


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
        return sorted({-(-self.total // self.count), self.total // self.count}, reverse=True)

    def locate(self, part: Dim) -> tuple[Dim, Dim]:
        """The first item and the size of a part. The larger parts come first."""
        size = self.total // self.count
        larger = self.total - size * self.count
        return part * size + dims.minimum(part, larger), size + dims.is_negative(part - larger)


def multiply(
    kernel: KernelBuilder,
    rows: int,
    vectors: int,
    depth: Shape,
    left: Callable[[int, Shape], Expr],
    right: Callable[[Shape, int], Expr],
    initial: Callable[[int, int], Expr] = lambda row, vector: literal(0.0),
) -> Sequence[Sequence[Expr]]:
    """For each row and vector, the sum of `left(row, step) * right(step, vector)` over `depth`."""
    lanes = kernel.target.lanes
    sums = [[kernel.variable(initial(r, v), lanes) for v in range(vectors)] for r in range(rows)]
    with kernel.loops(depth[:-1]) as outer:
        for position in kernel.unrolled(depth[-1], UNROLL):
            step = (*outer, position)
            columns = [kernel.let(right(step, vector)) for vector in range(vectors)]
            for row, totals in enumerate(sums):
                element = kernel.let(left(row, step))
                for total, column in zip(totals, columns):
                    kernel.assign(total, fma(element, column, total))
    return sums
