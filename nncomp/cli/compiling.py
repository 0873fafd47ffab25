"""Commands on a model."""

import time
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import nncomp
from nncomp import files
from nncomp.cli import display, options, tensors
from nncomp.cli.pipelines import PassNames, Plugins, Without, choose_pipeline
from nncomp.runtime.errors import NncompError
from nncomp.tools.samples import relative_error


def compile_model(
    model: options.ModelPath,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.nnc", help="Default: MODEL, ending in .nnc."),
    ] = None,
    shape: options.ShapeTexts = None,
    target: options.TargetNames = None,
    precision: options.Precision = "float32",
    keep: Annotated[
        list[str] | None,
        typer.Option(metavar="TENSOR", help="Give only this output or inner tensor; repeatable."),
    ] = None,
    tune: Annotated[
        bool, typer.Option("--tune", help="Time many schedules for each product; takes minutes.")
    ] = False,
    tuning_cache: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Tune, keeping the results in this file.")
    ] = None,
    backend: options.Backend = "llvm",
    passes: PassNames = None,
    without: Without = None,
    plugin: Plugins = None,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Keep each pass's graph, and the code.")
    ] = None,
    time_passes: Annotated[
        bool, typer.Option("--time-passes", help="Show each pass's time and firings.")
    ] = False,
) -> None:
    """Compile a model to an artifact."""
    output = output or options.default_artifact(model.parent / f"{model.stem}.nnc")
    pipeline = choose_pipeline(plugin, passes, without)
    options.check_output(output, model)
    start = time.perf_counter()
    with display.compile_progress() as progress:
        artifact = nncomp.compile(
            model,
            target or "cpu",
            shapes=options.parse_shapes(shape),
            outputs=keep or None,
            precision=precision,
            tune=tuning_cache or tune,
            backend=backend,
            passes=pipeline,
            hooks=[display.show_pass] if time_passes else [],
            dump=dump,
            progress=progress,
        )
        files.note_input(tuning_cache)  # only now that the tuner has written it
        artifact.save(output)
    seconds = time.perf_counter() - start
    print(f"Wrote {output} ({display.size(output.stat().st_size)}) in {seconds:.1f} s")
    for note in artifact.notes:
        print(note)


def verify(
    model: options.ModelPath,
    inputs: options.InputsPath = None,
    shape: options.ShapeTexts = None,
    target: options.TargetName = "cpu",
    precision: options.Precision = "float32",
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="The relative L2 error that passes: 1e-4, or 3e-2 below 32 bits."),
    ] = None,
    backend: options.Backend = "llvm",
    passes: PassNames = None,
    without: Without = None,
    plugin: Plugins = None,
    bisect: Annotated[
        bool, typer.Option("--bisect", help="Name the first pass and firing that change a result.")
    ] = False,
) -> None:
    """Compile a model and compare its outputs with the NumPy reference evaluator's."""
    from nncomp import workbench
    from nncomp.ir import evaluate
    from nncomp.workbench.trial import default_tolerance

    pipeline = choose_pipeline(plugin, passes, without)
    graph, arrays = tensors.graph_and_inputs(model, shape, inputs)
    tolerance = default_tolerance(graph, precision) if tolerance is None else tolerance
    settings: dict[str, Any] = {"target": target, "precision": precision, "backend": backend}
    print(f"Inputs: {display.describe_tensors(arrays)}")
    if bisect:
        if found := workbench.bisect(graph, pipeline, arrays, tolerance=tolerance, **settings):
            raise found
        print(f"Every pass, and the compiled model, is within {tolerance:g}.")
        return
    with display.compile_progress() as progress:
        module = nncomp.compile(graph, passes=pipeline, progress=progress, **settings).load(seed=0)
    actual, expected = module.run(arrays), evaluate(graph, arrays)
    errors = {name: relative_error(np.asarray(actual[name]), expected[name]) for name in expected}
    display.show_table(("output", ">relative error"), ((n, f"{e:.1e}") for n, e in errors.items()))
    if wrong := [name for name, error in errors.items() if not error <= tolerance]:
        names = ", ".join(map(repr, wrong))
        raise NncompError(f"{names} is not within {tolerance:g}; --bisect finds the cause")
    print(f"Every output is within {tolerance:g}.")
