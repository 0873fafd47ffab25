"""The command that shows where a model's time goes."""

from pathlib import Path
from typing import Annotated

import typer

import nncomp
from nncomp.cli import display, models, options, tensors


def profile(
    artifact: options.RunnablePath,
    inputs: options.InputsPath = None,
    shape: options.SampleShapeTexts = None,
    threads: options.Threads = None,
    seconds: Annotated[float, typer.Option(min=0, max=86400, help="How long to run.")] = 2,
    trace: Annotated[
        Path | None, typer.Option(metavar="OUT.json", help="Also write a Chrome trace.")
    ] = None,
    steps: Annotated[
        bool, typer.Option("--steps", help="A row for each call in order, not for each kernel.")
    ] = False,
    function: options.FunctionName = None,
) -> None:
    """Time each kernel of an artifact or a model, inside real runs."""
    options.check_output(trace, artifact, inputs)
    module = models.module_of(artifact, threads, shape)
    arrays = tensors.choose_inputs(
        module.standalone(function).inputs, inputs, options.parse_shapes(shape)
    )
    result = nncomp.profile(module, arrays, seconds=seconds, function=function)
    groups: dict[object, list] = {}
    for number, step in enumerate(result.steps):
        groups.setdefault(number if steps else step.kernel, []).append(step)
    rows = []
    for calls in groups.values():
        first, time = calls[0], sum(step.seconds for step in calls)
        rate = len(calls) * first.flops / time
        share = f"{rate / first.peak_flops_per_second:.0%}".replace("nan%", "")
        figures = (
            display.duration(time),
            f"{time / result.seconds:.1%}",
            len(calls),
            *((f"{rate / 1e9:.0f}", share) if first.flops else ("", "")),
            f"{len(calls) * first.bytes / time / 1e9:.1f}" if first.bytes else "",
        )
        rows.append((time, (*figures, " ".join(first.ops) or "copy", first.name)))
    headings = ">time", ">share", ">calls", ">GFLOP/s", ">of peak", ">GB/s", "ops", "first node"
    print(f"Inputs: {display.describe_tensors(arrays)}")
    display.show_table(
        headings, (row for _, row in (rows if steps else sorted(rows, reverse=True)))
    )
    print(f"\n{display.duration(result.seconds)} in all, on {module.device}; runs: {result.runs}")
    print(f"A whole call takes {display.duration(result.call_seconds)}")
    if module.device == nncomp.cpu():
        peaks = {step.arithmetic: step.peak_flops_per_second for step in result.steps}
        listed = ", ".join(f"{peaks[name] / 1e9:.0f} GFLOP/s ({name})" for name in sorted(peaks))
        print(f"Threads: {result.threads}; measured peak: {listed}")
    if trace:
        result.save_trace(trace)
