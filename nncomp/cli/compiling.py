"""Commands on a model."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
import numpy as np

import nncomp
from nncomp import files
from nncomp.cli import display, options, tensors
from nncomp.cli.pipelines import choose_pipeline, passes_option, plugin_option, without_option
from nncomp.cli.quantizing import verify_quantized
from nncomp.runtime.errors import InputError, NncompError, unknown_name
from nncomp.tools.samples import relative_error


@click.argument(
    "model",
    nargs=-1,
    required=True,
    type=Path,
    metavar="MODEL...",
    help="An .onnx, .pt2, .xml, .webnn or .nnir file, or a Hugging Face model as "
    "hf://ORG/NAME or its folder. Several files become functions, which take their names "
    "unless given as NAME=FILE.",
)
@click.option(
    "--output", "-o", type=Path, metavar="OUT.nnc", help="Default: MODEL, ending in .nnc."
)
@click.option("--task", help="For a Hugging Face model: generate, embed, classify or transcribe.")
@options.shape
@options.targets
@options.precision
@options.quantize
@options.calibration
@options.keep_float
@options.max_error
@click.option(
    "--keep",
    multiple=True,
    metavar="TENSOR",
    help="Give only this output or inner tensor; repeatable.",
)
@click.option(
    "--state",
    multiple=True,
    metavar="IN=OUT",
    help="In a session, OUT replaces IN; both may hold a *.",
)
@click.option(
    "--padding", metavar="MASK", help="Outputs are 0 where this input is, and cost nothing."
)
@click.option("--metadata", multiple=True, metavar="KEY=TEXT", help="Store some text; repeatable.")
@click.option(
    "--attach", multiple=True, type=Path, metavar="FILE", help="Store a file; repeatable."
)
@click.option("--tune", is_flag=True, help="Time many schedules for each product; takes minutes.")
@click.option(
    "--tuning-cache", type=Path, metavar="FILE", help="Tune, keeping the results in this file."
)
@options.backend
@passes_option
@without_option
@plugin_option
@click.option("--dump", type=Path, metavar="DIR", help="Keep each pass's graph, and the code.")
@click.option("--time-passes", is_flag=True, help="Show each pass's time and firings.")
def compile_model(
    model: Sequence[Path],
    output: Path | None,
    task: str | None,
    shape: Sequence[str],
    target: Sequence[str],
    precision: str,
    quantize: str | None,
    calibration: Sequence[Path],
    keep_float: Sequence[str],
    max_error: float | None,
    keep: Sequence[str],
    state: Sequence[str],
    padding: str | None,
    metadata: Sequence[str],
    attach: Sequence[Path],
    tune: bool,
    tuning_cache: Path | None,
    backend: str,
    passes: str | None,
    without: str | None,
    plugin: Sequence[Path],
    dump: Path | None,
    time_passes: bool,
) -> None:
    """Compile a model to an artifact."""
    models, shapes = options.parse_models(model), options.parse_shapes(shape)
    first = next(iter(models.values()))
    output = output or options.default_artifact(_artifact_beside(first))
    pipeline = choose_pipeline(plugin, passes, without)
    samples = tensors.sample_files(calibration)
    on_disk = (x for x in models.values() if not isinstance(files.pretrained_place(x), str))
    options.check_output(output, *on_disk, *attach, *samples)
    start = time.perf_counter()
    with display.compile_progress() as progress:
        artifact = nncomp.compile(
            _pinned(models, shapes) if len(models) > 1 else models.get("main", models),
            target or "cpu",
            task=task,
            shapes=None if len(models) > 1 else shapes,
            state=options.parse_pairs("--state", "IN=OUT", state),
            metadata=options.parse_pairs("--metadata", "KEY=TEXT", metadata),
            padding=padding,
            attachments=attach,
            outputs=keep or None,
            precision=precision,
            quantize=quantize,
            calibration=tensors.read_samples(samples),
            keep_float=keep_float,
            max_error=max_error,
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
        print(display.printable(note))


def _artifact_beside(model: Path) -> Path:
    """That of a model on the Hub goes in the current folder."""
    if isinstance(place := files.pretrained_place(model), str):
        return Path(f"{model.name.partition('@')[0]}.nnc")
    model = model.resolve() if place and model.name in ("", "..") else model
    return model.parent / f"{model.name if place else model.stem}.nnc"


def _pinned(models: dict[str, Path], shapes: dict[str, Any]) -> dict[str, Any]:
    """A shape is for every function with an input of that name."""
    graphs = {name: nncomp.load(path) for name, path in models.items()}
    labels = {name: [x.label for x in graph.inputs] for name, graph in graphs.items()}
    known = [label for own in labels.values() for label in own]
    if unknown := [label for label in shapes if label not in known]:
        raise unknown_name("input", unknown[0], known)
    return {
        name: nncomp.load(graph, shapes={x: shapes[x] for x in labels[name] if x in shapes})
        for name, graph in graphs.items()
    }


@options.model
@options.inputs
@options.shape
@options.target
@options.precision
@options.quantize
@options.calibration
@options.keep_float
@options.max_error
@click.option(
    "--tolerance",
    type=click.FloatRange(0),
    help="The relative L2 error that passes: 1e-4, or 3e-2 below 32 bits.",
)
@options.backend
@passes_option
@without_option
@plugin_option
@click.option("--bisect", is_flag=True, help="Name the first pass and firing that change a result.")
def verify(
    model: Path,
    inputs: Path | None,
    shape: Sequence[str],
    target: str,
    precision: str,
    quantize: str | None,
    calibration: Sequence[Path],
    keep_float: Sequence[str],
    max_error: float | None,
    tolerance: float | None,
    backend: str,
    passes: str | None,
    without: str | None,
    plugin: Sequence[Path],
    bisect: bool,
) -> None:
    """Check a compiled model against the NumPy reference.

    With --quantize, compare it with the float model, and list the layers that lose most.
    """
    from nncomp import workbench
    from nncomp.ir import evaluate
    from nncomp.workbench.trial import default_tolerance

    pipeline = choose_pipeline(plugin, passes, without)
    if quantize is not None:
        if bisect or backend != "llvm":
            raise InputError("--quantize goes with neither --bisect nor --backend")
        given: dict[str, Any] = {"target": target, "precision": precision, "passes": pipeline}
        given |= {"quantize": quantize, "keep_float": keep_float, "max_error": max_error}
        verify_quantized(model, shape, inputs, calibration, tolerance, given)
        return
    if calibration or keep_float or max_error is not None:
        raise InputError("--calibration, --keep-float and --max-error need --quantize as well")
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
