"""Attention in tiles, with an online softmax. A block takes some queries through all the keys.

Scores stay in the registers of their product. Weights reach the second through shared memory.
"""

import functools
import math
from collections.abc import Sequence

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import maths
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    Expr,
    Mask,
    across_lanes,
    below,
    both,
    index,
    literal,
    masked,
    maximum,
    select,
)
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules import attention
from nncomp.schedules.choices import Choices
from nncomp.schedules.gpu.accumulators import Accumulator, accumulator_for
from nncomp.schedules.gpu.rows import across_block, across_threads
from nncomp.schedules.gpu.tiles import PANEL, THREADS, Tile, per_copy

_LARGEST_HEAD = 128  # so that the tiles fit in the 99 kB of shared memory of every supported card
_FEW_STEPS = 4  # are not worth a search for hidden ones


class BlockAttention(attention.ScheduledAttention):
    @property
    def side(self) -> int:
        """The queries, and the keys, in one tile."""
        return 8 * per_copy(self.arithmetic())

    def contiguous_axes(self) -> Sequence[int | None]:
        return [x.rank - 1 for x in self.operands[:3]] + [None, None]

    def emit(self, kernel: KernelBuilder) -> None:
        *batch, queries, _ = self.shape
        tiles = dims.ceildiv(queries, self.side)
        with kernel.blocks((*batch, tiles), THREADS) as ((*head, tile), thread):
            last_first = kernel.bind(tiles - 1 - tile, tiles)  # under a causal mask it is slowest
            _Block(self, kernel, tuple(head), last_first * self.side, thread).emit()


