"""Lets a slice such as `x[:, :1]` broadcast.

On a symbolic axis, its size is 0 or 1, and otherwise only a literal 1 stretches.
"""

from collections.abc import Sequence

from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.ops.views import broadcast
from nncomp.ir.ops.windows import crop_or_pad
from nncomp.ir.value import Value


def _stretches(size: Dim, other: Dim) -> bool:
    return not isinstance(size, int) and dims.at_most(size, 1) and not dims.at_most(other, 1)


def _require_filled(x: Value, size: Dim, other: Dim) -> None:
    x.require_at_most(dims.minimum(other, 1), size, "an empty axis does not broadcast")


def stretchable(x: Value, shape: Sequence[Dim], kept: int = 0) -> Value:
    """`x`, ready to broadcast with `shape` on all but the last `kept` axes."""
    for axis in range(-min(x.rank, len(shape)), -kept):
        size, other = x.shape[axis], shape[axis]
        if _stretches(size, other):
            x = crop_or_pad(x, axis % x.rank, 0, 1)  # the padding is then never read
            _require_filled(x, size, other)
    return x


def expanded(x: Value, shape: Sequence[Dim]) -> Value:
    """Like `broadcast`, where either side may stretch."""
    x = stretchable(x, shape)
    pairs = list(zip(shape, ((1,) * len(shape) + x.shape)[x.rank :]))
    y = broadcast(x, [own if _stretches(size, own) else size for size, own in pairs])
    for size, own in pairs:
        if _stretches(size, own):
            _require_filled(y, size, own)
    return y


def all_stretchable(tensors: Sequence[Value], kept: int = 0) -> list[Value]:
    shapes, results = dict.fromkeys(x.shape for x in tensors), list(tensors)
    for shape in shapes:
        results = [stretchable(x, shape, kept) for x in results]
    return results
