"""Finds the distinct slices of a tensor along an axis."""

from typing import Literal

from nncomp.frontend.common.sizes import SizeReader
from nncomp.ir import dims, ops
from nncomp.ir.value import Value


def unique(
    reader: SizeReader,
    x: Value,
    axis: int,
    order_by: Literal["value", "appearance", "run"],
    merges_nans: bool,
) -> list[Value]:
    """The slices, where each first lies, the number that each of `x` has among them, and their
    counts. By "run", only equal neighbours are merged."""
    length = x.shape[axis]
    (width,) = dims.static([dims.product(x.shape[:axis] + x.shape[axis + 1 :])])
    numbers = ops.cast(x, "uint8") if x.dtype == "bool" else x
    rows = ops.Reshape(ops.move_axis(numbers, axis, 0), (length, width))
    order: Value = ops.Iota(length)
    for column in reversed(range(0 if order_by == "run" else width)):  # stable, so last key first
        keys = ops.Gather(ops.pick(rows, 1, column), order, 0)
        order = ops.Gather(order, ops.TopPositions(keys, length, False), 0)
    earlier = ops.Gather(order, ops.Maximum(ops.Iota(length) - 1, order.like(0)), 0)
    a, b = ops.Gather(rows, order, 0), ops.Gather(rows, earlier, 0)
    same: Value = ops.Equal(a, b)
    if merges_nans:
        same |= ops.Not(ops.Equal(a, a)) & ops.Not(ops.Equal(b, b))
    starts = ops.Not(ops.flat(ops.reduce(same, "min", [1]))) | (ops.Iota(length) < 1)
    firsts: Value = ops.Gather(order, reader.true_positions(starts), 0)
    (count,), groups = firsts.shape, ops.cumulate(ops.cast(starts, "int64"), "sum", 0) - 1
    if order_by == "appearance":
        firsts, appearance = ops.top(firsts, count, 0, largest=False)
        groups = ops.Gather(ops.TopPositions(appearance, count, False), groups, 0)
    inverse = ops.scatter_points(groups, [order], groups)
    zeros = ops.broadcast(groups.like(0), (count,))
    counts = ops.scatter_points(zeros, [groups], groups.like(1), "sum")
    return [ops.Gather(x, firsts, axis), firsts, inverse, counts]
