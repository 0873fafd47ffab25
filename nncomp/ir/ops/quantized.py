"""Quantised tensors, and products of 8-bit integers that have zero points."""

import dataclasses

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Shape
from nncomp.ir.ops.elementwise import Cast, Round, Xor, cast, widened
from nncomp.ir.ops.indexing import Gather, Pad
from nncomp.ir.ops.kinds import Composite, broadcast_shapes, common_dtype
from nncomp.ir.ops.reductions import MatMul, reduce
from nncomp.ir.ops.sources import Constant, Iota, constant
from nncomp.ir.ops.views import along, broadcast, reshape
from nncomp.ir.ops.windows import Conv
from nncomp.ir.types import FLOATS, INTEGERS, TensorType
from nncomp.ir.value import Value
from nncomp.runtime.dtypes import numpy_dtype


class _Affine(Composite):
    """`scale` and the integer `zero` broadcast to `x`."""

    x: Value
    scale: Value
    zero: Value

    def _shape(self) -> Shape:
        self.require(self.scale.dtype in FLOATS, "the scale must be a float")
        self.require(self.zero.dtype in INTEGERS, "the zero point must be an integer")
        return broadcast_shapes(self, *(operand.shape for operand in self.operands))


class Quantize(_Affine):
    """round(x / scale) + zero, saturated to the type of `zero`."""

    def infer(self) -> TensorType:
        common_dtype(self, (self.x, self.scale))
        return TensorType(self.zero.dtype, self._shape())

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        x, scale, zero = operands
        steps = np.asarray(x / scale).astype(numpy_dtype(self.scale.dtype))
        return Cast(self.x, self.dtype).evaluate(np.rint(steps.astype(x.dtype)) + zero)

    def decompose(self) -> Value:
        steps = Round(widened(self.x / self.scale))
        return cast(steps + cast(self.zero, steps.dtype), self.dtype)


class Dequantize(_Affine):
    """(x - zero) * scale. It is not folded, so that integer products can be found behind it.

    With a `block`, a scale or zero point that is no scalar has one for each block along `axis`.
    """

    axis: int = 0
    block: int = 0
    bits: int = 0  # that the model stores for each integer, if it says

    def infer(self) -> TensorType:
        common_dtype(self, (self.x, self.zero), INTEGERS)
        if not self.block:
            return TensorType(self.scale.dtype, self._shape())
        self.require(self.block > 0 and 0 <= self.axis < self.x.rank, "the blocks are not valid")
        blocks = dims.ceildiv(self.x.shape[self.axis], self.block)
        for parameter in (x for x in (self.scale, self.zero) if x.rank):
            self.require(parameter.rank == self.x.rank, "a scale or zero point has the wrong rank")
            self.require_equal(blocks, parameter.shape[self.axis], "the number of blocks differs")
        return self.without_blocks().type

    def without_blocks(self) -> "Dequantize":
        if not self.block:
            return self
        blocks = Iota(self.x.shape[self.axis]) / self.block
        scale, zero = (Gather(x, blocks, self.axis) if x.rank else x for x in self.operands[1:])
        return Dequantize(self.x, scale, zero, bits=self.bits)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        x, scale, zero = operands
        if self.block:
            blocks = np.arange(x.shape[self.axis]) // self.block
            scale, zero = (y.take(blocks, self.axis) if y.ndim else y for y in (scale, zero))
        return (x.astype(scale.dtype) - zero.astype(scale.dtype)) * scale

    def decompose(self) -> Value:
        x, scale, zero = self.without_blocks().operands
        scale = widened(scale)
        return cast((cast(x, scale.dtype) - cast(zero, scale.dtype)) * scale, self.dtype)


class QuantizedMatMul(Composite):
    """Rows of floats times a matrix of bytes, whose columns have a scale for each block."""

    left: Value  # [rows, blocks * block]
    weights: Value  # [blocks, block, columns]
    scales: Value  # [blocks, 1, columns]
    zeros: Value  # likewise, or a scalar
    bits: int = 8  # that every weight fits in: 2, 4 or 8

    def infer(self) -> TensorType:
        self.require(self.left.rank == 2 and self.weights.rank == 3, "a rank is not valid")
        return self.decompose().type

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        left, weights, scales, zeros = operands
        return left @ ((weights.astype(left.dtype) - zeros) * scales).reshape(left.shape[1], -1)

    def decompose(self) -> Value:
        real = Dequantize(self.weights, widened(self.scales), self.zeros)
        return self.left @ reshape(real, (self.left.shape[1], real.shape[2]))


def with_sign(x: Value, dtype: str) -> Value:
    """8-bit integers moved by 128, if need be, into the range of "int8" or "uint8"."""
    if x.dtype == dtype:
        return x
    if isinstance(x, Constant):
        return Constant(np.asarray(x.data.view(np.uint8) ^ np.uint8(128)).view(dtype))
    return cast(Xor(x, x.like(np.uint8(128))), dtype)


def _is_zero(x: Value) -> bool:
    return isinstance(x, Constant) and not x.data.any()


def integer_product(
    product: MatMul | Conv, left_zero: Value, right_zero: Value, left_dtype: str = "uint8"
) -> Value:
    """The product of 8-bit operands after their zero points are taken off, as int32.

    Zero points do not vary along the depth, so they come out of the sum:

        (a - p) . (b - q) = a . b - p * sum(b - q) - q * sum(a)

    That leaves a . b on the types that dot-product instructions take.
    """
    left, left_zero = (with_sign(x, left_dtype) for x in (product.operands[0], left_zero))
    right, right_zero = (with_sign(x, "int8") for x in (product.operands[1], right_zero))
    centered = cast(right, "int32") - cast(right_zero, "int32")
    if isinstance(product, MatMul):
        result: Value = MatMul(left, right)
        right_sums = reduce(centered, "sum", [-2])
        left_terms = reduce(cast(left, "int32"), "sum", [-1]) * cast(right_zero, "int32")
    else:
        left_zero, nothing = reshape(left_zero, ()), (0,) * len(product.before)
        left = Pad(left, left_zero, (0, 0, *product.before), (0, 0, *product.after))
        result = dataclasses.replace(product, x=left, weights=right, before=nothing, after=nothing)
        right_sums = along(reduce(centered, "sum", range(1, right.rank)), 1, result.rank)
        left_terms = _window_sums(result) * along(cast(right_zero, "int32"), 1, result.rank)
    if not _is_zero(left_zero):
        result -= cast(left_zero, "int32") * right_sums
    return result if _is_zero(right_zero) else result - left_terms


def _window_sums(conv: Value) -> Value:
    """For each element of a convolution's result, the sum of the inputs that it saw."""
    assert isinstance(conv, Conv)
    (batch, filters, *sizes), groups = conv.shape, conv.groups
    ones = constant(np.ones((groups, *conv.weights.shape[1:])), "int8")
    sums = reshape(conv.rebuilt([conv.x, ones]), (batch, groups, 1, *sizes))
    return reshape(broadcast(sums, (batch, groups, filters // groups, *sizes)), conv.shape)
