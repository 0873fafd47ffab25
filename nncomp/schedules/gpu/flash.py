"""One block of FlashAttention: it takes a tile of queries through the keys, a tile in each step."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, below, both, index, literal, masked, uniform
from nncomp.ir.kernel.statements import Synchronize
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.value import Value
from nncomp.schedules.gpu.accumulators import Accumulator, WarpGroupAccumulator, accumulator_for
from nncomp.schedules.gpu.masks import Spans, spans_of_tile
from nncomp.schedules.gpu.rows import across_threads
from nncomp.schedules.gpu.softmax import OnlineSoftmax
from nncomp.schedules.gpu.tiles import PANEL, THREADS, Tile

if TYPE_CHECKING:
    from nncomp.schedules.gpu.attention import BlockAttention


def padded_heads(kind: type[Accumulator], depth: int, width: int) -> tuple[int, int]:
    """The columns of the tiles of keys and of values."""
    units = (PANEL, PANEL) if kind.swizzled else (16, 32)
    return depth + -depth % units[0], width + -width % units[1]


class Block:
    """As in FlashAttention 2: scores, softmax and the product with the values follow each other."""

    def __init__(
        self, node: BlockAttention, kernel: KernelBuilder, corner: Shape, thread: Dim
    ) -> None:
        """`corner` has the head and the first query."""
        self.node, self.kernel, self.corner, self.thread = node, kernel, corner, thread
        dtype, (rows, keys) = node.arithmetic(), node.tile
        self.kind = accumulator_for(kernel.target, dtype, node.tile)
        heads = dims.static((node.keys.shape[-1], node.values.shape[-1]))
        depth, width = padded_heads(self.kind, *heads)
        self.key_count = node.keys.shape[-2]
        self.steps = dims.ceildiv(self.key_count, keys)
        self.stages = min(node.stages, max(dims.bounds(self.steps)[1], 1))
        tile = functools.partial(Tile.allocate, kernel, dtype, swizzled=self.kind.swizzled)
        self.queries = tile(rows, depth)
        self.keys, self.values = (tile(keys, size, self.stages) for size in (depth, width))
        # Only tensor cores take an operand in the registers where a product has left it.
        self.weights = tile(rows, keys) if dtype == "float32" else None
        self.outputs = self.kind(kernel, thread, (rows, width), whole_rows=True)
        self.softmax = OnlineSoftmax(kernel, len(self.outputs.rows))

    def attend(self, split: Dim, splits: Dim) -> list[Expr]:
        """Add one of `splits` shares of the keys to `outputs`. It gives each row's total weight."""
        kernel = self.kernel
        self._fetch(self.queries, self.node.queries, self.corner[-1])
        self.spans = spans = self._find_spans()
        first = spans.first_shown // self.keys.rows
        end = dims.ceildiv(spans.end_shown, self.keys.rows)
        share = kernel.bind(dims.ceildiv(dims.maximum(end - first, 0), splits), self.steps + 1)
        self.first = first + split * share
        count = dims.minimum(share, end - self.first)
        with kernel.when(below(0, count)):
            self.first = kernel.bind(self.first, self.steps)
            self.count = kernel.bind(count - 1, self.steps) + 1
            self._take_steps()
        kernel.commit_copies()
        kernel.await_copies(0)  # with no keys, the queries are still on their way
        totals = map(kernel.let, self.softmax.totals)
        return [across_threads(kernel, Expr.__add__, x, self.outputs.sharing) for x in totals]

    def _find_spans(self) -> Spans:
        node, keys = self.node, self.key_count
        if node.spans:
            rows = self.queries.rows
            return spans_of_tile(self.kernel, node.spans[0], self.corner, rows, keys, self.thread)
        is_plain = ops.scalar(node.bias) == 0 and ops.scalar(node.visible) is True
        return Spans(0, keys, 0, keys if is_plain else 0)

    def _take_steps(self) -> None:
        kernel, outputs = self.kernel, self.outputs
        self._fetch_keys(0)
        self._fetch_values(0)
        kernel.commit_copies()
        with kernel.loop(self.count) as step:
            kernel.await_copies(0)
            outputs.barrier()  # this step's tiles have arrived, and the last one's are free
            scores = self._scores()
            with scores.adding(self.queries, self.keys.stage(step % self.stages), first=True):
                self._fetch_keys(step + 1)
                self._fetch_values(step + 1)
                kernel.commit_copies()
            outputs.scale(self._weigh(scores, step))
            with outputs.adding(self._as_left(scores), self.values.stage(step % self.stages)):
                pass

    def _scores(self) -> Accumulator:
        return self.kind(self.kernel, self.thread, self.node.tile, transposed=True, whole_rows=True)

    def _as_left(self, weights: Accumulator) -> Tile | Expr:
        if not self.weights:
            return self.kernel.let(weights.fragments(self.node.arithmetic()))
        for row, elements in zip(weights.rows, weights.by_row()):
            self.weights.write(row, weights.columns, elements)
        self.kernel.barrier()
        return self.weights

    def _fetch_keys(self, step: Dim) -> None:
        self._fetch_step(self.keys, self.node.keys, step)

    def _fetch_values(self, step: Dim) -> None:
        self._fetch_step(self.values, self.node.values, step)

    def _fetch_step(self, tiles: Tile, x: Value, step: Dim) -> None:
        if not dims.at_most(self.steps, step):
            with self.kernel.when(below(step, self.count)):
                self._fetch(tiles.stage(step % self.stages), x, self._first_key(step))

    def _first_key(self, step: Dim) -> Dim:
        return self.kernel.bind(self.first + step, self.steps) * self.keys.rows

    def _fetch(self, tile: Tile, x: Value, first: Dim) -> None:
        def locate(row: Dim, column: Dim) -> tuple[Shape, Mask]:
            inside = both(below(first + row, x.shape[-2]), below(column, x.shape[-1]))
            return (*broadcast_index(x.shape[:-2], self.corner[:-1]), first + row, column), inside

        tile.fetch(self.thread, x, locate)

    def _weigh(self, scores: Accumulator, step: Dim) -> list[Expr]:
        """Only a tile with keys that are not plain is scaled and masked beforehand."""
        kernel, spans, first_key = self.kernel, self.spans, self._first_key(step)
        if spans.end_plain == 0 or self.node.scale <= 0 or self.weights:
            self._mask(scores, first_key)
            return self.softmax.weigh(scores, None)
        scale = kernel.variable(literal(self.node.scale))
        last_key = first_key + self.keys.rows - 1
        is_plain = both(below(spans.first_plain, first_key + 1), below(last_key, spans.end_plain))
        if is_plain is not None:
            with kernel.when(~is_plain):
                self._mask(scores, first_key)
                kernel.assign(scale, literal(1.0))
        return self.softmax.weigh(scores, scale)

    def _mask(self, scores: Accumulator, first_key: Dim) -> None:
        (*head, top), node, key = self.corner, self.node, first_key + scores.columns
        exists, rows = below(key, self.key_count, 2), []
        for row, products in zip(scores.rows, scores.by_row()):
            real = both(exists, below(top + row, node.queries.shape[-2]))
            score = node.masked_score(self.kernel, products, (*head, top + row, key), real)
            rows.append(masked(exists, score, -math.inf))
        scores.replace(rows)


