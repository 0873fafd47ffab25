"""Converters for the ops that sort, or search in what is sorted."""

import functools
from collections.abc import Callable
from typing import Any

from nncomp.frontend.common.unique import unique
from nncomp.frontend.torch.call import CONVERTERS, Call, converts
from nncomp.frontend.torch.indexing import index_select
from nncomp.ir import ops
from nncomp.ir.dims import Dim
from nncomp.ir.ops.formulas import element_formula
from nncomp.ir.ops.kinds import identity
from nncomp.ir.types import any_index
from nncomp.ir.value import Value


@converts("topk")
def top(call: Call, x: Value, count: Any, axis: int, largest: bool, *_: Any) -> tuple[Value, Value]:
    return ops.top(x, count, axis % x.rank, largest)


@converts("sort.default")
def sort(call: Call, x: Value, axis: int, descending: bool) -> tuple[Value, Value]:
    return ops.top(x, x.shape[axis], axis % x.rank, descending)


@converts("sort.stable")
def stable_sort(call: Call, x: Value, _: Any, axis: int, descending: bool) -> tuple[Value, Value]:
    """Ties always keep their order."""
    return sort(call, x, axis, descending)


@converts("kthvalue")
def nth_smallest(call: Call, x: Value, count: Dim, axis: int, *_: Any) -> list[Value]:
    axis %= x.rank
    return [ops.Slice(y, axis, count - 1, 1) for y in ops.top(x, count, axis, largest=False)]


@converts("median.dim")
def median(call: Call, x: Value, axis: int, keep: bool) -> list[Value]:
    """The lower of two in the middle, or else the first NaN."""
    axis, is_number = axis % x.rank, ops.Equal(x, x)
    _, middle = nth_smallest(call, x, (x.shape[axis] + 1) // 2, axis)
    first_nan = ops.position_of_extreme(ops.cast(is_number, "uint8"), "min", axis)
    position = ops.Where(ops.reduce(is_number, "min", [axis]), middle, first_nan)
    return [ops.GatherElements(x, position, axis), position]


@converts("median.default")
def median_of_all(call: Call, x: Value) -> Value:
    return median(call, ops.flat(x), 0, keep=False)[0]


@converts("nanmedian.dim")
def median_of_numbers(call: Call, x: Value, axis: int, keep: bool) -> list[Value]:
    axis %= x.rank
    count = ops.reduce(ops.cast(ops.Equal(x, x), "int64"), "sum", [axis])
    ordered = sort(call, x, axis, descending=False)  # a NaN goes last
    return [ops.GatherElements(y, (count - 1) / 2, axis) for y in ordered]


@converts("nanmedian.default")
def median_of_all_numbers(call: Call, x: Value) -> Value:
    return median_of_numbers(call, ops.flat(x), 0, keep=False)[0]


def _running_extreme(kind: str, call: Call, x: Value, axis: int) -> list[Value]:
    """With the latest position that holds it."""
    best = ops.cumulate(x, kind, axis % x.rank)
    holds = ops.Equal(x, best) | ops.Not(ops.Equal(x, x))
    return [
        best,
        ops.cumulate(ops.positions(x, axis) * ops.cast(holds, "int64"), "max", axis % x.rank),
    ]


CONVERTERS.update({f"cum{x}": functools.partial(_running_extreme, x) for x in ("max", "min")})


def _distinct(call: Call, x: Value, axis: int | None, order_by: Any) -> list[Value]:
    x, axis = (ops.flat(x), 0) if axis is None else (x, axis)
    x.require(axis >= 0, "torch.export gives a negative `dim` the wrong shape; count it from 0")
    y, _, inverse, counts = unique(call.onnx, x, axis, order_by, merges_nans=False)
    return [y, inverse, counts]


@converts("_unique2")
def distinct_elements(call: Call, x: Value, *_: Any) -> list[Value]:
    """PyTorch sorts them even if it need not."""
    return _distinct(call, x, None, "value")


@converts("unique_dim")
def distinct_slices(call: Call, x: Value, axis: int, *_: Any) -> list[Value]:
    return _distinct(call, x, axis, "value")


@converts("unique_consecutive")
def runs(call: Call, x: Value, _: Any, __: Any, axis: int | None) -> list[Value]:
    return _distinct(call, x, axis, "run")


@converts("searchsorted")
def search(call: Call, rows: Value, x: Any, _: Any, right: bool, side: Any, order: Any) -> Value:
    rows = ops.GatherElements(rows, order, rows.rank - 1) if order else rows
    return ops.place_among(*call.promoted(rows, x), right or side == "right")


@converts("bucketize")
def bucketize(call: Call, x: Any, boundaries: Value, _: Any, right: bool) -> Value:
    return ops.place_among(*call.promoted(boundaries, x), right)


@converts("repeat_interleave.Tensor")
def repeated_positions(call: Call, counts: Value, _: Any) -> Value:
    ends = ops.cumulate(ops.cast(counts, "int64"), "sum", 0)
    total = ops.pick(ops.reduce(ops.cast(counts, "int64"), "sum", [0]), 0, 0)
    (length,) = call.shape or [call.onnx.bind(total, 0)]
    return ops.place_among(ends, ops.Iota(length), after_equals=True)


@converts("_embedding_bag", "_embedding_bag_forward_only")
def bags(call: Call, table: Value, indices: Value, starts: Value, *options: Any) -> list[Value]:
    _, mode, _, weights, _, padding = options
    rows, kind = index_select(call, table, 0, indices), ("sum", "sum", "max")[mode]
    rows = rows * ops.along(weights, 0, 2) if weights else rows
    skipped = ops.along(ops.Equal(indices, indices.like(padding)), 0, 2)
    rows = ops.Where(skipped, rows.like(identity(kind, rows.dtype)), rows) if padding >= 0 else rows
    combine = _by_bag(ops.cast(starts, "int64"), call.shape[0], indices.shape[0])
    y, counts = combine(rows, kind), combine(ops.cast(ops.Not(skipped), rows.dtype), "sum")
    return [ops.Where(counts > 0, y / counts if mode == 1 else y, y.like(0)) if mode else y]


def _by_bag(starts: Value, bags: Dim, items: Dim) -> Callable[[Value, str], Value]:
    """What combines the rows of a matrix from each start to the next."""
    (bag,) = any_index([bags])
    each = items // bags
    if each * bags == items and element_formula(starts, (bag,)) == bag * each:

        def evenly(rows: Value, kind: str) -> Value:
            return ops.pick(
                ops.reduce(ops.Reshape(rows, (bags, each, rows.shape[1])), kind, [1]), 1, 0
            )

        return evenly
    none, ones = (
        ops.broadcast(starts.like(n), (size, 1)) for n, size in ((0, items), (1, *starts.shape))
    )
    begun = ops.ScatterRows(none, starts, ones, "sum", ascending=True)
    places = ops.cumulate(ops.Reshape(begun, (items,)), "sum", 0) - 1

    def unevenly(rows: Value, kind: str) -> Value:
        nothing = ops.broadcast(rows.like(identity(kind, rows.dtype)), (bags, rows.shape[1]))
        return ops.ScatterRows(nothing, places, rows, kind, ascending=True)

    return unevenly
