"""Turns PyTorch's formulas of sizes, which are SymPy expressions, into Dims."""

import copy
import functools
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._sympy.printers import PythonPrinter

from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


def _sign(divisor: Dim) -> Dim:
    return 1 - 2 * dims.is_negative(divisor)


def floor_divide(dividend: Dim, divisor: Dim) -> Dim:
    """Python's `//`. A Dim's own divisor is never negative."""
    if dims.at_most(0, divisor):
        return dims.floordiv(dividend, divisor)
    return dims.floordiv(dividend * _sign(divisor), dims.absolute(divisor))


def _remainder(dividend: Dim, divisor: Dim) -> Dim:
    return dividend - floor_divide(dividend, divisor) * divisor


_FORMULAS: dict[str, Callable[[Any, Any], Dim]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": lambda base, power: dims.product([base] * power),
    "FloorDiv": floor_divide,
    "CleanDiv": floor_divide,
    "Mod": _remainder,
    "PythonMod": _remainder,
    "Min": dims.minimum,
    "Max": dims.maximum,
}
_ROUNDINGS: dict[str, Callable[[Dim, Dim], Dim]] = {  # from the floor and the ceiling
    "FloorToInt": lambda floor, ceiling: floor,
    "CeilToInt": lambda floor, ceiling: ceiling,
    "TruncToInt": lambda floor, ceiling: dims.maximum(floor, 0) + dims.minimum(ceiling, 0),
}
_LONGEST_FRACTION = 10_000  # sizes times such fractions stay far below float64's 53 bits


def _as_fraction(number: float, exact: bool) -> tuple[int, int]:
    """The short fraction that is this number or, unless `exact`, rounds to it as 9 / 10 to 0.9."""
    nearest = Fraction(number).limit_denominator(_LONGEST_FRACTION)
    if (nearest if exact else float(nearest)) != number:
        raise ModelError(f"a dynamic size is scaled by {number}, which rounds; use integers")
    return nearest.as_integer_ratio()


class _Printer(PythonPrinter):
    def _print_Float(self, number: Any) -> str:
        return repr(float(number))  # as it was typed, not in 17 digits


class Sizes:
    """The symbols of one program, under the user's names, and the formulas over them."""

    def __init__(self, ranges: Mapping[Any, Any], symbol_names: Mapping[str, str]) -> None:
        given = (x for x in ranges if x.is_Symbol and not free_unbacked_symbols(x))
        names = {symbol: symbol_names.get(symbol.name, symbol.name) for symbol in given}
        self.symbols: dict[Any, Dim] = {}
        for symbol, name in names.items():
            limits = [ranges[x] for x in names if names[x] == name]
            lower = int(max(0, *(x.lower for x in limits)))
            upper = int(min(dims.MAX_SYMBOLIC_SIZE, *(x.upper for x in limits)))
            # torch writes 2 for "any"
            self.symbols[symbol] = dims.symbol(name, 1 if lower == 2 else lower, upper)
        self.of_inputs = dims.symbols(*self.symbols.values())  # the others depend on data
        self.floats: dict[Any, Value] = {}
        self._ranges = ranges

    def nested(self) -> "Sizes":
        """For an inner graph, which can name the sizes around it, but not the tensors."""
        inner = copy.copy(self)
        inner.symbols, inner.floats = dict(self.symbols), {}
        return inner

    def lowest(self, symbol: Any) -> int:
        limit = -dims.MAX_SYMBOLIC_SIZE
        return int(max(self._ranges[symbol].lower, limit)) if symbol in self._ranges else limit

    def shape(self, tensor: torch.Tensor) -> dims.Shape:
        return tuple(map(self.size, tensor.shape))

    def size(self, size: Any) -> Dim:
        formula = size.node.expr if isinstance(size, torch.SymInt) else size
        if isinstance(formula, int) or formula.is_Integer:
            return int(formula)
        if formula in self.symbols:
            return self.symbols[formula]
        kind = type(formula).__name__
        if kind in _ROUNDINGS:
            above, below = self._quotient(formula.args[0])
            return _ROUNDINGS[kind](floor_divide(above, below), -floor_divide(-above, below))
        if kind == "Abs":
            return dims.absolute(self.size(formula.args[0]))
        if kind == "Piecewise" and len(formula.args) == 2:  # as a bool becomes a number
            (first, condition), (second, _) = formula.args
            holds = dims.is_negative(self.excess(condition, exact=True) - 1)
            return holds * self.size(first) + (1 - holds) * self.size(second)
        if kind not in _FORMULAS:
            raise ModelError(f"the size {formula} is not a formula of integers")
        return dims.tidied(functools.reduce(_FORMULAS[kind], map(self.size, formula.args)))

    def excess(self, condition: Any, exact: bool) -> Dim:
        """A formula that is above zero where the condition fails and, unless `exact`, at a tie."""
        kind = type(condition).__name__
        if kind in ("And", "Or"):
            parts = (self.excess(part, exact) for part in condition.args)
            return functools.reduce(dims.maximum if kind == "And" else dims.minimum, parts)
        if kind == "Not" and exact:
            return 1 - self.excess(condition.args[0], exact)
        if not condition.is_Relational or (kind == "Equality" and not exact):
            raise ModelError(f"{condition} is not a comparison that can be checked")
        difference = self._difference(condition.lhs, condition.rhs, exact)
        distance = dims.absolute(difference)
        tie = 0 if exact else 1
        return {
            "<=": difference + tie,
            "<": difference + 1,
            ">=": tie - difference,
            ">": 1 - difference,
            "==": distance,
            "!=": 1 - distance,
        }[condition.rel_op]

    def _difference(self, left: Any, right: Any, exact: bool) -> Dim:
        """An integer with the sign of `left - right`, either of which may be a float.

        Unless `exact`, the floats may round, and then a zero leaves the sign open.
        """
        (a, b), (c, d) = self._quotient(left, exact), self._quotient(right, exact)
        return (a * d - c * b) * _sign(b) * _sign(d)

    def _quotient(self, formula: Any, exact: bool = True) -> tuple[Dim, Dim]:
        """A last division may round: one rounding never carries it past another short fraction."""
        if formula.is_Float:
            return _as_fraction(float(formula), exact=False)
        if not type(formula).__name__.endswith("TrueDiv"):
            return self._fraction(formula, exact)
        (a, b), (c, d) = (self._fraction(part, exact) for part in formula.args)
        return a * d, b * c

    def _fraction(self, formula: Any, exact: bool) -> tuple[Dim, Dim]:
        """The numerator and denominator of a float. If `exact`, no step of it may round."""
        kind = type(formula).__name__
        if formula.is_Float:
            return _as_fraction(float(formula), exact)
        if kind.endswith("TrueDiv") and not exact:
            return self._quotient(formula, exact)
        if kind == "Abs":
            a, b = self._fraction(formula.args[0], exact)
            return dims.absolute(a), dims.absolute(b)
        if not (formula.is_Add or formula.is_Mul):
            return self.size(formula.args[0] if kind == "ToFloat" else formula), 1
        (a, b), *others = (self._fraction(part, exact) for part in formula.args)
        for c, d in others:
            a, b = a * c if formula.is_Mul else a * d + c * b, b * d
        return a, b

    def text(self, formula: Any) -> str:
        """In Python's syntax, for messages."""
        names = {symbol: type(symbol)(str(dim)) for symbol, dim in self.symbols.items()}
        return _Printer().doprint(formula.xreplace(names))
