"""Runs the passes, and lowers what they leave."""

from collections.abc import Sequence

from nncomp.ir import dims
from nncomp.ir.graph import Graph
from nncomp.ir.program import Program
from nncomp.lowering.lower import lower
from nncomp.lowering.regions import compile_regions
from nncomp.passes.legalize import legalize
from nncomp.passes.pipeline import Hook, Pipeline, run_passes
from nncomp.passes.settings import Settings


def make_program(
    graph: Graph, passes: Pipeline, settings: Settings, hooks: Sequence[Hook] = ()
) -> Program:
    # The symbols of a loop's body are not its own to rename.
    inner = Pipeline(each for each in passes if each.name != "unify_symbols")
    settings = settings.for_graph(graph)
    for each in [*passes, legalize]:  # one by one, so that no earlier graph stays alive
        graph = run_passes([each], graph, settings, hooks)
    graph = compile_regions(graph, lambda body: make_program(body, inner, settings))
    with dims.guessing(settings.guesses):
        return lower(graph, settings.target)
