"""Ops in which each element depends on earlier ones, so that each is a small loop program."""

from collections.abc import Sequence

import numpy as np

from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, below, literal, maximum, minimum, select
from nncomp.ir.ops.kinds import COMBINERS, Serial, common_dtype, identity
from nncomp.ir.types import FLOATS, NUMBERS, TensorType, computed_as, replaced
from nncomp.ir.value import Value
from nncomp.runtime.dtypes import DTYPE_NAMES

_UFUNCS = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}


class Cumulate(Serial):
    """The running "sum", "product", "max" or "min" along an axis, each element included."""

    x: Value
    kind: str
    axis: int

    def infer(self) -> TensorType:
        self.require(self.kind in COMBINERS and 0 <= self.axis < self.x.rank, "it is not valid")
        return TensorType(common_dtype(self, self.operands, NUMBERS), self.x.shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return _UFUNCS[self.kind].accumulate(operands[0], self.axis, operands[0].dtype)

    def emit(self, kernel: KernelBuilder) -> None:
        dtype = computed_as(self.dtype)
        with kernel.parallel(replaced(self.shape, self.axis, 1), 4 * self.type.size) as line:
            total = kernel.variable(literal(identity(self.kind, dtype), dtype))
            with kernel.loop(self.shape[self.axis]) as position:
                index = replaced(line, self.axis, position)
                kernel.assign(total, COMBINERS[self.kind](total, kernel.load(self.x, index)))
                kernel.store(index, total)


class ScatterRows(Serial):
    """The matrix `x`, with each row of `updates` put in turn at the row that `rows` names.

    `kind` is "replace", or a way to combine the two. A row that does not exist is skipped.
    """

    x: Value
    rows: Value
    updates: Value
    kind: str = "replace"

    def infer(self) -> TensorType:
        self.require([x.rank for x in self.operands] == [2, 1, 2], "the ranks must be 2, 1 and 2")
        self.require(self.rows.dtype == "int64", "the rows must be int64")
        self.require(self.kind in ("replace", *COMBINERS), f"there is no reduction {self.kind!r}")
        self.require_equal(self.rows.shape[0], self.updates.shape[0], "each update needs a place")
        self.require_equal(self.x.shape[1], self.updates.shape[1], "the updates do not fit")
        allowed = DTYPE_NAMES if self.kind == "replace" else NUMBERS
        return TensorType(common_dtype(self, (self.x, self.updates), allowed), self.x.shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        result, rows, updates = operands[0].copy(), *operands[1:]
        exists = (rows >= 0) & (rows < len(result))
        if self.kind == "replace":
            result[rows[exists]] = updates[exists]
        else:
            _UFUNCS[self.kind].at(result, rows[exists], updates[exists])
        return result

    def emit(self, kernel: KernelBuilder) -> None:
        height, width = self.shape
        lanes = 1 if width == 1 else kernel.target.lanes
        with kernel.parallel([height], self.type.size // lanes) as (row,):
            for column, mask in kernel.vectors(width, lanes):
                kernel.store((row, column), kernel.load(self.x, (row, column), mask), mask)
        with kernel.parallel([], 0), kernel.loop(self.rows.shape[0]) as turn:
            given = kernel.load(self.rows, (turn,))
            with kernel.when((given >= 0) & (given < expressions.index(height))):
                row = kernel.bind(given, height)
                for column, mask in kernel.vectors(width, lanes):
                    element = kernel.load(self.updates, (turn, column), mask)
                    if self.kind != "replace":
                        element = COMBINERS[self.kind](kernel.stored((row, column), mask), element)
                    kernel.store((row, column), element, mask)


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

    def emit(self, kernel: KernelBuilder) -> None:
        """The result's row is a heap with the worst position on top, and is then sorted."""
        count, length = self.count, self.x.shape[-1]
        with kernel.parallel(self.shape[:-1], 8 * self.x.type.size + 200 * self.type.size) as row:
            with kernel.loop(count) as place:
                kernel.store((*row, place), expressions.index(place))
            with kernel.loop(count // 2) as step:
                place = count // 2 - 1 - step
                self._sink(kernel, row, kernel.stored((*row, place)), place, count)
            with kernel.when(below(0, count)), kernel.loop(length - count) as step:
                candidate = expressions.index(count + step)
                with kernel.when(self.beats(kernel, row, candidate, kernel.stored((*row, 0)))):
                    self._sink(kernel, row, candidate, 0, count)
            with kernel.loop(count - 1) as step:
                end = count - 1 - step
                last = kernel.stored((*row, end))
                kernel.store((*row, end), kernel.stored((*row, 0)))
                self._sink(kernel, row, last, 0, end)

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

    def _sink(self, kernel: KernelBuilder, row: Shape, item: Expr, start: Dim, size: Dim) -> None:
        """Put `item` into the heap's hole at `start`, moving worse children up."""
        hole, end = kernel.variable(expressions.index(start)), expressions.index(size)
        sinking = kernel.variable(hole * 2 + 1 < end)
        with kernel.loop(64, sinking):
            places = [kernel.let(minimum(hole * 2 + child, end - 1)) for child in (1, 2)]
            left, right = (kernel.stored((*row, kernel.bind(at, self.count))) for at in places)
            right_is_worse = self.beats(kernel, row, left, right)
            worse = kernel.let(select(right_is_worse, right, left))
            kernel.assign(sinking, self.beats(kernel, row, item, worse))
            with kernel.when(sinking):
                kernel.store((*row, kernel.bind(hole, self.count)), worse)
                kernel.assign(hole, select(right_is_worse, places[1], places[0]))
                kernel.assign(sinking, hole * 2 + 1 < end)
        kernel.store((*row, kernel.bind(hole, self.count)), item)


class Suppress(Serial):
    """Which boxes survive, taken in order: those that overlap no earlier survivor too much.

    `boxes` is [..., count, 4], as the low and then the high corner. At most `most` survive.
    """

    boxes: Value
    eligible: Value
    threshold: Value
    most: Value
    rereads = True

    def infer(self) -> TensorType:
        types = [x.dtype for x in self.operands]
        self.require(types == ["float32", "bool", "float32", "int64"], "a type is not valid")
        self.require(self.boxes.shape == (*self.eligible.shape, 4), "the shapes do not fit")
        return TensorType("bool", self.eligible.shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        boxes, eligible, threshold, most = operands
        kept, areas = np.zeros_like(eligible), (boxes[..., 2:] - boxes[..., :2]).prod(-1)
        for *row, at in zip(*np.nonzero(eligible)):
            earlier, box = (*row, kept[*row]), boxes[*row, at]
            sides = np.minimum(boxes[earlier][:, 2:], box[2:]) - np.maximum(
                boxes[earlier][:, :2], box[:2]
            )
            shared = sides.clip(0).prod(-1)
            clashes = shared / (areas[earlier] + areas[*row, at] - shared) > threshold
            kept[*row, at] = len(clashes) < most and not clashes.any()
        return kept

    def emit(self, kernel: KernelBuilder) -> None:
        with kernel.parallel(self.shape[:-1], 100 * self.type.size) as row:
            room = kernel.variable(kernel.load(self.most, ()))
            with kernel.loop(self.shape[-1]) as at:
                keep = kernel.variable(kernel.load(self.eligible, (*row, at)) & (room > 0))
                with kernel.loop(at, keep) as earlier, kernel.when(kernel.stored((*row, earlier))):
                    a, b = (
                        [kernel.load(self.boxes, (*row, n, k)) for k in range(4)]
                        for n in (at, earlier)
                    )
                    kernel.assign(keep, ~(_overlap(a, b) > kernel.load(self.threshold, ())))
                kernel.store((*row, at), keep)
                kernel.assign(room, room - keep.cast("int64"))


def _overlap(a: Sequence[Expr], b: Sequence[Expr]) -> Expr:
    """The intersection over the union."""
    down, across = (maximum(minimum(a[k + 2], b[k + 2]) - maximum(a[k], b[k]), 0.0) for k in (0, 1))
    first, second = ((box[2] - box[0]) * (box[3] - box[1]) for box in (a, b))
    return down * across / (first + second - down * across)
