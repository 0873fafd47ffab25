"""Attention in tiles, with an online softmax. A block takes some queries through all the keys.

Scores pass through shared memory between the two products, where four threads share each row.
"""

import math
from collections.abc import Sequence

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import maths
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    Buffer,
    Expr,
    Mask,
    Variable,
    apply,
    below,
    both,
    literal,
    masked,
    select,
)
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules import attention
from nncomp.schedules.choices import Choices
from nncomp.schedules.gpu.rows import across_threads
from nncomp.schedules.gpu.tiles import SMALLEST, THREADS, Product, Tile

_QUERIES, _KEYS = 32, 64
_SHARING = THREADS // _QUERIES
_LARGEST_HEAD = 128  # so that the tiles fit in the 99 kB of shared memory of every supported card


class BlockAttention(attention.ScheduledAttention):
    def contiguous_axes(self) -> Sequence[int | None]:
        return [x.rank - 1 for x in self.operands[:3]] + [None, None]

    def emit(self, kernel: KernelBuilder) -> None:
        *batch, queries, _ = self.shape
        with kernel.blocks((*batch, dims.ceildiv(queries, _QUERIES)), THREADS) as (index, thread):
            _Block(self, kernel, index[:-1], index[-1] * _QUERIES, thread).emit()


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
        self.first_query, self.dtype = first_query, node.arithmetic()
        self.row, self.part = thread // _SHARING, thread % _SHARING
        depth, width = dims.static((node.keys.shape[-1], node.shape[-1]))
        depth, width = -(-depth // 16) * 16, -(-width // SMALLEST) * SMALLEST
        self.factors: Buffer = kernel.allocate_shared(_QUERIES, "float32")  # one for each row
        self.queries = Tile.allocate(kernel, self.dtype, _QUERIES, depth)
        self.keys = Tile.allocate(kernel, self.dtype, _KEYS, depth)
        self.values = Tile.allocate(kernel, self.dtype, _KEYS, width)
        self.scores = self.weights = Tile.allocate(kernel, "float32", _QUERIES, _KEYS)
        if self.dtype != "float32":
            self.weights = Tile.allocate(kernel, self.dtype, _QUERIES, _KEYS)

    def emit(self) -> None:
        kernel, node = self.kernel, self.node
        outputs = Product(kernel, self.thread, self.dtype, _QUERIES, self.values.columns)
        peak, total = kernel.variable(literal(attention.LOWEST)), kernel.variable(literal(0.0))
        self._fetch(self.queries, node.queries, self.first_query)
        with kernel.loop(dims.ceildiv(node.keys.shape[-2], _KEYS)) as step:
            self._fetch(self.keys, node.keys, step * _KEYS)
            self._fetch(self.values, node.values, step * _KEYS)
            kernel.await_copies(1)  # the values arrive while the scores are computed
            kernel.barrier()
            scores = Product(kernel, self.thread, self.dtype, _QUERIES, _KEYS, transposed=True)
            scores.accumulate(self.queries, self.keys)
            scores.write(self.scores)
            kernel.barrier()
            self._weigh(step * _KEYS, peak, total)
            kernel.await_copies(0)
            kernel.barrier()
            for fragment in outputs.fragments:
                kernel.assign(
                    fragment.sums, fragment.sums * kernel.read(self.factors, fragment.row)
                )
            outputs.accumulate(self.weights, self.values)
            kernel.barrier()
        self._finish(outputs, total)

    def _fetch(self, tile: Tile, x: Value, first: Dim) -> None:
        def locate(row: Dim, column: Dim) -> tuple[Shape, Mask]:
            inside = both(below(first + row, x.shape[-2]), below(column, x.shape[-1]))
            return (*broadcast_index(x.shape[:-2], self.head), first + row, column), inside

        tile.fetch(self.kernel, self.thread, x, locate)
        self.kernel.commit_copies()

    def _weigh(self, first_key: Dim, peak: Variable, total: Variable) -> None:
        """Turn the scores into weights, and leave in `factors` what brings earlier sums to them."""
        kernel, node = self.kernel, self.node
        query, highest = self.first_query + self.row, kernel.variable(peak)
        with kernel.loop(_KEYS // _SHARING) as turn:
            key = turn * _SHARING + self.part
            place, exists = (
                self.scores.offset(self.row, key),
                below(first_key + key, node.keys.shape[-2]),
            )
            real = both(exists, below(query, node.shape[-2]))
            product = kernel.read(self.scores.buffer, place)
            score = node.masked_score(kernel, product, (*self.head, query, first_key + key), real)
            kernel.write(
                self.scores.buffer, place, score := kernel.let(masked(exists, score, -math.inf))
            )
            kernel.assign(
                highest, select(score > highest, score, highest)
            )  # a NaN shows in the total
        new_peak = across_threads(kernel, "max", kernel.let(highest), _SHARING)
        correction = kernel.let(_exp(peak - new_peak))
        kernel.assign(peak, new_peak)
        kernel.assign(total, total * correction)
        with kernel.when(below(self.part, 1)):
            kernel.write(self.factors, self.row, correction)
        with kernel.loop(_KEYS // _SHARING) as turn:
            key = turn * _SHARING + self.part
            weight = kernel.let(
                _exp(kernel.read(self.scores.buffer, self.scores.offset(self.row, key)) - peak)
            )
            kernel.write(self.weights.buffer, self.weights.offset(self.row, key), weight)
            kernel.assign(total, total + weight)

    def _finish(self, outputs: Product, total: Expr) -> None:
        kernel, (*_, queries, columns) = self.kernel, self.node.shape
        total = across_threads(kernel, "sum", kernel.let(total), _SHARING)
        kernel.await_copies(0)  # with no keys, the queries are still on their way
        kernel.barrier()
        kernel.release_shared()
        totals = kernel.allocate_shared(_QUERIES, "float32")
        outputs.write(staged := Tile.allocate(kernel, "float32", _QUERIES, self.values.columns))
        with kernel.when(below(self.part, 1)):
            kernel.write(totals, self.row, total)
        kernel.barrier()
        for row, column in staged.vectors(kernel, self.thread):
            with kernel.when(below(self.first_query + row, queries)):
                weighted = kernel.read(staged.buffer, staged.offset(row, column))
                element = self.node.normalized(
                    kernel, weighted, kernel.let(kernel.read(totals, row))
                )
                index = (*self.head, self.first_query + row, column)
                kernel.store(index, element, below(column, columns))


def _exp(x: Expr) -> Expr:
    return apply("libm.exp2", x * maths.LOG2_E)


def block_attention(node: ops.Attention, target: Target, choices: Choices) -> Value | None:
    return attention.scheduled(BlockAttention, node, target, _LARGEST_HEAD)
