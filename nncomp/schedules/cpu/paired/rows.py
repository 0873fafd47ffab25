"""Balances the rows of a left operand, at run time.

A balanced row is its elements, times the depth's scales and one of its own. A cache line follows,
with the inverse of that scale, minus the sum of a0*a1, and the row's density.
"""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    Buffer,
    Expr,
    Mask,
    across_lanes,
    apply,
    below,
    fma,
    index,
    lane,
    literal,
    masked,
    select,
)
from nncomp.ir.ops.kinds import broadcast_index, broadcast_shapes
from nncomp.ir.types import TensorType, flatten
from nncomp.ir.value import Value
from nncomp.schedules.cpu.paired.weights import DENSITY, SCALE, TERM, UNIT
from nncomp.schedules.cpu.tiles import LINE, odd_lines

CYCLES_PER_VECTOR, CYCLES_PER_ROW = 5, 60
# A smaller row's squares are inexact. It counts as of this size, and like a row of zeros or one
# whose squares are not finite, has a density of 0.
_LEAST_SIZE, _LARGEST_SIZE = 2.0**-40, 2.0**127
_EXPONENT = 0x7F800000
_CHAINS = 2  # independent sums, which hide the latency of one


def trailer(depth: int) -> int:
    """Where the line after a row starts."""
    return dims.ceildiv(depth, LINE) * LINE


def pitch(depth: int) -> int:
    return odd_lines(trailer(depth) + LINE)


def cycles_per_row(depth: Sequence[int], lanes: int) -> int:
    *outer, inner = depth
    return CYCLES_PER_ROW + CYCLES_PER_VECTOR * math.prod(outer) * dims.ceildiv(inner, lanes)


def balance_row(
    kernel: KernelBuilder,
    left: Value,
    depth_scales: Value,
    span: int,
    at: Shape,
    result: tuple[Buffer, Dim],
    copy: Callable[[Dim, Expr], None] = lambda position, vector: None,
) -> None:
    """Write the row at `at` of [batch..., rows, depth...] to `result`, and hand it to `copy`.

    A row past the last one is zeros, and is dense enough for any panel.
    """
    (buffer, start), lanes, rank = result, kernel.target.lanes, len(at)
    source = *broadcast_index(left.shape[: rank - 1], at[:-1]), at[-1]
    batch, axes = broadcast_index(depth_scales.shape[:-1], at[:-1]), left.shape[rank:]
    (depth,) = dims.static(depth_scales.shape[-1:])

    def vectors() -> Iterator[tuple[Dim, Expr, Expr, Mask]]:
        with kernel.loops(axes[:-1]) as outer:
            for inner, mask in kernel.vectors(axes[-1], lanes, _CHAINS):
                position = flatten((*outer, inner), axes)
                element = kernel.load(left, (*source, *outer, inner), mask)
                yield position, element, kernel.load(depth_scales, (*batch, position), mask), mask

    def finish(scale: Expr, term: Expr, density: Expr) -> None:
        number = index(lane(lanes))
        facts = select(number.equals(SCALE), scale, select(number.equals(TERM), term, density))
        kernel.write(buffer, start + trailer(depth) + lane(lanes), facts := kernel.let(facts))
        copy(trailer(depth) + lane(lanes), facts)

    with kernel.when(real := below(at[-1], left.shape[rank - 1])):
        size, density = _measure(kernel, vectors(), depth)
        scale = kernel.let(UNIT / size)
        for position, element, depth_scale, mask in vectors():
            kernel.write(buffer, start + position, element * (depth_scale * scale), mask)
        finish(size * (1 / UNIT), -_sum_of_pairs(kernel, result, depth, span, copy), density)
    if real is not None:
        with kernel.when(~real):
            for position, _ in kernel.vectors(trailer(depth), lanes):
                kernel.write(buffer, start + position, zeros := kernel.spread(literal(0.0), lanes))
                copy(position, zeros)
            finish(literal(0.0), literal(0.0), literal(1.0))


