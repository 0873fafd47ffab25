"""Balances the rows of a left operand, at run time.

A balanced row is its elements, times the depth's scales and one of its own. A line of facts follows
them: the inverse of that scale, minus the sum of a0*a1, the row's density, and its outliers. Those
are a few elements that would dwarf the rest, as language models have. Zeros take their places.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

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
    maximum,
    select,
)
from nncomp.ir.ops.kinds import broadcast_index, broadcast_shapes
from nncomp.ir.types import TensorType, flatten
from nncomp.ir.value import Value
from nncomp.schedules.cpu.microkernels import PairedKernel, paired_by_name
from nncomp.schedules.cpu.paired.weights import DENSITY, SCALE, TERM, UNIT
from nncomp.schedules.cpu.tiles import LINE, odd_lines

# After SCALE, TERM and DENSITY: the number of outliers, and then each one's position and value.
COUNT, OUTLIERS = 3, 4
_MOST_OUTLIERS = (LINE - OUTLIERS) // 2
_AMPLE_DENSITY = 1 / 10  # below this, a row is searched for them
_OUTLIER_SHARE = 1 / 5  # of the row's squares
_MOST_GROWTH = 2.0**12  # of the rest once they are gone, so that their products cannot overflow
DEEPEST = 1 << 15  # a position fits beside a float's leading bits, and a row on the stack

_CYCLES_PER_VECTOR, _CYCLES_PER_ROW = 6, 60
# A smaller row's squares are inexact. It counts as of this size, and like a row of zeros or one
# whose squares are not finite, has a density of 0.
_LEAST_SIZE, _LARGEST_SIZE = 2.0**-40, 2.0**127
_EXPONENT = 0x7F800000
_CHAINS = 4  # independent sums, which hide the latency of one


@dataclass(frozen=True)
class RowLayout:
    """A tile of balanced rows is [runs, rows, words of a run]."""

    micro: PairedKernel
    rows: int
    depth: int

    @property
    def facts(self) -> int:
        """Their position in a row."""
        return dims.ceildiv(self.depth, LINE) * LINE

    @property
    def shape(self) -> tuple[int, int, int]:
        run = self.micro.run or odd_lines(self.facts + LINE)
        return dims.ceildiv(self.facts + LINE, run), self.rows, run

    def index(self, row: Dim, position: Dim) -> Shape:
        run = self.shape[-1]
        return (position // run, row, position % run) if self.micro.run else (0, row, position)


def cycles_per_row(depth: Sequence[int], lanes: int) -> int:
    *outer, inner = depth
    return _CYCLES_PER_ROW + _CYCLES_PER_VECTOR * math.prod(outer) * dims.ceildiv(inner, lanes)


def balance_row(
    kernel: KernelBuilder,
    layout: RowLayout,
    left: Value,
    depth_scales: Value,
    at: Shape,
    write: Callable[[Dim, Expr], None],
) -> None:
    """Hand `write` each vector and fact of the row at `at` of [batch..., rows, depth...].

    A row past the last one is zeros, and is dense enough for any panel.
    """
    (*outer, row), lanes, depth = at, kernel.target.lanes, layout.depth
    source, axes = broadcast_index(left.shape[: len(outer)], outer), left.shape[len(at) :]
    batch = broadcast_index(depth_scales.shape[:-1], outer)

    def vectors() -> Iterator[tuple[Dim, Expr, Expr, Mask]]:
        with kernel.loops(axes[:-1]) as taps:
            for inner, mask in kernel.vectors(axes[-1], lanes, _CHAINS):
                position = flatten((*taps, inner), axes)
                element = kernel.load(left, (*source, row, *taps, inner), mask)
                yield position, element, kernel.load(depth_scales, (*batch, position), mask), mask

    def finish(*facts: Expr) -> None:
        for number, fact in zip((SCALE, TERM, DENSITY, COUNT), facts):
            write(layout.facts + number, fact)

    with kernel.when(real := below(row, left.shape[len(outer)])):
        size, density = _measure(kernel, vectors(), depth)
        scale, scaled = kernel.let(UNIT / size), kernel.allocate(layout.facts + LINE)
        for position, element, depth_scale, mask in vectors():
            kernel.write(scaled, position, element * (depth_scale * scale), mask)
        density, growth, count = _remove_outliers(kernel, scaled, layout, density, write)
        term = _sum_of_pairs(kernel, scaled, layout, lambda at, x: write(at, x * growth))
        finish(size * (1 / UNIT) / growth, -term * growth * growth, density, count)
    if real is not None:
        with kernel.when(~real):
            for position, _ in kernel.vectors(layout.facts, lanes):
                write(position, kernel.spread(literal(0.0), lanes))
            finish(*map(literal, (0.0, 0.0, 1.0, 0.0)))


def _rounded_down(x: Expr) -> Expr:
    """To a power of two."""
    return (x.bitcast("int32") & _EXPONENT).bitcast("float32")


def _remove_outliers(
    kernel: KernelBuilder,
    row: Buffer,
    layout: RowLayout,
    density: Expr,
    write: Callable[[Dim, Expr], None],
) -> tuple[Expr, Expr, Expr]:
    """The density of what is left, the factor that brings that to UNIT, and the number removed."""
    lanes, depth = kernel.target.lanes, layout.depth
    density, growth, count = map(kernel.variable, (density, literal(1.0), literal(0, "int32")))
    going = kernel.variable((density > 0.0) & (density < _AMPLE_DENSITY))
    found = kernel.allocate(2 * _MOST_OUTLIERS)
    with kernel.loop(_MOST_OUTLIERS + 1, going) as number:
        sums, squares = (kernel.variable(literal(0.0), lanes) for _ in range(2))
        largest = kernel.variable(literal(0, "int32"), lanes)  # its position is in the low bits
        for position, mask in kernel.vectors(depth, lanes):
            x = kernel.let(masked(mask, abs(kernel.read(row, position)), 0))
            key = x.bitcast("int32") & -DEEPEST | masked(mask, index(position).cast("int32"), 0)
            kernel.assign(sums, sums + x)
            kernel.assign(squares, fma(x, x, squares))
            kernel.assign(largest, maximum(largest, key))
        mean, square = (kernel.let(across_lanes("sum", x) * (1 / depth)) for x in (sums, squares))
        size = kernel.let(apply("sqrt", square) * math.sqrt(2))
        ordinary = kernel.let(size > UNIT / _MOST_GROWTH)
        kernel.assign(density, select(ordinary, mean * mean / square, 0.0))
        kernel.assign(growth, select(ordinary, UNIT / _rounded_down(size), 1.0))
        place = kernel.bind((across_lanes("max", largest) & DEEPEST - 1).cast("int64"), depth)
        value = kernel.let(kernel.read(row, place))
        dwarfs = value * value > square * (depth * _OUTLIER_SHARE)
        wanted = ordinary & dwarfs & (density < _AMPLE_DENSITY) & (count < _MOST_OUTLIERS)
        kernel.assign(going, wanted)
        with kernel.when(going):
            kernel.write(found, 2 * number, index(place).cast("int32").bitcast("float32"))
            kernel.write(found, 2 * number + 1, value)
            kernel.write(row, place, literal(0.0))
            kernel.assign(count, count + 1)
    with kernel.loop(kernel.bind(count.cast("int64"), _MOST_OUTLIERS + 1)) as number:
        at = layout.facts + OUTLIERS + 2 * number
        write(at, kernel.read(found, 2 * number))
        write(at + 1, kernel.read(found, 2 * number + 1) * growth)
    return density, kernel.let(growth), count.bitcast("float32")


def whole_number(kernel: KernelBuilder, fact: Expr, extent: int = LINE) -> Dim:
    """A count or a position, which is stored as the bits of an int32."""
    return kernel.bind(fact.bitcast("int32").cast("int64"), extent)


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
    size = select(size < _LARGEST_SIZE, size, _LARGEST_SIZE)
    size = select(size > _LEAST_SIZE, size, _LEAST_SIZE)
    return kernel.let(_rounded_down(size)), density


def _sum_of_pairs(
    kernel: KernelBuilder,
    row: Buffer,
    layout: RowLayout,
    copy: Callable[[Dim, Expr], None],
) -> Expr:
    """Each lane multiplies its element by the next one. Only those that start a pair count, so
    what the others read past the row's end does not matter."""
    lanes, depth, span = kernel.target.lanes, layout.depth, layout.micro.span
    chains = _CHAINS // span * span  # so that each lane of a sum keeps its place in the span
    sums = [kernel.variable(literal(0.0), lanes) for _ in range(chains)]
    paired, whole = depth // span * span, depth // span * span // lanes

    def pair(position: Dim) -> tuple[Expr, Expr]:
        first = kernel.let(kernel.read(row, position))
        copy(position, first)
        return first, kernel.read(row, position + 1)

    for number, vector in enumerate(kernel.unrolled(whole, chains)):
        total = sums[number % chains]
        kernel.assign(total, fma(*pair(vector * lanes + lane(lanes)), total))
    parts = [(number * lanes + lane(lanes), total) for number, total in enumerate(list[Expr](sums))]
    for position in (first + lane(lanes) for first in range(whole * lanes, depth, lanes)):
        a0, a1 = pair(position)
        parts.append((position, select(index(position) < paired, a0 * a1, 0.0)))
    first, *rest = (select(index(position % span).equals(0), x, 0.0) for position, x in parts)
    return across_lanes("sum", sum(rest, first))


