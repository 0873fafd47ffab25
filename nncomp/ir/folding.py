"""Computes at compile time what does not depend on the inputs' elements."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.evaluator import evaluate_node
from nncomp.ir.graph import walk
from nncomp.ir.guards import nonzero_divisor
from nncomp.ir.ops.indexing import Lookup
from nncomp.ir.value import Value
from nncomp.runtime.errors import InputError

_SMALL = 1 << 16  # elements that a result may have even if its operands have fewer
MOST_SIZES = 64  # elements of a tensor of symbolic sizes
_MOST_TAPS = 1 << 10
_KEPT = ops.Input, ops.Constant, ops.Dequantize, ops.Widen, ops.Store, ops.MultiResult
_COSTLY = Lookup, ops.MatMul  # to repeat in each call, as for a bias by relative position
_SIZE_TYPES = ("int64", "int32", "bool")


class ConstantFolder:
    """Folds nodes one at a time, within a budget that keeps a small model small."""

    def __init__(self, values: Iterable[Value]) -> None:
        stored = sum(value.data.nbytes for value in values if isinstance(value, ops.Constant))
        self._bytes_left = (64 << 20) + 4 * stored
        self._growth_left = stored // 2  # for the large results of costly ops
        self._folded: dict[Value, Value] = {}

    def fold_all(self, root: Value) -> Value:
        """`fold`, after that of all that `root` needs. It remembers each of those."""
        for value in walk([root], stop=self._folded.__contains__):
            if value not in self._folded:
                rebuilt = value.rebuilt([self._folded[x] for x in value.operands])
                self._folded[value] = self.fold(rebuilt)
        return self._folded[root]

    def fold(self, value: Value) -> Value:
        """A Constant or Sizes equal to `value`, if its operands are such; otherwise `value`.

        It carries the guards under which the two are equal.
        """
        if (folded := self._folded_once(value)) is not value:
            inherited = (guard for x in value.operands for guard in x.guards)
            folded.guards[:] = dict.fromkeys([*inherited, *folded.guards])
        return folded

    def _folded_once(self, value: Value) -> Value:
        size = value.type.size
        if isinstance(value, ops.Check) and isinstance(value.x, ops.Constant):  # it has passed
            return value.x
        if isinstance(value, ops.Result) and isinstance(value.x, ops.Custom):
            return _fold_custom(value)
        match value:
            case ops.Transpose(ops.Widen(ops.Constant(data))):
                return ops.Widen(ops.Constant(value.evaluate(data)))
        if isinstance(value, _KEPT) or not isinstance(size, int):
            return value
        if isinstance(value, ops.Scheduled) and not value.operands:
            return value
        constants = [x for x in value.operands if isinstance(x, ops.Constant)]
        if len(constants) < len(value.operands) or value.is_symbolic():
            return _fold_sizes(value) if size <= MOST_SIZES else value
        grows = size > max(_SMALL, sum(x.data.size for x in set(constants)))
        growth = dims.typical(value.type.bytes) if grows else 0
        if grows and (not isinstance(value, _COSTLY) or growth > self._growth_left):
            return value
        terms = dims.product(value.extents) if isinstance(value, ops.Pool) else 1
        if dims.typical(terms) > _MOST_TAPS:  # the evaluator takes one step for each
            return value
        if size > MOST_SIZES and dims.typical(value.type.bytes) > self._bytes_left:
            return value
        try:
            data = evaluate_node(value, [x.data for x in constants])
        except InputError:  # a bad index or divisor stays an error at run time
            return value
        if not any(np.may_share_memory(data, x.data) for x in constants):
            self._bytes_left -= data.nbytes
        self._growth_left -= growth
        return ops.Constant(data)


def _fold_custom(result: ops.Result) -> Value:
    arrays = [x.data for x in result.x.operands if isinstance(x, ops.Constant)]
    if not arrays or len(arrays) < len(result.x.operands):
        return result
    return ops.Constant(result.x.evaluate_results(*arrays)[result.number])


def entries(value: Value) -> np.ndarray | None:
    """The elements of a small integer tensor as an array of Dims, if they are known."""
    if isinstance(value, ops.Sizes):
        return np.array(value.entries, object).reshape(dims.static(value.shape))
    if isinstance(value, ops.Constant) and value.dtype in _SIZE_TYPES:
        small = value.data.size <= MOST_SIZES
        return value.data.astype(np.int64).astype(object) if small else None
    return None


def _truncated_quotient(a: Dim, b: Dim) -> Dim | None:
    if b == 0 or not dims.at_most(0, b):
        return None
    return dims.maximum(a, 0) // b - dims.maximum(-a, 0) // b


def _truncated_remainder(a: Dim, b: Dim) -> Dim | None:
    return None if (quotient := _truncated_quotient(a, b)) is None else a - quotient * b


_ARITHMETIC: dict[type[Value], Callable[..., Dim | None]] = {
    ops.Add: lambda a, b: a + b,
    ops.Sub: lambda a, b: a - b,
    ops.Mul: lambda a, b: a * b,
    ops.Div: _truncated_quotient,
    ops.Mod: lambda a, b: a % b if b != 0 and dims.at_most(0, b) else None,
    ops.Fmod: _truncated_remainder,
    ops.Neg: lambda a: -a,
    ops.Abs: dims.absolute,
    ops.Minimum: dims.minimum,
    ops.Maximum: dims.maximum,
    ops.Less: lambda a, b: dims.is_negative(a - b),
    ops.LessEqual: lambda a, b: dims.is_negative(a - b - 1),
    ops.Equal: lambda a, b: 1 - dims.is_negative(a - b) - dims.is_negative(b - a),
    ops.Where: lambda condition, a, b: condition * a + (1 - condition) * b,
}
_LOGIC: dict[type[Value], Callable[..., Dim | None]] = {
    ops.Not: lambda a: 1 - a,
    ops.And: dims.minimum,
    ops.Or: dims.maximum,
    ops.Cast: lambda a: dims.is_negative(a) + dims.is_negative(-a),
}


def moved(value: Value, operands: Sequence[np.ndarray]) -> np.ndarray | None:
    """The result of an op that only moves elements, which may be any objects."""
    match value:
        case ops.View() | ops.Concat():
            return value.evaluate(*operands)
        case ops.Gather(_, ops.Constant(indices), axis):
            size = operands[0].shape[axis]
            if not np.any((indices < -size) | (indices >= size)):
                return np.take(operands[0], indices, axis)
    return None


def _fold_sizes(value: Value) -> Value:
    """Shape arithmetic, done on arrays of Dims."""
    operands = [known for x in value.operands if (known := entries(x)) is not None]
    if value.dtype not in _SIZE_TYPES or not operands or len(operands) < len(value.operands):
        return value
    if value.is_symbolic():
        return value
    function = (_ARITHMETIC | _LOGIC if value.dtype == "bool" else _ARITHMETIC).get(type(value))
    match value:
        case _ if function:
            result = np.frompyfunc(function, len(operands), 1)(*operands)
        case ops.Cast():
            result = operands[0]
        case ops.Reduce(_, "sum" | "product" as kind, axes):
            result = (np.sum if kind == "sum" else np.prod)(operands[0], axes, keepdims=True)
        case _:
            result = moved(value, operands)
    found = np.asarray(result, object).ravel().tolist()
    if any(entry is None or (isinstance(entry, int) and abs(entry) >> 63) for entry in found):
        return value
    folded = ops.sizes(list(map(dims.tidied, found)), dims.static(value.shape), value.dtype)
    if found and isinstance(value, ops.Div | ops.Mod | ops.Fmod):
        for divisor in operands[1].flat:
            folded.guards.extend(nonzero_divisor(divisor, value.name))
    return folded
