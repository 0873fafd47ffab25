"""A stable merge sort, and the scatter that it allows. In both, a thread finds by bisection what
belongs in its element of the result. So nothing is atomic, and every run gives the same bits."""

from collections.abc import Callable, Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.folding import ConstantFolder
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, index, maximum, minimum, select
from nncomp.ir.limits import MAX_GPU_ELEMENTS
from nncomp.ir.ops.kinds import COMBINERS
from nncomp.ir.target import Target
from nncomp.ir.types import unflatten
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.gpu.loops import each_thread


def _most(length: Dim) -> int:
    return min(dims.bounds(length)[1], MAX_GPU_ELEMENTS)


def _bisect(
    kernel: KernelBuilder, start: Expr, end: Expr, longest: Dim, holds: Callable[[Expr], Expr]
) -> Expr:
    """The first position from `start` on at which `holds` fails, or else `end`."""
    low, high = kernel.variable(start), kernel.variable(end)
    with kernel.loop(_most(longest).bit_length()), kernel.when(low < high):
        middle = kernel.let((low + high) >> 1)
        passed = kernel.let(holds(middle))
        kernel.assign(low, select(passed, middle + 1, low))
        kernel.assign(high, select(passed, high, middle))
    return kernel.let(low)


class MergeRuns(ops.TopPositions):
    """`order` has positions in `x`, in sorted runs. This merges each pair of them."""

    order: Value
    ends: Value  # of the first two runs; not attributes, so that passes share a kernel
    wanted: Dim = MAX_GPU_ELEMENTS  # of each run; the rest cannot reach the result, and are zeros
    is_for_gpu = True

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (x, order, ends), places = operands, np.indices(operands[0].shape)[-1]
        ranks = np.argsort(ops.TopPositions(self.x, x.shape[-1], self.largest).evaluate(x))
        dropped = places % ends[0] >= self.wanted
        keys = np.take_along_axis(ranks, order, -1), dropped, places // ends[1]
        merged = np.take_along_axis(order, np.lexsort(keys), -1)
        return np.where(places % ends[1] < self.wanted, merged, 0)[..., : self.count]

    def emit(self, kernel: KernelBuilder) -> None:
        with each_thread(kernel, self.type.size) as number:
            *row, place = unflatten(number, self.shape)
            ends = [kernel.load(self.ends, (n,)) for n in range(2)]
            start, found = kernel.let(index(place) & -ends[1]), kernel.variable(index(0))
            with kernel.when(index(place) - start < index(self.wanted)):
                kernel.assign(found, self._merged(kernel, tuple(row), index(place), start, ends))
            kernel.store((*row, place), found)

    def _merged(
        self, kernel: KernelBuilder, row: Shape, place: Expr, start: Expr, ends: Sequence[Expr]
    ) -> Expr:
        """It reads no further into either run than `place` is into the merged one."""
        length = self.x.shape[-1]

        def position(at: Expr) -> Expr:
            return kernel.load(self.order, (*row, kernel.bind(at, length)))

        def beats(first: Expr, second: Expr) -> Expr:
            return self.beats(kernel, row, position(first), position(second))

        split, end = (kernel.let(minimum(start + x, index(length))) for x in ends)
        # The next elements of the two runs are at `left` and at `both - left`.
        both = kernel.let(place + split)
        least, most = maximum(start, both - end), minimum(split, place)
        left = _bisect(kernel, least, most, length, lambda at: beats(at, both - 1 - at))
        right = kernel.let(both - left)
        chosen = kernel.variable(select(left < split, left, right))
        with kernel.when((left < split) & (right < end)):
            kernel.assign(chosen, select(beats(left, right), left, right))
        return position(chosen)


def merge_sort(node: ops.TopPositions, target: Target, choices: Choices) -> Value:
    x, length = node.x, node.x.shape[-1]
    order = ops.broadcast(ops.Iota(length), x.shape)
    passes = max(_most(length) - 1, 1).bit_length()
    for number in range(passes):
        count = length if number + 1 < passes else node.count
        ends = ops.constant([1 << number, 2 << number], "int64")
        order = MergeRuns(x, count, node.largest, order, ends, node.count)
    return order


class SortedScatter(ops.ScatterRows):
    """Its `rows` ascend."""

    rereads = is_for_gpu = True

    def emit(self, kernel: KernelBuilder) -> None:
        (count,) = self.rows.shape

        def first_update(row: Dim, start: Expr) -> Expr:
            def is_earlier(at: Expr) -> Expr:
                return kernel.load(self.rows, (kernel.bind(at, count),)) < index(row)

            return _bisect(kernel, start, index(count), count, is_earlier)

        with each_thread(kernel, self.type.size) as number:
            row, column = unflatten(number, self.shape)
            start = first_update(row, index(0))
            end = first_update(row + 1, start)
            start = kernel.let(maximum(start, end - 1)) if self.kind == "replace" else start
            total = kernel.variable(kernel.load(self.x, (row, column)))
            with kernel.loop(kernel.bind(end - start, count + 1)) as step:
                update = kernel.load(
                    self.updates, (kernel.bind(start + index(step), count), column)
                )
                if self.kind != "replace":
                    update = COMBINERS[self.kind](total, update)
                kernel.assign(total, update)
            kernel.store((row, column), total)

    def emit_updates(self, kernel: KernelBuilder, place: Callable[[Shape], Shape]) -> None:
        """The threads of the first update to a row make all that follow it there."""
        (height, width), (count,) = self.x.shape, self.rows.shape

        def row_of(update: Expr | Dim) -> Expr:
            return kernel.load(self.rows, (kernel.bind(update, count),))

        with each_thread(kernel, count * width) as number:
            first, column = unflatten(number, (count, width))
            row, start = row_of(first), kernel.let(index(first))
            is_first = start.equals(0) | ~row_of(dims.maximum(first - 1, 0)).equals(row)
            with kernel.when(is_first & (row >= 0) & (row < index(height))):
                end = _bisect(kernel, start + 1, index(count), count, lambda at: row_of(at) <= row)
                at = place((kernel.bind(row, height), column))
                if self.kind == "replace":
                    last = kernel.bind(end - 1, count)
                    kernel.store(at, kernel.load(self.updates, (last, column)))
                    return
                total = kernel.variable(kernel.stored(at))
                with kernel.loop(kernel.bind(end - start, count + 1)) as step:
                    update = kernel.load(self.updates, (kernel.bind(first + step, count), column))
                    kernel.assign(total, COMBINERS[self.kind](total, update))
                kernel.store(at, total)


def sorted_scatter(node: ops.ScatterRows, target: Target, choices: Choices) -> Value:
    if (count := node.rows.shape[0]) == 0:
        return node.x
    rows, updates = node.rows, node.updates
    if not node.ascending:
        fold = ConstantFolder(()).fold  # constant rows are sorted now
        order = fold(ops.TopPositions(rows, count, False))
        rows, updates = fold(ops.Gather(rows, order, 0)), ops.Gather(updates, order, 0)
    return SortedScatter(node.x, rows, updates, node.kind)
