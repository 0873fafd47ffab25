"""Converters for elementwise ops and activations."""

import functools
import math
import operator
from collections.abc import Callable

from nncomp.frontend.onnx import narrow
from nncomp.frontend.onnx.files import any_dtype_name, dtype_name
from nncomp.frontend.onnx.node import CONVERTERS, Node, converts
from nncomp.ir import ops
from nncomp.ir.ops.elementwise import in_floats
from nncomp.ir.types import FLOATS, HALVES, INTEGERS
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_SAME_NAME = (
    "Abs Add And Ceil Div Equal Erf Exp Floor IsNaN Less Log Log1p Mul Neg Not Or Round Sigmoid "
    "Sqrt Sub Tanh Where Xor"
)
_WITHOUT_ATTRIBUTES: dict[str, Callable[..., Value]] = {
    **{name: getattr(ops, name) for name in _SAME_NAME.split()},
    **{f"Bitwise{name}": getattr(ops, name) for name in ("And", "Or", "Xor", "Not")},
    **{
        name.capitalize(): functools.partial(ops.LibraryFunction, function=name)
        for name in ops.LibraryFunction.functions
    },
    "Identity": lambda x: x,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "LessOrEqual": operator.le,
    "Max": lambda *xs: functools.reduce(ops.Maximum, xs),
    "Min": lambda *xs: functools.reduce(ops.Minimum, xs),
    "Sum": lambda *xs: functools.reduce(ops.Add, xs),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: ops.clip(x, 0, None),
    "PRelu": lambda x, slope: ops.Where(x < 0, x * slope, x),
    "HardSwish": lambda x: x * ops.clip(x * (1 / 6) + 0.5, 0, 1),
    "Softplus": lambda x: _softplus(x),
    "Softsign": lambda x: x / (1 + ops.Abs(x)),
    "Mish": lambda x: x * ops.Tanh(_softplus(x)),
    "Sign": lambda x: ops.Where(x > 0, x.like(1), ops.Where(x < 0, -x.like(1), x)),
}
for _name, _make in _WITHOUT_ATTRIBUTES.items():
    CONVERTERS[_name] = lambda node, *inputs, make=_make: make(*node.together(*inputs))


def _softplus(x: Value) -> Value:
    """log(1 + exp(x)), arranged so that a large x cannot overflow."""
    return ops.clip(x, 0, None) + ops.Log1p(ops.Exp(-ops.Abs(x)))


@converts("Mean")
def mean(node: Node, *xs: Value) -> Value:
    total = functools.reduce(ops.Add, map(ops.widened, node.together(*xs)))
    return ops.cast(total / len(xs), xs[0].dtype)


@converts("Clip")
def clip(node: Node, x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    low, high = (bound and ops.reshape(bound, ()) for bound in (low, high))
    return ops.clip(x, low or node.get("min"), high or node.get("max"))


def in_wide_floats(converter: Callable[[Node, Value], Value]) -> Callable[[Node, Value], Value]:
    """For an op with float attributes, which the type of its tensor may not hold."""
    return lambda node, x: ops.cast(converter(node, in_floats(x)), x.dtype)


@converts("Shrink")
def shrink(node: Node, x: Value) -> Value:
    """The standard's own definition casts the attributes to the tensor's type first."""
    wide, limit, bias = in_floats(x), node.get("lambd", 0.5), node.get("bias", 0.0)
    y = ops.Where(wide < -limit, wide + bias, ops.Where(wide > limit, wide - bias, wide.like(0)))
    wraps = x.dtype in INTEGERS and x.dtype != "uint64"  # as in ONNX Runtime
    return ops.cast(ops.cast(y, "int64") if wraps else y, x.dtype)


@converts("LeakyRelu")
@in_wide_floats
def leaky_relu(node: Node, x: Value) -> Value:
    return ops.Where(x < 0, x * node.get("alpha", 0.01), x)


@converts("ThresholdedRelu")
@in_wide_floats
def thresholded_relu(node: Node, x: Value) -> Value:
    return ops.Where(x > node.get("alpha", 1.0), x, x.like(0))


@converts("Elu")
@in_wide_floats
def elu(node: Node, x: Value) -> Value:
    return ops.Where(x < 0, (ops.Exp(x) - 1) * node.get("alpha", 1.0), x)


@converts("Selu")
@in_wide_floats
def selu(node: Node, x: Value) -> Value:
    negative = (ops.Exp(x) - 1) * node.get("alpha", 1.6732632423543772)
    return ops.Where(x < 0, negative, x) * node.get("gamma", 1.0507009873554805)


@converts("Celu")
@in_wide_floats
def celu(node: Node, x: Value) -> Value:
    alpha = node.get("alpha", 1.0)
    return ops.clip(x, 0, None) + ops.clip((ops.Exp(x / alpha) - 1) * alpha, None, 0)


@converts("HardSigmoid")
@in_wide_floats
def hard_sigmoid(node: Node, x: Value) -> Value:
    return ops.clip(x * node.get("alpha", 0.2) + node.get("beta", 0.5), 0, 1)


@converts("Gelu")
def gelu(node: Node, x: Value) -> Value:
    return {"none": ops.Gelu, "tanh": ops.GeluTanh}[node.get("approximate", "none")](x)


@converts("Cast")
def cast(node: Node, x: Value) -> Value:
    return narrow.cast(node, x, any_dtype_name(node.attributes["to"]))


@converts("CastLike")
def cast_like(node: Node, x: Value, other: Value) -> Value:
    return narrow.cast(node, x, narrow.type_of(node.translation, other) or other.dtype)


@converts("BitCast")
def bit_cast(node: Node, x: Value) -> Value:
    return ops.Bitcast(
        ops.cast(x, "uint8") if x.dtype == "bool" else x, dtype_name(node.attributes["to"])
    )


@converts("Pow")
def power(node: Node, base: Value, exponent: Value) -> Value:
    """In a type that holds both operands, since the last bit of an exponent decides a sign."""
    number, types = ops.scalar(node.fold(exponent)), {base.dtype, exponent.dtype}
    fits = number is not None and base.dtype in FLOATS and ops.scalar(base.like(number)) == number
    if fits or len(types) == 1:
        dtype = base.dtype
    elif types.issubset(INTEGERS):
        dtype = "int64"
    else:
        dtype = "float32" if types.issubset((*HALVES, "float32")) else "float64"
    base, exponent = node.together(base, exponent)
    return ops.cast(ops.Pow(ops.cast(base, dtype), ops.cast(exponent, dtype)), base.dtype)


@converts("Mod")
def modulo(node: Node, x: Value, divisor: Value) -> Value:
    return (ops.Fmod if node.get("fmod") else ops.Mod)(*node.together(x, divisor))


@converts("BitShift")
def bit_shift(node: Node, x: Value, count: Value) -> Value:
    shift = {"LEFT": ops.ShiftLeft, "RIGHT": ops.ShiftRight}[node.get("direction")]
    return shift(*node.together(x, count))


@converts("IsInf")
def is_infinite(node: Node, x: Value) -> Value:
    negative, positive = (
        ops.Equal(x, x.like(limit if node.get(f"detect_{side}", 1) else math.nan))
        for side, limit in (("negative", -math.inf), ("positive", math.inf))
    )
    return negative | positive


@converts("Dropout")
def dropout(
    node: Node, x: Value, ratio: Value | None = None, training: Value | None = None
) -> list[Value]:
    if training and any(node.known(training, "training_mode")):
        raise ModelError("it is in training mode; export the model for inference")
    kept = ops.constant(True, None if node.opset > 9 else x.dtype)
    return [x, ops.broadcast(kept, x.shape)]
