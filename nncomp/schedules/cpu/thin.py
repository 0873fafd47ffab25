"""Products that use each element of a computed right operand only a few times.

Weights are packed at compile time. Such an operand would be packed in every run, which costs more
than the product, so it is read where it lies.
"""

from nncomp.ir import dims, ops
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu.columns import FEWEST_COLUMNS, is_large
from nncomp.schedules.cpu.matmul import packed_product

_MOST_USES_IN_PLACE = 16  # with more, rows that lie far apart evict each other from the cache
_LEAST_RATIO = 4  # of the sides, before a smaller operand to pack repays a transposed result
_NARROW = 64  # columns, which a few strips cover
_MANY = 1 << 18  # elements, which no longer stay in the cache from one strip to the next
_BAND = 128  # rows


def _summed_by_bands(column: Value, matrix: Value) -> Value:
    """Split-K. A thread then reads whole rows, where it would have gone down a narrow strip."""
    axis, depth = matrix.rank - 2, matrix.shape[-2]

    def in_bands(x: Value) -> Value:
        whole = ops.Slice(x, axis, 0, depth // _BAND * _BAND)
        return ops.Reshape(whole, (*x.shape[:axis], depth // _BAND, _BAND, x.shape[-1]))

    sums = ops.reduce(in_bands(column) * in_bands(matrix), "sum", [axis + 1])
    y = ops.pick(ops.reduce(sums, "sum", [axis]), axis, 0)
    if (rest := depth % _BAND) == 0:
        return y
    column, matrix = (ops.Slice(x, axis, depth - rest, rest) for x in (column, matrix))
    return y + ops.reduce(column * matrix, "sum", [axis])


def thin_matmul(node: ops.MatMul, target: Target, choices: Choices) -> Value | None:
    types = {products.stored_type(x) for x in node.operands}
    if types != {"float32"} or node.right.follows_from_constants:
        return None
    left, right = products.with_equal_rank(node.left, node.right)
    depth, columns = map(dims.typical, right.shape[-2:])
    uses = dims.typical(node.type.size) * depth / max(dims.typical(right.type.size), 1)
    by_column = products.is_by_column(right)
    is_row = uses <= 1 and left.shape[-2] == 1
    is_deep = not dims.at_most(right.shape[-2], max(_MANY // max(columns, 1), 2 * _BAND) - 1)
    if right.shape[-1] == 1 or (by_column and left.shape[-2] == 1):
        y = ops.reduce(left * ops.swap_last_axes(right), "sum", [left.rank - 1])
    elif is_row and columns >= FEWEST_COLUMNS and is_large(node):
        y = ops.reduce(ops.swap_last_axes(left) * right, "sum", [left.rank - 2])
    elif is_row and is_deep and columns > _NARROW:
        y = _summed_by_bands(ops.swap_last_axes(left), right)
    elif by_column and _LEAST_RATIO * uses <= min(depth, columns):
        left, right = ops.swap_last_axes(right), ops.swap_last_axes(left)
        y = ops.swap_last_axes(packed_product(left, right, target, Choices()))
    elif not by_column and uses <= _MOST_USES_IN_PLACE:
        packed = packed_product(left, right, target, choices)
        (unstored,) = packed.panels.operands
        y = packed.rebuilt([left, unstored])
    else:
        return None
    return ops.reshape(y, node.shape)
