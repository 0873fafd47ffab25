"""Attention in tiles, with an online softmax: its memory does not grow with the sequence.

The scores are computed transposed, keys down and queries across the lanes. Keys and values are
then read in place, and the softmax needs no operation across lanes.

    scores[key, query]  = keys[key, :] . queries^T[:, query]
    output[query, :]    = output[query, :] * correction[query] + weights[:, query] . values
"""

from collections.abc import Iterator, Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import maths
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, below, lane, literal, masked, select
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules.cpu.tiles import Partition, choose_tile, multiply, tallest_tile

_KEYS_PER_BLOCK = 96
_QUERIES_PER_TASK = 64
_LARGEST_HEAD = 1024  # a task keeps its queries and outputs on the stack
_LOWEST = float(np.finfo(np.float32).min)


class TiledAttention(ops.Scheduled, ops.Attention):
    def contiguous_axes(self) -> Sequence[int | None]:
        masks = [mask.rank - 2 if mask.rank > 1 else None for mask in (self.bias, self.visible)]
        return [x.rank - 1 for x in self.operands[:3]] + masks

    def flops(self) -> Dim:
        pairs = dims.product(self.shape[:-1]) * self.keys.shape[-2]
        return 2 * pairs * (self.keys.shape[-1] + self.shape[-1])

    def emit(self, kernel: KernelBuilder) -> None:
        *batch, queries, _ = self.shape
        lanes = kernel.target.lanes
        width = choose_tile(kernel.target, self.keys.shape[-2], queries)[1] * lanes
        groups = Partition(dims.ceildiv(queries, width), max(_QUERIES_PER_TASK // width, 1))
        with kernel.parallel((*batch, groups.count), self.flops() // (2 * lanes)) as (*head, group):
            first, count = groups.locate(group)
            _Task(self, kernel, tuple(head), first * width, count, groups.largest, width).emit()


class _Task:
    """Some panels of queries, each `width` wide, against all the keys of one head."""

    def __init__(
        self,
        node: TiledAttention,
        kernel: KernelBuilder,
        head: Shape,
        first_query: Dim,
        panels: Dim,
        most_panels: int,
        width: int,
    ) -> None:
        self.node, self.kernel, self.head, self.width = node, kernel, head, width
        self.lanes, self.query_count = kernel.target.lanes, node.shape[-2]
        self.first_query, self.panels = first_query, kernel.bind(panels, most_panels + 1)
        self.depth, self.columns = dims.static((node.keys.shape[-1], node.shape[-1]))
        self.pitch = -(-self.columns // self.lanes) * self.lanes
        self.transposed = kernel.allocate(most_panels * self.depth * width)
        self.outputs = kernel.allocate(most_panels * width * self.pitch)
        self.peaks, self.totals = (kernel.allocate(most_panels * width) for _ in range(2))
        self.scores = kernel.allocate(_KEYS_PER_BLOCK * width)
        self.corrections = kernel.allocate(width)

    def emit(self) -> None:
        kernel, blocks = self.kernel, Partition(self.node.keys.shape[-2], _KEYS_PER_BLOCK)
        with kernel.loop(self.panels) as panel:
            self._start(panel)
        with kernel.loop(blocks.count) as block:
            first_key, keys = blocks.locate(block)
            first_key = kernel.bind(first_key, blocks.total)
            keys = kernel.bind(keys, _KEYS_PER_BLOCK + 1)
            with kernel.loop(self.panels) as panel:
                self._weigh(panel, keys, self._score(panel, first_key, keys))
                self._accumulate(panel, first_key, keys)
        with kernel.loop(self.panels) as panel:
            self._finish(panel)

    def _load(self, x: Value, row: Dim, column: Dim, mask: Mask = None) -> Expr:
        return self.kernel.load(x, broadcast_index(x.shape, (*self.head, row, column)), mask)

    def _vectors(self) -> list[Dim]:
        return [start + lane(self.lanes) for start in range(0, self.width, self.lanes)]

    def _real_queries(self, panel: Dim) -> Dim:
        if self.query_count % self.width == 0:
            return self.width
        return dims.minimum(self.width, self.query_count - self.first_query - panel * self.width)

    def _start(self, panel: Dim) -> None:
        kernel, base = self.kernel, panel * self.width
        with kernel.loop(self.width) as row:
            # Lanes past the end repeat the last query, and are never stored.
            query = dims.minimum(self.first_query + base + row, self.query_count - 1)
            for column, mask in kernel.vectors(self.depth, self.lanes):
                element = self._load(self.node.queries, query, column, mask) * self.node.scale
                offset = (panel * self.depth + column) * self.width + row
                kernel.write(self.transposed, offset, element, mask)
        for position, _ in kernel.vectors(self.width * self.pitch, self.lanes, 2):
            kernel.write(self.outputs, base * self.pitch + position, literal(0.0), None)
        for query in self._vectors():
            # Not -inf, so that a block whose scores are all -inf weighs 0 rather than NaN.
            kernel.write(self.peaks, base + query, literal(_LOWEST))
            kernel.write(self.totals, base + query, literal(0.0))

    def _tiles(self, total: Dim, vectors: int) -> Iterator[tuple[Dim, int]]:
        tiles = Partition(total, tallest_tile(self.kernel.target, vectors))
        with self.kernel.loop(tiles.count) as tile:
            first, height = tiles.locate(tile)
            first = self.kernel.bind(first, total)
            for case in self.kernel.cases(height, tiles.sizes):
                yield first, case

    def _score(self, panel: Dim, first_key: Dim, keys: Dim) -> Sequence[Expr]:
        """Fill `scores`, and give each query's largest score so far."""
        kernel, node, vectors = self.kernel, self.node, self._vectors()
        for first, height in self._tiles(keys, len(vectors)):
            sums = multiply(
                kernel,
                height,
                len(vectors),
                (self.depth,),
                lambda row, step, key=first_key + first: self._load(node.keys, key + row, *step),  # type: ignore[misc]
                lambda step, vector: kernel.read(
                    self.transposed, (panel * self.depth + step[0]) * self.width + vectors[vector]
                ),
            )
            for row, totals in enumerate(sums):
                for query, total in zip(vectors, totals):
                    kernel.write(self.scores, (first + row) * self.width + query, total)
        peaks = [kernel.variable(kernel.read(self.peaks, panel * self.width + q)) for q in vectors]
        with kernel.loop(keys) as key:
            for query, peak in zip(vectors, peaks):
                score = self._masked_score(panel, first_key, key, query)
                kernel.assign(peak, select(score > peak, score, peak))  # a NaN shows in the total
        return peaks

    def _masked_score(self, panel: Dim, first_key: Dim, key: Dim, query: Dim) -> Expr:
        kernel, node = self.kernel, self.node
        score = plain = kernel.let(kernel.read(self.scores, key * self.width + query))
        real = below(query, self._real_queries(panel))
        index = self.first_query + panel * self.width + query, first_key + key
        if ops.scalar(node.bias) != 0:
            score = score + self._load(node.bias, *index, real)
        if ops.scalar(node.visible) is not True:
            score = select(self._load(node.visible, *index, real), score, node.hidden_score)
        if score is not plain:
            kernel.write(self.scores, key * self.width + query, score := kernel.let(score))
        return score

    def _weigh(self, panel: Dim, keys: Dim, peaks: Sequence[Expr]) -> None:
        """Turn the scores into weights, and bring the totals to the new peaks."""
        kernel, base, totals = self.kernel, panel * self.width, []
        for query, peak in zip(self._vectors(), peaks):
            correction = kernel.let(_exp(kernel.read(self.peaks, base + query) - peak))
            kernel.write(self.corrections, query, correction)
            kernel.write(self.peaks, base + query, peak)
            totals.append(kernel.variable(kernel.read(self.totals, base + query) * correction))
        with kernel.loop(keys) as key:
            for query, peak, total in zip(self._vectors(), peaks, totals):
                weight = kernel.let(_exp(kernel.read(self.scores, key * self.width + query) - peak))
                kernel.write(self.scores, key * self.width + query, weight)
                kernel.assign(total, total + weight)
        for query, total in zip(self._vectors(), totals):
            kernel.write(self.totals, base + query, total)

    def _accumulate(self, panel: Dim, first_key: Dim, keys: Dim) -> None:
        kernel, lanes = self.kernel, self.lanes
        step = choose_tile(kernel.target, self.width, self.columns)[1] * lanes
        whole, rest = divmod(self.columns, step)
        if whole:
            with kernel.loop(whole) as part:
                self._accumulate_columns(panel, first_key, keys, part * step, step)
        if rest:
            self._accumulate_columns(panel, first_key, keys, whole * step, rest)

    def _accumulate_columns(
        self, panel: Dim, first_key: Dim, keys: Dim, start: Dim, count: int
    ) -> None:
        kernel, lanes = self.kernel, self.lanes
        columns = [position + lane(lanes) for position in range(0, count, lanes)]
        for first, height in self._tiles(self._real_queries(panel), len(columns)):
            base = (panel * self.width + first) * self.pitch + start

            def weight(row: int, step: Shape, first: Dim = first) -> Expr:
                return kernel.read(self.scores, step[0] * self.width + first + row)

            def value(step: Shape, vector: int) -> Expr:
                real = below(columns[vector], count)
                return self._load(
                    self.node.values, first_key + step[0], start + columns[vector], real
                )

            def earlier(row: int, vector: int, first: Dim = first, base: Dim = base) -> Expr:
                output = kernel.read(self.outputs, base + row * self.pitch + columns[vector])
                return output * kernel.read(self.corrections, first + row)

            sums = multiply(kernel, height, len(columns), (keys,), weight, value, earlier)
            for row, totals in enumerate(sums):
                for column, total in zip(columns, totals):
                    kernel.write(self.outputs, base + row * self.pitch + column, total)

    def _finish(self, panel: Dim) -> None:
        kernel = self.kernel
        with kernel.loop(self._real_queries(panel)) as row:
            query = panel * self.width + row
            total = kernel.let(kernel.read(self.totals, query))
            scale = kernel.let(1.0 / total)
            defined = total > 0.0 if self.node.zero_nan else below(0, self.node.keys.shape[-2])
            for column, mask in kernel.vectors(self.columns, self.lanes):
                element = masked(
                    defined, kernel.read(self.outputs, query * self.pitch + column) * scale, 0
                )
                kernel.store((*self.head, self.first_query + query, column), element, mask)


def _exp(x: Expr) -> Expr:
    return maths.exp2_nonpositive(x * maths.LOG2_E)


def tiled_attention(node: ops.Attention, target: Target) -> Value | None:
    heads = node.keys.shape[-1], node.shape[-1]
    if not all(isinstance(size, int) and 0 < size <= _LARGEST_HEAD for size in heads):
        return None
    return TiledAttention(**node.arguments())
