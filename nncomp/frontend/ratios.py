"""Finds the formula of a size that a model works out in floats, as in `int(ceil(h / 2) * 2)`.

Each float is followed as a ratio of Dims. One whose denominator is no power of two may have been
rounded, so only those steps are followed after which a whole number still comes out whole:
`h / 3 + 1` is, and `h / 3 * 3` is not.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.folding import MOST_SIZES, Folder, entries, is_symbolic, moved
from nncomp.ir.graph import walk
from nncomp.ir.value import Value

_FINEST = 1 << 6  # denominator of a constant; float32's 0.7 has 2 ** 24, and its products round
_LARGEST = 1 << 16  # constant


@dataclass(frozen=True)
class _Ratio:
    above: Dim
    below: Dim = 1  # never negative

    @property
    def is_exact(self) -> bool:
        return isinstance(self.below, int) and self.below.bit_count() == 1

    def floor(self) -> Dim:
        return dims.floordiv(self.above, self.below)

    def ceiling(self) -> Dim:
        return dims.ceildiv(self.above, self.below)

    def truncated(self) -> Dim:
        return dims.maximum(self.floor(), 0) + dims.minimum(self.ceiling(), 0)


class SizeFolder(Folder):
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
        return ops.sizes(sizes, dims.static(folded.shape), folded.dtype)


def _is_few_floats(x: Value) -> bool:
    few = isinstance(x.type.size, int) and 0 < x.type.size <= MOST_SIZES
    return few and x.dtype in ("float32", "float64") and not is_symbolic(x)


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
            return a
        case ops.Neg():
            return _Ratio(-a.above, a.below)
        case ops.Floor() | ops.Ceil():
            return _Ratio(a.floor() if isinstance(x, ops.Floor) else a.ceiling())
        case ops.Minimum() | ops.Maximum() if a.below == b.below == 1:
            pick = dims.minimum if isinstance(x, ops.Minimum) else dims.maximum
            return _Ratio(pick(a.above, b.above))
        case ops.Add() | ops.Sub() if a.is_exact or b.is_exact:
            above = type(x).formula(a.above * b.below, b.above * a.below)
            return _reduced(above, a.below * b.below)
        case ops.Mul() if a.is_exact and b.is_exact:
            return _reduced(a.above * b.above, a.below * b.below)
        case ops.Div() if b.is_exact and b.above != 0 and dims.at_most(0, b.above):
            return _reduced(a.above * b.below, a.below * b.above)
    return None


def _reduced(above: Dim, below: Dim) -> _Ratio:
    return _Ratio(above // below) if above % below == 0 else _Ratio(above, below)
