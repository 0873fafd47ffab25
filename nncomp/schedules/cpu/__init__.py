"""Schedules for CPUs. Each takes a node and a target, and gives its replacement or declines."""

from collections.abc import Callable
from typing import Any

from nncomp.ir import ops
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules.cpu import attention, conv, depthwise, loops, matmul, rows

Schedule = Callable[[Any, Target], Value | None]

# For float32 nodes, tried in order. A node that all decline runs as plain vector loops.
SCHEDULES: dict[type[Value], list[Schedule]] = {
    ops.MatMul: [matmul.tiled_matmul],
    ops.Conv: [depthwise.depthwise_conv, conv.direct_conv],
    ops.Attention: [attention.tiled_attention],
    ops.Softmax: [rows.row_softmax],
    ops.Normalize: [rows.row_normalize],
    ops.Concat: [loops.concat_by_piece],
}
