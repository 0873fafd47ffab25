"""Schedules for CPUs."""

from nncomp.ir import ops
from nncomp.ir.control import Loop
from nncomp.ir.ops.quantized import QuantizedMatMul
from nncomp.ir.value import Value
from nncomp.schedules import concat, group_norm, pools, reductions
from nncomp.schedules.choices import Schedule
from nncomp.schedules.cpu import (
    amx,
    attention,
    bands,
    bluestein,
    conv,
    depthwise,
    few_filters,
    fft,
    loops,
    matmul,
    packed_attention,
    packing,
    quantized_matmul,
    recurrence,
    rows,
    sorting,
    thin,
    winograd,
)
from nncomp.schedules.cpu.loops import emit_formula, emit_reduction

SCHEDULES: dict[type[Value], list[Schedule]] = {
    ops.MatMul: [amx.matrix_matmul, packing.packing_matmul, thin.thin_matmul, matmul.tiled_matmul],
    QuantizedMatMul: [quantized_matmul.unpacking_matmul],
    ops.Conv: [
        depthwise.depthwise_conv,
        bands.in_bands,
        amx.matrix_conv,
        few_filters.taps_as_filters,
        winograd.winograd_conv,
        conv.direct_conv,
    ],
    ops.Attention: [amx.matrix_attention, attention.tiled_attention],
    ops.PackedAttention: [packed_attention.tiled_packed_attention],
    ops.Fourier: [fft.mixed_radix, bluestein.any_length],
    ops.Pool: [pools.by_axis],
    ops.Reduce: [reductions.in_two_stages],
    ops.Softmax: [rows.row_softmax],
    ops.LogSoftmax: [rows.row_log_softmax],
    ops.Normalize: [group_norm.by_channel, rows.row_normalize],
    ops.TopPositions: [sorting.radix_sort],
    Loop: [recurrence.by_sequences],
    ops.Concat: [concat.in_groups, loops.concat_by_piece],
}

__all__ = ["SCHEDULES", "emit_formula", "emit_reduction"]
