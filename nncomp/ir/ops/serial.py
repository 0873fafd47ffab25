"""Ops in which each element depends on earlier ones, so that each is a small loop program."""

from collections.abc import Callable, Sequence

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Shape
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, literal, maximum, minimum
from nncomp.ir.ops.kinds import COMBINERS, Serial, common_dtype, identity
from nncomp.ir.types import NUMBERS, TensorType, computed_as, replaced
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
        """Lines that lie side by side share vectors."""
        dtype, (*outer, width) = computed_as(self.dtype), replaced(self.shape, self.axis, 1)
        lanes = 2 * kernel.target.lanes if dims.typical(width) >= kernel.target.lanes > 1 else 1
        extents = (*outer, dims.ceildiv(width, lanes))
        with kernel.parallel(extents, 4 * self.type.size // lanes) as (*line, part):
            for column, mask in kernel.vectors_of_part(width, lanes, part, lanes):
                total = kernel.variable(literal(identity(self.kind, dtype), dtype), lanes)
                with kernel.loop(self.shape[self.axis]) as position:
                    index = replaced((*line, column), self.axis, position)
                    element = kernel.load(self.x, index, mask)
                    kernel.assign(total, COMBINERS[self.kind](total, element))
                    kernel.store(index, total, mask)


class ScatterRows(Serial):
    """The matrix `x`, with each row of `updates` put in turn at the row that `rows` names.

    `kind` is "replace", or a way to combine the two. A row that does not exist is skipped.
    """

    x: Value
    rows: Value
    updates: Value
    kind: str = "replace"
    ascending: bool = False  # whether `rows` is known to be sorted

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
        self.emit_updates(kernel, lambda index: index)

    def emit_updates(self, kernel: KernelBuilder, place: Callable[[Shape], Shape]) -> None:
        """Into a result that holds `x` already. `place` gives each element's index there."""
        height, width = self.x.shape
        lanes = 1 if width == 1 else kernel.target.lanes
        with kernel.parallel([], 0), kernel.loop(self.rows.shape[0]) as update:
            given = kernel.load(self.rows, (update,))
            with kernel.when((given >= 0) & (given < expressions.index(height))):
                row = kernel.bind(given, height)
                for column, mask in kernel.vectors(width, lanes):
                    element = kernel.load(self.updates, (update, column), mask)
                    index = place((row, column))
                    if self.kind != "replace":
                        element = COMBINERS[self.kind](kernel.stored(index, mask), element)
                    kernel.store(index, element, mask)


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
