"""The command that shows where a model's time goes."""

from collections.abc import Sequence
from pathlib import Path

import click

import nncomp
from nncomp.cli import display, models, options, tensors


@options.runnable
@options.inputs
@options.sample_shape
@options.threads
@click.option("--seconds", default=2, type=click.FloatRange(0, 86400), help="How long to run.")
@click.option("--trace", type=Path, metavar="OUT.json", help="Also write a Chrome trace.")
@click.option("--steps", is_flag=True, help="A row for each call in order, not for each kernel.")
@options.function
def profile(
    artifact: Path,
    inputs: Path | None,
    shape: Sequence[str],
    threads: int | None,
    seconds: float,
    trace: Path | None,
    steps: bool,
    function: str | None,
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
