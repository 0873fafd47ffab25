"""Converters that read or write at positions that a tensor gives."""

from collections.abc import Sequence
from typing import Any

from nncomp.frontend.torch.call import Call, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.ops.kinds import identity
from nncomp.ir.types import FLOATS
from nncomp.ir.value import Value

_FEW_INDICES = 1 << 10  # cost nothing to read twice, for a message that names the line


@converts("embedding")
def embedding(call: Call, table: Value, indices: Value, *_: Any) -> Value:
    return index_select(call, table, 0, indices)


def _limits(x: Value) -> tuple[Dim, Dim] | None:
    """Of the elements, where they are as plain as a model's positions are."""
    match x:
        case ops.Constant(data) if data.size:
            return int(data.min()), int(data.max())
        case ops.Sizes((size,)):
            return size, size
        case ops.Iota(length):
            return 0, length - 1
        case ops.View() | ops.Lookup():
            return _limits(x.x)
        case ops.Mul(a, b) if ops.scalar(b) == 1:
            return _limits(a)
        case ops.Add(a, b) if (second := _limits(b)) and (first := _limits(a)):
            return first[0] + second[0], first[1] + second[1]
    return None


def _check_range(call: Call, indices: Value, size: Dim, from_end: bool = False) -> None:
    """Gather takes any index `from_end`, and checks only those whose elements are read."""
    if call.is_all_read and dims.typical(indices.type.size) > _FEW_INDICES:
        return
    lowest, known = -size if from_end else 0, _limits(indices)
    if known and dims.at_most(lowest, known[0]) and dims.at_most(known[1] + 1, size):
        return
    any_index = ops.sizes([indices.type.size]) > 0
    while isinstance(indices, ops.Rearrangement | ops.Broadcast):
        indices = indices.x
    wide = ops.cast(indices, "int64")
    wrong = (wide < ops.sizes([lowest])) | (wide >= ops.sizes([size]))
    call.onnx.check(wrong & any_index, f"an index is out of range for an axis of size {size}")


@converts("index_select")
def index_select(call: Call, x: Value, axis: int, indices: Value) -> Value:
    _check_range(call, indices, x.shape[axis])
    return ops.Gather(x, indices, axis % x.rank)


@converts("gather")
def gather(call: Call, x: Value, axis: int, indices: Value, *_: Any) -> Value:
    _check_range(call, indices, x.shape[axis])
    return ops.GatherElements(x, indices, axis % x.rank, from_end=False)


@converts("scatter.src", "scatter.value")
def scatter(
    call: Call, x: Value, axis: int, indices: Value, source: Any, kind: str = "replace"
) -> Value:
    _check_range(call, indices, x.shape[axis])
    source = call.value(source)
    for at, size in enumerate(indices.shape[: source.rank]):
        source = ops.Slice(source, at, 0, size)
    return ops.scatter_elements(x, indices, source, axis % x.rank, kind)


@converts("scatter_add")
def scatter_add(call: Call, x: Value, axis: int, indices: Value, source: Value) -> Value:
    return scatter(call, x, axis, indices, source, "sum")


@converts("scatter_reduce")
def scatter_reduce(call: Call, x: Value, axis: int, indices: Value, *rest: Any) -> Value:
    source, reduction, includes_own = rest
    kind = {"prod": "product", "amax": "max", "amin": "min"}.get(reduction, "sum")
    x = x if includes_own else scatter(call, x, axis, indices, identity(kind, x.dtype))
    y = scatter(call, x, axis, indices, source, kind)
    if reduction != "mean":
        return y
    counts = scatter(call, ops.broadcast(x.like(includes_own), x.shape), axis, indices, 1, "sum")
    counts = ops.clip(counts, 1, None)
    return y / counts if y.dtype in FLOATS else ops.floor_divide(y, counts)


