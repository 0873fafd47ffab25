"""Scores by relative position, as in DeBERTa, without a gather of single elements.

    (q @ table)[i, positions[i, j]]  ->  (q @ table[:, diagonals])[i, j - i + n - 1]

That holds where `positions` is constant along its diagonals. The right side is Transformer-XL's
relative shift: a view, of a product with only the columns that this length needs.
"""

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Shape
from nncomp.ir.folding import ConstantFolder
from nncomp.ir.ops.formulas import element_formula
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.ops.views import RelativeShift, behind_views
from nncomp.ir.types import probes_of
from nncomp.ir.value import Value
from nncomp.passes.engine import has_one_user, rule

_MOST_VALUES = 128  # in the formula of the positions


@rule(ops.GatherElements)
def shift_relative_scores(node: ops.GatherElements) -> Value | None:
    product, positions = node.x, node.indices
    if not isinstance(product, ops.MatMul) or not has_one_user(product):
        return None
    length = node.shape[-1]
    is_square = node.axis == node.rank - 1 and node.shape[:-1] == product.shape[:-1]
    is_square = is_square and node.shape[-2] == length and 0 not in node.shape
    # With up to twice the columns, the larger product still costs less than the gather did.
    if not is_square or dims.typical(length) > dims.typical(product.shape[-1]):
        return None
    matrix = _toeplitz_matrix(positions.x if isinstance(positions, ops.Broadcast) else positions)
    if matrix is None or matrix.shape[-2:] != (length, length):
        return None
    last = ops.sizes([length - 1])
    distances = ops.Iota(2 * length) - last  # the last one is spare, and keeps the count from -1
    firsts = ops.clip(-distances, 0, None) * ops.sizes([length]) + ops.clip(distances, 0, last)
    folder = ConstantFolder(())
    diagonals = folder.fold(ops.Gather(folder.fold(ops.flat(matrix)), folder.fold_all(firsts), 0))
    table = product.right
    chosen = ops.broadcast(diagonals, (*table.shape[:-1], 2 * length))
    columns = ops.GatherElements(table, chosen, table.rank - 1, node.from_end)
    return RelativeShift(product.left @ columns)


def _toeplitz_matrix(x: Value) -> Value | None:
    """The one matrix that `x` holds, if each of its diagonals holds one number."""
    if x.rank < 2:
        return None
    if isinstance(x, ops.Constant):
        first = x.data[(0,) * (x.rank - 2)]
        fits = (x.data == first).all() and np.array_equal(first[1:, 1:], first[:-1, :-1])
        return ops.Constant(first) if fits else None
    is_one_matrix = all(size == 1 for size in x.shape[:-2])
    return x if is_one_matrix and _follows_from_distance(x) else None


def _follows_from_distance(root: Value) -> bool:
    """Whether elementwise ops make each element from numbers, and from its row less its column."""
    probes = probes_of(root.shape[-2:])
    next_on_diagonal = {probe: dims.of(probe) + 1 for probe in probes}
    index: Shape = (*[0] * (root.rank - 2), *map(dims.of, probes))
    pending, seen = [(root, index)], set[tuple[Value, Shape]]()
    while pending and len(seen) < _MOST_VALUES:
        if (place := behind_views(*pending.pop())) in seen:
            continue
        seen.add(place)
        x, index = place
        if x.type.size == 1:
            continue
        if (formula := element_formula(x, index)) is not None:
            if dims.substitute(formula, next_on_diagonal) != formula:
                return False
        elif isinstance(x, ops.Elementwise):
            pending += ((y, broadcast_index(y.shape, index)) for y in x.operands)
        else:
            return False
    return not pending
