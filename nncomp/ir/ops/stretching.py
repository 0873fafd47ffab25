"""Lets a slice such as `x[:, :1]` broadcast.

On a symbolic axis, its size is 0 or 1, and otherwise only a literal 1 stretches.
"""

from collections.abc import Sequence

from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.ops.windows import crop_or_pad
from nncomp.ir.value import Value


def stretchable(x: Value, shape: Sequence[Dim], kept: int = 0) -> Value:
    """`x`, ready to broadcast with `shape` on all but the last `kept` axes."""
    for axis in range(-min(x.rank, len(shape)), -kept):
        size, other = x.shape[axis], shape[axis]
        if not isinstance(size, int) and dims.at_most(size, 1) and not dims.at_most(other, 1):
            x = crop_or_pad(x, axis % x.rank, 0, 1)  # the padding is then never read
            x.require_at_most(dims.minimum(other, 1), size, "an empty axis does not broadcast")
    return x


def all_stretchable(tensors: Sequence[Value], kept: int = 0) -> list[Value]:
    shapes, results = dict.fromkeys(x.shape for x in tensors), list(tensors)
    for shape in shapes:
        results = [stretchable(x, shape, kept) for x in results]
    return results
