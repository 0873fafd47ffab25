"""The one op behind TopK, sorting and Unique, and its heap."""

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, any_lane, below, index, lane, minimum, select
from nncomp.ir.ops.kinds import Serial, common_dtype
from nncomp.ir.types import FLOATS, NUMBERS, TensorType, bits, integer_range, replaced
from nncomp.ir.value import Value

LOW_WORD = (1 << 32) - 1


class TopPositions(Serial):
    """Where the `count` largest or smallest elements of the last axis are, best first.

    Of equal elements the earlier wins, and a NaN is larger than any number.
    """

    x: Value
    count: Dim
    largest: bool
    rereads = True

    def infer(self) -> TensorType:
        common_dtype(self, [self.x], NUMBERS)
        self.require(self.x.rank > 0, "a scalar has no axis")
        self.require_at_most(self.count, self.x.shape[-1], "more elements are wanted than exist")
        return TensorType("int64", replaced(self.x.shape, -1, self.count))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (x,) = operands
        if not self.largest:
            return np.argsort(x, kind="stable")[..., : self.count]
        return (x.shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable"))[..., ::-1][
            ..., : self.count
        ]

    def beats(self, kernel: KernelBuilder, row: Shape, first: Expr, second: Expr) -> Expr:
        """Whether the first position comes before the second in the result."""
        a, b = (
            kernel.load(self.x, (*row, kernel.bind(at, self.x.shape[-1]))) for at in (first, second)
        )
        a, b = (a, b) if self.largest else (b, a)
        above, under = a > b, a < b
        if self.x.dtype in FLOATS:
            above, under = above | (a.is_nan() & ~b.is_nan()), under | (b.is_nan() & ~a.is_nan())
        return kernel.let(above | (~under & (first < second)))

    def emit(self, kernel: KernelBuilder) -> None:
        count, length = self.count, self.x.shape[-1]
        tasks = kernel.parallel(self.shape[:-1], self.x.type.size + 200 * self.type.size)
        with tasks as row, kernel.when(below(0, count)):
            heap = _Heap(kernel, self, row)
            with kernel.loop(count) as place:
                kernel.store((*row, place), heap.entry(place))
            with kernel.loop(count // 2) as step:
                place = count // 2 - 1 - step
                heap.sink(heap.at(place), place, count)
            if count != length:
                self._offer_the_rest(kernel, heap, row)
            with kernel.loop(count) as step:
                end = count - 1 - step
                worst = heap.at(0)
                heap.sink(heap.at(end), 0, end)
                kernel.store((*row, end), heap.position(worst))

    def _offer_the_rest(self, kernel: KernelBuilder, heap: "_Heap", row: Shape) -> None:
        """Few elements beat the worst one so far, so a vector of them is turned down at once."""
        lanes, length = kernel.target.lanes, self.x.shape[-1]

        def worst() -> Expr:
            return kernel.load(self.x, (*row, kernel.bind(heap.position(heap.at(0)), length)))

        def offer(first: Dim, amount: Dim) -> None:
            with kernel.loop(amount) as step:
                entry = heap.entry(first + step)
                with kernel.when(heap.beats(entry, heap.at(0))):
                    heap.sink(entry, 0, self.count)

        bar, vectors = kernel.variable(worst()), (length - self.count) // lanes
        with kernel.loop(vectors) as vector:
            first = self.count + vector * lanes
            elements = kernel.load(self.x, (*row, first + lane(lanes)))
            with kernel.when(any_lane(~(elements <= bar if self.largest else elements >= bar))):
                offer(first, lanes)
                kernel.assign(bar, worst())
        offer(self.count + vectors * lanes, (length - self.count) % lanes)


class _Heap:
    """A row of the result, with the worst entry on top. An entry is a position. Where both fit in
    it, the element's rank lies above that, so that the better entry is simply the greater."""

    def __init__(self, kernel: KernelBuilder, node: TopPositions, row: Shape) -> None:
        self._kernel, self._node, self._row = kernel, node, row
        self._ranked = bits(node.x.dtype) <= 32 and dims.at_most(node.x.shape[-1], LOW_WORD)

    def entry(self, position: Dim) -> Expr:
        if not self._ranked:
            return index(position)
        rank = sort_key(self._kernel.load(self._node.x, (*self._row, position)))
        rank = rank if self._node.largest else ~rank
        return self._kernel.let(rank << 32 | index(LOW_WORD - position))

    def position(self, entry: Expr) -> Expr:
        return ~entry & LOW_WORD if self._ranked else entry

    def beats(self, first: Expr, second: Expr) -> Expr:
        if self._ranked:
            return self._kernel.let(first > second)
        return self._node.beats(self._kernel, self._row, first, second)

    def at(self, place: Expr | Dim) -> Expr:
        return self._kernel.stored((*self._row, self._kernel.bind(place, self._node.count)))

    def sink(self, entry: Expr, start: Dim, size: Dim) -> None:
        """Put `entry` into the hole at `start`, moving worse children up."""
        kernel, row, count = self._kernel, self._row, self._node.count
        hole, end = kernel.variable(index(start)), index(size)
        sinking = kernel.variable(hole * 2 + 1 < end)
        with kernel.loop(64, sinking):
            places = [kernel.let(minimum(hole * 2 + child, end - 1)) for child in (1, 2)]
            left, right = map(self.at, places)
            right_is_worse = self.beats(left, right)
            worse = kernel.let(select(right_is_worse, right, left))
            kernel.assign(sinking, self.beats(entry, worse))
            with kernel.when(sinking):
                kernel.store((*row, kernel.bind(hole, count)), worse)
                kernel.assign(hole, places[0] + right_is_worse.cast("int64"))
                kernel.assign(sinking, hole * 2 + 1 < end)
        kernel.store((*row, kernel.bind(hole, count)), entry)


def sort_key(x: Expr) -> Expr:
    """An int64 that sorts as `x` does, with zeros equal and NaN above all. It is in the range of
    int32 unless `x` has 64 bits."""
    signed = f"int{max(bits(x.dtype), 32)}"
    lowest, highest = integer_range(signed)
    if x.dtype in FLOATS:
        size = abs(x).bitcast(signed)
        return select(x.is_nan(), highest, select(x < 0.0, -size, size)).cast("int64")
    return x.cast("int64") + lowest if x.dtype.startswith("u") else x.cast("int64")
