"""Elementwise operators, casts and quantisation. A boolean is a uint8, true unless it is zero."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Annotated, Any

import numpy as np

from nncomp.frontend.webnn.arguments import (
    FLOATS,
    FOUR_BIT_RANGES,
    WHOLE_TYPES,
    Boolean,
    Finite,
    Float,
    FourBits,
    Limits,
    Number,
    Operand,
    Signed,
    Tensor,
    one_of,
    require,
    require_same_type,
    require_shape,
    stored_as,
    type_of,
    value_of,
)
from nncomp.frontend.webnn.operators import define, onnx, operator
from nncomp.ir import dims, ops
from nncomp.ir.types import integer_range
from nncomp.ir.value import Value

Quantized = Annotated[Tensor, Limits(("int8", "uint8", "int32", "uint32", *FOUR_BIT_RANGES))]


def truth(x: Value) -> Value:
    if isinstance(x, ops.Cast) and x.x.dtype == "bool":
        return x.x
    return ops.Not(ops.Equal(x, x.like(0)))


def saturated(number: float, data_type: str) -> np.ndarray:
    """A number as a scalar of this type: the nearest that it holds, or towards zero."""
    if data_type not in FLOATS:
        low, high = FOUR_BIT_RANGES.get(data_type) or integer_range(data_type)
        number = 0 if number != number else int(min(max(number, low), high))
    with np.errstate(over="ignore"):
        return np.array(number, stored_as(data_type))


def _wide(make: Callable[[Value], Value], x: Value) -> Value:
    """Several steps on float16, rounded once."""
    return ops.cast(make(ops.widened(x)), x.dtype)


def _define_each(template: Callable[..., Any], names: str) -> None:
    """`names` are pairs of an operator and its ONNX op, or just a name that both have."""
    for pair in names.split():
        name, _, op_type = pair.partition("=")
        define(name, functools.partial(template, op_type or name.capitalize()))


def _binary(op_type: str, a: Operand, b: Operand) -> Value:
    require_same_type(a=a, b=b)
    return onnx(op_type, a, b)


def _comparison(op_type: str, a: Operand, b: Operand) -> Boolean:
    return ops.cast(_binary(op_type, a, b), "uint8")


def _test(op_type: str, input: Float) -> Boolean:
    return ops.cast(onnx(op_type, input), "uint8")


def _logical(op_type: str, a: Boolean, b: Boolean) -> Value:
    return ops.cast(onnx(op_type, truth(a), truth(b)), "uint8")


def _of_float_x(op_type: str, x: Float) -> Value:
    return onnx(op_type, x)


def _of_float_input(op_type: str, input: Float) -> Value:
    return _wide(functools.partial(onnx, op_type), input)


def _of_signed(op_type: str, x: Signed) -> Value:
    return onnx(op_type, x)


_define_each(_binary, "add sub mul div max min pow")
_define_each(_comparison, "equal greater lesser=Less")
_define_each(_comparison, "greater_or_equal=GreaterOrEqual lesser_or_equal=LessOrEqual")
_define_each(_logical, "logical_and=And logical_or=Or logical_xor=Xor")
_define_each(_of_float_x, "ceil cos erf exp floor log reciprocal sigmoid sin sqrt tan tanh")
_define_each(_of_float_input, "gelu softplus softsign round_even=Round")
_define_each(_test, "is_nan=IsNaN is_infinite=IsInf")
_define_each(_of_signed, "abs neg sign relu")


@operator
def identity(x: Operand) -> Value:
    return x


@operator
def not_equal(a: Operand, b: Operand) -> Boolean:
    return logical_not(_comparison("Equal", a, b))


@operator
def logical_not(x: Boolean) -> Value:
    return ops.cast(ops.Not(truth(x)), "uint8")


@operator
def where_(condition: Boolean, true_value: Operand, false_value: Operand) -> Operand:
    require_same_type(true_value=true_value, false_value=false_value)
    return ops.Where(truth(condition), true_value, false_value)


@operator
def elu(input: Float, alpha: Finite = 1.0) -> Value:
    def wide(x: Value) -> Value:
        half = ops.Tanh(x * 0.5)  # exp(x) - 1 would lose its digits near zero
        return ops.Where(x < 0, half / (1 - half) * (2 * alpha), x)

    return _wide(wide, input)


@operator
def leaky_relu(input: Float, alpha: Finite = 0.01) -> Value:
    return _wide(lambda x: onnx("LeakyRelu", x, alpha=alpha), input)


@operator
def prelu(input: Signed, slope: Signed) -> Value:
    require_same_type(input=input, slope=slope)
    return onnx("PRelu", input, slope)


@operator
def hard_sigmoid(input: Float, alpha: Finite = 0.2, beta: Finite = 0.5) -> Value:
    return _wide(lambda x: onnx("HardSigmoid", x, alpha=alpha, beta=beta), input)


@operator
def hard_swish(input: Float, alpha: Finite = 1 / 6, beta: Finite = 0.5) -> Value:
    if (alpha, beta) == (1 / 6, 0.5):  # exact where x + 3 cancels
        return _wide(lambda x: x * ops.clip(x + 3, 0, 6) * alpha, input)
    return _wide(lambda x: x * onnx("HardSigmoid", x, alpha=alpha, beta=beta), input)


@operator
def linear(input: Float, alpha: Finite = 1.0, beta: Finite = 0.0) -> Value:
    return _wide(lambda x: x * alpha + beta, input)


@operator
def clamp(input: Operand, min_value: Number = -math.inf, max_value: Number = math.inf) -> Value:
    low, high = (
        None if bound != bound or bound == absent else ops.Constant(saturated(bound, input.dtype))
        for bound, absent in ((min_value, -math.inf), (max_value, math.inf))
    )
    crossed = low and high and low.data > high.data
    require(not crossed, f"min_value {min_value} is above max_value {max_value}")
    return ops.clip(input, low, high)


@operator
def cast(input: Operand, data_type: Annotated[str, one_of(*WHOLE_TYPES)]) -> Value:
    return ops.cast(input, data_type)


def _blockwise(op: Callable[..., Value], x: Value, scale: Value, zero: Value) -> Value:
    """Each scale and zero point serves a block: split the axes, so that they broadcast."""
    require(scale.rank == x.rank, f"scale must have the input's rank, got {list(scale.shape)}")
    require_shape(scale.shape, zero_point=zero)
    splits: list[tuple[tuple[dims.Dim, ...], ...]] = []
    for size, blocks in zip(x.shape, scale.shape):
        require(size % blocks == 0, f"{list(scale.shape)} does not divide {list(x.shape)}")
        whole = blocks in (1, size)
        splits.append(((size,), (blocks,)) if whole else ((blocks, size // blocks), (blocks, 1)))
    fine, coarse = (tuple(itertools.chain(*(pair[at] for pair in splits))) for at in (0, 1))
    coarse = () if scale.type.size == 1 else coarse
    parts = ops.reshape(x, fine), ops.reshape(scale, coarse), ops.reshape(zero, coarse)
    return ops.reshape(op(*parts), x.shape)


@operator
def quantize_linear(input: Float, scale: Float, zero_point: Quantized | None = None) -> Quantized:
    require_same_type(input=input, scale=scale)
    zero_point = zero_point or ops.broadcast(ops.constant(0, "uint8"), scale.shape)
    result = _blockwise(ops.Quantize, input, scale, value_of(zero_point))
    if isinstance(zero_point, FourBits):
        return FourBits(ops.clip(result, *FOUR_BIT_RANGES[type_of(zero_point)]))
    return result


@operator
def dequantize_linear(input: Quantized, scale: Float, zero_point: Quantized | None = None) -> Float:
    x, types = value_of(input), (type_of(input), type_of(zero_point or input))
    require(types[0] == types[1], "input is {}, and zero_point is {}".format(*types))
    zero = value_of(zero_point) if zero_point else ops.broadcast(x.like(0), scale.shape)
    return _blockwise(ops.Dequantize, x, scale, zero)
