"""Commands on an artifact. They do not import the compiler."""

from pathlib import Path
from typing import Annotated

import typer

from nncomp import runtime
from nncomp.cli import display, options, tensors
from nncomp.runtime.archive import functions_of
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
    function: options.FunctionName = None,
) -> None:
    """Run an artifact on arrays from a file. Any states have their first values."""
    options.check_output(output, artifact, inputs)
    chosen = runtime.load_module(artifact, threads, seed=seed).standalone(function)
    results = chosen.run(tensors.read_arrays(inputs, chosen.inputs) if inputs else {})
    tensors.write_arrays(output, results)
    print(f"Wrote {output} with {display.describe_tensors(results)}")


def inspect(artifact: options.ArtifactPath) -> None:
    """Show an artifact's inputs, outputs and targets, without running its code."""
    manifest = read_manifest(artifact)
    compiler = display.printable(str(manifest.get("compiler", "nncomp 0.1.0")))
    print(f"{artifact}: format version {manifest['version']}, compiled by {compiler}\n")
    listed = [
        (f"{name}: {kind}" if "functions" in manifest else kind, x)
        for name, own, _ in functions_of(manifest, {})
        for kind in ("input", "output")
        for x in own[f"{kind}s"]
    ]
    listed += (("state", x) for x in manifest.get("states", ()))
    display.show_table(
        ("", "name", "type"),
        (
            (kind, x["name"], f"{x['dtype']}[{', '.join(map(str, x['shape']))}]")
            for kind, x in listed
        ),
    )
    print()
    stored = [("metadata", key, text[:60]) for key, text in manifest.get("metadata", {}).items()]
    for name, member in manifest.get("attachments", {}).items():
        stored.append(("attachment", name, display.size(manifest["members"][member]["size"])))
    if stored:
        display.show_table(("", "name", "content"), stored)
        print()
    rows = []
    for variant in manifest["variants"]:
        code = [variant["code"]] if "code" in variant else []
        code += (function["cubin"] for function in variant.get("functions", {}).values())
        sizes = (
            display.size(sum(manifest["members"][name]["size"] for name in names))
            for names in (code, [variant["weights"]])
        )
        steps = [step for *_, own in functions_of(manifest, variant) for step in own["steps"]]
        counts = len(steps), len({step["kernel"] for step in steps})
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
    function: options.FunctionName = None,
) -> None:
    """Time an artifact, from NumPy inputs to outputs."""
    module = runtime.load_module(artifact, threads)
    arrays = tensors.choose_inputs(
        module.standalone(function).inputs, inputs, options.parse_shapes(shape)
    )
    timer = module.time_evaluator(function, number=1, repeat=10, min_repeat_ms=100 * seconds)
    times = timer(**arrays)
    print(f"Inputs: {display.describe_tensors(arrays)}")
    median, fastest, slowest = map(display.duration, (times.median, times.min, times.max))
    print(f"{median} a call (from {fastest} to {slowest}); threads: {module.threads}")
