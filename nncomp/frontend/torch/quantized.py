"""Converters for the weights that torchao has quantised, which so stay integers."""

from typing import Any

from nncomp.frontend.torch.call import Call, converts
from nncomp.ir import dims, ops
from nncomp.ir.types import FLOATS, INT8S
from nncomp.ir.value import Value


@converts("torchao.dequantize_affine.default")
def dequantize(
    call: Call, x: Value, blocks: list[dims.Dim], scale: Value, zero: Value | None, *rest: Any
) -> Value:
    """`blocks` has the elements along each axis that share a scale."""
    counts = [size // block for size, block in zip(x.shape, blocks)]
    scale, zero = ops.reshape(call.value(scale), counts), zero and ops.reshape(zero, counts)
    zero, (_, least, most, *_) = zero or x.like(0), rest
    partial = [at for at, block in enumerate(blocks) if 1 not in (block, counts[at])]
    if x.dtype == zero.dtype and x.dtype in INT8S and len(partial) <= 1:
        axis, block = next(((at, blocks[at]) for at in partial), (0, 0))
        bits = 0 if None in (least, most) else (most - least).bit_length()
        return ops.Dequantize(x, scale, zero, axis, dims.static([block])[0], bits)
    split = [size for pair in zip(counts, blocks) for size in pair]
    each = [size for count in counts for size in (count, 1)]
    centered = call.value(ops.reshape(x, split)) - call.value(
        ops.reshape(zero, each[: 2 * zero.rank])
    )
    return centered * ops.reshape(scale, each)


def as_dequantized(weights: Value) -> Value:
    """With a scale for each column, torchao casts the bytes, multiplies, and then scales."""
    source = weights
    while isinstance(source, ops.Cast) and source.dtype in FLOATS:
        source = source.x
    if source is weights or source.dtype not in INT8S or not source.follows_from_constants:
        return weights
    return ops.Dequantize(source, weights.like(1), source.like(0))
