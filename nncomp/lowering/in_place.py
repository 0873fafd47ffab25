"""Lets an update take the memory of the tensor that it updates, so that it costs only its part.

A state's next value is often a chain of such links, with any rearrangements between them:

    state -> append (Concat, Pad) or overwrite (UpdateSlice, ScatterRows) -> ... -> output

An append changes nothing that was there. An overwrite must wait for all that read what was there,
and must be undone if the call fails later. A state that is no such chain gets a second buffer.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph, walk
from nncomp.ir.ops.views import behind_views
from nncomp.ir.program import State
from nncomp.ir.states import states_of
from nncomp.ir.types import any_index, replaced
from nncomp.ir.value import Value
from nncomp.lowering.writes import Write, WriteBox, WriteRows
from nncomp.passes.fuse import is_in_memory, kernel_values
from nncomp.passes.legalize import in_plain_arrays
from nncomp.passes.simplify import drop_identity, merge_views


@dataclass(frozen=True)
class Ordered:
    graph: Graph
    stores: list[ops.Store]  # in the order in which they run
    undoing: dict[ops.Store, ops.Store]  # for each overwrite of a state, what puts it back


def update_in_place(graph: Graph, states: Mapping[str, State]) -> Ordered:
    """Also gives each state, and the output that replaces it, the state's layout."""
    early = _before_last_size(graph)
    chains = {x.label: chain for x in states_of(graph) if (chain := _chain(x, graph, early))}
    if ordered := _ordered(graph, states, chains):
        return ordered
    kept: dict[str, list[Value]] = {}  # something needs an old and a new value at once
    for label, chain in chains.items():
        if _ordered(graph, states, kept | {label: chain}):
            kept[label] = chain
    ordered = _ordered(graph, states, kept)
    assert ordered
    return ordered


def _before_last_size(graph: Graph) -> set[Value]:
    """Memory is planned anew after each size that depends on data. Updates come after the last."""
    ends = [at for at, x in enumerate(graph.values) if isinstance(x, ops.Bind) and x.gives_size]
    return set(graph.values[: max(ends, default=-1) + 1]) - set(graph.inputs)


def _updated(value: Value) -> Value | None:
    if isinstance(value, ops.Concat):
        return value.pieces[0]
    links = ops.Rearrangement | ops.Pad | ops.UpdateSlice | ops.ScatterRows | ops.Trimmed
    if isinstance(value, links) or type(value) is ops.Store:
        return value.operands[0]
    return None


def _chain(state: ops.State, graph: Graph, early: set[Value]) -> list[Value] | None:
    """What leads from a state to its output."""
    chain, value = [], graph.outputs.get(state.output) if state.is_read else None
    while value and value is not state and value not in early:
        chain.append(value)
        value = _updated(value)
    return chain[::-1] if value is state else None


def _is_same(view: Value, memory: Value) -> bool:
    index = any_index(view.shape)
    return view.shape == memory.shape and behind_views(view, index) == (memory, index)


def _appended(link: Value, memory: Value) -> tuple[int, Value] | None:
    """The axis along which a link adds to the end of memory, and what it adds."""
    if isinstance(link, ops.Concat) and len(link.pieces) > 1:
        axis, rest = link.axis, link.pieces[1:]
        part = rest[0] if len(rest) == 1 else ops.Concat(rest, axis)
    elif isinstance(link, ops.Pad) and not any(x != 0 for x in link.before):
        if len(axes := [at for at, x in enumerate(link.after) if x != 0]) != 1:
            return None
        axis = axes[0]
        part = ops.broadcast(link.fill, replaced(link.shape, axis, link.after[axis]))
    else:
        return None
    outer = memory.type.order[: memory.type.order.index(axis)]
    return (axis, part) if all(memory.shape[at] == 1 for at in outer) else None


class _Rewriter:
    """Builds each chain's links on the state's memory, as `Graph.map` comes to them."""

    def __init__(self, chains: Mapping[ops.State, Sequence[Value]]) -> None:
        self._states = {link: state for state, chain in chains.items() for link in chain}
        self.versions: dict[ops.State, list[Value]] = {state: [state] for state in chains}
        self.undoing: dict[ops.Store, ops.Store] = {}
        self.fits = len(self._states) == sum(map(len, chains.values()))

    def __call__(self, old: Value, new: Value) -> Value:
        if old not in self._states:
            return new
        if isinstance(new, ops.Rearrangement):  # so that one which undoes another cancels it
            new = merge_views.function(new) or new
            return drop_identity.function(new) or new
        if isinstance(new, ops.Store | ops.Trimmed):
            return new.operands[0]
        versions = self.versions[self._states[old]]
        memory, view = versions[-1], new.operands[0]
        write: Write
        if isinstance(new, ops.UpdateSlice):
            write = WriteBox(view, _apart(new.part, versions), new.starts, memory.shape)
        elif isinstance(new, ops.ScatterRows):
            write = WriteRows(view, _stored(new.rows), _apart(new.updates, versions), new.kind)
        elif _is_same(view, memory) and (added := _appended(new, memory)):
            starts = replaced([0] * new.rank, added[0], memory.shape[added[0]])
            write, view = WriteBox(memory, _apart(added[1], versions), starts, new.shape), memory
        else:
            self.fits = False
            return new
        versions.append(written := ops.Store(write, memory.type.layout))
        if isinstance(new, ops.UpdateSlice | ops.ScatterRows):
            self.undoing[written] = ops.Store(write.undone(), memory.type.layout)
        return _over(view, written)


