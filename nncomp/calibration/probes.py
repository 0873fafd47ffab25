"""Compiles variants of a model for this machine, and runs the samples through them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from nncomp.calibration.samples import Arrays, Samples
from nncomp.codegen.llvm.build import build_artifact
from nncomp.ir import Graph, ops
from nncomp.ir.states import states_of, with_state_guards
from nncomp.ir.value import Value
from nncomp.lowering.program import make_program
from nncomp.passes import Pass, Pipeline
from nncomp.passes.cleanup import unify_symbols
from nncomp.passes.pipeline import run_passes
from nncomp.passes.settings import Settings, active, current_settings
from nncomp.runtime.errors import InputError
from nncomp.targets import resolve_target

Run = Callable[[str, Arrays], Arrays]  # a sample's title and inputs, to the outputs


class Probes:
    """`graphs` are the functions that have samples, as the pass `quantize` would meet them."""

    def __init__(
        self, graphs: Mapping[str, Graph], samples: Samples, passes: Pipeline, settings: Settings
    ) -> None:
        self.samples, self.graphs, self._originals, self._passes = samples, {}, graphs, passes
        for name in samples.counts:
            graph = graphs[name]
            graph = unify_symbols(with_state_guards(graph)) if states_of(graph) else graph
            self.graphs[name] = run_passes(passes[:"quantize"], graph, settings.for_graph(graph))

    def build(self, graph: Graph, outputs: Mapping[str, Value]) -> Run:
        """Outputs built on one of `graphs`, in float32."""
        return self._compiled(
            graph, outputs, self._passes["quantize":][1:], Settings(resolve_target("cpu"))
        )

    def build_rounded(self, graph: Graph, settings: Settings) -> Run:
        """A variant of one of `graphs`, whose outermost layers alone are quantised."""
        graph = run_passes([self._passes["quantize"]], graph, settings.for_graph(graph))
        return self.build(graph, graph.outputs)

    def build_function(self, name: str, settings: Settings) -> Run:
        """A function as `compile` would make it, but with this machine's kernels."""

        def quantize(graph: Graph) -> Graph:
            with active(dataclasses.replace(current_settings(), target=settings.target)):
                return self._passes["quantize"](graph)

        passes, graph = Pipeline(self._passes), self._originals[name]
        passes[passes.names.index("quantize")] = Pass("quantize", quantize)
        own = dataclasses.replace(settings, target=resolve_target("cpu"))
        return self._compiled(graph, graph.outputs, passes, own)

    def _compiled(
        self, graph: Graph, outputs: Mapping[str, Value], passes: Pipeline, settings: Settings
    ) -> Run:
        """Each sample has a session of its own, whose states it may give as if they were inputs."""
        replaced = {x.output: graph.outputs[x.output] for x in states_of(graph) if x.output}
        written = {
            name: ops.broadcast(x.like(0), x.shape) for name, x in replaced.items()
        }  # unread
        graph = graph.with_outputs({f"<{name}>": x for name, x in outputs.items()} | written)
        states = {x.label for x in states_of(graph)}
        self.samples.report("compile for the samples", 0, 1)
        program = make_program({"main": graph}, passes, settings)
        module = build_artifact(program, settings.target).load(seed=0)

        def run(title: str, inputs: Arrays) -> Arrays:
            try:
                session = module.session()
                session.state.update({name: x for name, x in inputs.items() if name in states})
                results = session.run({name: x for name, x in inputs.items() if name not in states})
            except InputError as error:
                raise InputError(f"{title}: {error}") from None
            return {name: np.asarray(results[f"<{name}>"]) for name in outputs}

        return run

    def results(self, function: str, run: Run, stage: str) -> Iterator[tuple[str, Arrays]]:
        for title, inputs in self.samples.each(function, stage):
            yield title, run(title, inputs)
