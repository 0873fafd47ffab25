"""A model with inputs to try it on, and what it compiles to under some pipeline."""

import collections
import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncomp import driver
from nncomp.ir import Graph, dims, evaluate, ops
from nncomp.ir.dims import Dim
from nncomp.ir.evaluator import input_specs
from nncomp.ir.program import Function, aligned_offsets
from nncomp.ir.states import without_states
from nncomp.ir.types import HALVES
from nncomp.lowering.program import make_program
from nncomp.passes import PassRun, Pipeline, default_pipeline
from nncomp.passes.cleanup import unify_symbols
from nncomp.runtime.signature import check_names, readable
from nncomp.tools.samples import random_arrays, relative_error

Inputs = Mapping[str, Any] | None
Passes = Iterable[Any] | None


def pipeline_of(passes: Passes) -> Pipeline:
    return default_pipeline() if passes is None else Pipeline(passes)


def default_tolerance(graph: Graph, precision: str = "float32") -> float:
    """Looser where a difference in the last bit can become a visible step."""
    coarse = any(x.dtype in HALVES or isinstance(x, ops.Quantize) for x in graph.values)
    return 3e-2 if coarse or precision != "float32" else 1e-4


def worst_error(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> float:
    errors = [relative_error(np.asarray(actual[x]), np.asarray(expected[x])) for x in expected]
    return float(np.max(np.nan_to_num(errors, nan=np.inf, posinf=np.inf)))


@dataclass(frozen=True)
class Build:
    artifact: driver.Artifact
    program: Function
    weight_bytes: int
    firings: collections.Counter[str]


class Trial:
    def __init__(
        self,
        model: Any,
        inputs: Inputs,
        target: str = "cpu",
        precision: str = "float32",
        backend: str = "llvm",
    ) -> None:
        self.settings = driver.compile_settings(target, precision, backend)
        self.graph, self._backend = without_states(driver.load(model)), backend
        specs = input_specs(unify_symbols(self.graph))
        given = random_arrays(specs, {}) if inputs is None else inputs
        check_names("input", given, specs)
        self.inputs = {spec.name: readable(given[spec.name], spec) for spec in specs}

    @functools.cached_property
    def expected(self) -> dict[str, np.ndarray]:
        return evaluate(self.graph, self.inputs)

    def build(self, passes: Passes, *hooks: Any, graph: Graph | None = None) -> Build:
        firings: collections.Counter[str] = collections.Counter()

        def count(run: PassRun) -> None:
            firings.update(firing.rule for firing in run.firings)

        target, source = self.settings.target, graph or self.graph
        program = make_program(
            {"main": source}, pipeline_of(passes), self.settings, lambda _: [count, *hooks]
        )
        artifact = driver.back_end(target, self._backend).build(program, target, (), None)
        return Build(artifact, program.main, aligned_offsets(program.weights)[-1], firings)

    def size(self, program: Function, formula: Dim) -> int:
        """For these inputs. A size that depends on data gets a typical value."""
        sizes: dict[Any, Dim] = {
            dims.as_atom(size): given
            for name, declared in program.inputs.items()
            for size, given in zip(declared.shape, self.inputs[name].shape)
        }
        return dims.typical(dims.substitute(formula, sizes))

    def arena_bytes(self, program: Function) -> int:
        return sum(max(self.size(program, size) for size in slot) for slot in program.slots)