def _stored(x: Value) -> Value:
    return x if is_in_memory(x) else ops.Store(x)


def _apart(part: Value, versions: Sequence[Value]) -> Value:
    """A kernel may not read the memory that it updates."""
    return ops.Store(part) if set(walk([part], is_in_memory)) & set(versions) else part


def _over(view: Value, memory: Value) -> Value:
    return view.rebuilt([_over(view.x, memory)]) if isinstance(view, ops.View) else memory


def _ordered(
    graph: Graph, states: Mapping[str, State], chains: Mapping[str, list[Value]]
) -> Ordered | None:
    """With these states in place, if an order of the kernels allows that."""
    rewriter = _Rewriter({})
    if states_of(graph):
        if not (result := _with_state_layouts(graph, states, chains)):
            return None
        graph, rewriter = result
    if not rewriter.undoing:
        graph = _reusing_dead_tensors(graph)
        return Ordered(graph, [x for x in graph.values if isinstance(x, ops.Store)], {})
    saved = [x for undo in rewriter.undoing.values() for x in _reads(undo)]
    stores = [x for x in walk([*graph.values, *saved]) if isinstance(x, ops.Store)]
    needs = {store: [x for x in _reads(store) if isinstance(x, ops.Store)] for store in stores}
    readers: dict[Value, list[ops.Store]] = {}
    for store in stores:
        for x in _reads(store):
            readers.setdefault(x, []).append(store)
    for versions in rewriter.versions.values():
        for at, write in enumerate(versions):
            if isinstance(write, ops.Store) and write in rewriter.undoing:
                needs[write] += (y for x in versions[:at] for y in readers[x] if y is not write)
    order = walk(stores, operands=needs.__getitem__)
    place = {store: at for at, store in enumerate(order)}
    if any(place[x] > place[store] for store in stores for x in needs[store]):
        return None
    return Ordered(graph, sorted(stores, key=place.__getitem__), rewriter.undoing)


def _reads(store: Value) -> list[Value]:
    return list(filter(is_in_memory, kernel_values(store)))


def _with_state_layouts(
    graph: Graph, states: Mapping[str, State], chains: Mapping[str, list[Value]]
) -> tuple[Graph, _Rewriter] | None:
    laid_out = {
        x: dataclasses.replace(x, layout=states[x.label].type.layout) for x in states_of(graph)
    }
    graph = graph.substitute({}, dict(laid_out.items()))
    own = {x: _chain(x, graph, set()) or [] for x in laid_out.values() if x.label in chains}
    before, rewriter = graph, _Rewriter(own)
    graph = graph.map(lambda old, new: rewriter(old, in_plain_arrays(old, new)))
    links = {link for chain in own.values() for link in chain}
    outputs = {
        name: ops.Store(x) if before.outputs[name] in links else x
        for name, x in graph.outputs.items()
    }
    for state in (x for x in laid_out.values() if x.output):
        if state in own:
            outputs[state.output] = rewriter.versions[state][-1]
            rewriter.fits &= _is_same(graph.outputs[state.output], outputs[state.output])
        elif state.layout:
            outputs[state.output] = ops.Store(outputs[state.output], state.layout)
    return (graph.with_outputs(outputs), rewriter) if rewriter.fits else None


def _reusing_dead_tensors(graph: Graph) -> Graph:
    """An UpdateSlice that is the last to read a stored tensor writes into that."""
    stores = [x for x in graph.values if type(x) is ops.Store and isinstance(x.x, ops.UpdateSlice)]
    if not stores:
        return graph
    last = {x: y for y in graph.values if isinstance(y, ops.Store) for x in _reads(y)}
    kept = {*graph.outputs.values(), *_before_last_size(graph)}

    def change(old: Value, new: Value) -> Value:
        match old, new:
            case ops.Store(ops.UpdateSlice(ops.Store() as x)), ops.Store(ops.UpdateSlice() as y):
                is_own = type(x) is ops.Store and x not in kept and not isinstance(x.x, Write)
                is_dead = is_own and last[x] is old and x.type.layout == old.type.layout
                if is_dead and 2 * dims.typical(y.part.type.size) <= dims.typical(x.type.size):
                    write = WriteBox(y.x, _apart(y.part, [y.x]), y.starts, y.shape)
                    return dataclasses.replace(new, x=write)
        return new

    return graph.map(change)
