"""Views: the same elements under other indices."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.ops.kinds import Rearrangement, View, broadcast_index, broadcast_shapes
from nncomp.ir.types import TensorType, flatten, replaced, unflatten
from nncomp.ir.value import Value


class Reshape(Rearrangement):
    sizes: Shape

    def infer(self) -> TensorType:
        result = TensorType(self.x.dtype, self.sizes)
        self.require_equal(self.x.type.size, result.size, f"the elements do not fill {result}")
        return result

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0].reshape(dims.static(self.sizes))

    def source_index(self, index: Shape) -> Shape:
        return _reindex(index, self.shape, self.x.shape)

    def result_index(self, index: Shape) -> Shape:
        return _reindex(index, self.x.shape, self.shape)


def _reindex(index: Shape, source: Shape, target: Shape) -> Shape:
    result: list[Dim] = []
    for mine, theirs in _matching_runs(source, target):
        result += unflatten(flatten(index[mine], source[mine]), target[theirs])
    return tuple(result)


def _matching_runs(source: Shape, target: Shape) -> Iterator[tuple[slice, slice]]:
    """Runs of axes with equal products. Indices stay simple if each run is treated alone."""
    ends = {dims.product(target[:end]): end for end in range(len(target))}
    start = other_start = 0
    for end in range(1, len(source)):
        if (other_end := ends.get(dims.product(source[:end]), 0)) > other_start:
            yield slice(start, end), slice(other_start, other_end)
            start, other_start = end, other_end
    yield slice(start, None), slice(other_start, None)


class Transpose(Rearrangement):
    permutation: tuple[int, ...]

    def infer(self) -> TensorType:
        self.require(
            sorted(self.permutation) == list(range(self.x.rank)),
            f"{list(self.permutation)} is not a permutation of the axes",
        )
        return TensorType(self.x.dtype, self.result_index(self.x.shape))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0].transpose(self.permutation)

    def source_index(self, index: Shape) -> Shape:
        return tuple(index[self.permutation.index(axis)] for axis in range(self.rank))

    def result_index(self, index: Shape) -> Shape:
        return tuple(index[axis] for axis in self.permutation)


class Slice(View):
    """`length` elements of one axis, from `start` by `step`. All of them must exist."""

    axis: int
    start: Dim
    length: Dim
    step: int = 1

    def infer(self) -> TensorType:
        self.require(0 <= self.axis < self.x.rank and self.step, "the axis or step is not valid")
        # An empty slice reads nothing, wherever it starts.
        for end in (self.start, self.start + (self.length - 1) * self.step):
            for excess in (-end, end + 1 - self.x.shape[self.axis]):
                self.require_at_most(dims.minimum(excess, self.length), 0, "the slice is too long")
        return TensorType(self.x.dtype, replaced(self.x.shape, self.axis, self.length))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        whole = (slice(None),) * self.axis
        return operands[0][*whole, self.start :: self.step][*whole, : self.length]

    def source_index(self, index: Shape) -> Shape:
        return replaced(index, self.axis, self.start + index[self.axis] * self.step)


class SlidingWindows(View):
    """Several axes in place of one, each with its own step along it. All elements must exist."""

    axis: int
    start: Dim
    lengths: Shape
    steps: Shape
    rereads = True

    def infer(self) -> TensorType:
        fits = 0 <= self.axis < self.x.rank and len(self.lengths) == len(self.steps)
        rises = all(dims.at_most(0, step) for step in self.steps)
        self.require(fits and rises, "the axis or a step is not valid")
        last = self._position([length - 1 for length in self.lengths])
        for excess in (-self.start, last + 1 - self.x.shape[self.axis]):
            excess = dims.minimum(excess, dims.product(self.lengths))
            self.require_at_most(excess, 0, "the windows reach too far")
        before, after = self.x.shape[: self.axis], self.x.shape[self.axis + 1 :]
        return TensorType(self.x.dtype, (*before, *self.lengths, *after))

    def _position(self, index: Sequence[Any]) -> Any:
        return self.start + sum(at * step for at, step in zip(index, self.steps))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        positions = self._position(list(np.indices(dims.static(self.lengths))))
        return np.take(operands[0], positions, self.axis)

    def source_index(self, index: Shape) -> Shape:
        end = self.axis + len(self.steps)
        return *index[: self.axis], self._position(index[self.axis : end]), *index[end:]


class RelativeShift(View):
    """A square matrix from one of n rows, in which column `n - 1 + d` is for the distance d."""

    def infer(self) -> TensorType:
        self.require(self.x.rank >= 2, "its operand is no matrix")
        rows, columns = self.x.shape[-2:]
        self.require_at_most(2 * rows - 1, columns, "a distance has no column")
        return TensorType(self.x.dtype, replaced(self.x.shape, -1, rows))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        rows, columns = np.indices(dims.static(self.shape[-2:]))
        return operands[0][..., rows, columns - rows + len(rows) - 1]

    def source_index(self, index: Shape) -> Shape:
        return *index[:-1], index[-1] - index[-2] + self.shape[-1] - 1


class Broadcast(View):
    sizes: Shape
    rereads = True

    def infer(self) -> TensorType:
        return TensorType(self.x.dtype, broadcast_shapes(self, self.sizes, self.x.shape))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.broadcast_to(operands[0], dims.static(self.shape))

    def source_index(self, index: Shape) -> Shape:
        return broadcast_index(self.x.shape, index)


def reshape(x: Value, shape: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(shape) else Reshape(x, tuple(shape))


def flat(x: Value) -> Value:
    return reshape(x, (x.type.size,))


def broadcast(x: Value, shape: Sequence[Dim]) -> Value:
    return x if x.shape == tuple(shape) else Broadcast(x, tuple(shape))


def behind_views(x: Value, index: Sequence[Dim]) -> tuple[Value, Shape]:
    """The first value that is no view, and the index of the same element in it."""
    at = tuple(index)
    while isinstance(x, View):
        at, x = x.source_index(at), x.x
    return x, at


def swap_last_axes(x: Value) -> Value:
    order = (*range(x.rank - 2), x.rank - 1, x.rank - 2)
    return x.x if isinstance(x, Transpose) and x.permutation == order else Transpose(x, order)


def along(x: Value, axis: int, rank: int) -> Value:
    """A vector, shaped to broadcast along one axis of a tensor of `rank`."""
    return reshape(x, (x.type.size,) + (1,) * (rank - 1 - axis))
