"""`x[a:b, c] = part` as a formula, which fuses and runs in parallel where a scatter cannot.

Exporters write it as a scatter that lists every position. Such lists are read back into slices.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.ops.elementwise import Add, And, Cast, Equal, Mod, Mul, Sub, Where
from nncomp.ir.ops.indexing import Concat
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.ops.sources import Constant, Iota, Sizes, sizes
from nncomp.ir.ops.views import along, behind_views, broadcast, reshape
from nncomp.ir.ops.windows import crop_or_pad
from nncomp.ir.types import replaced
from nncomp.ir.value import Value

_DEEPEST = 8  # ops in the formula of a position, which bounds the search


def assign_slices(x: Value, part: Value, slices: Mapping[int, tuple[Dim, int]]) -> Value:
    """`part` has the rank of `x`. `slices` has a start and a step for each axis that they cut."""
    if 0 in part.shape:
        return x
    tests = []
    for axis, (start, step) in slices.items():
        size, count = x.shape[axis], part.shape[axis]
        if (start, step, count) != (0, 1, size):
            offset = Iota(size) - sizes([start])
            inside = (offset >= 0) & (offset < sizes([count * step]))
            if step > 1:
                inside &= Equal(Mod(offset, offset.like(step)), offset.like(0))
            if count != 1:  # a single position broadcasts
                part = crop_or_pad(_repeated(part, axis, step), axis, -start, size)
            tests.append(along(inside, axis, x.rank))
    return Where(functools.reduce(And, tests), part, x) if tests else part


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
    index = tuple(0 if n == 1 else dims.symbol(f"probe{at}", 0, n - 1) for at, n in enumerate(grid))
    unused = [(probe, count) for probe, count in zip(index, grid) if count != 1]
    origin = {dims.symbols(probe)[0]: 0 for probe, _ in unused}
    counts, slices = [], {}
    for axis, (point, size) in enumerate(zip(points, x.shape)):
        if (position := _element(point, broadcast_index(point.shape, index))) is None:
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


def _element(x: Value, index: Shape, depth: int = 0) -> Dim | None:
    """An element of an integer tensor, if it has a formula in the `index`."""
    x, index = behind_views(x, index)
    if x.dtype not in ("int32", "int64") or 0 in x.shape or depth > _DEEPEST:
        return None
    match x:
        case Iota():
            return index[0]
        case Constant(data):
            return _linear(data, index)
        case Sizes(entries) if isinstance(at := x.type.offset(index), int):
            return entries[at]
        case Concat(_, axis) if place := x.locate(index[axis], 1):
            piece, position = place
            return _element(piece, replaced(index, axis, position), depth + 1)
        case Cast(source) if (found := _element(source, index, depth + 1)) is not None:
            return found if max(map(abs, dims.bounds(found))) < 2**31 else None
        case Add() | Sub() | Mul():
            left, right = (
                _element(y, broadcast_index(y.shape, index), depth + 1) for y in x.operands
            )
            return None if left is None or right is None else type(x).formula(left, right)
    return None


def _linear(data: np.ndarray, index: Shape) -> Dim | None:
    """`data[index]`, if it changes by a fixed step along each axis whose position is symbolic."""
    data = data[(*(slice(at, at + 1) if isinstance(at, int) else slice(None) for at in index), ...)]
    element: Dim = int(data.flat[0])
    for axis, at in enumerate(index):
        if data.shape[axis] > 1:
            steps = np.diff(data, axis=axis)
            if (steps != steps.flat[0]).any():
                return None
            element += int(steps.flat[0]) * at
    return element
