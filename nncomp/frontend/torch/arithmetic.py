"""Converters for elementwise ops and reductions. Operands take the result's type first."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from nncomp.frontend.torch.call import CONVERTERS, Call, converts
from nncomp.ir import dims, ops
from nncomp.ir.types import FLOATS
from nncomp.ir.value import Value


def _whole(op: type[ops.Unary]) -> Callable[[Value], Value]:
    return lambda x: op(x) if x.dtype in FLOATS else x


def _truncated(x: Value) -> Value:
    return ops.Where(x < 0, ops.Ceil(x), ops.Floor(x)) if x.dtype in FLOATS else x


def _has_sign_bit(x: Value) -> Value:
    return (ops.Bitcast(x, x.dtype.replace("float", "int")) if x.dtype in FLOATS else x) < 0


def _with_sign_of(x: Value, other: Value) -> Value:
    return ops.Where(_has_sign_bit(other), -ops.Abs(x), ops.Abs(x))


def _slope(a: Value, b: Value) -> Value:
    """The smaller size over the larger. Two zeros give 0, and two infinities 1."""
    low, high = ops.Minimum(ops.Abs(a), ops.Abs(b)), ops.Maximum(ops.Abs(a), ops.Abs(b))
    return ops.Where(ops.Equal(low, high), ops.cast(high > 0, high.dtype), low / high)


def _angle(y: Value, x: Value) -> Value:
    angle: Value = ops.LibraryFunction(_slope(x, y), "atan")
    angle = ops.Where(ops.Abs(y) > ops.Abs(x), math.pi / 2 - angle, angle)
    return _with_sign_of(ops.Where(_has_sign_bit(x), math.pi - angle, angle), y)


def _length(a: Value, b: Value) -> Value:
    """No square overflows or vanishes. The scale is a power of two, so (5, 12) gives just 13."""
    high = _past_nan(ops.Maximum)(ops.Abs(a), ops.Abs(b))  # an infinity wins over a NaN
    limit = 2.0 ** (400 if a.dtype == "float64" else 50)
    scale = ops.Where(high < 1 / limit, a.like(limit**2), a.like(1))
    scale = ops.Where(high > limit, a.like(limit**-2), scale)
    length = ops.Sqrt((a * scale) ** 2 + (b * scale) ** 2) / scale
    return ops.Where(high < math.inf, length, high)


def _past_nan(op: type[ops.Binary]) -> Callable[[Value, Value], Value]:
    return lambda a, b: ops.Where(ops.Equal(a, a), ops.Where(ops.Equal(b, b), op(a, b), a), b)


_SAME_NAME = "Abs Erf Exp Fmod Log Log1p Neg Pow Sigmoid Sqrt Tanh"
_LOGIC = {"and": ops.And, "or": ops.Or, "xor": ops.Xor, "not": ops.Not}
_IN_THE_RESULTS_TYPE: dict[str, Callable[..., Value]] = {
    **{x.lower(): getattr(ops, x) for x in _SAME_NAME.split()},
    **{x.lower(): _whole(getattr(ops, x)) for x in ("Floor", "Ceil")},
    **{
        x: functools.partial(ops.LibraryFunction, function=x) for x in ops.LibraryFunction.functions
    },
    **{f"{kind}_{name}": op for kind in ("logical", "bitwise") for name, op in _LOGIC.items()},
    **dict.fromkeys(("clamp", "hardtanh"), ops.clip),
    "round.default": _whole(ops.Round),
    "trunc": _truncated,
    "_neg_view": ops.Neg,
    "mul": lambda a, b: a & b if a.dtype == "bool" else a * b,
    "add": lambda a, b, factor: a | b & factor if a.dtype == "bool" else a + b * factor,
    "sub": lambda a, b, factor: a - b * factor,
    "maximum": ops.Maximum,
    "minimum": ops.Minimum,
    "fmax": _past_nan(ops.Maximum),
    "fmin": _past_nan(ops.Minimum),
    **dict.fromkeys(("bitwise_left_shift", "__lshift__"), ops.ShiftLeft),
    **dict.fromkeys(("bitwise_right_shift", "__rshift__"), ops.ShiftRight),
    "copysign": _with_sign_of,
    "atan2": _angle,
    "hypot": _length,
    "angle": lambda x: ops.Where(ops.IsNaN(x), x, ops.cast(x < 0, x.dtype) * math.pi),
    "exp2": lambda x: 2**x,
    "remainder": ops.Mod,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / ops.Sqrt(x),
    "relu": lambda x: ops.Maximum(x, x.like(0)),
    "threshold": lambda x, limit, other: ops.Where(x <= limit, other, x),
    "leaky_relu": lambda x, slope: ops.Where(x < 0, x * slope, x),
    "elu": lambda x, a, out, into: ops.Where(x > 0, x, (ops.Exp(x * into) - 1) * a) * out,
    "sign": lambda x: ops.cast(x > 0, x.dtype) - ops.cast(x < 0, x.dtype),
}


def _in_the_results_type(function: Callable[..., Value], call: Call, *arguments: Any) -> Value:
    return function(*(None if x is None else call.value(x) for x in arguments))


CONVERTERS.update(
    {n: functools.partial(_in_the_results_type, f) for n, f in _IN_THE_RESULTS_TYPE.items()}
)


def _compare(function: Callable[[Value, Value], Value], call: Call, a: Value, b: Any) -> Value:
    return function(*call.promoted(a, b))


_COMPARISONS: dict[str, Any] = {"eq": ops.Equal, "ne": lambda a, b: ops.Not(ops.Equal(a, b))}
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    CONVERTERS[_name] = functools.partial(
        _compare, _COMPARISONS.get(_name, getattr(operator, _name))
    )


@converts("div")
def divide(call: Call, a: Any, b: Any, rounding: str | None = None) -> Value:
    a, b = call.value(a), call.value(b)
    if rounding == "floor":
        return ops.floor_divide(a, b)
    return _truncated(a / b) if rounding else a / b


@converts("round.decimals")
def round_to_decimals(call: Call, x: Value, decimals: int) -> Value:
    power = 10.0 ** abs(decimals)
    return ops.Round(x * power) / power if decimals >= 0 else ops.Round(x / power) * power


@converts("ldexp")
def times_power_of_two(call: Call, x: Value, exponent: Value) -> Value:
    """With a whole exponent, the power itself must not overflow where the product would not."""
    if exponent.dtype in FLOATS or x.dtype not in FLOATS:
        return call.value(x) * 2 ** call.value(exponent)
    exponent = ops.clip(ops.cast(exponent, "float64"), -2100, 2100)
    third = ops.Round(exponent / 3)
    return ops.cast(x, "float64") * 2**third * 2**third * 2 ** (exponent - 2 * third)


@converts("frexp")
def split_exponent(call: Call, x: Value) -> list[Value]:
    """A subnormal float64 is raised first, so that its bits hold its exponent."""
    size = ops.Abs(ops.cast(x, "float64"))
    raised = ops.cast(size < 1, "int64") * 64
    word = ops.Bitcast(ops.Where(size < 1, size * 2.0**64, size), "int64")
    exponent = ops.ShiftRight(word, word.like(52)) - 1022 - raised
    exponent = ops.Where((size > 0) & (size < math.inf), exponent, exponent.like(0))
    return [times_power_of_two(call, x, -exponent), exponent]


@converts("where.self")
def where(call: Call, condition: Value, a: Any, b: Any) -> Value:
    return ops.Where(condition, call.value(a), call.value(b))


@converts("isnan")
def is_nan(call: Call, x: Value) -> Value:
    return ops.Not(ops.Equal(x, x))


@converts("signbit")
def has_sign_bit(call: Call, x: Value) -> Value:
    return _has_sign_bit(ops.cast(x, "uint8") if x.dtype == "bool" else x)


@converts("isinf")
def is_infinite(call: Call, x: Value) -> Value:
    return ops.Equal(
        ops.Abs(wide := call.value(x, x.dtype if x.dtype in FLOATS else "float32")),
        wide.like(math.inf),
    )


@converts("gelu")
def gelu(call: Call, x: Value, approximate: str) -> Value:
    return ops.GeluTanh(x) if approximate == "tanh" else ops.Gelu(x)


def _axes(x: Value, axes: Any) -> list[int]:
    listed = [axes] if isinstance(axes, int) else axes or range(x.rank)
    return [axis % x.rank for axis in listed]


_REDUCTIONS = {"sum": "sum", "mean": "mean", "prod": "product", "amax": "max", "amin": "min"}
_REDUCTIONS |= {"max.default": "max", "min.default": "min"}


def _reduce(kind: str, call: Call, x: Value, axes: Any = None, *_: Any) -> Value:
    return ops.reduce(
        call.value(x), kind, _axes(x, None if isinstance(axes, torch.dtype) else axes)
    )


def _position(kind: str, call: Call, x: Value, axis: int | None, keep: bool) -> Value:
    x = ops.flat(x) if axis is None else x
    return ops.position_of_extreme(x, kind, (axis or 0) % x.rank)


def _extreme(kind: str, call: Call, x: Value, axis: int, keep: bool) -> list[Value]:
    return [ops.reduce(x, kind, [axis]), _position(kind, call, x, axis, keep)]


CONVERTERS.update({name: functools.partial(_reduce, kind) for name, kind in _REDUCTIONS.items()})
for _kind in ("max", "min"):
    CONVERTERS[f"arg{_kind}"] = functools.partial(_position, _kind)
    CONVERTERS[f"{_kind}.dim"] = functools.partial(_extreme, _kind)


@converts("any")
def any_true(call: Call, x: Value, axes: Any = None, *_: Any) -> Value:
    """Only here does an empty list mean no axes, rather than all."""
    return ops.reduce(ops.cast(x, "bool"), "max", [] if axes == [] else _axes(x, axes))


@converts("var.correction")
def variance(call: Call, x: Value, axes: Any, correction: float | None, keep: bool) -> Value:
    centered = x - ops.reduce(x, "mean", axes := _axes(x, axes))
    count = call.value(math.prod(x.shape[axis] for axis in axes)) - (
        1 if correction is None else correction
    )
    return ops.reduce(centered * centered, "sum", axes) / ops.Maximum(count, count.like(0))


@converts("var_mean.correction")
def variance_and_mean(call: Call, x: Value, axes: Any, *options: Any) -> list[Value]:
    """PyTorch updates a running mean, which becomes NaN at any element after an infinity."""
    listed = _axes(x, axes)
    followed = functools.reduce(
        ops.Or, (ops.positions(x, at) < ops.sizes([x.shape[at] - 1]) for at in listed)
    )
    terms = ops.Where(followed & is_infinite(call, x), x.like(math.nan), x)
    return [variance(call, x, axes, *options), ops.reduce(terms, "mean", listed)]


@converts("linalg_vector_norm")
def norm(call: Call, x: Value, order: float, axes: Any, *_: Any) -> Value:
    sizes, axes = ops.Abs(call.value(x)), _axes(x, axes)
    if math.isinf(order):
        return ops.reduce(sizes, "max" if order > 0 else "min", axes)
    if order == 0:
        return ops.reduce(call.value(ops.Not(ops.Equal(sizes, sizes.like(0)))), "sum", axes)
    total = ops.reduce(ops.Pow(sizes, sizes.like(order)), "sum", axes)
    return ops.Pow(total, total.like(1 / order))


@converts("_cdist_forward")
def distances(call: Call, a: Value, b: Value, order: float, _: Any) -> Value:
    rows = ops.Reshape(a, (*a.shape[:-1], 1, a.shape[-1]))
    return norm(call, rows - ops.Reshape(b, (*b.shape[:-2], 1, *b.shape[-2:])), order, -1)


@converts("_pdist_forward")
def distances_within(call: Call, x: Value, order: float) -> Value:
    first, second = np.triu_indices(dims.static(x.shape[:1])[0], 1)
    a, b = (ops.Gather(x, ops.constant(rows), 0) for rows in (first, second))
    return norm(call, a - b, order, -1)


def _cumulate(kind: str, call: Call, x: Value, axis: int, *_: Any) -> Value:
    return ops.cumulate(call.value(x), kind, axis % x.rank)


CONVERTERS["cumsum"] = functools.partial(_cumulate, "sum")
CONVERTERS["cumprod"] = functools.partial(_cumulate, "product")
