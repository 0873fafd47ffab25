"""Moves the stretches of axes that broadcast at run time to where they keep nothing from fusing."""

import itertools
from collections.abc import Callable

from nncomp.ir import dims, ops
from nncomp.ir.broadcasts import settled
from nncomp.ir.dims import Dim, Symbol
from nncomp.ir.graph import Graph, substituted, walk
from nncomp.ir.guards import FITS
from nncomp.ir.ops.stretching import CommonSize, stretched
from nncomp.ir.value import Value
from nncomp.passes.engine import has_one_user, rewrite, rule

_LONGEST_CHAIN = 4  # of elementwise ops between attention's product and its mask


def hoist_stretches(graph: Graph) -> Graph:
    """Stretch axes of one name at the inputs, and attention's operands in place of its scores."""
    commons = [x for x in itertools.takewhile(_is_common, graph.binds) if isinstance(x, CommonSize)]
    for common in reversed(commons):
        parts = [x.size for x in commons if {*x.members} < {*common.members}]
        for size in [*reversed(parts), *common.members]:
            if dims.as_declared(size) == dims.as_declared(common.size):
                graph = _widened(graph, size, common.size)
    stretches = (x for x in graph.values if isinstance(x, ops.Stretch))
    if any(_is_scores(x.x, lambda _: True) for x in stretches):
        return rewrite(graph, [stretch_operands])
    return graph


def _is_common(x: Value) -> bool:
    return isinstance(x, CommonSize)


def _widened(graph: Graph, size: Dim, common: Dim) -> Graph:
    """If each position along `size` is computed alike, all may be computed at the common size."""
    symbol = dims.as_atom(size)
    given = [x for x in graph.inputs if size in x.shape]
    defining = [x for x in graph.binds if isinstance(x, CommonSize)]
    roots = [*(x for x in graph.binds if x not in defining), *graph.outputs.values()]
    if not isinstance(symbol, Symbol) or common not in (x.size for x in defining):
        return graph
    own = [x for x in defining if x.size == size]
    if not (given or own) or any(symbol in dims.symbols(*x.shape) for x in roots):
        return graph
    used = [x for x in graph.guards if symbol in dims.symbols(x.left, x.right)]
    if own and (
        any(x.relation != FITS for x in used)
        or any(symbol in dims.symbols(*x.members) for x in defining)
    ):
        return graph
    values = walk(roots)
    if not any(isinstance(x, ops.MatMul | ops.Conv) and size in x.shape for x in values):
        return graph  # only those gain, from their epilogues and from sharing their kernels
    if not all(_is_uniform(x, symbol, common) for x in values):
        return graph
    kept: dict[Value, Value] = {x: x for x in graph.inputs}
    kept |= {x: ops.Stretch(x, tuple(common if n == size else n for n in x.shape)) for x in given}
    new = substituted(values, {symbol: common}, kept)
    guards = [x.substitute({symbol: common}) for x in graph.guards] if own else graph.guards
    binds = [new.get(x, x) for x in graph.binds if x not in own]
    outputs = {name: new[x] for name, x in graph.outputs.items()}
    return settled(
        Graph(graph.inputs, outputs, guards, [x for x in binds if isinstance(x, ops.Bind)])
    )


def _is_uniform(x: Value, symbol: Symbol, common: Dim) -> bool:
    """Whether equal elements along the symbol's axis give equal results, whatever their number."""
    size = dims.of(symbol)
    shapes = [y.shape for y in (x, *x.operands)]
    mentions = [[n for n in shape if symbol in dims.symbols(n)] for shape in shapes]
    if any(found not in ([], [size]) for found in mentions):
        return False
    if isinstance(x, ops.Stretch):
        return all(after in (size, common) for own, after in zip(x.x.shape, x.shape) if own == size)
    if isinstance(x, ops.Input | ops.Broadcast):
        return True
    if not any(mentions):
        return not _has_attribute(x, symbol)
    if not (mentions[0] and any(mentions[1:])):
        return False
    axis = x.shape.index(size)
    match x:
        case ops.Reshape(source):
            before = source.shape[: source.shape.index(size)]
            return dims.product(before) == dims.product(x.shape[:axis])
        case ops.Slice():
            return x.axis != axis and symbol not in dims.symbols(x.start)
        case ops.Gather():
            return x.x.shape[x.axis] != size
        case ops.MatMul():
            return size not in x.extents
        case ops.Softmax() | ops.LogSoftmax() | ops.Concat():
            return x.axis != axis
        case ops.Normalize():
            return axis < x.axis
        case ops.Conv() | ops.Pool() | ops.Pad():
            return axis == 0 and not _has_attribute(x, symbol)
    return isinstance(
        x, ops.Elementwise | ops.Transpose | ops.Reduce | ops.Mean | ops.Quantize | ops.Dequantize
    )


def _has_attribute(x: Value, symbol: Symbol) -> bool:
    tuples = (item if isinstance(item, tuple) else (item,) for item in x.arguments().values())
    return any(
        symbol in (item.mentioned_symbols() if isinstance(item, Graph) else item.symbols)
        for items in tuples
        for item in items
        if isinstance(item, Graph | dims.Polynomial)
    )


def _is_scores(x: Value, may_move: Callable[[Value], bool], depth: int = _LONGEST_CHAIN) -> bool:
    """Whether it is a product of two computed tensors, or elementwise ops on one."""
    if isinstance(x, ops.MatMul):
        return may_move(x) and not isinstance(x.right, ops.Constant)
    is_step = isinstance(x, ops.Elementwise) and depth > 0 and may_move(x)
    return is_step and any(_is_scores(y, may_move, depth - 1) for y in x.operands)


@rule(ops.Stretch)
def stretch_operands(node: ops.Stretch) -> Value | None:
    if not _is_scores(x := node.x, has_one_user):
        return None
    if isinstance(x, ops.MatMul):
        *batch, rows, columns = node.shape
        left = stretched(x.left, (*batch, rows), kept=1)
        y = left @ stretched(x.right, (*batch, x.right.shape[-2], columns))
    else:
        y = x.rebuilt([stretched(operand, node.shape) for operand in x.operands])
    return ops.broadcast(y, node.shape)
