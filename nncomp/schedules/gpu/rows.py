"""Softmax and the norms over the last axis: a warp reduces a row with shuffles. Several warps
share a long one, and many short ones share a warp."""

import math
from collections.abc import Callable, Iterator

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    Expr,
    Mask,
    across_lanes,
    below,
    lane,
    literal,
    masked,
    shuffle,
)
from nncomp.ir.ops.kinds import COMBINERS, identity
from nncomp.ir.target import Target
from nncomp.ir.types import unflatten
from nncomp.ir.value import Value
from nncomp.schedules import rows
from nncomp.schedules.choices import Choices
from nncomp.schedules.gpu.tiles import RESIDENT_THREADS, THREADS, WARP, per_copy

_MOST_AT_ONCE = 8  # vectors that a thread takes as one, so that their loads overlap
_MOST_WARPS = 16  # for one row, which leaves 128 registers to each thread
_LEAST_THREADS, _SHORT_SHARE = 4, 4  # for one short row, and the vectors that each then takes


def across_threads(
    kernel: KernelBuilder, combine: Callable[[Expr, Expr], Expr], value: Expr, count: int
) -> Expr:
    """The combination over each aligned group of `count` threads of a warp, in all of them."""
    while count := count // 2:
        value = kernel.let(combine(value, kernel.let(shuffle(value, count))))
    return value


def across_block(
    kernel: KernelBuilder, combine: Callable[[Expr, Expr], Expr], value: Expr, thread: Dim
) -> Expr:
    """The combination over all of a block's threads, in all of them."""
    warps = kernel.phases[-1].threads // WARP
    in_warp = across_threads(kernel, combine, kernel.let(value), WARP)
    if warps == 1:
        return in_warp
    totals = kernel.allocate_shared(warps, value.dtype)
    with kernel.when(below(thread % WARP, 1)):
        kernel.write(totals, thread // WARP, in_warp)
    kernel.barrier()
    return across_threads(kernel, combine, kernel.let(kernel.read(totals, thread % warps)), warps)


def _width(length: Dim) -> int:
    return per_copy("float32") if length % per_copy("float32") == 0 else 1


def _warps(length: Dim) -> int:
    """The fewest, as a power of two, that hold a row in their registers."""
    needed = math.ceil(max(dims.typical(length), 1) / (WARP * _width(length) * _MOST_AT_ONCE))
    return min(1 << (needed - 1).bit_length(), _MOST_WARPS)


def _vectors(length: Dim, threads: int) -> int:
    """The most that one thread takes of a row."""
    return dims.bounds(dims.ceildiv(length, threads * _width(length)))[1]


class _WarpRow(rows.Row):
    def __init__(
        self, kernel: KernelBuilder, x: Value, index: Shape, thread: Dim, threads: int
    ) -> None:
        super().__init__(kernel, x, index)
        self._thread, length = thread, x.shape[-1]
        self._width, self._threads = _width(length), threads
        vectors = _vectors(length, threads)
        self._at_once = math.ceil(vectors / math.ceil(vectors / _MOST_AT_ONCE))
        self._iterations = dims.ceildiv(length, self._at_once * self._threads * self._width)
        self._kept: tuple[Dim, Mask, Expr] | None = None  # a short row stays in registers
        if vectors <= _MOST_AT_ONCE:
            self._kept = (*(place := self._iteration(0)), self.load(*place))

    def columns(self) -> Iterator[tuple[Dim, Mask]]:
        if self._kept:
            yield self._kept[:2]
            return
        with self.kernel.loop(self._iterations) as iteration:
            yield self._iteration(iteration)

    def _iteration(self, iteration: Dim) -> tuple[Dim, Mask]:
        width, lanes = self._width, lane(self._at_once * self._width)
        vector = (iteration * self._at_once + lanes // width) * self._threads + self._thread
        inside = below(vector, self.x.shape[-1] // width)
        return vector * width + lanes % width, None if inside is None else self.kernel.let(inside)

    def read(self, column: Dim, mask: Mask) -> Expr:
        kept = self._kept
        return kept[2] if kept and column == kept[0] else super().read(column, mask)

    def reduce(self, combiner: str, term: Callable[[Expr], Expr]) -> Expr:
        kernel, combine, start = self.kernel, COMBINERS[combiner], identity(combiner, "float32")
        total = kernel.variable(literal(start))
        for column, mask in self.columns():
            terms = kernel.let(masked(mask, term(self.load(column, mask)), start))
            kernel.assign(total, combine(total, kernel.let(across_lanes(combiner, terms))))
        if self._threads > WARP:
            return across_block(kernel, combine, total, self._thread)
        return across_threads(kernel, combine, kernel.let(total), self._threads)


def _threads(count: Dim, length: Dim, target: Target) -> int:
    """For each of `count` rows. A warp's rows must all exist, since it shuffles as a whole."""
    threads, vectors = _warps(length) * WARP, dims.bounds(length // _width(length))[1]
    while (
        _LEAST_THREADS < threads <= WARP
        and vectors <= threads // 2 * _SHORT_SHARE
        and count % (2 * WARP // threads) == 0
        and dims.typical(count) * threads > target.multiprocessors * RESIDENT_THREADS
    ):
        threads //= 2
    return threads


def _each_row(kernel: KernelBuilder, x: Value) -> Iterator[rows.Row]:
    count = dims.product(x.shape[:-1])
    threads = _threads(count, x.shape[-1], kernel.target)
    # Few rows go in small blocks, which reach more multiprocessors.
    per_block = min(max(dims.typical(count) // kernel.target.multiprocessors, 1), THREADS // WARP)
    if threads != WARP:  # a barrier is for all of a block, and short rows are many
        per_block = 1 if threads > WARP else 2 * THREADS // threads
    with kernel.blocks([dims.ceildiv(count, per_block)], per_block * threads) as ((block,), thread):
        number = block * per_block + thread // threads
        with kernel.when(below(number, count)):  # a whole warp takes the branch, or none of it
            index = unflatten(kernel.bind(number, count), x.shape[:-1])
            yield _WarpRow(kernel, x, index, thread % threads, threads)


class _OverRows(ops.Scheduled):
    @property
    def rereads(self) -> bool:  # type: ignore[override]
        return _vectors(self.shape[-1], _warps(self.shape[-1]) * WARP) > _MOST_AT_ONCE


class WarpSoftmax(_OverRows, ops.Softmax):
    def emit(self, kernel: KernelBuilder) -> None:
        for row in _each_row(kernel, self.x):
            rows.emit_softmax(row)


class WarpLogSoftmax(_OverRows, ops.LogSoftmax):
    def emit(self, kernel: KernelBuilder) -> None:
        for row in _each_row(kernel, self.x):
            rows.emit_log_softmax(row)


class WarpNormalize(_OverRows, ops.Normalize):
    def emit(self, kernel: KernelBuilder) -> None:
        for row in _each_row(kernel, self.x):
            rows.emit_normalize(row, self)


def warp_softmax(node: ops.Softmax, target: Target, choices: Choices) -> Value | None:
    return WarpSoftmax(**node.arguments()) if rows.is_over_rows(node) else None


def warp_log_softmax(node: ops.LogSoftmax, target: Target, choices: Choices) -> Value | None:
    return WarpLogSoftmax(**node.arguments()) if rows.is_over_rows(node) else None


def warp_normalize(node: ops.Normalize, target: Target, choices: Choices) -> Value | None:
    return WarpNormalize(**node.arguments()) if rows.is_over_rows(node) else None