class _Block:
    def __init__(
        self,
        node: BlockAttention,
        kernel: KernelBuilder,
        head: Shape,
        first_query: Dim,
        thread: Dim,
    ) -> None:
        self.node, self.kernel, self.head, self.thread = node, kernel, head, thread
        self.first_query, dtype, side = first_query, node.arithmetic(), node.side
        depth, width = dims.static((node.keys.shape[-1], node.shape[-1]))
        self.kind = accumulator_for(kernel.target, dtype, [side])
        units = (PANEL, PANEL) if self.kind.swizzled else (16, 32)
        depth, width = depth + -depth % units[0], width + -width % units[1]
        tile = functools.partial(Tile.allocate, kernel, dtype, side, swizzled=self.kind.swizzled)
        self.queries, self.weights = tile(depth), tile(side)
        self.keys, self.values = tile(depth, stages=2), tile(width, stages=2)
        self.steps = dims.ceildiv(node.keys.shape[-2], side)
        self.outputs = self.kind(kernel, thread, (side, width), whole_rows=True)
        self.peaks = [kernel.variable(literal(attention.LOWEST)) for _ in self.outputs.rows]
        self.totals = [kernel.variable(literal(0.0)) for _ in self.outputs.rows]

    def emit(self) -> None:
        self._fetch(self.queries, self.node.queries, self.first_query)
        if self.node.is_masked and dims.typical(self.steps) > _FEW_STEPS:
            self._attend_to_shown()
        else:
            self._attend(0, self.steps)
        self._finish()

    def _attend_to_shown(self) -> None:
        """Leave out the hidden keys at the end. But a query that has seen no key weighs them all
        alike, so then they get a second pass."""
        kernel, steps = self.kernel, self.steps
        shown = kernel.bind(self._shown_steps(), steps + 1)
        count = kernel.variable(index(shown))
        with kernel.loop(2) as second:
            self._attend(second * shown, kernel.bind(count, steps + 1))
            with kernel.when(below(second, 1)):
                blind = (
                    masked(self._is_query(row), (peak < attention.HIDDEN / 2).cast("float32"), 0.0)
                    for row, peak in zip(self.outputs.rows, self.peaks)
                )
                own = functools.reduce(maximum, blind)
                again = across_block(kernel, maximum, own, self.thread) > 0.0
                kernel.assign(count, select(again, index(steps - shown), 0))

    def _shown_steps(self) -> Expr:
        """Up to the last in which the mask shows anything. Threads search back from the end."""
        kernel, side = self.kernel, self.node.side
        scores = self.kind(kernel, self.thread, (side, side), transposed=True, whole_rows=True)
        found = kernel.variable(literal(0.0))
        with kernel.loop(self.steps) as back, kernel.when(found.equals(0.0)):
            step = kernel.bind(self.steps - 1 - back, self.steps)
            rows = (self._masked(literal(0.0), row, step, scores.columns) for row in scores.rows)
            highest = across_lanes("max", functools.reduce(maximum, rows))
            count = index(step + 1).cast("float32")
            kernel.assign(found, select(highest <= attention.HIDDEN, 0.0, count))
        return across_block(kernel, maximum, found, self.thread).cast("int64")

    def _attend(self, first: Dim, count: Dim) -> None:
        kernel, side, outputs = self.kernel, self.node.side, self.outputs
        with kernel.when(below(0, count)):
            self._fetch_step(kernel.bind(first, self.steps))
        kernel.commit_copies()
        with kernel.loop(count) as turn:
            step = kernel.bind(first + turn, self.steps)
            kernel.await_copies(0)
            outputs.barrier()  # this step's tiles have arrived, and the last one's are free
            scores = self.kind(kernel, self.thread, (side, side), transposed=True, whole_rows=True)
            with (
                scores.adding(self.queries, self.keys.stage(step % 2)),
                kernel.when(below(turn + 1, count)),
            ):
                self._fetch_step(kernel.bind(step + 1, self.steps))
                kernel.commit_copies()
            outputs.scale([self._weigh(scores, n, step) for n in range(len(outputs.rows))])
            outputs.barrier()
            with outputs.adding(self.weights, self.values.stage(step % 2)):
                pass

    def _fetch_step(self, step: Dim) -> None:
        self._fetch(self.keys.stage(step % 2), self.node.keys, step * self.node.side)
        self._fetch(self.values.stage(step % 2), self.node.values, step * self.node.side)

    def _fetch(self, tile: Tile, x: Value, first: Dim) -> None:
        def locate(row: Dim, column: Dim) -> tuple[Shape, Mask]:
            inside = both(below(first + row, x.shape[-2]), below(column, x.shape[-1]))
            return (*broadcast_index(x.shape[:-2], self.head), first + row, column), inside

        tile.fetch(self.thread, x, locate)

    def _is_query(self, row: Dim) -> Mask:
        return below(self.first_query + row, self.node.shape[-2])

    def _masked(self, products: Expr, row: Dim, step: Dim, columns: Dim) -> Expr:
        node, query, key = self.node, self.first_query + row, step * self.node.side + columns
        exists = below(key, node.keys.shape[-2], 2)
        real = both(exists, self._is_query(row))
        score = node.masked_score(self.kernel, products, (*self.head, query, key), real)
        return self.kernel.let(masked(exists, score, -math.inf))

    def _weigh(self, scores: Accumulator, number: int, step: Dim) -> Expr:
        """Turn one row's scores into weights. It gives what brings earlier sums to their scale."""
        kernel, peak, total = self.kernel, self.peaks[number], self.totals[number]
        score = self._masked(scores.row(number), scores.rows[number], step, scores.columns)
        highest = maximum(peak, across_lanes("max", score))
        highest = across_threads(kernel, maximum, kernel.let(highest), scores.sharing)
        correction, weights = (
            kernel.let(maths.exp_of_nonpositive(x - highest)) for x in (peak, score)
        )
        self.weights.write(scores.rows[number], scores.columns, weights)
        kernel.assign(peak, highest)
        kernel.assign(total, total * correction + across_lanes("sum", weights))
        return correction

    def _finish(self) -> None:
        kernel, node, outputs = self.kernel, self.node, self.outputs
        kernel.await_copies(0)  # with no keys, the queries are still on their way
        staged = Tile.for_results(kernel, node.side, self.values.columns)
        for number, (row, total) in enumerate(zip(outputs.rows, self.totals)):
            whole = across_threads(kernel, Expr.__add__, kernel.let(total), outputs.sharing)
            staged.write(row, outputs.columns, node.normalized(kernel, outputs.row(number), whole))
        kernel.barrier()
        staged.drain(self.thread, (*self.head, self.first_query, 0), node.shape)


def block_attention(node: ops.Attention, target: Target, choices: Choices) -> Value | None:
    return attention.scheduled(BlockAttention, node, target, _LARGEST_HEAD)