@converts("masked_scatter")
def fill_in_order(call: Call, x: Value, mask: Value, source: Value) -> Value:
    """How a vision-language model puts an image's tokens among the text's."""
    flags = ops.reshape(ops.broadcast(mask, call.shape), (dims.product(call.shape),))
    ranks = ops.cumulate(ops.cast(flags, "int64"), "sum", 0)
    taken = ops.reduce(ops.cast(flags, "int64"), "sum", [0])
    call.onnx.check(taken > ops.sizes([source.type.size]), "the source has too few elements")
    # The ranks count from 1, so an element is added in front for those before the first.
    stock = ops.Pad(ops.flat(source), source.like(0), (1,), (0,))
    return ops.Where(mask, ops.reshape(ops.Gather(stock, ranks, 0), call.shape), x)


def _true_points(call: Call, mask: Value) -> list[Value]:
    """For each axis, where along it the true elements lie."""
    return ops.coordinates(call.onnx.true_positions(mask), mask.shape)


@converts("nonzero.default")
def nonzero(call: Call, x: Value) -> Value:
    return ops.Concat(tuple(ops.along(points, 0, 2) for points in _true_points(call, x)), 1)


@converts("masked_select")
def masked_select(call: Call, x: Value, mask: Value) -> Value:
    mask = ops.broadcast(mask, x.shape)
    return index(call, ops.broadcast(x, mask.shape), [mask])


def _indexed_axes_first(
    call: Call, x: Value, given_indices: Sequence[Value | None], checked: bool = True
) -> tuple[list[int], list[Value], int]:
    """An order of the axes, the index tensors, and where their shape goes in the result."""
    indices: list[Value | None] = []
    for given in given_indices:
        if given and given.dtype in ("bool", "uint8"):
            given.require(given.rank, "a mask needs an axis")
            for sizes in zip(given.shape, x.shape[len(indices) :]):
                given.require_equal(*sizes, "the mask does not fit")
            indices += _true_points(call, given)
        else:
            if given and checked:
                _check_range(call, given, x.shape[len(indices)], from_end=True)
            indices.append(given)
    axes = [axis for axis, given in enumerate(indices) if given]
    points = [given for given in indices if given]
    place = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    return axes + [axis for axis in range(x.rank) if axis not in axes], points, place


@converts("_unsafe_index")
def index_in_range(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    return index(call, x, indices, checked=False)


@converts("index.Tensor")
def index(call: Call, x: Value, indices: Sequence[Value | None], checked: bool = True) -> Value:
    order, points, place = _indexed_axes_first(call, x, indices, checked)
    if len(points) == 1:
        return ops.Gather(x, points[0], place)
    x, rows = ops.Transpose(x, tuple(order)), ops.sizes([0])
    for point, size in zip(points, x.shape):
        rows = rows * ops.sizes([size]) + ops.checked_positions(point, size)
    merged = ops.Reshape(x, (dims.product(x.shape[: len(points)]), *x.shape[len(points) :]))
    return ops.Gather(ops.move_axis(merged, 0, place), rows, place)


@converts("index_put")
def index_put(
    call: Call, x: Value, indices: Sequence[Value | None], updates: Value, add: bool
) -> Value:
    mask, updates = indices[0], call.value(updates)
    if len(indices) == 1 and mask and mask.dtype == "bool" and updates.type.size == 1:
        mask = ops.reshape(mask, mask.shape + (1,) * (x.rank - mask.rank))
        updates = ops.reshape(updates, ())
        return ops.Where(mask, x + updates if add else updates, x)
    order, points, place = _indexed_axes_first(call, x, indices)
    count = max(point.rank for point in points)
    updates = ops.reshape(
        updates, (1,) * (x.rank - len(points) + count - updates.rank) + updates.shape
    )
    updates = ops.Transpose(
        updates, (*range(place, place + count), *range(place), *range(place + count, updates.rank))
    )
    y = ops.scatter_points(
        ops.Transpose(x, tuple(order)), points, updates, "sum" if add else "replace"
    )
    return ops.Transpose(y, tuple(map(order.index, range(x.rank))))
