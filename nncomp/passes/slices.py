"""Slice pushdown: computes only the rows that are read, as when a classifier takes one token.

    (norm(x @ w) + y)[:, 0]  ->  norm(x[:, 0] @ w) + y[:, 0]

Readers first, each value learns which of its rows are wanted. Then, operands first, a value is
narrowed if all its readers want the same rows, and it is costly or follows a narrowed value. So
nothing is computed twice, and no elementwise op leaves the epilogue of an op that stays whole.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import cast

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.folding import ConstantFolder
from nncomp.ir.graph import Graph, walk
from nncomp.ir.ops.indexing import Lookup
from nncomp.ir.ops.quantized import QuantizedMatMul
from nncomp.ir.types import INTEGERS, replaced
from nncomp.ir.value import Value, named

_DEEPEST_MASK = 8  # ops of a mask that are computed again for the wanted rows
_FEW_ROWS = 16
_PRODUCTS = ops.MatMul, QuantizedMatMul


@dataclass(frozen=True)
class _Rows:
    """`count` of the `size` rows of an axis: those at `positions`, or else a slice.

    A reshape may have merged that axis with others, into one of `outer * size * inner`.
    """

    axis: int
    size: Dim
    count: Dim
    start: Dim = 0
    step: int = 1
    positions: Value | None = None
    outer: Dim = 1
    inner: Dim = 1
    name: str = field(default="", compare=False)  # of the node that takes them, for its errors

    @property
    def is_fixed(self) -> bool:
        known = self.positions is None or self.positions.follows_from_constants
        return known and not dims.symbols(self.start, self.count)

    def narrowed(self, shape: Shape) -> Shape:
        return replaced(shape, self.axis, self.outer * self.count * self.inner)


Wanted = list[_Rows | None]  # of each operand; None is all of it


def push_slices(graph: Graph) -> Graph:
    """Compute only the rows that a slice or a gather takes."""
    # One selection passes another on the way up. That other one has its turn afterwards.
    for passes_others in (True, False):
        rows, wanted = _find_rows(graph, passes_others)
        narrowed: dict[Value, _Rows] = {}
        for value in filter(rows.__contains__, graph.values):
            if not isinstance(value, ops.Formula) or any(x in narrowed for x in value.operands):
                narrowed[value] = rows[value]
        if narrowed:
            graph = _Narrowing(graph, narrowed, wanted).result()
    return graph


def _find_rows(graph: Graph, passes_others: bool) -> tuple[dict[Value, _Rows], dict[Value, Wanted]]:
    """The values that could be narrowed, and what each of those wants of its operands."""
    asked: dict[Value, set[_Rows | None]] = {x: {None} for x in graph.outputs.values()}
    rows, wanted = {}, {}
    for value in reversed(graph.values):
        own, (first, *others) = _taken_by(value), asked.pop(value, None) or [None]
        waits = own and not passes_others and len(graph.users[value.operands[0]]) == 1
        parts = _of_operands(value, first) if first and not others and not waits else None
        if first and parts and not _copies_weights(value, parts, graph):
            rows[value], wanted[value] = first, parts
        else:
            parts = [own, *(None for _ in value.operands[1:])]
        for operand, part in zip(value.operands, parts):
            asked.setdefault(operand, set()).add(part)
    return rows, wanted


def _taken_by(node: Value) -> _Rows | None:
    """What a node takes of its first operand, if that leaves out half or more."""
    match node:
        case ops.Slice(x, axis, start, length, step):
            rows = _Rows(axis, x.shape[axis], length, start, step, name=node.name)
        case ops.Gather(x, positions, axis):
            count = positions.type.size
            if not dims.at_most(count, dims.maximum(x.shape[axis], _FEW_ROWS)):
                return None  # it may take each row many times, as a graph's edges do
            rows = _Rows(axis, x.shape[axis], count, positions=positions, name=node.name)
        case _:
            return None
    is_few = 0 < 2 * dims.typical(rows.count) <= dims.typical(rows.size)
    return rows if is_few and 0 not in x.shape else None


def _of_operands(node: Value, rows: _Rows) -> Wanted | None:
    """The rows of each operand that give these rows of the result, or None if all are needed."""

    def aligned(*operands: Value | None) -> Wanted:
        axes = ((x, rows.axis - node.rank + x.rank if x else -1) for x in operands)
        return [
            replace(rows, axis=at) if x and at >= 0 and x.shape[at] != 1 else None for x, at in axes
        ]

    is_row, is_column = rows.axis == node.rank - 2, rows.axis == node.rank - 1
    if isinstance(node, ops.Scheduled) or _may_fail(node):
        return None
    match node:
        case ops.Elementwise() | ops.Broadcast() | ops.Quantize() | ops.Dequantize(block=0):
            return aligned(*node.operands)
        case ops.Slice(axis=axis) | ops.Concat(axis=axis) if axis != rows.axis:
            return aligned(*node.operands)
        case ops.Softmax(x, axis) | ops.LogSoftmax(x, axis) if axis != rows.axis:
            return aligned(x)
        case ops.Normalize(x, axis) if rows.axis < axis:
            return aligned(x)
        case ops.Reduce(x, axes=axes) | ops.Mean(x, axes) if rows.axis not in axes:
            return aligned(x)
        case ops.Transpose(_, permutation):
            return [replace(rows, axis=permutation[rows.axis])]
        case ops.Reshape(x) if found := _before_reshape(rows, node.shape, x.shape):
            return [found]
        case ops.MatMul(left, right):
            return aligned(None if is_column else left, None if is_row else right)
        case QuantizedMatMul(left) if is_row:
            return aligned(left, None, None, None)
        case ops.Attention(queries, _, _, bias, visible) if is_row:
            return aligned(queries, None, None, bias, visible)
        case ops.Attention() if not is_column:
            return aligned(*node.operands)
    return None


def _before_reshape(rows: _Rows, shape: Shape, source: Shape) -> _Rows | None:
    """The same rows in `source`, if they lie within one of its axes."""
    before = dims.product(shape[: rows.axis]) * rows.outer
    for axis, size in enumerate(source):
        leading = dims.product(source[:axis])
        if (outer := _exact_quotient(before, leading)) is None:
            continue
        if (inner := _exact_quotient(size, outer * rows.size)) is not None:
            return replace(rows, axis=axis, outer=outer, inner=inner)
    return None


def _exact_quotient(dividend: Dim, divisor: Dim) -> Dim | None:
    if dividend == divisor != 0:
        return 1
    is_exact = divisor != 0 and dividend // divisor * divisor == dividend
    return dividend // divisor if is_exact else None


def _copies_weights(node: Value, wanted: Wanted, graph: Graph) -> bool:
    """Whether a product would pack its weights in each call, or unlike their other users."""
    if not isinstance(node, _PRODUCTS) or not (weights := node.operands[1]).follows_from_constants:
        return False
    return len(graph.users[weights]) > 1 or (wanted[1] is not None and not wanted[1].is_fixed)


def _may_fail(node: Value) -> bool:
    """Whether this formula checks its data, which it does only where it is read."""
    match node:
        case ops.Gather(x, _, axis) | ops.GatherElements(x, _, axis):
            return not node.all_within(x.shape[axis])
        case ops.Div(_, divisor) | ops.Mod(_, divisor) | ops.Fmod(_, divisor):
            is_safe = isinstance(divisor, ops.Constant) and divisor.data.all()
            return node.dtype in INTEGERS and not is_safe
    return isinstance(node, Lookup | ops.Fail)


def _endangered_checks(graph: Graph, wanted: Mapping[Value, Wanted]) -> Collection[Value]:
    """The formulas that may fail, and that no kernel would read whole any more."""
    whole: set[Value] = set(graph.outputs.values())
    partial: set[Value] = set()
    for value in reversed(graph.values):
        is_formula = isinstance(value, ops.Formula)
        skips = isinstance(value, Lookup | ops.View | ops.UpdateSlice)
        skips = skips and not isinstance(value, ops.Rearrangement | ops.Broadcast)
        for operand, rows in zip(value.operands, wanted.get(value) or [None] * len(value.operands)):
            if rows or (is_formula and value in partial and value not in whole):
                partial.add(operand)
            elif not is_formula or (value in whole and not skips):
                whole.add(operand)
    return set(filter(_may_fail, partial - whole))


class _Narrowing:
    """Builds the new graph. What stands for a narrowed value has only its wanted rows."""

    def __init__(
        self, graph: Graph, narrowed: Mapping[Value, _Rows], wanted: Mapping[Value, Wanted]
    ) -> None:
        self._graph, self._narrowed = graph, narrowed
        self._wanted = {value: wanted[value] for value in narrowed}
        self._new: dict[Value, Value] = {}
        self._fold = ConstantFolder(graph.values).fold

    def result(self) -> Graph:
        graph, new = self._graph, self._new
        checks = _endangered_checks(graph, self._wanted)
        for value in walk(graph.values, operands=self._needs):
            with named(value.name):
                rebuilt = self._rebuilt(value)
                new[value] = ops.Store(rebuilt) if value in checks else rebuilt
        outputs = {name: new[value] for name, value in graph.outputs.items()}
        binds = (cast(ops.Bind, new[bind]) for bind in graph.binds)
        return Graph(graph.inputs, outputs, graph.guards, binds)

    def _needs(self, value: Value) -> tuple[Value, ...]:
        rows = self._narrowed.get(value)
        return (*value.operands, rows.positions) if rows and rows.positions else value.operands

    def _rebuilt(self, value: Value) -> Value:
        if rows := self._narrowed.get(value):
            masks = value.operands[3:] if isinstance(value, ops.Attention) else ()
            operands = [
                self._take(x, part, _DEEPEST_MASK if x in masks else 0)
                for x, part in zip(value.operands, self._wanted[value])
            ]
            return _on_rows(value, rows, operands)
        if value.operands and value.operands[0] in self._narrowed:  # it took those very rows
            return ops.reshape(self._new[value.operands[0]], value.shape)
        return value.rebuilt([self._new[x] for x in value.operands])

    def _take(self, x: Value, rows: _Rows | None, depth: int) -> Value:
        """Attention computes a mask in place, from vectors. To take rows of the whole mask would
        have that stored, so they are taken up to `depth` formulas further up."""
        new = self._new[x]
        if rows is None or x in self._narrowed:
            return new
        if depth and isinstance(x, ops.Formula) and (wanted := _of_operands(x, rows)):
            operands = [self._take(*pair, depth - 1) for pair in zip(x.operands, wanted)]
            return _on_rows(x, rows, operands)
        outer, inner = ([size] if size != 1 else [] for size in (rows.outer, rows.inner))
        shape, axis, fold = new.shape, rows.axis + len(outer), self._fold
        if outer or inner:
            split = *shape[: rows.axis], *outer, rows.size, *inner, *shape[rows.axis + 1 :]
            new = fold(ops.Reshape(new, split))
        if rows.positions is None:
            new = ops.Slice(new, axis, rows.start, rows.count, rows.step, name=rows.name)
        else:
            new = ops.Gather(new, self._new[rows.positions], axis, name=rows.name)
        return fold(ops.reshape(fold(new), rows.narrowed(shape)))


def _on_rows(node: Value, rows: _Rows, operands: list[Value]) -> Value:
    if isinstance(node, ops.Reshape | ops.Broadcast):
        return type(node)(operands[0], rows.narrowed(node.shape))
    return node.rebuilt(operands)
