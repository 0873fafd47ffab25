"""Schedules for Intel's AMX. Each declines on a target without it."""

from nncomp.schedules.cpu.amx.attention import matrix_attention
from nncomp.schedules.cpu.amx.conv import matrix_conv
from nncomp.schedules.cpu.amx.int8_blocks import matrix_dot_matmul
from nncomp.schedules.cpu.amx.matmul import matrix_matmul

__all__ = ["matrix_attention", "matrix_conv", "matrix_dot_matmul", "matrix_matmul"]
