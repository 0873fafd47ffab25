"""FlashAttention: tiles and an online softmax, so memory does not grow with the sequence.

The scores are computed transposed, keys down and queries across the lanes. Keys are then read in
place, and the softmax needs no operation across lanes.

    scores[key, query]  = keys[key, :] . queries^T[:, query]
    output[query, :]    = output[query, :] * correction[query] + weights[:, query] . values

In bfloat16, a word holds two neighbours along the depth for the first product, and two
neighbouring keys for the second.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import expressions, maths
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, below, both, lane, literal, masked, select
from nncomp.ir.kernel.statements import Rows
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules import attention, products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import decoding
from nncomp.schedules.cpu.microkernels import FLOAT32, MICRO_KERNELS
from nncomp.schedules.cpu.tiles import Partition, Product
from nncomp.schedules.cpu.transposing import transposed
from nncomp.schedules.order import Store

_LARGEST_HEAD = 512  # a task keeps its queries and outputs on the stack
QUERIES_PER_TASK = 64  # or twice as many, which share each block of values, if tasks are plenty
_PLENTY_OF_TASKS = 64
_FEW_QUERIES = 3  # up to these, or a quarter of a panel, take decode attention


class Task:
    """Some panels of queries, each `width` wide, against all the keys of one head."""

    keys_per_block = 72
    step_unit = 1  # the words of the depth are filled up to a multiple of this

    def __init__(
        self,
        node: attention.ScheduledAttention,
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
        self.dtype, self.pack = node.arithmetic(), products.packing(node.arithmetic())
        self.micro = MICRO_KERNELS[self.dtype]
        depth, self.columns = dims.static((node.keys.shape[-1], node.shape[-1]))
        self.steps = dims.ceildiv(depth, self.pack * self.step_unit) * self.step_unit
        self.pitch = dims.ceildiv(self.columns, self.lanes) * self.lanes
        word = "float32" if self.pack == 1 else "int32"
        self.transposed = kernel.allocate(most_panels * self.steps * width, word)
        self.values = kernel.allocate(self.keys_per_block // self.pack * self.pitch, word)
        self.outputs = kernel.allocate(most_panels * width * self.pitch)
        self.peaks, self.totals = (kernel.allocate(most_panels * width) for _ in range(2))
        self.scores = kernel.allocate((self.keys_per_block + 1) * width)
        self.corrections = kernel.allocate(width)
        is_plain = node.keys.dtype == self.dtype and not attention.is_gathered(node.keys)
        self.key_pitch = dims.ceildiv(self.steps, self.lanes) * self.lanes
        self.keys = (
            None if is_plain else kernel.allocate(self.keys_per_block * self.key_pitch, word)
        )

    def emit(self, store: Store) -> None:
        kernel, blocks = self.kernel, Partition(self.node.keys.shape[-2], self.keys_per_block)
        with kernel.loop(self.panels) as panel:
            self._start(panel)
        with kernel.loop(blocks.count) as block:
            first_key, keys = blocks.locate(block)
            first_key = kernel.bind(first_key, blocks.total)
            keys = kernel.bind(keys, self.keys_per_block + 1)
            copied = kernel.variable(literal(False, "bool"))
            with (
                kernel.loop(self.panels) as panel,
                kernel.when(self._matters(panel, first_key, keys)),
            ):
                with kernel.when(~copied):
                    self._copy_block(first_key, keys)
                    kernel.assign(copied, literal(True, "bool"))
                self._score(panel, first_key, keys)
                self._weigh(panel, keys, self._mask(panel, first_key, keys))
                self._accumulate(panel, dims.ceildiv(keys, self.pack))
        with kernel.loop(self.panels) as panel:
            self._finish(panel, store)

    def _load(self, x: Value, row: Dim, column: Dim, mask: Mask = None) -> Expr:
        return self.kernel.load(x, broadcast_index(x.shape, (*self.head, row, column)), mask)

    def _word(self, x: Value, row: Dim, step: Dim) -> Expr:
        elements = self._load(x, row, step * self.pack + lane(self.pack))
        return self.micro.as_words(self.kernel.spread(elements, self.pack))

    def _paired(self, rows: Sequence[Expr]) -> Expr:
        """The rows of neighbouring keys as one row of words, rounded to nearest."""
        if len(rows) == 1:
            return rows[0]
        low, high = (self.kernel.spread(row, self.lanes).bitcast("uint32") + 0x8000 for row in rows)
        return (low >> 16 | high & 0xFFFF0000).bitcast("int32")

    def _vectors(self) -> list[Dim]:
        return [start + lane(self.lanes) for start in range(0, self.width, self.lanes)]

    def _real_queries(self, panel: Dim) -> Dim:
        if self.query_count % self.width == 0:
            return self.width
        return dims.minimum(self.width, self.query_count - self.first_query - panel * self.width)

    def _query(self, panel: Dim, row: Dim) -> Dim:
        """Lanes past the end repeat the last query, and are never stored."""
        return dims.minimum(self.first_query + panel * self.width + row, self.query_count - 1)

    def _copy_queries(self, panel: Dim) -> None:
        kernel, lanes = self.kernel, self.lanes
        if self.pack == 1 and self.steps % lanes == 0:
            with kernel.loops((self.width // lanes, self.steps // lanes)) as (group, part):
                queries = (self._query(panel, group * lanes + n) for n in range(lanes))
                rows = (
                    self._load(self.node.queries, x, part * lanes + lane(lanes)) for x in queries
                )
                start = (
                    (panel * self.steps + part * lanes) * self.width + group * lanes + lane(lanes)
                )
                for n, row in enumerate(
                    transposed(kernel, [kernel.spread(x, lanes) for x in rows])
                ):
                    kernel.write(self.transposed, start + n * self.width, row)
            return
        with kernel.loop(self.width) as number:
            query = self._query(panel, number)
            for step in kernel.unrolled(self.steps, 8):
                offset = (panel * self.steps + step) * self.width + number
                kernel.write(self.transposed, offset, self._word(self.node.queries, query, step))

    def _start(self, panel: Dim) -> None:
        kernel, base = self.kernel, panel * self.width
        self._copy_queries(panel)
        for position, _ in kernel.vectors(self.width * self.pitch, self.lanes, 2):
            kernel.write(self.outputs, base * self.pitch + position, literal(0.0), None)
        for query in self._vectors():
            kernel.write(self.peaks, base + query, literal(attention.LOWEST))
            kernel.write(self.totals, base + query, literal(0.0))

    def _masked(self, score: Expr, panel: Dim, key: Dim, query: Dim) -> Expr:
        index = (*self.head, self.first_query + panel * self.width + query, key)
        real = below(query, self._real_queries(panel))
        return self.node.masked_score(self.kernel, score, index, real)

    def _matters(self, panel: Dim, first_key: Dim, keys: Dim) -> Mask:
        """False if the mask hides the whole block, from queries that have each seen some key."""
        kernel, node, zero = self.kernel, self.node, literal(0.0)
        if not node.is_masked or dims.at_most(node.keys.shape[-2], self.keys_per_block):
            return None
        last_query = self._real_queries(panel) - 1
        matters = kernel.variable(
            ~(self._masked(zero, panel, first_key, last_query) <= attention.HIDDEN)
        )
        with kernel.when(~matters):
            seen = kernel.variable(literal(0.0), self.lanes)
            for query in self._vectors():
                real = below(query, self._real_queries(panel))
                blind = kernel.read(self.peaks, panel * self.width + query) < attention.HIDDEN / 2
                kernel.assign(seen, select(masked(real, blind, False), 1.0, seen))
                with kernel.loop(keys) as key:
                    shown = ~(self._masked(zero, panel, first_key + key, query) <= attention.HIDDEN)
                    kernel.assign(seen, select(masked(real, shown, False), 1.0, seen))
            kernel.assign(matters, expressions.across_lanes("sum", seen) > 0.0)
        return matters

    def _value_words(self, first_key: Dim, keys: Dim, step: Dim, column: Dim) -> Expr:
        """Zeros, past the block's last key and past the last column."""
        rows: list[Expr] = []
        for key in (step * self.pack + part for part in range(self.pack)):
            real = both(below(key, keys) if self.pack > 1 else None, below(column, self.columns))
            element = self._load(self.node.values, first_key + key, column, real)
            rows.append(masked(real, element, 0))
        return self._paired(rows)

    def _copy_block(self, first_key: Dim, keys: Dim) -> None:
        """Side by side, values stay in the first-level cache, which a stride of 4 kB would not."""
        kernel = self.kernel
        with kernel.loop(dims.ceildiv(keys, self.pack)) as step:
            for start in range(0, self.pitch, self.lanes):
                column = start + lane(self.lanes)
                words = self._value_words(first_key, keys, step, column)
                kernel.write(self.values, step * self.pitch + column, words)
        if self.keys:  # a product would widen or look up each element many times
            with kernel.loop(keys) as key:
                count = self.lanes * self.pack
                for start in range(0, self.key_pitch, self.lanes):
                    real = below(
                        column := start * self.pack + lane(count), self.node.keys.shape[-1]
                    )
                    row = kernel.spread(
                        self._load(self.node.keys, first_key + key, column, real), count
                    )
                    place = key * self.key_pitch + start + lane(self.lanes)
                    kernel.write(self.keys, place, self.micro.as_words(row))

    def _score(self, panel: Dim, first_key: Dim, keys: Dim) -> None:
        kernel, vectors = self.kernel, self._vectors()

        def key(row: Dim, step: Shape) -> Expr:
            if self.keys:
                return kernel.read(self.keys, row * self.key_pitch + step[0])
            return self._word(self.node.keys, first_key + row, *step)

        def queries(step: Shape, vector: int) -> Expr:
            offset = (panel * self.steps + step[0]) * self.width + vectors[vector]
            return kernel.read(self.transposed, offset)

        scores = Rows(self.scores, 0, self.width)
        product = Product(scores, len(vectors), (self.steps,), key, queries, self.micro)
        product.emit_rows(kernel, keys, self.micro.tallest(kernel.target, len(vectors)))

    def _mask(self, panel: Dim, first_key: Dim, keys: Dim) -> Sequence[Expr]:
        """Scale and mask the scores, and give each query's largest so far."""
        kernel, vectors = self.kernel, self._vectors()
        peaks = [kernel.variable(kernel.read(self.peaks, panel * self.width + q)) for q in vectors]
        with kernel.loop(keys) as key:
            for query, peak in zip(vectors, peaks):
                place = key * self.width + query
                score = self._masked(kernel.read(self.scores, place), panel, first_key + key, query)
                kernel.write(self.scores, place, score)
                kernel.assign(peak, select(score > peak, score, peak))  # a NaN shows in the total
        return peaks

    def _weigh(self, panel: Dim, keys: Dim, peaks: Sequence[Expr]) -> None:
        """Turn the scores into words of weights in place, and bring the totals to the new peaks."""
        kernel, base, totals = self.kernel, panel * self.width, []
        for query, peak in zip(self._vectors(), peaks):
            correction = kernel.let(
                maths.exp_of_nonpositive(kernel.read(self.peaks, base + query) - peak)
            )
            kernel.write(self.corrections, query, correction)
            kernel.write(self.peaks, base + query, peak)
            totals.append(kernel.variable(kernel.read(self.totals, base + query) * correction))
            kernel.write(
                self.scores, keys * self.width + query, literal(-math.inf)
            )  # an odd key's pair
        with kernel.loop(dims.ceildiv(keys, self.pack)) as step:
            for query, peak, total in zip(self._vectors(), peaks, totals):
                places = ((step * self.pack + n) * self.width + query for n in range(self.pack))
                weights = [
                    kernel.let(maths.exp_of_nonpositive(kernel.read(self.scores, at) - peak))
                    for at in places
                ]
                words = self._paired(weights).bitcast("float32")
                kernel.write(self.scores, step * self.width + query, words)
                kernel.assign(total, total + sum(weights[1:], weights[0]))
        for query, total in zip(self._vectors(), totals):
            kernel.write(self.totals, base + query, total)

    def _accumulate(self, panel: Dim, steps: Dim) -> None:
        kernel = self.kernel
        vectors = self.micro.choose_vectors(kernel.target, self.width, self.columns)
        whole, rest = divmod(self.pitch // self.lanes, vectors)
        if whole:
            with kernel.loop(whole) as part:
                self._accumulate_columns(panel, steps, part * vectors, vectors)
        if rest:
            self._accumulate_columns(panel, steps, whole * vectors, rest)

    def _accumulate_columns(self, panel: Dim, steps: Dim, first_vector: Dim, vectors: int) -> None:
        kernel, lanes, start = self.kernel, self.lanes, panel * self.width * self.pitch
        columns = [(first_vector + vector) * lanes + lane(lanes) for vector in range(vectors)]

        def weight(row: Dim, step: Shape) -> Expr:
            return kernel.read(self.scores, step[0] * self.width + row).bitcast(self.values.dtype)

        def value(step: Shape, vector: int) -> Expr:
            return kernel.read(self.values, step[0] * self.pitch + columns[vector])

        def earlier(row: Dim, vector: int) -> Expr:
            output = kernel.read(self.outputs, start + row * self.pitch + columns[vector])
            return output * kernel.read(self.corrections, row)

        outputs = Rows(self.outputs, start + first_vector * lanes, self.pitch)
        product = Product(outputs, vectors, (steps,), weight, value, self.micro, earlier)
        tallest = self.micro.tallest(kernel.target, vectors)
        product.emit_rows(kernel, self._real_queries(panel), tallest)

    def _weighted_sums(self, panel: Dim) -> Rows:
        """A row for each query."""
        return Rows(self.outputs, panel * self.width * self.pitch, self.pitch)

    def _finish(self, panel: Dim, store: Store) -> None:
        kernel, sums = self.kernel, self._weighted_sums(panel)
        with kernel.loop(self._real_queries(panel)) as row:
            query = panel * self.width + row
            total = kernel.let(kernel.read(self.totals, query))
            for column, mask in kernel.vectors(self.columns, self.lanes):
                weighted = kernel.read(sums.buffer, sums.offset + row * sums.pitch + column)
                index = (*self.head, self.first_query + query, column)
                store(index, self.node.normalized(kernel, weighted, total), mask)


class TiledAttention(attention.ScheduledAttention):
    task: ClassVar[type[Task]] = Task
    splits: tuple[Value, ...] = ()  # a DecodingAttention, if the queries may be few
    few: Dim = 0  # 1 if they are

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return super().evaluate(*operands[:5])

    def panel_width(self, target: Target) -> int:
        return FLOAT32.choose_vectors(target, self.keys.shape[-2], self.shape[-2]) * target.lanes

    def with_splits(self, target: Target) -> "TiledAttention":
        most = max(self.panel_width(target) // 4, _FEW_QUERIES)
        if (few := dims.is_negative(self.shape[-2] - most - 1)) == 0:
            return self
        own = {name: x for name, x in self.arguments().items() if name not in ("splits", "few")}
        parts = decoding.DecodingAttention(**own, enabled=few)
        return dataclasses.replace(self, splits=(parts,), few=few)

    def flops(self) -> Dim:
        return (1 - self.few) * super().flops()

    def contiguous_axes(self) -> Sequence[int | None]:
        masks = [mask.rank - 2 if mask.rank > 1 else None for mask in (self.bias, self.visible)]
        return [x.rank - 1 for x in self.operands[:3]] + masks + [x.rank - 1 for x in self.splits]

    def emit(self, kernel: KernelBuilder) -> None:
        *batch, queries, _ = self.shape
        lanes, width = kernel.target.lanes, self.panel_width(kernel.target)
        per_task = QUERIES_PER_TASK
        if dims.typical(dims.product(self.shape[:-1])) >= 2 * per_task * _PLENTY_OF_TASKS:
            per_task *= 2
        groups = Partition(dims.ceildiv(queries, width), max(per_task // width, 1))
        cycles = self.flops() // (2 * lanes) + self.values.type.size // 4
        # With a symbolic number of queries there are two phases, and one of them has no tasks.
        few = self.few
        for parts in self.splits:
            with kernel.parallel((few, *batch, queries), parts.type.size // lanes) as (_, *query):
                decoding.merge(kernel, self, parts, tuple(query))
        if few != 1:
            extents = (1 - few, *batch, groups.count)
            with kernel.parallel(extents, (1 - few) * cycles) as (_, *head, group):
                first, count = groups.locate(group)
                panels = first * width, count, groups.largest, width
                self.task(self, kernel, tuple(head), *panels).emit(kernel.store)


def tiled_attention(node: ops.Attention, target: Target, choices: Choices) -> Value | None:
    tiled = attention.scheduled(TiledAttention, node, target, _LARGEST_HEAD)
    return tiled.with_splits(target) if isinstance(tiled, TiledAttention) else None
