"""Ops that read integers where they lie, so that no wide copy of an image goes to memory."""

import numpy as np

from nncomp.ir.dims import Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, both, fma, masked
from nncomp.ir.ops.kinds import Elementwise, common_dtype
from nncomp.ir.ops.windows import Pool
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value


class ScaleAdd(Elementwise):
    """x * scale + addend in float32, for `x` of any type. It is one FMA where the target has it."""

    x: Value
    scale: Value
    addend: Value

    def infer_dtype(self) -> str:
        return common_dtype(self, self.operands[1:], ("float32",))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        x, scale, addend = operands
        return x.astype(np.float32) * scale.astype(np.float64) + addend

    def combine(self, kernel: KernelBuilder, mask: Mask, *elements: Expr) -> Expr:
        x, scale, addend = elements
        return fma(x.cast("float32"), scale, addend)


class SumOfBytes(Pool):
    """The int32 sum of each window of bytes, after `zero` is taken off each."""

    zero: int = 0

    def infer(self) -> TensorType:
        self.require((self.x.dtype, self.kind) == ("uint8", "sum"), "it adds up bytes")
        return TensorType("int32", super().infer().shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return super().evaluate(operands[0].astype(np.int32) - self.zero)

    def term(self, kernel: KernelBuilder, index: Shape, inner: Shape, mask: Mask) -> Expr:
        source = self.window.source(index[2:], inner)
        inside = self.window.inside(source, self.x.shape[2:])
        seen = kernel.load(self.x, (*index[:2], *source), both(mask, inside))
        return masked(inside, seen.cast("int32") - self.zero, 0)
