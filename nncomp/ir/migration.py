"""Reads text of version 1, in which an op had one result.

A Loop, or a custom op with several outputs, gave one run of bytes, and `Part` took tensors from it.
"""

import itertools

from nncomp.ir import dims, ops
from nncomp.ir.control import Loop
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_ALIGNMENT = 64  # bytes, of each part


def typed(value: Value) -> Value:
    """A line that declares a type gives this value. A custom op stood for its only result."""
    if isinstance(value, ops.Custom) and len(value.result_types) == 1:
        return ops.Result(value, 0, name=value.name)
    return value


def store(x: Value, layout: tuple[int, ...] = (), name: str = "") -> Value:
    """The bytes were stored like any tensor."""
    return x if isinstance(x, ops.MultiResult) else ops.Store(x, layout, name=name)


def part(whole: ops.MultiResult, offset: Dim, dtype: str, shape: Shape, name: str = "") -> Value:
    parts: list[tuple[int | None, TensorType]] = list(enumerate(whole.result_types))
    if isinstance(whole, Loop):  # its captured tensors and its next states lay before the stacks
        end = 1 + len(whole.states)
        parts[end:end] = [(None, x.type) for x in (*whole.captured, *whole.states)]
    sizes = (dims.ceildiv(kind.bytes, _ALIGNMENT) * _ALIGNMENT for _, kind in parts)
    places = list(zip(itertools.accumulate(sizes, initial=0), parts))
    for key in (str, dims.typical):  # a pass may have spelt an equal size otherwise
        for start, (number, kind) in places:
            is_there = list(map(key, (start, *kind.shape))) == list(map(key, (offset, *shape)))
            if is_there and kind.dtype == dtype and number is not None:
                return ops.reshape(ops.Result(whole, number, name=name), shape)
    raise ModelError(f"{whole.describe()} has no result at byte {offset}")
