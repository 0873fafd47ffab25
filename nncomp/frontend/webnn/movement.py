"""Operators that move elements. An index that is out of range is clamped, not refused."""

import itertools
from typing import Annotated, Any

from nncomp.frontend.webnn.arguments import (
    MAX_SIZE,
    MOST_PIECES,
    Count,
    Counts,
    Flag,
    Limits,
    NotScalar,
    Number,
    Operand,
    Positives,
    Sizes,
    as_dims,
    integer,
    listed,
    one_of,
    require,
    require_axes,
    require_same_type,
    require_shape,
)
from nncomp.frontend.webnn.arithmetic import saturated
from nncomp.frontend.webnn.operators import onnx, operator
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.types import replaced
from nncomp.ir.value import Value

Indices = Annotated[Value, Limits(("int32", "uint32", "int64"))]


def _require_one_each(x: Value, **lists: tuple[Any, ...]) -> None:
    for name, entries in lists.items():
        require(len(entries) == x.rank, f"{name} needs an entry for each of {x.rank} axes")


@operator
def reshape(x: Operand, new_shape: Sizes) -> Value:
    return ops.Reshape(x, as_dims(new_shape))


@operator
def expand(input: Operand, new_shape: Sizes) -> Value:
    result = ops.broadcast(input, shape := as_dims(new_shape))
    require(result.shape == shape, f"{input.type} does not broadcast to {list(shape)}")
    return result


@operator
def squeeze(input: Operand, axes: Counts | None = None) -> Value:
    return input if axes == () else onnx("Squeeze", input, axes=axes or ())


@operator
def unsqueeze(input: Operand, axes: Counts) -> Value:
    return onnx("Unsqueeze", input, axes=axes)


@operator
def shape(input: NotScalar) -> Annotated[Value, Limits(("int64",), 1, 1)]:
    return onnx("Shape", input)


@operator
def transpose(input: Operand, permutation: Counts | None = None) -> Value:
    return ops.Transpose(
        input, tuple(range(input.rank))[::-1] if permutation is None else permutation
    )


@operator
def reverse(input: Operand, axes: Counts | None = None) -> Value:
    require_axes(input, *axes or ())
    for axis in range(input.rank) if axes is None else axes:
        input = ops.flip(input, axis)
    return input


@operator
def tile(input: Operand, repetitions: Positives) -> Value:
    _require_one_each(input, repetitions=repetitions)
    return onnx("Tile", input, ops.constant(repetitions, "int64"))


@operator
def concat(
    inputs: Annotated[tuple[Value, ...], Limits(lowest_rank=1, many=True)], axis: Count
) -> Value:
    require(0 < len(inputs) <= MOST_PIECES, f"it joins 1 to {MOST_PIECES} tensors")
    return ops.Concat(inputs, axis)


def _count_or_sizes(given: Any) -> int | tuple[int, ...]:
    return listed(integer(1))(given) if hasattr(given, "__len__") else integer(1)(given)


@operator
def split(
    input: NotScalar, splits: Annotated[int | tuple[int, ...], _count_or_sizes], axis: Count = 0
) -> list[Value]:
    require_axes(input, axis)
    size, count = input.shape[axis], splits if isinstance(splits, int) else len(splits)
    require(0 < count <= MOST_PIECES, f"it makes 1 to {MOST_PIECES} tensors")
    lengths = [size // splits] * splits if isinstance(splits, int) else splits
    require(sum(lengths) == size, f"{splits} does not split an axis of size {size} exactly")
    starts = itertools.accumulate(lengths, initial=0)
    return [ops.Slice(input, axis, start, length) for start, length in zip(starts, lengths)]


@operator
def slice_(input: Operand, starts: Counts, sizes: Sizes, strides: Positives | None = None) -> Value:
    strides = (1,) * input.rank if strides is None else strides
    _require_one_each(input, starts=starts, sizes=sizes, strides=strides)
    for axis, (start, size, stride) in enumerate(zip(starts, as_dims(sizes), strides)):
        input = ops.Slice(input, axis, start, size)
        if stride > 1:
            input = ops.Slice(input, axis, 0, dims.ceildiv(size, stride), stride)
    return input


@operator
def pad(
    input: Operand,
    padding: Counts,
    mode: Annotated[str, one_of("constant", "edge", "reflection")] = "constant",
    value: Number = 0,
) -> Value:
    """`padding` has every axis's beginning, and then every ending."""
    require(
        len(padding) == 2 * input.rank, f"padding needs two entries for each of {input.rank} axes"
    )
    fits = all(dims.at_most(amount + 1, size) for amount, size in zip(padding, 2 * input.shape))
    require(fits or mode != "reflection", "a reflection must be shorter than its axis")
    fill = ops.Constant(saturated(value, input.dtype))
    return onnx("Pad", input, None, fill, pads=padding, mode=mode.removesuffix("ion"))


@operator
def triangular(
    input: Annotated[Value, Limits(lowest_rank=2)],
    upper: Flag = True,
    diagonal: Annotated[int, integer(-MAX_SIZE - 1)] = 0,
) -> Value:
    return onnx("Trilu", input, ops.sizes([diagonal]), upper=upper)


def _clamped(indices: Value, *sizes: Dim) -> Value:
    """With several sizes, one for each position along the last axis of `indices`."""
    limits = ops.sizes(sizes, (len(sizes),) if len(sizes) > 1 else ())
    return ops.clip(ops.cast(indices, "int64"), -limits, limits - 1)


def _elements(x: Value, indices: Value, axis: int) -> Value:
    require_axes(x, axis)
    require(indices.rank == x.rank, "indices must have the input's rank")
    require_shape(replaced(x.shape, axis, indices.shape[axis]), indices=indices)
    return _clamped(indices, x.shape[axis])


def _points(x: Value, indices: Value) -> Value:
    (count,) = dims.static(indices.shape[-1:]) or (0,)
    require(0 < count <= x.rank, f"the last axis of indices must hold 1 to {x.rank} positions")
    return _clamped(indices, *x.shape[:count])


@operator
def gather(input: NotScalar, indices: Indices, axis: Count = 0) -> Value:
    require_axes(input, axis)
    return ops.Gather(input, _clamped(indices, input.shape[axis]), axis)


@operator
def gather_elements(input: NotScalar, indices: Indices, axis: Count = 0) -> Value:
    return ops.GatherElements(input, _elements(input, indices, axis), axis)


@operator
def gather_nd(input: NotScalar, indices: Indices) -> Value:
    return ops.GatherND(input, _points(input, indices))


@operator
def scatter_elements(
    input: NotScalar, indices: Indices, updates: NotScalar, axis: Count = 0
) -> Value:
    require_same_type(input=input, updates=updates)
    require_shape(indices.shape, updates=updates)
    return ops.scatter_elements(input, _elements(input, indices, axis), updates, axis)


@operator
def scatter_nd(input: NotScalar, indices: Indices, updates: Operand) -> Value:
    require_same_type(input=input, updates=updates)
    require_shape(gather_nd(input, indices).shape, updates=updates)
    return onnx("ScatterND", input, _points(input, indices), updates)
