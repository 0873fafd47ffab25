"""The micro-kernels: one for each format of operands that a CPU multiplies in vectors.

        right: `vectors` loads a step
          +----+----+
left:     | a0 | a1 |     Each step of the depth broadcasts one word for each row and
`rows`    | a2 | a3 |     multiplies it by the vectors. The accumulators stay in registers
words     | .. | .. |     for the whole depth.
          +----+----+
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.graph import walk
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Variable, dot, fma
from nncomp.ir.kernel.statements import Fence
from nncomp.ir.target import Target
from nncomp.ir.types import INT8S
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices

MOST_VECTORS = 4
_MOST_ROWS = 8  # each row may need a pointer in a general register
_BUSY_ACCUMULATORS = 8  # two FMA units, each with a latency of four

Sums = Sequence[Sequence[Variable]]  # by row and vector


@dataclass(frozen=True)
class MicroKernel:
    """How the register tile multiplies one format of operands."""

    name: str  # in the text of a scheduled graph
    dtype: str  # of the left operand
    instruction: str | None = None  # a kind of `dot`, or None for an FMA
    temporaries: int = 0  # registers that a product passes through on its way to the sum
    unroll: int = 4  # steps in one pass of the loop, over which a tile spreads its prefetches

    def as_words(self, elements: Expr) -> Expr:
        """Narrower weights are widened here, as they are loaded."""
        if not self.instruction:
            return elements
        return (elements if self.dtype in INT8S else elements.cast(self.dtype)).bitcast("int32")

    def multiply_add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        operands = left, right, total
        return dot(self.instruction, *operands) if self.instruction else fma(*operands)

    def step(
        self,
        kernel: KernelBuilder,
        sums: Sums,
        left: Callable[[int, Dim], Expr],
        right: Callable[[Dim, int], Expr],
        position: Dim,
    ) -> None:
        """Add `left(row, position) * right(position, vector)` to each sum."""
        # Early loads overlap their misses, but integers leave them no room in 16 registers.
        crowded = self.instruction and kernel.target.vector_registers <= 16
        fenced = 1 if crowded else len(sums)  # rows between fences
        columns = [kernel.let(right(position, vector)) for vector in range(len(sums[0]))]
        for row, totals in enumerate(sums):
            element = kernel.let(left(row, position))
            for total, column in zip(totals, columns):
                kernel.assign(total, self.multiply_add(element, column, total))
            if (row + 1) % fenced == 0:
                first = row + 1 - fenced
                kernel.append(Fence(tuple(chain(*sums[first : row + 1])), first * len(totals)))

    def tallest(self, target: Target, vectors: int) -> int:
        """The rows that fit in the registers, beside the vectors and one broadcast word."""
        spare = vectors + 1 + self.temporaries
        if self.instruction in INT8S and not target.dot_extension(self.dtype):
            spare = 2 * spare + 2  # each is split into its even and odd bytes
        return max(1, min(_MOST_ROWS, (target.vector_registers - spare) // vectors))

    def choose_vectors(self, target: Target, rows: Dim, columns: Dim) -> int:
        """The width of the tile that covers a product in the fewest cycles."""
        height, width = max(dims.typical(rows), 1), max(dims.typical(columns), 1)

        def cycles(vectors: int) -> float:
            tiles = dims.ceildiv(height, self.tallest(target, vectors))
            mean_rows = height / tiles
            # The vectors stream from the second-level cache, so they cost more than broadcasts.
            loads = mean_rows + 2 * vectors
            step = max(mean_rows * vectors, loads, _BUSY_ACCUMULATORS) + loads / 8 + vectors / 8
            return step * tiles * dims.ceildiv(width, vectors * target.lanes)

        return min(range(1, MOST_VECTORS + 1), key=cycles)

    def tile(self, target: Target, rows: Dim, columns: Dim, choices: Choices) -> tuple[int, int]:
        """The rows and vectors of the register tile for a product."""
        vectors = choices.vectors or self.choose_vectors(target, rows, columns)
        tallest = self.tallest(target, vectors)
        return min(tallest, choices.rows or tallest), vectors


FLOAT32 = MicroKernel("float32", "float32")
# With weights from -64 to 64, two products add up in 16 bits without saturating.
SMALL_WEIGHTS = MicroKernel("uint8.small", "uint8", "pmaddubsw", temporaries=2)
MICRO_KERNELS = {
    micro.name: micro
    for micro in (
        FLOAT32,
        MicroKernel("bfloat16", "bfloat16", "bfloat16"),
        MicroKernel("int16", "int16", "int16", temporaries=1),
        MicroKernel("int8", "int8", "int8"),
        MicroKernel("uint8", "uint8", "uint8"),
        SMALL_WEIGHTS,
    )
}


def saturates(dtype: str, target: Target) -> bool:
    """Whether the target's only product of such elements adds up its pairs in 16 bits."""
    return dtype == "uint8" and target.architecture == "x86_64" and not target.dot_extension(dtype)


def micro_kernel_for(left: Value, right: Value, target: Target) -> MicroKernel:
    def is_small(x: Value) -> bool:
        if isinstance(x, ops.Constant):
            return bool(((x.data >= -64) & (x.data <= 64)).all())
        return isinstance(x, ops.View | ops.Pad)

    small = saturates(left.dtype, target) and all(map(is_small, walk([right])))
    return SMALL_WEIGHTS if small else MICRO_KERNELS[left.dtype]


def operands_for(left: Value, right: Value, target: Target) -> tuple[Value, Value]:
    """Bytes that could saturate are stored in 16 bits once, rather than split for every panel."""
    left, right = products.operands_for(left, right, target)
    if saturates(left.dtype, target) and micro_kernel_for(left, right, target) != SMALL_WEIGHTS:
        left = ops.Cast(left, "int16")
    return left, right
