"""Schedules for CPUs. Each takes a node and a target, and gives its replacement or declines."""

from collections.abc import Callable
from typing import Any

from nncomp.ir import ops
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import attention, conv, depthwise, loops, matmul, rows, winograd

Schedule = Callable[[Any, Target, Choices], Value | None]

# Tried in order, on float32 nodes and 8-bit products. Any other node runs as plain vector loops.
SCHEDULES: dict[type[Value], list[Schedule]] = {
    ops.MatMul: [matmul.tiled_matmul],
    ops.Conv: [depthwise.depthwise_conv, winograd.winograd_conv, conv.direct_conv],
    ops.Attention: [attention.tiled_attention],
    ops.Softmax: [rows.row_softmax],
    ops.Normalize: [rows.row_normalize],
    ops.Concat: [loops.concat_by_piece],
}