class OverlappedBlock(Block):
    """As in FlashAttention 3: `wgmma` multiplies one step's weights by their values during the next
    step's softmax. So a step reads its own keys, and the values of the step before."""

    def _take_steps(self) -> None:
        kernel, outputs, scores = self.kernel, self.outputs, self._scores()
        assert isinstance(scores, WarpGroupAccumulator) and isinstance(outputs, type(scores))
        self._begin()
        scores.start(self.queries, self.keys.stage(0), first=True)
        self._await_scores(scores, 0)
        corrections = list(map(kernel.variable, self._weigh(scores, 0)))

        def next_weights() -> Expr:
            # This is at the top of the loop, or the assembler would wait before the exponentials.
            outputs.finish()
            outputs.scale(corrections)
            weights = kernel.let(scores.fragments(self.node.arithmetic()))
            self._await_tiles()
            return weights

        with kernel.loop(self.count - 1) as last:
            weights = next_weights()
            scores.start(self.queries, self.keys.stage((last + 1) % self.stages), first=True)
            outputs.start(weights, self.values.stage(last % self.stages))
            self._await_scores(scores, last + 1)
            for variable, correction in zip(corrections, self._weigh(scores, last + 1)):
                kernel.assign(variable, correction)
        last = self.count - 1
        with outputs.adding(next_weights(), self.values.stage(last % self.stages)):
            self._end()

    def _begin(self) -> None:
        for step in range(self.stages - 1):
            self._fetch_for(step)
        self._await_tiles()

    def _await_tiles(self) -> None:
        self.kernel.await_copies(self.stages - 2)
        self.outputs.barrier()

    def _await_scores(self, scores: Accumulator, step: Dim) -> None:
        self._fetch_for(step + self.stages - 1)
        scores.finish(pending=int(step != 0))

    def _end(self) -> None:
        pass

    def _fetch_for(self, step: Dim) -> None:
        self._fetch_keys(step)
        if step != 0:
            self._fetch_values(step - 1)
        self.kernel.commit_copies()


class StaggeredBlock(OverlappedBlock):
    """FlashAttention 3's ping-pong: half of the warps are one barrier behind the others. One half
    has the tensor cores while the other does its softmax. It needs three stages."""

    def _begin(self) -> None:
        self._fetch_for(0)
        self._fetch_for(1)
        super()._await_tiles()
        with self.kernel.when(~self._is_ahead()):
            self._meet()

    def _await_tiles(self) -> None:
        self._meet()

    def _await_scores(self, scores: Accumulator, step: Dim) -> None:
        """The other half may be the first to take the next step, so its tiles must be there. It
        reads the values of two steps ago until it passes this barrier."""
        kernel = self.kernel
        self._fetch_keys(step + 2)
        kernel.commit_copies()
        kernel.await_copies(1)
        kernel.append(Synchronize("publish"))
        scores.finish(pending=int(step != 0))
        self._meet()
        self._fetch_values(step + 1)
        kernel.commit_copies()

    def _end(self) -> None:
        with self.kernel.when(self._is_ahead()):
            self._meet()

    def _is_ahead(self) -> Expr:
        groups = self.kernel.phases[-1].threads // THREADS
        return uniform(index(self.thread // THREADS).cast("int32")) < groups // 2

    def _meet(self) -> None:
        self.kernel.append(Synchronize("meet"))
