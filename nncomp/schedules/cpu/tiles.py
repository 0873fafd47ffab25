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
from itertools import chain

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.graph import walk
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import SMALL_WEIGHTS, Expr, dot, fma, literal
from nncomp.ir.kernel.statements import Fence
from nncomp.ir.target import Target
from nncomp.ir.types import INT8S, bits
from nncomp.ir.value import Value
from nncomp.schedules import products

UNROLL = 4
MOST_VECTORS = 4
_MOST_ROWS = 8  # each row may need a pointer in a general register
_BUSY_ACCUMULATORS = 8  # two FMA units, each with a latency of four


def packing(dtype: str) -> int:
    """The elements of the depth that one step multiplies, in one 32-bit word."""
    return 32 // bits(dtype)


def saturates(dtype: str, target: Target) -> bool:
    """Whether the target's only product of such elements adds up its pairs in 16 bits."""
    return dtype == "uint8" and target.architecture == "x86_64" and not target.dot_extension(dtype)


def dot_kind(left: Value, right: Value, target: Target) -> str:
    """How the tile multiplies these operands. The functions below take this as `dtype`."""

    def is_small(x: Value) -> bool:
        if isinstance(x, ops.Constant):
            return bool(((x.data >= -64) & (x.data <= 64)).all())
        return isinstance(x, ops.View | ops.Pad)

    small = saturates(left.dtype, target) and all(map(is_small, walk([right])))
    return SMALL_WEIGHTS if small else left.dtype


def operands_for(left: Value, right: Value, target: Target) -> tuple[Value, Value]:
    """Bytes that could saturate are stored in 16 bits once, rather than split for every panel."""
    left, right = products.operands_for(left, right, target)
    widen = saturates(dot_kind(left, right, target), target)
    return ops.Cast(left, "int16") if widen else left, right


def as_words(elements: Expr, dtype: str) -> Expr:
    return elements if dtype == "float32" else elements.cast(dtype).bitcast("int32")


def multiply_add(dtype: str, left: Expr, right: Expr, total: Expr) -> Expr:
    return fma(left, right, total) if dtype == "float32" else dot(dtype, left, right, total)


def tallest_tile(target: Target, vectors: int, dtype: str = "float32") -> int:
    """The rows that fit in the registers, beside the vectors and one broadcast element."""
    spare = vectors + 1
    if dtype in INT8S and not target.dot_extension(dtype):
        spare = 2 * spare + 2  # each is split into its even and odd bytes
    elif dtype == SMALL_WEIGHTS:
        spare += 2  # a product on its way to the sum, and the ones that add up its pairs
    elif dtype == "int16":
        spare += 1
    return max(1, min(_MOST_ROWS, (target.vector_registers - spare) // vectors))


def choose_vectors(target: Target, rows: Dim, columns: Dim, dtype: str = "float32") -> int:
    """The width of the tile that covers a product in the fewest cycles."""
    height, width = max(dims.typical(rows), 1), max(dims.typical(columns), 1)

    def cycles(vectors: int) -> float:
        tiles = dims.ceildiv(height, tallest_tile(target, vectors, dtype))
        mean_rows = height / tiles
        # The vectors stream from the second-level cache, so they cost more than broadcasts.
        loads = mean_rows + 2 * vectors
        step = max(mean_rows * vectors, loads, _BUSY_ACCUMULATORS) + loads / 8 + vectors / 8
        return step * tiles * dims.ceildiv(width, vectors * target.lanes)

    return min(range(1, MOST_VECTORS + 1), key=cycles)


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


def multiply(
    kernel: KernelBuilder,
    rows: int,
    vectors: int,
    depth: Shape,
    left: Callable[[int, Shape], Expr],
    right: Callable[[Shape, int], Expr],
    dtype: str = "float32",
    initial: Callable[[int, int], Expr] | None = None,
) -> Sequence[Sequence[Expr]]:
    """For each row and vector, the sum of `left(row, step) * right(step, vector)` over `depth`.

    For a narrow `dtype`, both give words, and `depth` counts words.
    """
    lanes, zero = kernel.target.lanes, literal(0, products.sum_type(dtype))
    sums = [
        [kernel.variable(initial(r, v) if initial else zero, lanes) for v in range(vectors)]
        for r in range(rows)
    ]
    # Loads that start early overlap their misses, but integers leave them no room in 16 registers.
    crowded = dtype != "float32" and kernel.target.vector_registers <= 16
    fenced = 1 if crowded else rows  # rows between fences
    with kernel.loops(depth[:-1]) as outer:
        for position in kernel.unrolled(depth[-1], UNROLL):
            step = (*outer, position)
            columns = [kernel.let(right(step, vector)) for vector in range(vectors)]
            for row, totals in enumerate(sums):
                element = kernel.let(left(row, step))
                for total, column in zip(totals, columns):
                    kernel.assign(total, multiply_add(dtype, element, column, total))
                if (row + 1) % fenced == 0:
                    first = row + 1 - fenced
                    kernel.append(Fence(tuple(chain(*sums[first : row + 1])), first * vectors))
    return sums
