"""Commands that call an artifact. Only for a model do they import the compiler."""

from collections.abc import Sequence
from pathlib import Path

import click

from nncomp.cli import display, models, options, tensors
from nncomp.runtime.errors import InputError


@options.runnable
@click.argument(
    "given",
    nargs=-1,
    metavar="[INPUT]...",
    help="An .npz, .npy or .json file, JSON itself, or - for JSON on standard input. "
    "NAME=... says which input a lone array is.",
)
@click.option(
    "--output", "-o", type=Path, metavar="OUT", help="An .npz, .npy or .json. Default: a summary."
)
@click.option("--inputs", multiple=True, metavar="INPUT", help="The same as INPUT.")
@options.threads
@click.option("--seed", type=int, help="Makes random ops repeatable.")
@options.function
def run(
    artifact: Path,
    given: Sequence[str],
    output: Path | None,
    inputs: Sequence[str],
    threads: int | None,
    seed: int | None,
    function: str | None,
) -> None:
    """Run an artifact or a model once. Any states have their first values."""
    options.check_output(output, artifact)
    sources = [tensors.read_source(x) for x in [*given, *inputs]]
    options.check_output(output)
    chosen = models.module_of(artifact, threads, seed=seed).standalone(function)
    if output and output.suffix.lower() == ".npy" and len(chosen.outputs) > 1:
        raise InputError(f"an .npy file holds one array, and there are {len(chosen.outputs)}")
    if sources or output:
        arrays = tensors.named_arrays(sources, chosen.inputs)
    elif arrays := tensors.choose_inputs(chosen.inputs, None, {}):
        print(f"Random inputs: {display.describe_tensors(arrays)}")
    results = chosen.run(arrays)
    if output:
        tensors.write_arrays(output, results)
        print(f"Wrote {output} with {display.describe_tensors(results)}")
    else:
        print("\n".join(display.summary(name, x.numpy()) for name, x in results.items()))


@options.runnable
@options.inputs
@options.sample_shape
@options.threads
@click.option("--seconds", default=2, type=click.FloatRange(0, 86400), help="How long to run.")
@options.function
def bench(
    artifact: Path,
    inputs: Path | None,
    shape: Sequence[str],
    threads: int | None,
    seconds: float,
    function: str | None,
) -> None:
    """Time an artifact or a model, from NumPy inputs to outputs."""
    module = models.module_of(artifact, threads, shape)
    arrays = tensors.choose_inputs(
        module.standalone(function).inputs, inputs, options.parse_shapes(shape)
    )
    timer = module.time_evaluator(function, number=1, repeat=10, min_repeat_ms=100 * seconds)
    times = timer(**arrays)
    print(f"Inputs: {display.describe_tensors(arrays)}")
    median, fastest, slowest = map(display.duration, (times.median, times.min, times.max))
    print(f"{median} a call (from {fastest} to {slowest}); threads: {module.threads}")
