"""Schedules for NVIDIA GPUs. A kernel is written for one thread of one block."""

from nncomp.ir import ops
from nncomp.ir.ops.quantized import QuantizedMatMul
from nncomp.ir.value import Value
from nncomp.schedules import concat, group_norm, pools, reductions
from nncomp.schedules.choices import Schedule
from nncomp.schedules.gpu import attention, conv, decoding, depthwise, matmul, rows, scan, sorting
from nncomp.schedules.gpu.loops import emit_formula, emit_reduction

SCHEDULES: dict[type[Value], list[Schedule]] = {
    ops.MatMul: [matmul.block_matmul],
    QuantizedMatMul: [matmul.quantized_matmul],
    ops.Conv: [depthwise.depthwise_conv, conv.implicit_gemm_conv],
    ops.Attention: [decoding.decoding_attention, attention.block_attention],
    ops.Pool: [pools.by_axis],
    ops.Reduce: [reductions.in_two_stages],
    ops.Softmax: [rows.warp_softmax],
    ops.LogSoftmax: [rows.warp_log_softmax],
    ops.Normalize: [group_norm.by_channel, rows.warp_normalize],
    ops.Concat: [concat.in_groups],
    ops.Cumulate: [scan.in_parts, scan.block_cumulate],
    ops.TopPositions: [sorting.merge_sort],
    ops.ScatterRows: [sorting.sorted_scatter],
}

__all__ = ["SCHEDULES", "emit_formula", "emit_reduction"]
