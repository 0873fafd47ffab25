"""Writes out the iterations of loops, for a GPU, whose model is a fixed list of launches.

A branch is a loop of at most one iteration. That always runs, and its results may go unused.
"""

from dataclasses import replace
from typing import Any

from nncomp.ir import dims, ops
from nncomp.ir.control import Loop
from nncomp.ir.dims import Dim, Symbol
from nncomp.ir.folding import ConstantFolder
from nncomp.ir.graph import Graph, substituted
from nncomp.ir.guards import Guard, only_if
from nncomp.ir.limits import MAX_UNROLLED_NODES
from nncomp.ir.value import Value
from nncomp.passes.cleanup import fold_constants
from nncomp.passes.loops import Results, replace_loops
from nncomp.passes.settings import current_target
from nncomp.runtime.errors import ModelError


def unroll_loops(graph: Graph) -> Graph:
    """On a GPU, for branches and loops of a known length. Lowering refuses the other loops."""
    if current_target().has_loops:
        return graph
    while any(isinstance(value, Loop) for value in graph.values):
        unroller = _Unroller()
        graph = replace_loops(graph, unroller.results)
        guards, binds = [*graph.guards, *unroller.guards], [*graph.binds, *unroller.checks]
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
            if (size := self._known(bind.x)) is not None:
                if isinstance(symbol := dims.as_atom(bind.size), Symbol):
                    sizes.setdefault(symbol, size)
                if dims.substitute(bind.size, sizes) == size:
                    values[bind] = ops.sizes([size])
        return graph.substitute(sizes, values) if values else graph

    def _counter(self, value: Value) -> Value:
        """A known integer as a computation of its own, which every iteration then spells alike."""
        if value.type.size != 1 or "int" not in value.dtype or self._known(value) is None:
            return value
        return ops.Maximum(known := self._folder.fold_all(value), known)

    def results(self, loop: Loop) -> Results | None:
        if (count := self._known(loop.count)) is None:
            return None
        body = unroll_loops(fold_constants(loop.body))  # folded first, so iterations share weights
        if any(bind.gives_size for bind in body.binds):
            return None
        is_branch = count == 1 and self._known(loop.states[0]) is None
        states = list(loop.states)
        # Copies without the guards that a front end put on them. The body's are added below.
        sizes = {x: replace(x) for x in body.values if isinstance(x, ops.Sizes) and x.guards}
        rows: list[list[Value]] = []
        failures: list[Any] = []
        while len(rows) < count and (going := is_branch or self._known(states[0])) is not False:
            if going is None:
                return None
            _check_size(len(rows) + 1 if loop.may_stop_early else count, body)
            counters = map(self._counter, [ops.sizes([len(rows)]), *states])
            # No Graph for each iteration: it would walk all the earlier ones again.
            given = [*sizes.items(), *zip(body.inputs, [*counters, *loop.captured])]
            step = substituted(body.values, {}, dict(given))
            failures += (step[check.x] for check in body.binds)
            results = [step[value] for value in body.outputs.values()]
            states = [ops.reshape(new, old.shape) for new, old in zip(results, loop.states)]
            rows.append([ops.Reshape(row, (1, *row.shape)) for row in results[len(states) :]])
        guards = body.guards if rows else ()
        if is_branch and isinstance(known := self._folder.fold_all(loop.states[0]), ops.Sizes):
            guards = tuple(only_if(known.entries[0], guard) for guard in guards)
        self.guards += guards
        self.checks += (
            ops.Check(fail.rebuilt([fail.x & loop.states[0]]) if is_branch else fail)
            for fail in failures
        )
        done = ops.sizes([len(rows)])
        if is_branch:
            done = ops.cast(taken := loop.states[0], done.dtype)
            states = [ops.Where(taken, new, old) for new, old in zip(states, loop.states)]
        if not rows:
            return done, states, [ops.broadcast(x.like(0), x.shape) for x in loop.results()[2]]
        stacks = (ops.Concat(pieces, 0) for pieces in zip(*rows))
        return done, states, [ops.crop_or_pad(x, 0, 0, loop.capacity) for x in stacks]


def _check_size(count: int, body: Graph) -> None:
    if count * len(body.values) > MAX_UNROLLED_NODES:
        raise ModelError(
            f"a GPU runs a loop unrolled, and {count:,} iterations of {len(body.values):,} nodes "
            f"are too many; the limit is {MAX_UNROLLED_NODES:,} nodes"
        )