class BalancedRows(ops.Scheduled):
    """[batch..., tiles, runs, rows, words]. What lies around a row's facts is not defined."""

    left: Value
    depth_scales: Value
    dot_kind: str
    tile_rows: int

    @property
    def layout(self) -> RowLayout:
        (depth,) = dims.static(self.depth_scales.shape[-1:])
        return RowLayout(paired_by_name(self.dot_kind), self.tile_rows, depth)

    def infer(self) -> TensorType:
        batch = self.depth_scales.shape[:-1]
        tiles = dims.ceildiv(self.left.shape[len(batch)], self.tile_rows)
        batch = broadcast_shapes(self, self.left.shape[: len(batch)], batch)
        return TensorType("float32", (*batch, tiles, *self.layout.shape))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        """With a density of 0, a row needs no term, no outliers and no particular size."""
        (left, scales), layout = operands, self.layout
        *batch, tiles, runs, height, words = dims.static(self.shape)
        x = left.reshape(*left.shape[: scales.ndim], layout.depth).astype(np.float64)
        x = x * scales[..., None, :]
        largest = np.fmax(np.fmin(np.abs(x).max(-1), _LARGEST_SIZE), _LEAST_SIZE)
        inverse = np.ldexp(1 / UNIT, np.frexp(largest)[1])
        rows = np.zeros((*batch, tiles * height, runs * words), np.float32)
        rows[..., : x.shape[-2], : layout.depth] = x / inverse[..., None]
        rows[..., : x.shape[-2], layout.facts + SCALE] = inverse
        return rows.reshape(*batch, tiles, height, runs, words).swapaxes(-2, -3)

    def emit(self, kernel: KernelBuilder) -> None:
        extents, layout, lanes = self.shape[:-3], self.layout, kernel.target.lanes
        cycles = cycles_per_row(dims.static(self.left.shape[len(extents) :]), lanes)
        with (
            kernel.parallel(extents, dims.product(extents) * self.tile_rows * cycles) as (
                *batch,
                tile,
            ),
            kernel.loop(self.tile_rows) as row,
        ):

            def write(position: Dim, vector: Expr) -> None:
                kernel.store((*batch, tile, *layout.index(row, position)), vector)

            with kernel.loop(layout.facts // LINE + 1) as line:  # every core has read these
                kernel.prefetch_result((*batch, tile, *layout.index(row, line * LINE)))
            at = *batch, tile * self.tile_rows + row
            balance_row(kernel, layout, self.left, self.depth_scales, at, write)
