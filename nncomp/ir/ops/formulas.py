"""Reads a tensor of positions back into the formula that made it."""

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.ops.elementwise import Add, Cast, Mul, Sub
from nncomp.ir.ops.indexing import Concat, Gather
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.ops.sources import Constant, Iota, Sizes
from nncomp.ir.ops.views import behind_views
from nncomp.ir.types import replaced
from nncomp.ir.value import Value

_DEEPEST = 8  # ops in the formula of a position, which bounds the search


def is_within(position: Dim, size: Dim) -> bool:
    return dims.at_most(0, position) and dims.at_most(position + 1, size)


def element_formula(x: Value, index: Shape, depth: int = 0) -> Dim | None:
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
            return element_formula(piece, replaced(index, axis, position), depth + 1)
        case Cast(source) if (found := element_formula(source, index, depth + 1)) is not None:
            return found if max(map(abs, dims.bounds(found))) < 2**31 else None
        case Gather(Iota() as line, positions):  # which only checks them
            found = element_formula(positions, index, depth + 1)
            return found if found is not None and is_within(found, line.shape[0]) else None
        case Add() | Sub() | Mul():
            left, right = (
                element_formula(y, broadcast_index(y.shape, index), depth + 1) for y in x.operands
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
