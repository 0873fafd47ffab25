"""Finds the formula of a size that a model works out in floats, as in `int(ceil(h / 2) * 2)`.

Each float is followed as a ratio of Dims. One whose denominator is no power of two may have been
rounded, so only those steps are followed after which a whole number still comes out whole:
`h / 3 + 1` is, and `h / 3 * 3` is not. Guards keep the numbers so small that no rounding can
reach a whole number.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.folding import MOST_SIZES, ConstantFolder, entries, moved
from nncomp.ir.graph import walk
from nncomp.ir.guards import Guard, nonzero_divisor
from nncomp.ir.value import Value

_FINEST = 1 << 6  # denominator of a constant; float32's 0.7 has 2 ** 24, and its products round
_LARGEST = 1 << 16  # constant
_WHOLE_UP_TO = {"float32": 1 << 24, "float64": 1 << 53}
_AMPLE = 1 << 17  # a formula that holds only for smaller sizes is not worth its guard
_ROUNDS = "floats would round a size this large; pin the sizes with shapes="


@dataclass(frozen=True)
class _Ratio:
    above: Dim
    below: Dim = 1  # never negative
    error: Dim = 0  # bounds what rounding has added to `above`, in parts of 2 ** 24

    @property
    def is_exact(self) -> bool:
        return isinstance(self.below, int) and self.below.bit_count() == 1

    @property
    def load(self) -> Dim:
        """While this is at most 2 ** 24, float32 rounds the ratio past no whole number."""
        return self.error or dims.absolute(self.above)

    def floor(self) -> Dim:
        return dims.floordiv(self.above, self.below)

    def ceiling(self) -> Dim:
        return dims.ceildiv(self.above, self.below)

    def truncated(self) -> Dim:
        return dims.maximum(self.floor(), 0) + dims.minimum(self.ceiling(), 0)


class SizeFolder(ConstantFolder):
    """Only for what decides a shape. In a model's results, floats round as they always do."""

    def fold(self, value: Value) -> Value:
        folded = super().fold(value)
        if not isinstance(folded, ops.Cast) or folded.dtype not in ("int32", "int64"):
            return folded
        found: dict[Value, np.ndarray] = {}
        for x in walk([folded.x], stop=lambda x: not _is_few_floats(x)):
            if (ratios := _ratios(x, [found[y] for y in x.operands if y in found])) is None:
                return folded
            found[x] = ratios
        sizes = [dims.tidied(ratio.truncated()) for ratio in found[folded.x].flat]
        result = ops.sizes(sizes, dims.static(folded.shape), folded.dtype)
        for x, ratios in found.items():
            result.guards.extend(x.guards)
            if isinstance(x, ops.Div):
                for divisor in found[x.right].flat:
                    result.guards.extend(nonzero_divisor(divisor.above, x.name))
            for ratio in ratios.flat if x.dtype in _WHOLE_UP_TO else ():
                if not dims.at_most(load := ratio.load, limit := _WHOLE_UP_TO[x.dtype]):
                    if dims.at_most(limit, load):
                        return folded
                    result.guards.append(Guard(load, "<=", limit, f"{x.describe()}: {_ROUNDS}"))
        return result


def scaled_size(size: Dim, scale: float, factor: float) -> Value | None:
    """`int(size * factor)` in float32 as a formula, where one holds for all but huge sizes.

    `scale` is the factor as the model has it, where 0.7 was meant as 7 / 10.
    """
    ratio = Fraction(scale).limit_denominator(1 << 16)
    excess = Fraction(factor) / ratio - 1 if ratio else -1
    if excess < -(2**-25):  # a product that should be whole may round to just below
        return None
    # Any other lies 1 / denominator below a whole number, and must not round up to that.
    most = int(1 / (max(excess, 0) + 2**-24)) // ratio.numerator
    if not excess:
        most *= ratio.numerator & -ratio.numerator  # a power of two costs no digits
    elif most < _AMPLE:
        return None
    result = ops.sizes([size * ratio.numerator // ratio.denominator])
    result.require_at_most(size, most, _ROUNDS)
    return result


def _is_few_floats(x: Value) -> bool:
    few = isinstance(x.type.size, int) and 0 < x.type.size <= MOST_SIZES
    return few and x.dtype in ("float32", "float64") and not x.is_symbolic()


def _ratios(x: Value, operands: Sequence[np.ndarray]) -> np.ndarray | None:
    result: object
    if (known := entries(x)) is not None and known.size:
        result = np.frompyfunc(_Ratio, 1, 1)(known)
    elif not _is_few_floats(x):
        return None
    elif isinstance(x, ops.Constant):
        result = np.frompyfunc(_constant, 1, 1)(x.data.astype(object))
    elif isinstance(x, ops.Elementwise):
        result = np.frompyfunc(lambda *each: _step(x, each), len(operands), 1)(*operands)
    else:
        result = moved(x, operands)
    ratios = np.asarray(result, object)
    return None if None in ratios.ravel().tolist() else ratios


def _constant(number: float) -> _Ratio | None:
    short = abs(number) <= _LARGEST and (number * _FINEST).is_integer()
    return _Ratio(*number.as_integer_ratio()) if short else None


def _step(x: Value, operands: Sequence[_Ratio]) -> _Ratio | None:
    a, b = operands[0], operands[-1]
    match x:
        case ops.Cast():
            return replace(a, error=2 * a.error)
        case ops.Neg():
            return replace(a, above=-a.above)
        case ops.Floor() | ops.Ceil():
            return _Ratio(a.floor() if isinstance(x, ops.Floor) else a.ceiling())
        case ops.Minimum() | ops.Maximum() if a.below == b.below == 1:
            pick = dims.minimum if isinstance(x, ops.Minimum) else dims.maximum
            return _Ratio(pick(a.above, b.above))
        case ops.Add() | ops.Sub() if a.is_exact or b.is_exact:
            above = type(x).formula(a.above * b.below, b.above * a.below)
            return _reduced(above, a.below * b.below, a.error * b.below + b.error * a.below)
        case ops.Mul() if a.is_exact and b.is_exact:
            return _reduced(a.above * b.above, a.below * b.below)
        case ops.Div() if b.is_exact and b.above != 0 and dims.at_most(0, b.above):
            return _reduced(a.above * b.below, a.below * b.above, a.error * b.below)
    return None


def _reduced(above: Dim, below: Dim, error: Dim = 0) -> _Ratio:
    """The result of one step, which may round, on operands that bring `error` with them."""
    if above % below == 0:
        return _Ratio(above // below)
    ratio = _Ratio(above, below)
    return ratio if ratio.is_exact else replace(ratio, error=error + dims.absolute(above))
