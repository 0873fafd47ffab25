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
    Variable,
    across_lanes,
    below,
    both,
    literal,
    masked,
    maximum,
    pick,
)
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules import attention
from nncomp.schedules.choices import Choices
from nncomp.schedules.gpu.accumulators import Accumulator, accumulator_for
from nncomp.schedules.gpu.rows import across_threads
from nncomp.schedules.gpu.tiles import PANEL, THREADS, Tile, per_copy

_LARGEST_HEAD = 128  # so that the tiles fit in the 99 kB of shared memory of every supported card


class BlockAttention(attention.ScheduledAttention):
    @property
    def side(self) -> int:
        """The queries, and the keys, in one tile."""
        return 8 * per_copy(self.arithmetic())

    def contiguous_axes(self) -> Sequence[int | None]:
        return [x.rank - 1 for x in self.operands[:3]] + [None, None]

    def emit(self, kernel: KernelBuilder) -> None:
        *batch, queries, _ = self.shape
        with kernel.blocks((*batch, dims.ceildiv(queries, self.side)), THREADS) as (index, thread):
            _Block(self, kernel, index[:-1], index[-1] * self.side, thread).emit()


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

    def emit(self) -> None:
        kernel, side = self.kernel, self.node.side
        steps = dims.ceildiv(self.node.keys.shape[-2], side)
        outputs = self.kind(kernel, self.thread, (side, self.values.columns), whole_rows=True)
        peaks = [kernel.variable(literal(attention.LOWEST)) for _ in outputs.rows]
        totals = [kernel.variable(literal(0.0)) for _ in outputs.rows]
        self._fetch(self.queries, self.node.queries, self.first_query)
        self._fetch_step(0)
        with kernel.loop(steps) as step:
            kernel.await_copies(0)
            outputs.barrier()  # this step's tiles have arrived, and the last one's are free
            scores = self.kind(kernel, self.thread, (side, side), transposed=True, whole_rows=True)
            with (
                scores.adding(self.queries, self.keys.stage(step % 2)),
                kernel.when(below(step + 1, steps)),
            ):
                self._fetch_step(kernel.bind(step + 1, steps))
            running = enumerate(zip(peaks, totals))
            outputs.scale([self._weigh(scores, n, step * side, *state) for n, state in running])
            outputs.barrier()
            with outputs.adding(self.weights, self.values.stage(step % 2)):
                pass
        self._finish(outputs, totals)

    def _fetch_step(self, step: Dim) -> None:
        self._fetch(self.keys.stage(step % 2), self.node.keys, step * self.node.side)
        self._fetch(self.values.stage(step % 2), self.node.values, step * self.node.side)
        self.kernel.commit_copies()

    def _fetch(self, tile: Tile, x: Value, first: Dim) -> None:
        def locate(row: Dim, column: Dim) -> tuple[Shape, Mask]:
            inside = both(below(first + row, x.shape[-2]), below(column, x.shape[-1]))
            return (*broadcast_index(x.shape[:-2], self.head), first + row, column), inside

        tile.fetch(self.thread, x, locate)

    def _weigh(
        self, scores: Accumulator, number: int, first_key: Dim, peak: Variable, total: Variable
    ) -> Expr:
        """Turn one row's scores into weights. It gives what brings earlier sums to their scale."""
        kernel, node = self.kernel, self.node
        query, key = self.first_query + scores.rows[number], first_key + scores.columns
        exists = below(key, node.keys.shape[-2], 2)
        real = both(exists, below(query, node.shape[-2]))
        score = node.masked_score(kernel, scores.row(number), (*self.head, query, key), real)
        score = kernel.let(masked(exists, score, -math.inf))
        highest = functools.reduce(
            maximum, [peak, *(pick([(score, n)]) for n in range(score.lanes))]
        )
        highest = across_threads(kernel, maximum, kernel.let(highest), scores.sharing)
        correction, weights = (
            kernel.let(maths.exp_of_nonpositive(x - highest)) for x in (peak, score)
        )
        self.weights.write(scores.rows[number], scores.columns, weights)
        kernel.assign(peak, highest)
        kernel.assign(total, total * correction + across_lanes("sum", weights))
        return correction

    def _finish(self, outputs: Accumulator, totals: Sequence[Expr]) -> None:
        kernel, node = self.kernel, self.node
        kernel.await_copies(0)  # with no keys, the first tiles are still on their way
        staged = Tile.for_results(kernel, node.side, self.values.columns)
        for number, (row, total) in enumerate(zip(outputs.rows, totals)):
            total = across_threads(kernel, Expr.__add__, kernel.let(total), outputs.sharing)
            staged.write(row, outputs.columns, node.normalized(kernel, outputs.row(number), total))
        kernel.barrier()
        staged.drain(self.thread, (*self.head, self.first_query, 0), node.shape)


def block_attention(node: ops.Attention, target: Target, choices: Choices) -> Value | None:
    return attention.scheduled(BlockAttention, node, target, _LARGEST_HEAD)
