"""Computes a Python float or bool that comes from dynamic sizes or from data, as a tensor."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from nncomp.frontend.torch.sizes import Sizes
from nncomp.ir import ops
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


def _divide(dividend: Value, divisor: Value) -> Value:
    """A zero divisor gives zero, the scale of a resize to one pixel, where Python would raise."""
    return ops.Where(ops.Equal(divisor, divisor.like(0)), divisor, dividend / divisor)


_OF_ONE: dict[str, Callable[[Value], Value]] = {
    "ToFloat": lambda x: x,
    "OpaqueUnaryFn_sqrt": ops.Sqrt,
    "Abs": ops.Abs,
    "Not": ops.Not,
}
_OF_SEVERAL: dict[str, Callable[[Value, Value], Value]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "IntTrueDiv": _divide,
    "FloatTrueDiv": _divide,
    "Pow": ops.Pow,
    "FloatPow": ops.Pow,
    "Min": ops.Minimum,
    "Max": ops.Maximum,
    "Equality": ops.Equal,
    "Unequality": lambda a, b: ops.Not(ops.Equal(a, b)),
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": operator.and_,
    "Or": operator.or_,
}


def scalar_of(formula: Any, sizes: Sizes) -> Value:
    kind = type(formula).__name__
    if formula in sizes.floats:
        return sizes.floats[formula]
    if kind in ("BooleanTrue", "BooleanFalse"):
        return ops.constant(bool(formula))
    if formula.is_Number:
        return ops.constant(float(formula), "float64")
    if getattr(formula, "is_integer", False):
        return ops.sizes([sizes.size(formula)], dtype="float64")
    parts = (scalar_of(part, sizes) for part in formula.args)
    if kind.endswith("TrueDiv") and free_unbacked_symbols(formula):
        return operator.truediv(*parts)
    if kind in _OF_ONE:
        return _OF_ONE[kind](*parts)
    if kind in _OF_SEVERAL:
        return functools.reduce(_OF_SEVERAL[kind], parts)
    raise ModelError(f"the number {formula} is not plain arithmetic; compute it as a tensor")
