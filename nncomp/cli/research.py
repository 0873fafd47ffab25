"""Commands for those who work on passes."""

import dataclasses
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import nncomp
from nncomp import files
from nncomp.cli import display, options, tensors
from nncomp.cli.pipelines import choose_pipeline, passes_option, plugin_option, without_option
from nncomp.runtime.errors import InputError

if TYPE_CHECKING:
    from nncomp.workbench import Measurement

_seconds = click.option(
    "--seconds", default=4, type=click.FloatRange(0, 86400), help="How long to time each pipeline."
)
_json = click.option(
    "--json", "json_path", type=Path, metavar="OUT.json", help="Also write the figures here."
)


@options.model
@click.option("--output", "-o", type=Path, metavar="OUT.nnir", help="Default: print it.")
@passes_option
@without_option
@plugin_option
@options.shape
@options.target
@options.precision
def opt(
    model: Path,
    output: Path | None,
    passes: str | None,
    without: str | None,
    plugin: Sequence[Path],
    shape: Sequence[str],
    target: str,
    precision: str,
) -> None:
    """Run passes on a graph, and give its text. What fired goes to standard error."""
    from nncomp.dumps import write_graph
    from nncomp.ir import format_graph

    pipeline = choose_pipeline(plugin, passes, without)
    if output and output.suffix != ".nnir":
        raise InputError(f"the name of a graph in text form ends in .nnir, and {output} does not")
    options.check_output(output, model)
    graph = nncomp.load(model, shapes=options.parse_shapes(shape))
    graph = pipeline.run(graph, target, precision=precision, hooks=[display.show_pass])
    if output:
        write_graph(graph, output)
    else:
        sys.stdout.write(format_graph(graph))


@options.model
@passes_option
@plugin_option
@options.inputs
@options.shape
@options.target
@options.precision
@options.threads
@_seconds
@_json
def ablate(
    model: Path,
    passes: str | None,
    plugin: Sequence[Path],
    inputs: Path | None,
    shape: Sequence[str],
    target: str,
    precision: str,
    threads: int | None,
    seconds: float,
    json_path: Path | None,
) -> None:
    """Time a model with each pass left out in turn."""
    from nncomp import workbench

    pipeline = choose_pipeline(plugin, passes)
    options.check_output(json_path, model, inputs)
    graph, arrays = tensors.graph_and_inputs(model, shape, inputs)
    settings: dict[str, Any] = {"target": target, "precision": precision, "threads": threads}
    with display.compile_progress() as progress:
        rows = workbench.ablate(
            graph, pipeline, arrays, seconds=seconds, progress=progress, **settings
        )
    _show_measurements(rows, arrays, json_path)


@options.model
@passes_option
@without_option
@plugin_option
@click.option(
    "--baseline",
    multiple=True,
    type=Path,
    metavar="FILE.py",
    help="A plugin for the other side. Default: no plugin.",
)
@options.inputs
@options.shape
@options.target
@options.precision
@options.threads
@_seconds
@_json
def compare(
    model: Path,
    passes: str | None,
    without: str | None,
    plugin: Sequence[Path],
    baseline: Sequence[Path],
    inputs: Path | None,
    shape: Sequence[str],
    target: str,
    precision: str,
    threads: int | None,
    seconds: float,
    json_path: Path | None,
) -> None:
    """Time a changed pipeline against the default. Count each rule's firings."""
    from nncomp import workbench

    both = {
        "baseline": choose_pipeline(baseline),
        "changed": choose_pipeline(plugin, passes, without),
    }
    options.check_output(json_path, model, inputs)
    graph, arrays = tensors.graph_and_inputs(model, shape, inputs)
    settings: dict[str, Any] = {"target": target, "precision": precision, "threads": threads}
    with display.compile_progress() as progress:
        rows = workbench.compare(
            graph, both, arrays, seconds=seconds, progress=progress, **settings
        )
    _show_measurements(rows, arrays, json_path)
    print()
    rules = dict.fromkeys(rule for row in rows for rule in row.firings)
    display.show_table(
        ("firings of", *(f">{row.name}" for row in rows)),
        ((rule, *(row.firings.get(rule, 0) for row in rows)) for rule in rules),
    )


def _show_measurements(rows: Sequence["Measurement"], arrays: Any, json_path: Path | None) -> None:
    def cells(row: "Measurement") -> tuple[object, ...]:
        interval = "{:.3f} to {:.3f}".format(*row.interval)
        if row.same_code:
            interval = "" if row is rows[0] else "same code"
        time, ratio = display.duration(row.seconds), f"{row.ratio:.3f}"
        error = f"{row.error:.0e}" if row.error else 0
        return row.name, time, ratio, interval, row.kernels, display.size(row.arena_bytes), error

    print(f"Inputs: {display.describe_tensors(arrays)}")
    headings = "pipeline", ">time", ">ratio", ">95% interval", ">kernels", ">arena", ">difference"
    display.show_table(headings, map(cells, rows))
    records = [
        dataclasses.asdict(x) | {"error": x.error if math.isfinite(x.error) else None} for x in rows
    ]
    if json_path:
        files.write_text(json_path, json.dumps(records, indent=1) + "\n")


@options.model
@click.option("--output", "-o", type=Path, metavar="OUT.html", help="Default: report.html.")
@passes_option
@without_option
@plugin_option
@options.inputs
@options.shape
@options.target
@options.precision
@options.threads
def report(
    model: Path,
    output: Path | None,
    passes: str | None,
    without: str | None,
    plugin: Sequence[Path],
    inputs: Path | None,
    shape: Sequence[str],
    target: str,
    precision: str,
    threads: int | None,
) -> None:
    """Write one page on a compile. It has the graphs, passes, arena, roofline and kernels."""
    from nncomp.workbench.report import is_report, write_report

    if not output:
        files.check_own(output := Path("report.html"), is_report)
    pipeline = choose_pipeline(plugin, passes, without)
    options.check_output(output, model, inputs)
    graph, arrays = tensors.graph_and_inputs(model, shape, inputs)
    settings: dict[str, Any] = {"target": target, "precision": precision, "threads": threads}
    write_report(graph, output, pipeline, arrays, title=model.name, **settings)
    print(f"Wrote {output} ({display.size(output.stat().st_size)})")
