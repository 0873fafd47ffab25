"""Runs the passes on each function, and lowers what they leave."""

import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence

from nncomp.ir import dims
from nncomp.ir.broadcasts import with_equal_sizes
from nncomp.ir.graph import Graph
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.program import Function, Program, State
from nncomp.ir.states import program_states, states_of, with_state_guards
from nncomp.lowering.lower import lower
from nncomp.lowering.weights import WeightPool
from nncomp.passes.cleanup import unify_symbols
from nncomp.passes.legalize import legalize
from nncomp.passes.pipeline import Hook, Pipeline, run_passes
from nncomp.passes.settings import Settings
from nncomp.passes.shared_weights import shared_sizes


def make_program(
    graphs: MutableMapping[str, Graph],
    passes: Pipeline,
    settings: Settings,
    hooks_for: Callable[[Graph], Sequence[Hook]] = lambda *_: (),
    pool: WeightPool | None = None,
    on_kernel: Callable[[Kernel], object] = lambda _: None,
) -> Program:
    """It empties `graphs`, so that each one's weights can die as they are packed. `on_kernel` is
    given each kernel as soon as it is built."""
    if not settings.target.has_computed_sizes:  # even if the passes lack unify_symbols
        graphs.update((name, with_equal_sizes(graphs[name])) for name in list(graphs))
    for name in [name for name in graphs if states_of(graphs[name])]:
        graphs[name] = unify_symbols(with_state_guards(graphs[name]))
    if len(graphs) > 1:
        settings = dataclasses.replace(settings, shared_sizes=shared_sizes(graphs.values()))
    pool, states, functions = pool or WeightPool(), program_states(graphs), {}
    for name in list(graphs):
        hooks = hooks_for(graphs[name])
        functions[name] = _make_function(
            [graphs.pop(name)], passes, settings, pool, states, on_kernel, hooks
        )
    initial = {
        label: pool.add(x.initial.transpose(x.type.order))
        for label, x in states.items()
        if x.initial is not None
    }
    return Program(functions, tuple(pool.arrays), states, initial)


def _make_function(
    held: list[Graph],
    passes: Pipeline,
    settings: Settings,
    pool: WeightPool,
    states: Mapping[str, State],
    on_kernel: Callable[[Kernel], object],
    hooks: Sequence[Hook] = (),
) -> Function:
    graph = held.pop()
    # The symbols of a loop's body are not its own to rename.
    inner = Pipeline(each for each in passes if each.name != "unify_symbols")
    settings = settings.for_graph(graph)
    for each in [*passes, legalize]:  # one by one, so that no earlier graph stays alive
        graph = run_passes([each], graph, settings, hooks)

    def lower_body(body: Graph) -> Function:
        return _make_function([body], inner, settings, pool, {}, on_kernel)

    with dims.guessing(settings.guesses):
        return lower(graph, settings.target, pool, states, lower_body, on_kernel)
