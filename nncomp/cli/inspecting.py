"""The command that describes an artifact or a model."""

import collections
from pathlib import Path

import nncomp
from nncomp import files
from nncomp.cli import display, models, options
from nncomp.runtime.archive import functions_of
from nncomp.runtime.loading import read_manifest


@options.runnable
def inspect(artifact: Path) -> None:
    """Describe an artifact or a model. None of its code is run."""
    (_show_model if models.is_model(artifact) else _show_artifact)(artifact)


def _show_model(path: Path) -> None:
    from nncomp.ir import ops

    if place := files.pretrained_place(path):
        from nncomp import huggingface

        graphs = huggingface.package_of(place, None, huggingface.Wishes()).functions
    else:
        graphs = {"main": nncomp.load(path)}
    for function, graph in graphs.items():
        weights = sum(x.data.nbytes for x in graph.values if isinstance(x, ops.Constant))
        print(f"{function if len(graphs) > 1 else path}: {display.size(weights)} of weights\n")
        rows = [
            ("state" if isinstance(x, ops.State) else "input", x.label, x.type)
            for x in graph.inputs
        ]
        rows += (("output", name, x.type) for name, x in graph.outputs.items())
        display.show_table(("", "name", "type"), rows)
        counts = collections.Counter(x.op for x in graph.values if x.operands).most_common()
        print("\nOps:", ", ".join(f"{op} x{count}" for op, count in counts))


def _show_artifact(artifact: Path) -> None:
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
