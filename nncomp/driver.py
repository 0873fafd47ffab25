"""Joins the stages: front end, passes, code generation, artifact."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from nncomp.codegen import link, llvm
from nncomp.codegen.artifact import Artifact
from nncomp.codegen.targets import resolve_target
from nncomp.frontend.onnx import import_model
from nncomp.ir import Graph, verify
from nncomp.ir.inputs import Shapes, specialize_inputs
from nncomp.passes.lower import lower
from nncomp.passes.pipeline import default_pipeline
from nncomp.runtime.errors import InputError, unknown_name

Model = str | os.PathLike[str] | onnx.ModelProto | Graph
Progress = Callable[[str, int, int], None]  # the stage that starts, how many are done, of how many

__all__ = ["Artifact", "compile", "load"]


def load(
    model: Model,
    *,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
) -> Graph:
    """The model as a Graph, translated but not optimised. `compile` describes the options."""
    for option, given in (("shapes", shapes), ("constants", constants)):
        if given is not None and not isinstance(given, Mapping):
            raise InputError(f"{option} is a mapping from input names, got {given!r:.60}")
    if outputs is not None and (isinstance(outputs, str) or not outputs):
        raise InputError(f"outputs is a list of one or more tensor names, got {outputs!r}")
    if isinstance(model, Graph):
        graph = _specialize(model, shapes or {}, outputs, constants or {})
    elif isinstance(model, str | os.PathLike | onnx.ModelProto):
        source = model if isinstance(model, onnx.ModelProto) else Path(model)
        graph = import_model(source, shapes or {}, outputs and list(outputs), constants or {})
    else:
        kind = type(model).__name__
        raise InputError(f"a model is a path to an ONNX file, a ModelProto or a Graph, got {kind}")
    verify(graph)
    return graph


def _specialize(
    graph: Graph, shapes: Shapes, outputs: Sequence[str] | None, constants: Mapping[str, Any]
) -> Graph:
    if outputs is not None:
        known = {value.name: value for value in graph.values if value.name} | dict(graph.outputs)
        for name in outputs:
            if name not in known:
                raise unknown_name("tensor", name, reversed(known))
        graph = graph.with_outputs({name: known[name] for name in outputs})
    values, sizes = specialize_inputs(graph.inputs, shapes, constants)
    return graph.substitute(sizes, values)


def compile(
    model: Model,
    target: str = "cpu",
    *,
    shapes: Shapes | None = None,
    outputs: Sequence[str] | None = None,
    constants: Mapping[str, Any] | None = None,
    precision: str = "float32",
    backend: str = "llvm",
    progress: Progress | None = None,
) -> Artifact:
    """Compile a model to native code.

    target: "cpu" for this machine, or "cpu:x86-64-v2", "-v3", "-v4" or "cpu:aarch64".
    shapes: for an input, a size or a symbol's name for each axis.
    outputs: keep only these; intermediate tensors may be named.
    constants: values for inputs, which then stop being inputs.
    progress: called as each stage starts, with its name, its number and the number of stages.
    """
    for option, given, known in (
        ("precision", precision, ["float32"]),
        ("backend", backend, ["llvm"]),
    ):
        if given not in known:
            raise InputError(
                f"{option} {given!r} is not available; this version has {', '.join(known)}"
            )
    machine = resolve_target(target)
    compiler = link.find_compiler(machine.architecture)
    passes = default_pipeline(machine)
    stages = iter(range(total := len(passes) + 4))

    def start(stage: str) -> None:
        if progress:
            progress(stage, next(stages), total)

    start("import")
    graph = load(model, shapes=shapes, outputs=outputs, constants=constants)
    for run in passes:
        start(run.__name__)
        graph = run(graph)
    start("lower")
    program = lower(graph, machine)
    start("generate code")
    module, checks = llvm.emit_module(program)
    code = llvm.compile_module(module, machine)
    start("link")
    return Artifact(
        program, machine, link.link(compiler, code), link.support_library(compiler), checks
    )
