"""Converters for ONNX Runtime's weights of 2, 4 or 8 bits, with a scale for each block."""

import numpy as np

from nncomp.frontend.common.sizes import checked_axis
from nncomp.frontend.onnx import reductions
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_INT8_ACCURACY = 4  # the other levels allow 16-bit floats, which are no faster than float32


def _bits(node: Node) -> int:
    if (bits := node.get("bits", 4)) not in (2, 4, 8):
        raise ModelError(f"weights must have 2, 4 or 8 bits, not {bits}")
    return bits


def _unpacked(x: Value, bits: int) -> Value:
    """Along the last axis, from the low bits of each byte."""
    shifts = ops.constant(np.arange(0, 8, bits), "uint8")
    numbers = ops.ShiftRight(ops.Reshape(x, (*x.shape, 1)), shifts) & (1 << bits) - 1
    return ops.Reshape(numbers, (*x.shape[:-1], x.shape[-1] * 8 // bits))


def _zero_points(given: Value | None, bits: int, blocks: Dim) -> Value:
    if not given:
        return ops.constant(1 << bits - 1, "uint8")
    return ops.Slice(_unpacked(given, bits), given.rank - 1, 0, blocks)


@converts("com.microsoft.MatMulNBits")
def matmul(node: Node, x: Value, weights: Value, scales: Value, *optional: Value | None) -> Value:
    """`weights` is [columns, blocks, bytes]. Older files flatten the scales and zero points."""
    zeros, block_of_row, bias = (*optional, None, None, None)[:3]
    node.refuse("weight_prepacked")
    depth, columns, block = (node.attributes[name] for name in ("K", "N", "block_size"))
    bits, blocks, stated = _bits(node), dims.ceildiv(depth, block), block
    if weights.shape not in [
        (columns, blocks, block * bits // 8),
        (columns, blocks * block * bits // 8),
    ]:
        raise ModelError(f"the weights, {weights.type}, do not fit K, N, bits and block_size")

    def by_column(y: Value) -> Value:
        return ops.reshape(y, (columns, y.type.size // columns))

    def by_row(y: Value) -> Value:
        return ops.swap_last_axes(y) if y.rank else y

    def spread(y: Value) -> Value:
        return ops.Gather(y, block_of_row or ops.Iota(depth) / block, 0) if y.rank else y

    numbers = by_row(ops.Slice(_unpacked(by_column(weights), bits), 1, 0, depth))
    scales = by_row(ops.Reshape(scales, (columns, blocks)))
    if zeros and zeros.dtype != "uint8":
        real = (ops.cast(numbers, x.dtype) - spread(by_row(by_column(zeros)))) * spread(scales)
    else:
        zeros = by_row(_zero_points(zeros and by_column(zeros), bits, blocks))
        if block_of_row:
            scales, zeros, block = spread(scales), spread(zeros), 0
        real = ops.Dequantize(numbers, scales, zeros, 0, block, bits)
    rounds = node.get("accuracy_level") == _INT8_ACCURACY
    y = reductions.any_rank(
        node,
        x,
        real,
        lambda rows, matrix: (ops.RoundToInt8(rows, stated) if rounds else rows) @ matrix,
    )
    return y + bias if bias else y


@converts("com.microsoft.GatherBlockQuantized")
def gather(node: Node, table: Value, indices: Value, *parameters: Value) -> Value:
    """Only the rows that it takes are unpacked. An index out of range gives zeros."""
    scales, zeros = parameters[0], (*parameters, None)[1]
    axis = checked_axis(node.get("gather_axis", 0), table.rank)
    blocked = checked_axis(node.get("quantize_axis", 1), table.rank)
    packed, block = table.dtype == "uint8", node.get("block_size", 128)
    if packed and _bits(node) < 8 and not axis < blocked == table.rank - 1:
        raise ModelError("packed rows must be quantised along their last axis")
    size, indices = ops.sizes([table.shape[axis]]), ops.cast(indices, "int64")
    valid = (indices >= -size) & (indices < size)
    rows = ops.Mod(ops.Where(valid, indices, size.like(0)), size)
    blocks = rows / block if blocked == axis else rows
    numbers: Value = ops.Gather(table, rows, axis)
    scales, zeros = ops.Gather(scales, blocks, axis), zeros and ops.Gather(zeros, blocks, axis)
    if packed:
        numbers = _unpacked(numbers, _bits(node))
        zeros = _zero_points(zeros, _bits(node), scales.shape[-1])
    moved = blocked + rows.rank - 1 if blocked > axis else blocked
    block = 0 if blocked == axis else block  # there each row has taken its own scale
    real = ops.Dequantize(numbers, scales, zeros or table.like(0), moved, block)
    valid = ops.Reshape(valid, (*valid.shape, *[1] * (table.rank - axis - 1)))
    return ops.Where(valid, real, real.like(0))
