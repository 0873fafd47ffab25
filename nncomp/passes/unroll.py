"""Writes out loops and branches, for a GPU, whose model is a fixed list of launches.

Both branches of an If run, and one's results go unused. So does a loop of at most one iteration.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nncomp.ir import dims, ops
from nncomp.ir.control import Control, If, Loop, own_symbols
from nncomp.ir.dims import Dim, Symbol
from nncomp.ir.folding import ConstantFolder, entries
from nncomp.ir.graph import Graph, substituted
from nncomp.ir.guards import Guard, only_if
from nncomp.ir.limits import MAX_UNROLLED_NODES
from nncomp.ir.value import Value
from nncomp.passes.cleanup import fold_constants
from nncomp.passes.loops import replace_control
from nncomp.passes.settings import current_target
from nncomp.runtime.errors import ModelError


def unroll_loops(graph: Graph) -> Graph:
    """On a GPU, for branches and loops of a known length. Lowering refuses the other loops."""
    if current_target().has_loops:
        return graph
    while any(isinstance(value, Control) for value in graph.values):
        unroller = _Unroller()
        graph = replace_control(graph, unroller.results)
        guards, binds = [*unroller.guards, *graph.guards], [*graph.binds, *unroller.checks]
        graph = Graph(graph.inputs, graph.outputs, guards, binds)
        if (sized := unroller.with_known_sizes(graph)) is graph:
            break
        graph = sized  # in which more loops may have a known length
    return graph


class _Unroller:
    """Nothing is folded in place, since literals would give each iteration its own kernels."""

    def __init__(self) -> None:
        self.guards: list[Guard] = []  # what the results assume
        self.checks: list[ops.Check] = []
        self._folder = ConstantFolder(())

    def _known(self, value: Value) -> Any:
        return ops.scalar(self._folder.fold_all(value))

    def with_known_sizes(self, graph: Graph) -> Graph:
        """Such as the rows of a loop that its own counter stops."""
        sizes: dict[Symbol, Dim] = {}
        values: dict[Value, Value] = {}
        for bind in graph.binds:
            known = self._folder.fold_all(bind.x)
            size = known.entries[0] if isinstance(known, ops.Sizes) else ops.scalar(known)
            if size is not None:
                size, symbol = dims.substitute(size, sizes), dims.as_atom(bind.size)
                if isinstance(symbol, Symbol) and symbol not in dims.symbols(size):
                    sizes.setdefault(symbol, size)
                if dims.substitute(bind.size, sizes) == size:
                    values[bind] = ops.sizes([size])
        return graph.substitute(sizes, values) if values else graph

    def _counter(self, value: Value) -> Value:
        """A known integer as a computation of its own, which every iteration then spells alike."""
        if value.type.size != 1 or "int" not in value.dtype or self._known(value) is None:
            return value
        return ops.Maximum(known := self._folder.fold_all(value), known)

    def results(self, op: Control) -> list[Value] | None:
        # Folded first, so that iterations share weights.
        bodies = [unroll_loops(fold_constants(body)) for body in op.bodies]
        if any(map(own_symbols, bodies)):
            return None
        if isinstance(op, If):
            return self._branches(op, *bodies)
        assert isinstance(op, Loop)
        return self._iterations(op, *bodies)

    def _branches(self, op: If, then: Graph, otherwise: Graph) -> list[Value] | None:
        """Sizes that could differ are guarded to be equal."""
        if (taken := self._known(op.condition)) is not None:
            results, guards, checks = _written_out(then if taken else otherwise, op.captured)
            self._keep(guards, checks, None)
            return results
        pairs = zip(then.outputs.values(), otherwise.outputs.values())
        sizes = {both for a, b in pairs for both in zip(a.shape, b.shape) if both[0] != both[1]}
        if any(dims.at_most(a + 1, b) or dims.at_most(b + 1, a) for a, b in sizes):
            return None
        reason = f"{op.describe()}: on a GPU, its branches must agree in size"
        self.guards += (Guard(a, "==", b, reason) for a, b in sorted(sizes, key=str))
        firsts, guards, checks = _written_out(then, op.captured)
        self._keep(guards, checks, op.condition)
        seconds, guards, checks = _written_out(otherwise, op.captured)
        self._keep(guards, checks, ops.Not(op.condition))

        def either(a: Value, b: Value) -> Value:
            tables = [entries(x) for x in (a, b) if x.rank == 0]
            if tuple(x if x is None else x.item() for x in tables) in sizes:
                return a
            return ops.Where(op.condition, a, ops.reshape(b, a.shape))

        return list(map(either, firsts, seconds))

    def _keep(self, guards: Sequence[Guard], failures: Sequence[Any], taken: Value | None) -> None:
        """What a body assumes and checks outlives it."""
        if taken and isinstance(known := self._folder.fold_all(taken), ops.Sizes):
            guards = [only_if(known.entries[0], guard) for guard in guards]
        self.guards += guards
        self.checks += (ops.Check(x.rebuilt([x.x & taken]) if taken else x) for x in failures)

    def _iterations(self, loop: Loop, body: Graph) -> list[Value] | None:
        if (count := self._known(loop.count)) is None:
            return None
        taken = loop.states[0] if count == 1 and self._known(loop.states[0]) is None else None
        states, changing = list(loop.states), loop.changing_symbols
        if taken and (changing or (loop.capacity == 0 and len(body.outputs) > len(states))):
            return None
        rows: list[list[Value]] = []
        guards: list[Guard] = []
        failures: list[Any] = []
        while len(rows) < count and (going := taken or self._known(states[0])) is not False:
            if going is None:
                return None
            _check_size(len(rows) + 1 if loop.may_stop_early else count, body)
            sizes = {symbol: states[at].shape[axis] for symbol, (at, axis) in changing.items()}
            step = body.substitute(sizes) if sizes else body
            counters = map(self._counter, [ops.sizes([len(rows)]), *states])
            results, assumed, checked = _written_out(step, [*counters, *loop.captured])
            guards, failures = [*dict.fromkeys([*guards, *assumed])], failures + checked
            states = [
                new if changing else ops.reshape(new, old.shape)
                for new, old in zip(results, loop.states)
            ]
            rows.append(results[len(states) :])
        self._keep(guards, failures, taken)
        done = ops.sizes([len(rows)])
        if taken:
            done = ops.cast(taken, done.dtype)
            states = [ops.Where(taken, new, old) for new, old in zip(states, loop.states)]
        if not rows:
            empty = [(x, x.shape if loop.capacity != 0 else (0,)) for x in loop.results()[2]]
            return [done, *states, *(ops.broadcast(x.like(0), shape) for x, shape in empty)]
        return [done, *states, *(_stack(pieces, loop.capacity) for pieces in zip(*rows))]


def _written_out(
    body: Graph, operands: Sequence[Value]
) -> tuple[list[Value], Sequence[Guard], list[Value]]:
    """Gives a body's results on these operands, its guards, and the Fail ops that it checks."""
    # Copies without the guards that a front end put on them, which are among the body's.
    given: dict[Value, Value] = {
        x: replace(x) for x in body.values if isinstance(x, ops.Sizes) and x.guards
    }
    # No Graph for each iteration: it would walk all the earlier ones again.
    new = substituted(body.values, {}, given | dict(zip(body.inputs, operands)))
    return [new[x] for x in body.outputs.values()], body.guards, [new[x.x] for x in body.binds]


def _stack(rows: Sequence[Value], capacity: Dim) -> Value:
    if capacity != 0:
        stack = ops.Concat(tuple(ops.Reshape(x, (1, *x.shape)) for x in rows), 0)
        return ops.crop_or_pad(stack, 0, 0, capacity)
    if not rows[0].rank or len({x.shape[1:] for x in rows}) > 1:
        rows = [ops.reshape(x, (x.type.size,)) for x in rows]
    return ops.Concat(tuple(rows), 0)


def _check_size(count: int, body: Graph) -> None:
    if count * len(body.values) > MAX_UNROLLED_NODES:
        raise ModelError(
            f"a GPU runs a loop unrolled, and {count:,} iterations of {len(body.values):,} nodes "
            f"are too many; the limit is {MAX_UNROLLED_NODES:,} nodes"
        )
