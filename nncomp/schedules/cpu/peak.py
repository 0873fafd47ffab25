"""A loop of nothing but multiplications, which measures what the machine can do."""

from nncomp.ir import ops
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import lane, literal
from nncomp.ir.kernel.statements import MatrixInstruction
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType
from nncomp.schedules import products
from nncomp.schedules.cpu.amx.registers import SIDE, set_shapes
from nncomp.schedules.cpu.microkernels import MICRO_KERNELS, SMALL_WEIGHTS, saturates

_STEPS, _CHAINS, _MATRIX_STEPS = 10_000, 12, 1000


class PeakLoop(ops.Scheduled):
    tasks: int
    lanes: int
    operand_type: str

    def infer(self) -> TensorType:
        return TensorType(products.sum_type(self.operand_type), (self.tasks, _CHAINS, self.lanes))

    def arithmetic(self) -> str:
        return self.operand_type

    def flops(self) -> int:
        return 2 * self.tasks * _STEPS * _CHAINS * self.lanes * products.packing(self.operand_type)

    def emit(self, kernel: KernelBuilder) -> None:
        word = "float32" if self.operand_type == "float32" else "int32"
        small = saturates(self.operand_type, kernel.target)  # other bytes count as int16
        micro = SMALL_WEIGHTS if small else MICRO_KERNELS[self.operand_type]
        with kernel.parallel([self.tasks], self.flops()) as (task,):
            operand = kernel.let(expressions.index(task + lane(self.lanes)).cast(word))
            sums = [kernel.variable(literal(n, self.dtype), self.lanes) for n in range(_CHAINS)]
            with kernel.loop(_STEPS):
                for total in sums:
                    # Each product reads its own sum, so that no two can be merged or hoisted.
                    right = operand if self.dtype == "float32" else total
                    kernel.assign(total, micro.multiply_add(operand, right, total))
            for chain, total in enumerate(sums):
                kernel.store((task, chain, lane(self.lanes)), total)


class MatrixPeakLoop(PeakLoop):
    """The same in matrix registers. Its result is one row of zeros."""

    def infer(self) -> TensorType:
        return TensorType(products.sum_type(self.operand_type), (self.tasks, SIDE))

    def flops(self) -> int:
        return 2 * self.tasks * _MATRIX_STEPS * 4 * SIDE**3 * products.packing(self.operand_type)

    def emit(self, kernel: KernelBuilder) -> None:
        with kernel.parallel([self.tasks], self.flops()) as (task,):
            set_shapes(kernel)
            extension = str(kernel.target.matrix_extension(self.operand_type))
            with kernel.loop(_MATRIX_STEPS):
                for total in range(4):
                    kernel.append(MatrixInstruction(extension, (total, 4, 6)))
            kernel.store((task, lane(SIDE)), literal(0, self.dtype))


def peak_loop(tasks: int, target: Target, operand_type: str) -> PeakLoop:
    kind = MatrixPeakLoop if target.matrix_extension(operand_type) else PeakLoop
    return kind(tasks, target.lanes, operand_type)
