"""Settles the sizes that broadcast at run time, as more becomes known of them."""

import functools
from collections.abc import Sequence

from nncomp.ir import dims, guards
from nncomp.ir.dims import Dim, Symbol
from nncomp.ir.graph import Graph
from nncomp.ir.guards import BROADCAST_FAILS, Guard
from nncomp.ir.ops.stretching import CommonSize, Stretch
from nncomp.ir.value import Value


def common_size(members: Sequence[Dim]) -> Dim:
    """Gives the largest, or 0 if one is."""
    smallest, largest = (functools.reduce(pick, members) for pick in (dims.minimum, dims.maximum))
    return dims.minimum(largest, smallest * dims.MAX_SYMBOLIC_SIZE)


def exactly(size: Dim, members: Sequence[Dim], reason: str) -> list[Guard]:
    """Each member is known to be 1 or `size`. This rules out that all are 1, and `size` is not."""
    excess = dims.absolute(size - common_size(members))
    return [] if size in members else [Guard(excess, "<=", 0, reason)]


def solved(graph: Graph) -> Graph:
    """Substitutes what the guards say of single symbols, until they say no more."""
    while True:
        given = dims.symbols(*(size for x in graph.inputs for size in x.shape))
        sizes = guards.solve(graph.guards, graph.symbols, len(graph.symbols) - len(given))
        if not (sizes := sizes or _decided(graph)):
            return graph
        graph = settled(graph.substitute(sizes))


def _decided(graph: Graph) -> dict[Symbol, Dim]:
    """Gives a common size of which only one member can be other than 1, or one cannot be 1."""
    for bind in (x for x in graph.binds if isinstance(x, CommonSize)):
        others = [size for size in dict.fromkeys(bind.members) if size != 1] or [1]
        for size in others:
            if isinstance(symbol := dims.as_atom(bind.size), Symbol) and (
                len(others) == 1 or size == 0 or dims.at_most(2, size)
            ):
                return {symbol: size}
    return {}


def settled(graph: Graph) -> Graph:
    """Drops each Stretch that does nothing, and each CommonSize that defines nothing."""
    known = {size for x in graph.inputs for size in x.shape}
    binds, found = [], list(graph.guards)
    for bind in graph.binds:
        is_new = isinstance(dims.as_atom(bind.size), Symbol) and bind.size not in known
        if isinstance(bind, CommonSize) and not is_new:
            found += exactly(bind.size, bind.members, f"node {bind.name!r}: {BROADCAST_FAILS}")
        else:
            binds.append(bind)
        known.add(bind.size)
    if len(binds) < len(graph.binds):
        graph = Graph(graph.inputs, graph.outputs, [x for x in found if not x.is_proved()], binds)

    def is_idle(x: Value) -> bool:
        return isinstance(x, Stretch) and x.shape == x.x.shape

    if not any(map(is_idle, graph.values)):
        return graph
    return graph.map(lambda _, x: x.operands[0] if is_idle(x) else x)


def with_equal_sizes(graph: Graph) -> Graph:
    """Requires all sizes that meet to be equal, so that no step has to find a common one."""
    members = [
        Guard(bind.size, "==", size, f"node {bind.name!r}: {BROADCAST_FAILS}")
        for bind in graph.binds
        if isinstance(bind, CommonSize)
        for size in bind.members
        if size != 1
    ]
    return _requiring(graph, members)


def with_promised_names(graph: Graph) -> Graph:
    """Requires sizes that have one name to be equal, and those that meet outside any body."""
    first: dict[str, Dim] = {}
    sizes = (size for x in graph.inputs for size in x.shape)
    pairs = [(size, first.setdefault(dims.as_declared(size), size)) for size in sizes]
    return _requiring(graph, [Guard(a, "==", b, "they have one name") for a, b in pairs if a != b])


def _requiring(graph: Graph, equal: list[Guard]) -> Graph:
    stretches = (x for x in graph.guards if x.relation == guards.FITS and x.left != 1)
    equal = [*equal, *(Guard(x.left, "==", x.right, x.reason) for x in stretches)]
    if not equal:
        return graph
    return solved(Graph(graph.inputs, graph.outputs, [*equal, *graph.guards], graph.binds))
