"""The product of a few rows and quantised weights, as in decoding. Memory bounds it, so they go
straight to registers, and a block's warps split K: no second kernel adds their sums.

A sum's terms may come in any order. So a thread loads a run of neighbours along K from both
operands, and hands them to `mma.sync` as if they lay where it expects them.
"""

from collections.abc import Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, across_lanes, below, both, lane, literal, mma, pick
from nncomp.ir.target import Target
from nncomp.ir.types import HALVES, TensorType
from nncomp.ir.value import Value
from nncomp.schedules.gpu.quantized import UnpackWeights
from nncomp.schedules.gpu.tiles import WARP
from nncomp.schedules.products import lengthened

SIDE = 16  # the rows and the columns of a block
_SHARING = 4  # threads along K
LONGEST_STEP = _SHARING * 32  # along K, of one warp
_LEAST_WEIGHTS = 1 << 16
_BUSY_WARPS, _MOST_WARPS = 16, 16  # for each multiprocessor, and in one block


class Gemv(ops.Scheduled):
    left: Value  # [rows, K]
    right: Value  # [columns, K]
    run: int  # the elements that a thread takes at once
    warps: int

    def infer(self) -> TensorType:
        return TensorType("float32", (self.left.shape[0], self.right.shape[0]))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0] @ operands[1].T

    def inlined_operands(self) -> Sequence[Value]:
        return self.operands

    def arithmetic(self) -> str:
        return self.left.dtype

    def flops(self) -> Dim:
        return 2 * self.type.size * self.left.shape[1]

    def emit(self, kernel: KernelBuilder) -> None:
        rows, columns = self.shape
        tiles, threads = dims.ceildiv(columns, SIDE), self.warps * WARP
        with kernel.blocks([dims.minimum(rows, 1), tiles], threads) as ((_, tile), thread):
            warp, line, part = thread // WARP, thread // _SHARING % 8, thread % _SHARING
            steps = self.left.shape[1] // (_SHARING * self.run)
            sums = kernel.variable(literal(0.0), 8)
            with kernel.loop(dims.ceildiv(steps - warp, self.warps)) as iteration:
                step = kernel.bind(iteration * self.warps + warp, steps)
                depth = (step * _SHARING + part) * self.run + lane(self.run)
                right, far_right = self._words(kernel, self.right, tile * SIDE + line, depth)
                left, far_left = self._words(kernel, self.left, line, depth)
                for at in range(0, left.lanes, 2):
                    a = pick([(x, word) for word in (at, at + 1) for x in (left, far_left)])
                    b = pick([(x, word) for x in (right, far_right) for word in (at, at + 1)])
                    kernel.assign(sums, mma(self.arithmetic(), a, b, sums))
            partials, cell = kernel.allocate_shared(self.warps * SIDE**2, "float32"), lane(8)
            row, column = line + cell // 2 % 2 * 8, cell // 4 * 8 + part * 2 + cell % 2
            kernel.write(partials, (warp * SIDE + row) * SIDE + column, sums)
            kernel.barrier()
            with kernel.loop(dims.ceildiv(dims.bounds(rows)[1] * SIDE, threads)) as iteration:
                number = iteration * threads + thread
                row, column = number // SIDE, tile * SIDE + number % SIDE
                with kernel.when(both(below(row, rows), below(column, columns))):
                    parts = kernel.let(kernel.read(partials, lane(self.warps) * SIDE**2 + number))
                    index = kernel.bind(row, rows), kernel.bind(column, columns)
                    kernel.store(index, across_lanes("sum", parts))

    def _words(self, kernel: KernelBuilder, x: Value, line: Dim, depth: Dim) -> list[Expr]:
        """Of a line and of the eighth after it. Lines past the end repeat the last one."""
        lines = [dims.minimum(at, x.shape[0] - 1) for at in (line, line + 8)]
        loaded = {at: kernel.load(x, (at, depth)) for at in dict.fromkeys(lines)}
        runs = (kernel.spread(loaded[at], self.run) for at in lines)
        return [kernel.let(run.cast(x.dtype).bitcast("int32")) for run in runs]


def suits(left: Value, right: Value) -> bool:
    if left.rank != 2 or not (left.dtype == right.dtype in HALVES) or dims.symbols(*right.shape):
        return False
    return dims.at_most(left.shape[0], SIDE) and dims.at_most(_LEAST_WEIGHTS, right.type.size)


def product(left: Value, by_column: Value, target: Target) -> Value:
    """`left @ by_column^T`."""
    assert isinstance(by_column, UnpackWeights)
    run = min(128 // by_column.bits, by_column.block)
    columns, depth = dims.static(by_column.shape)
    steps = dims.static([dims.ceildiv(depth, _SHARING * run)])[0]
    left, by_column = (lengthened(x, 1, steps * _SHARING * run - depth) for x in (left, by_column))
    wanted = target.multiprocessors * _BUSY_WARPS * SIDE // columns
    warps = min(max(wanted, 4), _MOST_WARPS, steps)
    return Gemv(left, by_column, run, 1 << warps.bit_length() - 1)
