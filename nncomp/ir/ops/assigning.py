"""`x[a:b, c] = part` as a formula, which fuses and runs in parallel where a scatter cannot.

Exporters write it as a scatter that lists every position. Such lists are read back into slices.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, both, masked
from nncomp.ir.ops.elementwise import Equal, Mod, Where
from nncomp.ir.ops.formulas import element_formula
from nncomp.ir.ops.indexing import within
from nncomp.ir.ops.kinds import Elementwise, Formula, broadcast_index, common_dtype
from nncomp.ir.ops.sources import Constant, Iota
from nncomp.ir.ops.views import Slice, along, broadcast, reshape
from nncomp.ir.types import TensorType, any_index, replaced
from nncomp.ir.value import Value
from nncomp.runtime.dtypes import DTYPE_NAMES


class UpdateSlice(Formula):
    """`x`, with `part` in place of the box that begins at `starts`. The box must lie within `x`.

    Where nothing needs `x` afterwards, the result takes its memory and only the box is written.
    """

    x: Value
    part: Value
    starts: Shape

    def infer(self) -> TensorType:
        self.require(self.x.rank == self.part.rank == len(self.starts), "the ranks differ")
        for start, length, size in zip(self.starts, self.part.shape, self.x.shape):
            for excess in (-start, start + length - size):
                self.require_at_most(dims.minimum(excess, length), 0, "the part does not fit")
        return TensorType(common_dtype(self, self.operands, DTYPE_NAMES), self.x.shape)

    @property
    def cut_axes(self) -> list[int]:
        return [axis for axis, size in enumerate(self.shape) if self.part.shape[axis] != size]

    def overwritten(self) -> Value:
        """What `x` holds in the box."""
        box = self.x
        for axis in self.cut_axes:
            box = Slice(box, axis, self.starts[axis], self.part.shape[axis])
        return box

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        result, part = operands[0].copy(), operands[1]
        result[tuple(slice(at, at + size) for at, size in zip(self.starts, part.shape))] = part
        return result

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        source, axes = [at - start for at, start in zip(index, self.starts)], self.cut_axes
        inside = within([source[axis] for axis in axes], [self.part.shape[axis] for axis in axes])
        new = kernel.load(self.part, broadcast_index(self.part.shape, source), both(mask, inside))
        return masked(inside, new, kernel.load(self.x, index, mask))


class Trimmed(Elementwise):
    """`x`, of which only the elements that `is_used` marks mean anything. The others are zeros,
    except in a state that is updated in place, which keeps what it held."""

    x: Value
    is_used: Value

    def infer_dtype(self) -> str:
        return self.x.dtype

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.where(operands[1], operands[0], np.zeros((), operands[0].dtype))

    def combine(self, kernel: KernelBuilder, mask: Mask, *elements: Expr) -> Expr:
        return masked(elements[1], elements[0], 0)


def assign_slices(x: Value, part: Value, slices: Mapping[int, tuple[Dim, int]]) -> Value:
    """`part` has the rank of `x`. `slices` has a start and a step for each axis that they cut."""
    if 0 in part.shape:
        return x
    part = broadcast(part, [(part if at in slices else x).shape[at] for at in range(x.rank)])
    starts = tuple(slices[axis][0] if axis in slices else 0 for axis in range(x.rank))
    for axis, (_, step) in slices.items():
        if step > 1 and part.shape[axis] != 1:  # the elements between are written back
            length = dims.maximum((part.shape[axis] - 1) * step + 1, 0)
            part = Slice(_repeated(part, axis, step), axis, 0, length)
    kept = UpdateSlice(x, part, starts).overwritten()
    for axis, (_, step) in slices.items():
        if step > 1 and part.shape[axis] != 1:
            offset = Iota(part.shape[axis])
            is_hit = Equal(Mod(offset, offset.like(step)), offset.like(0))
            part = Where(along(is_hit, axis, x.rank), part, kept)
    return part if part.shape == x.shape else UpdateSlice(x, part, starts)


def _repeated(x: Value, axis: int, times: int) -> Value:
    """Unlike a gather, this is read in whole vectors, and `x` may be empty."""
    if times == 1:
        return x
    leading, trailing = x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = broadcast(reshape(x, (*leading, 1, *trailing)), (*leading, times, *trailing))
    return reshape(spread, replaced(x.shape, axis, x.shape[axis] * times))


def scatter_as_slices(x: Value, points: Sequence[Value], updates: Value) -> Value | None:
    """If each of `points` is fixed, or rises evenly along the next leading axis of `updates`."""
    rest = x.shape[len(points) :]
    # Each point is read at a symbolic index, and must come out as a start plus a step times it.
    grid = updates.shape[: updates.rank - len(rest)]
    index = tuple(0 if n == 1 else probe for probe, n in zip(any_index(grid), grid))
    unused = [(probe, count) for probe, count in zip(index, grid) if count != 1]
    origin = {dims.symbols(probe)[0]: 0 for probe, _ in unused}
    counts, slices = [], {}
    for axis, (point, size) in enumerate(zip(points, x.shape)):
        if (position := element_formula(point, broadcast_index(point.shape, index))) is None:
            return None
        start = dims.substitute(position, origin)
        probe, count = unused.pop(0) if unused and position != start else (0, 1)
        step = dims.substitute(position, dict.fromkeys(origin, 1)) - start or 1
        if not isinstance(step, int) or step < 0 or position != start + step * probe:
            return None
        start += size if count == 1 and dims.at_most(start, -1) else 0
        # A position that may be out of range is left to the scatter, which reports it.
        end = start + (count - 1) * step + 1
        if not (dims.at_most(0, start) and dims.at_most(start, size) and dims.at_most(end, size)):
            return None
        counts.append(count)
        slices[axis] = start, step
    if unused or updates.dtype != x.dtype:
        return None
    if isinstance(x, Constant) and not x.data.ravel().view(np.uint8).any():
        x = broadcast(x.like(0), x.shape)  # an exporter stores the whole of `zeros_like`
    return assign_slices(x, reshape(updates, (*counts, *rest)), slices)