def _measure(
    kernel: KernelBuilder, vectors: Iterator[tuple[Dim, Expr, Expr, Mask]], depth: int
) -> tuple[Expr, Expr]:
    """The power of two that is nearest to a row's root mean square, and the row's density."""
    sums, squares = (
        [kernel.variable(literal(0.0), kernel.target.lanes) for _ in range(_CHAINS)]
        for _ in range(2)
    )
    for number, (_, element, depth_scale, mask) in enumerate(vectors):
        x, chain = kernel.let(masked(mask, element * depth_scale, 0)), number % _CHAINS
        kernel.assign(sums[chain], sums[chain] + abs(x))
        kernel.assign(squares[chain], fma(x, x, squares[chain]))
    mean, square = (
        kernel.let(across_lanes("sum", sum(rest, first)) * (1 / depth))
        for first, *rest in (list[Expr](sums), list[Expr](squares))
    )
    finite = kernel.let(square < math.inf)
    size = kernel.let(select(finite, apply("sqrt", square) * math.sqrt(2), mean))
    ordinary = finite & (size > _LEAST_SIZE)
    density = kernel.let(select(ordinary, mean * mean / square, 0.0))
    size = select(
        size < _LARGEST_SIZE, select(size > _LEAST_SIZE, size, _LEAST_SIZE), _LARGEST_SIZE
    )
    return kernel.let((size.bitcast("int32") & _EXPONENT).bitcast("float32")), density


def _sum_of_pairs(
    kernel: KernelBuilder,
    row: tuple[Buffer, Dim],
    depth: int,
    span: int,
    copy: Callable[[Dim, Expr], None],
) -> Expr:
    """Each lane multiplies its element by the next one. Only those that start a pair count, so
    what the others read past the row's end does not matter."""
    (buffer, start), lanes = row, kernel.target.lanes
    chains = math.lcm(span // math.gcd(span, lanes), _CHAINS)  # a lane keeps its place in the span
    sums = [kernel.variable(literal(0.0), lanes) for _ in range(chains)]
    paired, whole = depth // span * span, depth // span * span // lanes

    def pair(position: Dim) -> tuple[Expr, Expr]:
        first = kernel.let(kernel.read(buffer, start + position))
        copy(position, first)
        return first, kernel.read(buffer, start + position + 1)

    for number, vector in enumerate(kernel.unrolled(whole, chains)):
        total = sums[number % chains]
        kernel.assign(total, fma(*pair(vector * lanes + lane(lanes)), total))
    parts = [(number * lanes + lane(lanes), total) for number, total in enumerate(sums)]
    result = literal(0.0)
    for position, total in parts:
        result += select(index(position % span).equals(0), total, 0.0)
    for first in range(whole * lanes, depth, lanes):
        position = first + lane(lanes)
        a0, a1 = pair(position)
        result += select(
            index(position % span).equals(0) & (index(position) < paired), a0 * a1, 0.0
        )
    return across_lanes("sum", result)


class BalancedRows(ops.Scheduled):
    """[batch..., rows, pitch], filled up to whole tiles. What lies between the parts of a row is
    not defined."""

    left: Value
    depth_scales: Value
    span: int
    tile_rows: int

    def infer(self) -> TensorType:
        *batch, depth = dims.static(self.depth_scales.shape)
        rows = dims.ceildiv(self.left.shape[len(batch)], self.tile_rows) * self.tile_rows
        shape = broadcast_shapes(self, self.left.shape[: len(batch)], tuple(batch))
        return TensorType("float32", (*shape, rows, pitch(depth)))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        """With a density of 0, a row needs neither its term nor any particular size."""
        (left, scales), result = operands, np.zeros(dims.static(self.shape), np.float32)
        rows, depth = left.shape[scales.ndim - 1], scales.shape[-1]
        x = left.reshape(*left.shape[: scales.ndim], depth) * scales[..., None, :].astype(
            np.float64
        )
        largest = np.fmax(np.fmin(np.abs(x).max(-1, keepdims=True), _LARGEST_SIZE), _LEAST_SIZE)
        inverse = np.ldexp(1 / UNIT, np.frexp(largest)[1])
        result[..., :rows, :depth] = x / inverse
        result[..., :rows, trailer(depth) + SCALE] = inverse[..., 0]
        result[..., trailer(depth) + DENSITY] = 0
        return result

    def emit(self, kernel: KernelBuilder) -> None:
        *batch, rows, length = self.shape
        (length,), lanes = dims.static([length]), kernel.target.lanes
        cycles = cycles_per_row(dims.static(self.left.shape[len(batch) + 1 :]), lanes)
        extents = *batch, rows // self.tile_rows
        with kernel.parallel(extents, dims.product(self.shape[:-1]) * cycles) as (*outer, tile):
            local = kernel.allocate(length)
            with kernel.loop(self.tile_rows) as row:
                at = *outer, tile * self.tile_rows + row

                def copy(position: Dim, vector: Expr) -> None:
                    kernel.store((*at, position), vector)

                balance_row(kernel, self.left, self.depth_scales, self.span, at, (local, 0), copy)
