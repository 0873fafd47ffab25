"""Commands on an artifact. They do not import the compiler."""

from pathlib import Path
from typing import Annotated

import typer

from nncomp import runtime
from nncomp.cli import display, options, tensors
from nncomp.runtime.loading import read_manifest


def run(
    artifact: options.ArtifactPath,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.npz", help="Where the outputs go.")
    ],
    inputs: Annotated[
        Path | None, typer.Option(metavar="IN.npz", help="Arrays by input name.")
    ] = None,
    threads: options.Threads = None,
    seed: Annotated[int | None, typer.Option(help="Makes random ops repeatable.")] = None,
) -> None:
    """Run an artifact on arrays from a file."""
    options.check_output(output, artifact, inputs)
    module = runtime.load_module(artifact, threads, seed=seed)
    results = module.run(tensors.read_arrays(inputs, module.inputs) if inputs else {})
    tensors.write_arrays(output, results)
    print(f"Wrote {output} with {display.describe_tensors(results)}")


def inspect(artifact: options.ArtifactPath) -> None:
    """Show an artifact's inputs, outputs and targets, without running its code."""
    manifest = read_manifest(artifact)
    compiler = display.printable(str(manifest.get("compiler", "nncomp 0.1.0")))
    print(f"{artifact}: format version {manifest['version']}, compiled by {compiler}\n")
    display.show_table(
        ("", "name", "type"),
        (
            (kind, x["name"], f"{x['dtype']}[{', '.join(map(str, x['shape']))}]")
            for kind in ("input", "output")
            for x in manifest[f"{kind}s"]
        ),
    )
    print()
    rows = []
    for variant in manifest["variants"]:
        code = [variant["code"]] if "code" in variant else []
        code += (function["cubin"] for function in variant.get("functions", {}).values())
        sizes = (
            display.size(sum(manifest["members"][name]["size"] for name in names))
            for names in (code, [variant["weights"]])
        )
        counts = len(variant["steps"]), len({step["kernel"] for step in variant["steps"]})
        rows.append((variant["target"], *counts, *sizes, " ".join(variant.get("features", []))))
    display.show_table(("target", ">steps", ">kernels", ">code", ">weights", "CPU features"), rows)
    for variant in manifest["variants"]:
        for note in variant["notes"]:
            print(f"\n{display.printable(note)}")


def bench(
    artifact: options.ArtifactPath,
    inputs: options.InputsPath = None,
    shape: options.SampleShapeTexts = None,
    threads: options.Threads = None,
    seconds: Annotated[float, typer.Option(min=0, max=86400, help="How long to run.")] = 2,
) -> None:
    """Time an artifact, from NumPy inputs to outputs."""
    module = runtime.load_module(artifact, threads)
    arrays = tensors.choose_inputs(module.inputs, inputs, options.parse_shapes(shape))
    times = module.time_evaluator(number=1, repeat=10, min_repeat_ms=100 * seconds)(**arrays)
    print(f"Inputs: {display.describe_tensors(arrays)}")
    median, fastest, slowest = map(display.duration, (times.median, times.min, times.max))
    print(f"{median} a call (from {fastest} to {slowest}); threads: {module.threads}")
