"""`x[a:b, c] = part` as a formula, which fuses and runs in parallel where a scatter cannot.

Exporters write it as a scatter that lists every position. Such lists are read back into slices.
"""

import functools
from collections.abc import Mapping, Sequence

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.ops.elementwise import And, Equal, Mod, Where
from nncomp.ir.ops.formulas import element_formula
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.ops.sources import Constant, Iota, sizes
from nncomp.ir.ops.views import along, broadcast, reshape
from nncomp.ir.ops.windows import crop_or_pad
from nncomp.ir.types import any_index, replaced
from nncomp.ir.value import Value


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
