"""Commands on a model."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import numpy as np
import typer

import nncomp
from nncomp.cli import display, options, tensors
from nncomp.runtime.errors import InputError, NncompError

if TYPE_CHECKING:
    from nncomp.ir import Value


def compile_model(
    model: options.ModelPath,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.nnc", help="Default: MODEL, ending in .nnc."),
    ] = None,
    shape: options.ShapeTexts = None,
    target: options.TargetName = "cpu",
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
) -> None:
    """Compile a model to an artifact."""
    output = output or model.parent / f"{model.stem}.nnc"
    options.refuse_overwriting(model, output)
    if model.exists() and not output.parent.is_dir():
        raise InputError(f"cannot save {output}: the folder {output.parent} does not exist")
    start = time.perf_counter()
    with display.compile_progress() as progress:
        artifact = nncomp.compile(
            model,
            target,
            shapes=options.parse_shapes(shape),
            outputs=keep or None,
            precision=precision,
            tune=tuning_cache or tune,
            progress=progress,
        )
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
) -> None:
    """Compile a model and compare its outputs with the NumPy reference evaluator's."""
    from nncomp.ir import evaluate

    with display.compile_progress() as progress:
        graph = nncomp.load(model, shapes=options.parse_shapes(shape))
        module = nncomp.compile(graph, target, precision=precision, progress=progress).load()
    arrays = tensors.choose_inputs(module.inputs, inputs, {})
    actual, expected = module.run(arrays), evaluate(graph, arrays)
    errors = {name: relative_error(np.asarray(actual[name]), expected[name]) for name in expected}
    if tolerance is None:
        rounded = precision != "float32" or any(_is_coarse(value) for value in graph.values)
        tolerance = 3e-2 if rounded else 1e-4
    print(f"Inputs: {display.describe_tensors(arrays)}")
    display.show_table(("output", ">relative error"), ((n, f"{e:.1e}") for n, e in errors.items()))
    if wrong := [name for name, error in errors.items() if not error <= tolerance]:
        raise NncompError(f"{', '.join(map(repr, wrong))} is not within {tolerance:g}")
    print(f"Every output is within {tolerance:g}.")


def _is_coarse(value: "Value") -> bool:
    """Whether a difference in the last bit before it can become a visible step."""
    return value.dtype in ("float16", "bfloat16") or value.op == "Quantize"


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The L2 distance over the expected norm. Infinities and NaNs must be in the same places."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(
        actual[~finite], expected[~finite], equal_nan=True
    ):
        return np.inf
    distance = np.linalg.norm(actual[finite] - expected[finite])
    return float(distance / (np.linalg.norm(expected[finite]) or 1))
