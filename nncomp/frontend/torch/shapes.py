"""Converters that make and rearrange tensors."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from nncomp.frontend.torch.call import Call, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.ops.assigning import assign_slices
from nncomp.ir.types import replaced
from nncomp.ir.value import Value


@converts("view.default", "_unsafe_view", "squeeze", "unsqueeze", "_to_copy", "clone", "alias")
@converts("detach", "lift_fresh_copy", "_local_scalar_dense", "prims.convert_element_type.default")
def same_elements(call: Call, x: Value, *_: Any) -> Value:
    return x


@converts("expand")
def expand(call: Call, x: Value, *_: Any) -> Value:
    return ops.broadcast(x, call.shape)


@converts("full", "full_like", "copy")
def fill(call: Call, _: Any, content: Any, *__: Any) -> Value:
    return ops.broadcast(call.value(content), call.shape)


@converts("scalar_tensor", "prims.scalar_tensor.default")
def scalar(call: Call, number: Any, *_: Any) -> Value:
    return call.value(number)


@converts("empty", "empty_strided", "empty_permuted")
def empty(call: Call, *_: Any) -> Value:
    return fill(call, None, 0)


@converts("arange.start_step")
def arange(call: Call, start: Any, end: Any, step: Any, *_: Any) -> Value:
    dtype = "float64" if "float" in call.dtype else "int64"
    return call.value(ops.Iota(call.shape[0]), dtype) * call.value(step, dtype) + call.value(
        start, dtype
    )


@converts("linspace")
def evenly_spaced(call: Call, start: Any, end: Any, count: int, *_: Any) -> Value:
    """It rounds where PyTorch's kernel does, since models truncate these to positions."""
    dtype = call.dtype if "float" in call.dtype else "float64"
    start, end = (call.value(call.value(x), dtype) for x in (start, end))
    step = (end - start) / max(count - 1, 1)
    at, start, end, step = (ops.cast(x, "float64") for x in (ops.Iota(count), start, end, step))
    early = at < max(count // 2, 1)
    origin, steps = ops.Where(early, start, end), ops.Where(early, at, at - (count - 1))
    if "float" in call.dtype:
        return origin + step * steps
    high = ops.cast(ops.cast(step, "float32"), "float64")  # so that neither product rounds
    return origin + high * steps + (step - high) * steps


@converts("permute")
def permute(call: Call, x: Value, order: Sequence[int]) -> Value:
    return ops.Transpose(x, tuple(axis % x.rank for axis in order))


def _from_start(position: Dim, size: Dim) -> Dim:
    return position + size * dims.is_negative(position)


@converts("select.int")
def select(call: Call, x: Value, axis: int, position: Dim) -> Value:
    return ops.pick(x, axis, _from_start(position, x.shape[axis]))


def _slice_start(start: Dim | None, size: Dim) -> Dim:
    return dims.minimum(dims.maximum(_from_start(start or 0, size), 0), size)


@converts("slice.Tensor")
def slice_axis(call: Call, x: Value, axis: int, start: Dim | None, end: Any, step: int) -> Value:
    first = _slice_start(start, size := x.shape[axis])
    if call.shape:
        count = call.shape[axis]
    else:  # it depends on data, and PyTorch has no formula for it
        last = size if end is None else _slice_start(end, size)
        count = dims.ceildiv(dims.maximum(last - first, 0), step)
    return ops.Slice(x, axis % x.rank, first, count, step)


@converts("slice_scatter")
def replace_slice(
    call: Call, x: Value, part: Value, axis: int, start: Dim | None, end: Any, step: int
) -> Value:
    first = _slice_start(start, x.shape[axis])
    return assign_slices(x, call.value(part), {axis % x.rank: (first, step)})


@converts("select_scatter")
def replace_row(call: Call, x: Value, row: Value, axis: int, position: Dim) -> Value:
    axis %= x.rank
    row = ops.reshape(call.value(row), replaced(x.shape, axis, 1))
    return assign_slices(x, row, {axis: (_from_start(position, x.shape[axis]), 1)})


@converts("diagonal")
def diagonal(call: Call, x: Value, offset: Dim, first: int, second: int) -> Value:
    first, second = first % x.rank, second % x.rank
    others = [axis for axis in range(x.rank) if axis not in (first, second)]
    rows, columns = x.shape[first], x.shape[second]
    x = ops.Reshape(ops.Transpose(x, (*others, first, second)), (*call.shape[:-1], rows * columns))
    start = dims.maximum(offset, 0) + dims.maximum(-offset, 0) * columns
    steps = ops.Iota(call.shape[-1]) * ops.sizes([columns + 1])
    return ops.Gather(x, steps + ops.sizes([start]), x.rank - 1)


@converts("diagonal_scatter")
def replace_diagonal(
    call: Call, x: Value, line: Value, offset: Dim, first: int, second: int
) -> Value:
    first, second = first % x.rank, second % x.rank
    line = ops.crop_or_pad(call.value(line), line.rank - 1, dims.minimum(offset, 0), x.shape[first])
    line = ops.move_axis(line, -1, first - 1 if second < first else first)
    chosen = ops.Equal(ops.positions(x, second) - ops.positions(x, first), ops.sizes([offset]))
    return ops.Where(chosen, ops.reshape(line, replaced(x.shape, second, 1)), x)


@converts("unfold")
def sliding_windows(call: Call, x: Value, axis: int, size: Dim, step: Dim) -> Value:
    axis %= x.rank
    starts = ops.along(ops.Iota(call.shape[axis]), 0, 2)
    windows = ops.Gather(x, starts * ops.sizes([step]) + ops.Iota(size), axis)
    return ops.move_axis(windows, axis + 1, -1)


@converts("split_with_sizes")
def split(call: Call, x: Value, sizes: Sequence[Dim], axis: int) -> list[Value]:
    starts = itertools.accumulate(sizes, initial=0)
    return [ops.Slice(x, axis % x.rank, start, size) for start, size in zip(starts, sizes)]


@converts("cat")
def concatenate(call: Call, pieces: Sequence[Value], axis: int) -> Value:
    kept = tuple(
        call.value(x) for x in pieces if x.rank == len(call.shape)
    )  # [] goes with anything
    return ops.Concat(kept, axis % len(call.shape))


@converts("repeat")
def repeat(call: Call, x: Value, counts: Sequence[Dim]) -> Value:
    shape = (1,) * (len(counts) - x.rank) + x.shape
    spread = ops.reshape(x, [size for own in shape for size in (1, own)])
    return ops.broadcast(spread, list(itertools.chain(*zip(counts, shape))))


@converts("flip")
def flip(call: Call, x: Value, axes: Sequence[int]) -> Value:
    for axis in axes if x.rank else ():
        x = ops.flip(x, axis % x.rank)
    return x


def _padded(call: Call, x: Value, amounts: Sequence[Dim], pad: Callable[..., Value]) -> Value:
    """The amounts run from the last axis backwards, and a negative one crops."""
    sides = [[*[0] * (x.rank - len(amounts) // 2), *amounts[side::2][::-1]] for side in range(2)]
    before, after = (tuple(dims.maximum(amount, 0) for amount in side) for side in sides)
    x = pad(before, after)
    for axis, size in enumerate(call.shape):
        x = ops.Slice(x, axis, before[axis] - sides[0][axis], size)
    return x


@converts("constant_pad_nd")
def pad(call: Call, x: Value, amounts: Sequence[Dim], filler: Any) -> Value:
    return _padded(call, x, amounts, functools.partial(ops.Pad, x, call.value(filler)))


@converts("replication_pad1d", "replication_pad2d", "replication_pad3d")
def replicate(call: Call, x: Value, amounts: Sequence[Dim]) -> Value:
    return _padded(call, x, amounts, functools.partial(ops.PadByBorder, x, "edge"))


@converts("reflection_pad1d", "reflection_pad2d", "reflection_pad3d")
def reflect(call: Call, x: Value, amounts: Sequence[Dim]) -> Value:
    y = _padded(call, x, amounts, functools.partial(ops.PadByBorder, x, "reflect"))
    for at, amount in enumerate(amounts):
        y.require_at_most(amount + 1, x.shape[-1 - at // 2], "a reflection is as long as its axis")
    return y


@converts("_pad_circular")
def wrap_around(call: Call, x: Value, amounts: Sequence[Dim]) -> Value:
    """The amounts are as above. What a negative one crops does not come round."""
    for axis, *sides in zip(reversed(range(x.rank)), amounts[::2], amounts[1::2]):
        before, after = (dims.maximum(amount, 0) for amount in sides)
        kept = call.shape[axis] - before - after
        x = ops.Slice(x, axis, before - sides[0], kept)
        pieces = ops.Slice(x, axis, kept - before, before), x, ops.Slice(x, axis, 0, after)
        x = ops.Concat(pieces, axis)
    return x
