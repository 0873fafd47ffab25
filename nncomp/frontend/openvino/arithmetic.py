"""Converters for elementwise layers and reductions."""

import functools
import math

from nncomp.frontend.openvino.layer import Layer, converts
from nncomp.ir import ops
from nncomp.ir.ops.elementwise import in_floats
from nncomp.ir.types import FLOATS, integer_range
from nncomp.ir.value import Value

# Each layer, and the ONNX op that takes the same inputs, where its name is another.
_SAME_AS_ONNX = """
    Abs Acos Acosh-4 Add Asin Asinh-4 Atan Atanh-4 BitwiseAnd-13 BitwiseNot-13 BitwiseOr-13
    BitwiseXor-13 ConvertLike=CastLike Cos Cosh Equal Erf Exp FloorMod=Mod
    Greater GreaterEqual=GreaterOrEqual HSwish-4=HardSwish Identity-16 IsNaN-10 Less
    LessEqual=LessOrEqual Log LogicalAnd=And LogicalNot=Not LogicalOr=Or LogicalXor-1-2=Xor
    Maximum=Max Minimum=Min Mish-4 Negative=Neg Power=Pow ReLU=Relu Relu Select=Where
    Sigmoid Sign Sin Sinh SoftPlus-4=Softplus SoftSign-9=Softsign Sqrt Subtract=Sub Tan Tanh
"""
_REDUCTIONS = """
    ReduceL1-4 ReduceL2-4 ReduceLogicalAnd=ReduceMin ReduceLogicalOr=ReduceMax ReduceMax ReduceMean
    ReduceMin ReduceProd ReduceSum
"""


def _same(op_type: str, layer: Layer, *inputs: Value) -> Value:
    return layer.onnx(op_type, *inputs)


def _reduce(op_type: str, layer: Layer, x: Value, axes: Value) -> Value:
    return layer.onnx(op_type, x, axes, keepdims=layer.flag("keep_dims"), noop_with_empty_axes=True)


for _converter, _table in ((_same, _SAME_AS_ONNX), (_reduce, _REDUCTIONS)):
    for _layer, _, _op_type in (entry.partition("=") for entry in _table.split()):
        converts(_layer)(functools.partial(_converter, _op_type or _layer.split("-")[0]))


@converts("Convert")
def convert(layer: Layer, x: Value) -> Value:
    return ops.cast(x, layer.dtype("destination_type"))


@converts("Divide")
def divide(layer: Layer, a: Value, b: Value) -> Value:
    floors = a.dtype not in FLOATS and layer.flag("m_pythondiv", True)
    return ops.floor_divide(a, b) if floors else a / b


@converts("Mod")
def remainder(layer: Layer, a: Value, b: Value) -> Value:
    return ops.Fmod(a, b)


@converts("NotEqual")
def not_equal(layer: Layer, a: Value, b: Value) -> Value:
    return ops.Not(ops.Equal(a, b))


@converts("SquaredDifference")
def squared_difference(layer: Layer, a: Value, b: Value) -> Value:
    return (difference := a - b) * difference


@converts("IsInf-10")
def is_infinite(layer: Layer, x: Value) -> Value:
    sides = {name: layer.flag(name, True) for name in ("detect_negative", "detect_positive")}
    return layer.onnx("IsInf", x, **sides)


@converts("IsFinite-10")
def is_finite(layer: Layer, x: Value) -> Value:
    return ops.Abs(x) < math.inf


@converts("BitwiseLeftShift-15 BitwiseRightShift-15")
def shift(layer: Layer, x: Value, count: Value) -> Value:
    return (ops.ShiftLeft if "Left" in layer.type else ops.ShiftRight)(x, count)


@converts("Floor Ceiling")
def round_one_way(layer: Layer, x: Value) -> Value:
    return (ops.Floor if layer.type == "Floor" else ops.Ceil)(x) if x.dtype in FLOATS else x


@converts("Round-5")
def round_(layer: Layer, x: Value) -> Value:
    if x.dtype not in FLOATS or layer.word("mode", "half_to_even") == "half_to_even":
        return ops.Round(x) if x.dtype in FLOATS else x
    whole = ops.Floor(size := ops.Abs(x))
    return ops.Where(size - whole < 0.5, whole, whole + 1) * layer.onnx("Sign", x)


@converts("Clamp")
def clamp(layer: Layer, x: Value) -> Value:
    low, high = layer.number("min"), layer.number("max")
    if x.dtype not in FLOATS:
        least, most = integer_range(x.dtype)
        low, high = math.ceil(min(max(low, least), most)), math.floor(max(min(high, most), least))
    return ops.clip(x, low, high)


@converts("Elu")
def elu(layer: Layer, x: Value) -> Value:
    return layer.onnx("Elu", x, alpha=layer.number("alpha"))


@converts("Selu")
def selu(layer: Layer, x: Value, alpha: Value, gamma: Value) -> Value:
    return ops.Where(x < 0, (ops.Exp(x) - 1) * ops.reshape(alpha, ()), x) * ops.reshape(gamma, ())


@converts("PReLU PRelu")
def prelu(layer: Layer, x: Value, slope: Value) -> Value:
    per_channel = slope.rank == 1 and x.rank > 1 and slope.shape[0] == x.shape[1]
    return layer.onnx("PRelu", x, ops.along(slope, 1, x.rank) if per_channel else slope)


@converts("Gelu-2-7")
def gelu(layer: Layer, x: Value) -> Value:
    return layer.choose("approximation_mode", {"erf": ops.Gelu, "tanh": ops.GeluTanh}, "erf")(x)


@converts("Swish-4")
def swish(layer: Layer, x: Value, beta: Value | None = None) -> Value:
    return x * ops.Sigmoid(x * beta if beta else x)


@converts("HardSigmoid HSigmoid-5")
def hard_sigmoid(
    layer: Layer, x: Value, alpha: Value | None = None, beta: Value | None = None
) -> Value:
    return ops.clip(x * (alpha or 1 / 6) + (beta or 0.5), 0, 1)


@converts("FakeQuantize")
def fake_quantize(layer: Layer, *inputs: Value) -> Value:
    (x, low, high, first, last), steps = map(in_floats, inputs), layer.integer("levels") - 1
    inside = ops.Round((x - low) / (high - low) * steps) / steps * (last - first) + first
    above = ops.Where(x > ops.Maximum(low, high), last, inside)
    return ops.cast(ops.Where(x <= ops.Minimum(low, high), first, above), inputs[0].dtype)
