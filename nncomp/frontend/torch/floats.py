"""Computes a Python float that comes from dynamic sizes, such as a resize's scale, as a tensor."""

import functools
import operator
from collections.abc import Callable
from typing import Any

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
}


def float_of_sizes(formula: Any, sizes: Sizes) -> Value:
    if formula.is_Number:
        return ops.constant(float(formula), "float64")
    if formula.is_integer:
        return ops.sizes([sizes.size(formula)], dtype="float64")
    kind, parts = type(formula).__name__, (float_of_sizes(part, sizes) for part in formula.args)
    if kind in _OF_ONE:
        return _OF_ONE[kind](*parts)
    if kind in _OF_SEVERAL:
        return functools.reduce(_OF_SEVERAL[kind], parts)
    raise ModelError(f"the number {formula} depends on data, or is not arithmetic on sizes")
