"""Flash-decoding: attention for the few queries of text generation, where a tile would be padding.

A task takes one split of the keys, for all the queries that share them, so the cache is read once
and there are tasks for every thread. The depth lies in the lanes. `merge` then joins the splits.
"""

import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import maths
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    Buffer,
    Expr,
    across_lanes,
    any_lane,
    below,
    fma,
    index,
    lane,
    literal,
    masked,
    pick,
    select,
)
from nncomp.ir.kernel.statements import Rows
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.ops.views import behind_views
from nncomp.ir.types import TensorType, bits, unflatten
from nncomp.ir.value import Value
from nncomp.schedules.attention import LOWEST, ScheduledAttention
from nncomp.schedules.cpu.microkernels import FLOAT32
from nncomp.schedules.cpu.tiles import LINE_BITS, Partition, Product

_SPLIT, _TILE = 256, 4  # keys
_AHEAD = 16  # keys
_MOST_ROWS = 8


def splits_of(node: ops.Attention) -> Partition:
    return Partition(node.keys.shape[-2], _SPLIT)


class DecodingAttention(ScheduledAttention):
    """[splits, batch..., queries, width + 2]: the weighted sums, their peak and their weight.

    It has no splits unless `enabled` is 1.
    """

    enabled: Dim = 1

    def infer(self) -> TensorType:
        *outer, width = super().infer().shape
        return TensorType("float32", (self.enabled * splits_of(self).count, *outer, width + 2))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        """Only what `merge` makes of them is defined, so the first split takes every key."""
        parts = np.zeros(dims.static(self.shape), np.float32)
        parts[:1, ..., :-2], parts[:1, ..., -1] = super().evaluate(*operands), 1
        return parts

    def flops(self) -> Dim:
        pairs = self.enabled * dims.product(self.shape[1:-1]) * self.keys.shape[-2]
        return 2 * pairs * (self.keys.shape[-1] + self.values.shape[-1])

    def contiguous_axes(self) -> Sequence[int | None]:
        return [*(x.rank - 1 for x in self.operands[:3]), None, None]

    def emit(self, kernel: KernelBuilder) -> None:
        splits, *axes, _ = self.shape
        sizes = zip(*((1,) * (len(axes) + 1 - x.rank) + x.shape[:-2] for x in self.operands[1:3]))
        shares = [*(pair == (1, 1) for pair in sizes), True]
        own = [1 if shared else size for size, shared in zip(axes, shares)]
        # Neighbouring tasks take the heads of one split, which lie side by side in a cache.
        last = max((at for at, size in enumerate(own) if size != 1), default=0)
        extents = (*own[:last], splits, *own[last:])
        with kernel.parallel(extents, self.flops() // kernel.target.lanes) as task:
            sharing = tuple(size if shared else 1 for size, shared in zip(axes, shares))
            head = (*task[:last], *task[last + 1 :])
            _Task(self, kernel, task[last], head, sharing).emit()


class _Rows(NamedTuple):
    """`locate(key)(column)` is an index into `source`. Keys count from the split's first."""

    source: Value
    locate: Callable[[Dim], Callable[[Dim], Shape]]


class _Task:
    def __init__(
        self,
        node: DecodingAttention,
        kernel: KernelBuilder,
        split: Dim,
        head: Shape,
        sharing: Shape,
    ) -> None:
        self.node, self.kernel, self.split, self.head = node, kernel, split, head
        self.sharing, self.lanes = sharing, kernel.target.lanes
        first, count = splits_of(node).locate(split)
        self.first, self.count = (
            kernel.bind(first, node.keys.shape[-2]),
            kernel.bind(count, _SPLIT + 1),
        )
        self.depth, self.width = dims.static((node.keys.shape[-1], node.values.shape[-1]))
        self.pitch = dims.ceildiv(self.width, self.lanes) * self.lanes
        self.tallest = min(kernel.target.vector_registers // 3, _MOST_ROWS)
        self.scores = kernel.allocate(self.tallest * _SPLIT)
        self.sums = kernel.allocate(self.tallest * self.pitch)
        self._tables: dict[Hashable, Buffer] = {}
        self.keys, self.values = self._rows(node.keys), self._rows(node.values)

    def emit(self) -> None:
        kernel, tiles = self.kernel, Partition(dims.product(self.sharing), self.tallest)
        with kernel.loop(tiles.count) as tile:
            first, height = tiles.locate(tile)
            first, height = kernel.bind(first, tiles.total), kernel.bind(height, self.tallest + 1)
            shown = self._is_shown(first, height)
            with kernel.when(shown):
                for rows in kernel.cases(height, tiles.sizes):
                    self._score([self._query(first + row) for row in range(rows)])
            count = kernel.bind(masked(shown, index(self.count), 0), _SPLIT + 1)
            with kernel.loop(height) as row:
                self._weigh(self._query(first + row), row, count)
            for rows in kernel.cases(height, tiles.sizes):
                self._accumulate(rows, count)
            with kernel.loop(height) as row:
                query = self._query(first + row)
                for column, mask in kernel.vectors(self.width, self.lanes):
                    weighted = kernel.read(self.sums, row * self.pitch + column)
                    kernel.store((self.split, *query, column), weighted, mask)

    def _query(self, row: Dim) -> Shape:
        places = map(self.kernel.bind, unflatten(row, self.sharing), self.sharing)
        return tuple(own + place for own, place in zip(self.head, places))

    def _is_shown(self, first: Dim, height: Dim) -> Expr | None:
        """False if the mask hides the whole split, as padding or a sliding window does."""
        kernel, node = self.kernel, self.node
        if not node.is_masked or dims.at_most(node.keys.shape[-2], _SPLIT):
            return None
        shown = kernel.variable(literal(False, "bool"))
        with kernel.loop(height) as row:
            query, hidden = self._query(first + row), kernel.variable(~shown)
            with kernel.loop(dims.ceildiv(self.count, self.lanes), hidden) as step:
                real = below(key := step * self.lanes + lane(self.lanes), self.count)
                score = node.masked_score(kernel, literal(0.0), (*query, self.first + key), real)
                kernel.assign(shown, any_lane(masked(real, ~score.equals(-math.inf), False)))
                kernel.assign(hidden, ~shown)
        return shown

    def _rows(self, x: Value) -> _Rows:
        """Keys past the end repeat the last. A table of rows is checked here, once."""
        kernel, last = self.kernel, x.shape[-2] - 1
        key, column = dims.Symbol("key", 0, last), dims.Symbol("column", 0, x.shape[-1] - 1)
        place = broadcast_index(x.shape, (*self.head[:-1], dims.of(key), dims.of(column)))

        def at(shape: Shape, number: Dim, columns: Dim) -> Shape:
            sizes = {key: dims.minimum(self.first + number, last), column: columns}
            return tuple(dims.substitute(size, sizes) for size in shape)

        source, inner = behind_views(x, place)
        is_paged = isinstance(source, ops.GatherRows) and column not in dims.symbols(*inner[:-1])
        if not (isinstance(source, ops.GatherRows) and is_paged and source.has_rows):
            return _Rows(x, lambda number: functools.partial(at, place, number))
        axis, end = source.axis, source.axis + source.indices.rank
        if (which := (source.indices, inner[axis:end], source.x.shape[axis])) not in self._tables:
            self._tables[which] = kernel.allocate(_SPLIT + _TILE + _AHEAD, "int64")
            with kernel.loop(self.count + _TILE + _AHEAD) as number:
                row = source.row(kernel, at(inner, number, 0))
                kernel.write(self._tables[which], number, index(row))

        def paged(number: Dim) -> Callable[[Dim], Shape]:
            row = kernel.bind(kernel.read(self._tables[which], number), source.x.shape[axis])
            return functools.partial(at, (*inner[:axis], row, *inner[end:]), number)

        return _Rows(source.x, paged)

    def _reader(self, rows: _Rows, key: Dim, width: int) -> Callable[[Dim], Expr]:
        """Gives each vector of a row, with zeros past its end."""
        place = rows.locate(key)

        def vector(number: Dim) -> Expr:
            real = below(column := number * self.lanes + lane(self.lanes), width)
            return masked(real, self.kernel.load(rows.source, place(column), real), 0)

        return vector

    def _prefetch(self, rows: _Rows, key: Dim, width: int) -> None:
        place = rows.locate(key)
        for column in range(0, width, LINE_BITS // bits(rows.source.dtype)):
            self.kernel.prefetch(rows.source, place(column))

    def _score(self, queries: Sequence[Shape]) -> None:
        kernel, node, lanes = self.kernel, self.node, self.lanes
        vectors = dims.ceildiv(self.depth, lanes)
        asked = kernel.allocate(len(queries) * vectors * lanes)
        for row, query in enumerate(queries):
            for number in range(vectors):
                real = below(column := number * lanes + lane(lanes), self.depth)
                at = broadcast_index(node.queries.shape, (*query, column))
                element = masked(real, kernel.load(node.queries, at, real), 0)
                kernel.write(asked, row * vectors * lanes + column, element)
        with kernel.loop(dims.ceildiv(self.count, _TILE)) as tile:
            keys = [tile * _TILE + n for n in range(_TILE)]
            for key in keys:
                self._prefetch(self.keys, key + _AHEAD, self.depth)
                self._prefetch(self.values, key, self.width)
            halves = (self._dots(asked, len(queries), keys[at : at + 2]) for at in (0, 2))
            for row, pairs in enumerate(zip(*halves)):
                place = row * _SPLIT + tile * _TILE + lane(_TILE)
                kernel.write(self.scores, place, _four_sums(kernel, *pairs))

    def _dots(self, asked: Buffer, rows: int, keys: Sequence[Dim]) -> list[Expr]:
        """Each query's products with two keys, as `_paired` sums."""
        kernel, lanes, vectors = self.kernel, self.lanes, dims.ceildiv(self.depth, self.lanes)
        readers = [self._reader(self.keys, key, self.depth) for key in keys]
        sums = [[kernel.variable(literal(0.0), lanes) for _ in keys] for _ in range(rows)]

        def query(row: int, number: Dim) -> Expr:
            return kernel.read(asked, (row * vectors + number) * lanes + lane(lanes))

        for number in range(vectors):
            FLOAT32.step(kernel, sums, query, lambda at, key: readers[key](at), number)
        return [_paired(kernel, *totals) for totals in sums]

    def _weigh(self, query: Shape, row: Dim, count: Dim) -> None:
        """Turn a row of scores into weights, in place."""
        kernel, lanes, start = self.kernel, self.lanes, row * _SPLIT
        peaks, total = (kernel.variable(literal(x), lanes) for x in (LOWEST, 0.0))
        for key, mask in kernel.vectors(count, lanes):
            product = kernel.read(self.scores, start + key)
            score = self.node.masked_score(kernel, product, (*query, self.first + key), mask)
            kernel.write(
                self.scores, start + key, score := kernel.let(masked(mask, score, -math.inf))
            )
            kernel.assign(peaks, select(score > peaks, score, peaks))  # a NaN shows in the total
        peak = kernel.let(across_lanes("max", peaks))
        with kernel.loop(dims.ceildiv(count, lanes)) as step:
            place = start + step * lanes + lane(lanes)
            weight = kernel.let(maths.exp_of_nonpositive(kernel.read(self.scores, place) - peak))
            kernel.write(self.scores, place, weight)
            kernel.assign(total, total + weight)
        kernel.store((self.split, *query, self.width), peak)
        kernel.store((self.split, *query, self.width + 1), across_lanes("sum", total))

    def _accumulate(self, rows: int, count: Dim) -> None:
        kernel, lanes = self.kernel, self.lanes
        passes = Partition(self.pitch // lanes, (kernel.target.vector_registers - 1) // (rows + 1))
        for number in range(*dims.static([passes.count])):
            self._accumulate_vectors(rows, count, *dims.static(passes.locate(number)))

    def _accumulate_vectors(self, rows: int, count: Dim, first: int, vectors: int) -> None:
        reader = functools.cache(lambda key: self._reader(self.values, key, self.width))
        Product(
            Rows(self.sums, first * self.lanes, self.pitch),
            vectors,
            (count,),
            lambda row, step: self.kernel.read(self.scores, row * _SPLIT + step[0]),
            lambda step, vector: reader(step[0])(first + vector),
        ).emit_tile(self.kernel, 0, rows)


def _paired(kernel: KernelBuilder, a: Expr, b: Expr) -> Expr:
    """The sums of neighbouring lanes of both, each within its 128 bits, as x86 likes."""
    starts = range(0, a.lanes, 4)
    even, odd = (
        pick([(x, start + n + side) for start in starts for x in (a, b) for n in (0, 2)])
        for side in (0, 1)
    )
    return kernel.let(even + odd)


def _four_sums(kernel: KernelBuilder, first: Expr, second: Expr) -> Expr:
    """Of each of the four vectors that were paired."""
    sums = _paired(kernel, first, second)
    while (half := sums.lanes // 2) >= 4:
        low, high = (pick([(sums, start + n) for n in range(half)]) for start in (0, half))
        sums = kernel.let(low + high)
    return sums


def merge(kernel: KernelBuilder, node: ScheduledAttention, parts: Value, query: Shape) -> None:
    """Store one query's result."""
    lanes, (width,) = kernel.target.lanes, dims.static(node.shape[-1:])
    columns = [start + lane(lanes) for start in range(0, width, lanes)]
    peak, total = kernel.variable(literal(LOWEST)), kernel.variable(literal(0.0))
    sums = [kernel.variable(literal(0.0), lanes) for _ in columns]
    with kernel.loop(parts.shape[0]) as split:
        own = kernel.load(parts, (split, *query, width))
        kernel.assign(peak, select(own > peak, own, peak))
    with kernel.loop(parts.shape[0]) as split:
        factor = kernel.let(
            maths.exp_of_nonpositive(kernel.load(parts, (split, *query, width)) - peak)
        )
        kernel.assign(total, fma(factor, kernel.load(parts, (split, *query, width + 1)), total))
        for column, running in zip(columns, sums):
            part = kernel.load(parts, (split, *query, column), below(column, width))
            kernel.assign(running, fma(factor, part, running))
    for column, weighted in zip(columns, sums):
        kernel.store(
            (*query, column), node.normalized(kernel, weighted, total), below(column, width)
        )
