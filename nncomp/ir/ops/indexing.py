"""Ops that choose which element to read: by position, or by the values of an index tensor."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, below, both, masked, select
from nncomp.ir.ops.kinds import Formula, View, common_dtype
from nncomp.ir.ops.sources import Constant
from nncomp.ir.types import TensorType, computed_as, replaced
from nncomp.ir.value import Value
from nncomp.runtime.dtypes import DTYPE_NAMES
from nncomp.runtime.errors import InputError

_FEW_PIECES = 8  # are all computed, so that their loads overlap; of more, only the one wanted


def within(index: Sequence[Dim], shape: Sequence[Dim]) -> Mask:
    return both(
        *(both(below(-1, position), below(position, size)) for position, size in zip(index, shape))
    )


class Concat(Formula):
    pieces: tuple[Value, ...]
    axis: int

    def infer(self) -> TensorType:
        self.require(self.pieces and 0 <= self.axis < self.pieces[0].rank, "the axis is not valid")
        self.require(len({piece.rank for piece in self.pieces}) == 1, "the ranks differ")
        shape = []
        for axis, (size, *others) in enumerate(zip(*(piece.shape for piece in self.pieces))):
            for other in others:
                joined = axis == self.axis
                size = size + other if joined else self.require_equal(size, other, "sizes differ")
            shape.append(size)
        return TensorType(common_dtype(self, self.pieces, DTYPE_NAMES), tuple(shape))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.concatenate(operands, self.axis)

    def locate(self, start: Dim, length: Dim) -> tuple[Value, Dim] | None:
        """The piece that is known to hold this stretch of the axis, and the start within it."""
        for piece in self.pieces:
            if dims.at_most(0, start) and dims.at_most(start + length, piece.shape[self.axis]):
                return piece, start
            start -= piece.shape[self.axis]
        return None

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        lanes = max(1 if mask is None else mask.lanes, *map(dims.lanes, index))
        result = kernel.variable(expressions.literal(0, computed_as(self.dtype)), lanes)
        position = index[self.axis]
        for piece in self.pieces:
            inside = within([position], [piece.shape[self.axis]])
            skips = len(self.pieces) > _FEW_PIECES and inside is not None and inside.lanes == 1
            with kernel.when(inside if skips else None):
                within_piece = replaced(index, self.axis, position)
                element = kernel.load(piece, within_piece, both(mask, inside))
                kernel.assign(result, masked(inside, element, result))
            position -= piece.shape[self.axis]
        return result


class Pad(Formula):
    """Surround with the scalar `fill`. No amount is negative."""

    x: Value
    fill: Value
    before: Shape
    after: Shape

    def infer(self) -> TensorType:
        self.require(len(self.before) == len(self.after) == self.x.rank, "each axis needs amounts")
        self.require(self.fill.rank == 0, "the fill must be a scalar")
        for amount in self.before + self.after:
            self.require_at_most(0, amount, "an amount of padding is negative")
        shape = tuple(
            dims.tidied(sum(parts)) for parts in zip(self.before, self.x.shape, self.after)
        )
        return TensorType(common_dtype(self, self.operands, DTYPE_NAMES), shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        x, fill = operands
        result = np.full(dims.static(self.shape), fill, x.dtype)
        result[tuple(slice(start, start + size) for start, size in zip(self.before, x.shape))] = x
        return result

    def source_index(self, index: Sequence[Dim]) -> Shape:
        return tuple(position - amount for position, amount in zip(index, self.before))

    def inside(self, source: Shape) -> Mask:
        padded = [axis for axis in range(self.rank) if self.shape[axis] != self.x.shape[axis]]
        return within([source[axis] for axis in padded], [self.x.shape[axis] for axis in padded])

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        inside = self.inside(source := self.source_index(index))
        element = kernel.load(self.x, source, both(mask, inside))
        return masked(inside, element, kernel.load(self.fill, ()))


def pad(x: Value, before: Sequence[Dim], after: Sequence[Dim]) -> Value:
    """Pad the trailing axes with zeros."""
    if all(amount == 0 for amount in (*before, *after)):
        return x
    leading = (0,) * (x.rank - len(before))
    return Pad(x, x.like(0), (*leading, *before), (*leading, *after))


class Lookup(Formula):
    """Reads `x` at positions in `indices`. Negative ones count from the end; all are checked."""

    x: Value
    indices: Value
    rereads = True

    def _counts_from_end(self) -> bool:
        return True

    def _check_operands(self, axis: int) -> None:
        self.require(self.indices.dtype in ("int32", "int64"), "indices must be int32 or int64")
        self.require(0 <= axis < self.x.rank, "the axis is not valid")

    def _checked(self, indices: np.ndarray, size: int) -> np.ndarray:
        if not self.type.size:
            return np.zeros_like(indices)
        lowest = -size if self._counts_from_end() else 0
        if len(wrong := indices[(indices < lowest) | (indices >= size)]):
            raise InputError(
                f"{self.describe()}: index {wrong[0]} is out of range for an axis of size {size}"
            )
        return indices

    @property
    def viewed_indices(self) -> Value:
        """What `indices` is a view of. If that is constant, its range may spare the checks."""
        source = self.indices
        while isinstance(source, View):
            source = source.x
        return source

    def all_within(self, size: Dim) -> bool:
        source = self.viewed_indices
        if not isinstance(source, Constant) or not source.data.size:
            return False
        return source.data.min() >= 0 and dims.at_most(int(source.data.max()) + 1, size)

    def _position(
        self, kernel: KernelBuilder, index: Sequence[Dim], axis: int, mask: Mask
    ) -> tuple[Dim, Mask]:
        """The position that `indices` holds at `index`, and the mask that makes it safe to read."""
        given = kernel.load(self.indices, index, mask).cast("int64")
        if self.all_within(self.x.shape[axis]):
            return kernel.bind(masked(mask, given, 0), self.x.shape[axis]), mask
        size = expressions.index(self.x.shape[axis])
        position = select(given < 0, given + size, given) if self._counts_from_end() else given
        position = kernel.let(position)
        valid = kernel.let((position >= 0) & (position < size))
        message = "index ", given, " is out of range for an axis of size ", size
        kernel.check(self, masked(mask, ~valid, False), *message)
        if not dims.at_most(1, self.x.shape[axis]):
            mask = both(mask, valid)
        return kernel.bind(select(valid, position, 0), self.x.shape[axis]), mask


class Gather(Lookup):
    """Like `numpy.take`."""

    axis: int

    def infer(self) -> TensorType:
        self._check_operands(self.axis)
        shape = self.x.shape[: self.axis] + self.indices.shape + self.x.shape[self.axis + 1 :]
        return TensorType(self.x.dtype, shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        x, indices = operands
        if not self.type.size:
            return np.empty(dims.static(self.shape))
        return np.take(x, self._checked(indices, x.shape[self.axis]), self.axis)

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        return kernel.load(self.x, *self._source(kernel, index, mask))

    def _source(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> tuple[Shape, Mask]:
        end = self.axis + self.indices.rank
        position, mask = self._position(kernel, index[self.axis : end], self.axis, mask)
        return (*index[: self.axis], position, *index[end:]), mask


class GatherRows(Gather):
    """A Gather of whole rows, which attention reads where they lie, as in a paged cache."""

    is_cheap = True

    @property
    def has_rows(self) -> bool:
        return dims.at_most(1, self.x.shape[self.axis])

    def row(self, kernel: KernelBuilder, index: Shape) -> Dim:
        """The checked position along `axis` in `x`, which must have rows."""
        return self._source(kernel, index, None)[0][self.axis]


class GatherElements(Lookup):
    """Each element of `indices` replaces the position along `axis` in its own index."""

    axis: int
    from_end: bool = True  # if not, a negative index is out of range

    def _counts_from_end(self) -> bool:
        return self.from_end

    def infer(self) -> TensorType:
        self._check_operands(self.axis)
        self.require(self.indices.rank == self.x.rank, "the ranks differ")
        for axis, (size, limit) in enumerate(zip(self.indices.shape, self.x.shape)):
            if axis != self.axis:
                self.require_at_most(size, limit, "the indices are larger than the data")
        return TensorType(self.x.dtype, self.indices.shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        x, indices = operands
        index: list[Any] = list(np.indices(indices.shape))
        index[self.axis] = self._checked(indices, x.shape[self.axis])
        return x[tuple(index)]

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        position, mask = self._position(kernel, index, self.axis, mask)
        return kernel.load(self.x, replaced(index, self.axis, position), mask)


class GatherND(Lookup):
    """The last axis of `indices` holds a position on each of the axes after the shared ones."""

    shared_axes: int = 0

    def infer(self) -> TensorType:
        self._check_operands(self.shared_axes)
        self.require(self.shared_axes < self.indices.rank, "too many axes are shared")
        end = self.shared_axes + dims.static(self.indices.shape[-1:])[0]
        self.require(self.shared_axes < end <= self.x.rank, "the positions do not fit the data")
        for mine, theirs in zip(self.x.shape[: self.shared_axes], self.indices.shape):
            self.require_equal(mine, theirs, "the shared axes differ")
        return TensorType(self.x.dtype, self.indices.shape[:-1] + self.x.shape[end:])

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        x, indices = operands
        if not math.prod(dims.static(self.shape)):
            return np.empty(dims.static(self.shape))
        shared = np.indices(indices.shape[:-1])[: self.shared_axes]
        chosen = map(self._checked, np.moveaxis(indices, -1, 0), x.shape[self.shared_axes :])
        return x[(*shared, *chosen)]

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        outer, source = index[: self.indices.rank - 1], list(index[: self.shared_axes])
        for part in range(*dims.static(self.indices.shape[-1:])):
            position, mask = self._position(kernel, (*outer, part), len(source), mask)
            source.append(position)
        return kernel.load(self.x, (*source, *index[len(outer) :]), mask)
