"""Commands that take an artifact elsewhere: into a C program, or onto a cluster."""

import contextlib
from pathlib import Path
from typing import Annotated

import typer

from nncomp.cli import display, options
from nncomp.cli.local_ray import local_settings


def export(
    artifact: options.ArtifactPath,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="libNAME.so", help="Default: beside the artifact."),
    ] = None,
    name: Annotated[
        str | None, typer.Option(help="Of the header, and the start of each function's.")
    ] = None,
    architecture: Annotated[
        str | None, typer.Option(help="x86_64 or aarch64, if the artifact has both.")
    ] = None,
) -> None:
    """Make an artifact into a shared library and a C header."""
    from nncomp.codegen.artifact import read_artifact

    output = output or options.default_artifact(artifact.parent / f"lib{artifact.stem}.so")
    options.check_output(output, artifact)
    header = read_artifact(artifact).export_library(output, name=name, architecture=architecture)
    print(f"Wrote {output} ({display.size(output.stat().st_size)}) and {header}")


def batch(
    artifact: options.ArtifactPath,
    source: Annotated[str, typer.Argument(metavar="INPUT", help="A Parquet file, folder or URI.")],
    destination: Annotated[
        str, typer.Argument(metavar="OUTPUT", help="A new .parquet file, or a folder for one.")
    ],
    address: Annotated[
        str | None, typer.Option(help="Of a Ray cluster. Default: start Ray on this machine.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="The rows in one call.")] = 32,
    threads: Annotated[int, typer.Option(min=1, help="The cores of each worker.")] = 1,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="What a task reads; twice for pairs. Default: text."),
    ] = None,
    max_new_tokens: Annotated[int | None, typer.Option(help="For a task that generates.")] = None,
) -> None:
    """Score each row of Parquet data. The output has its columns, and the model's outputs."""
    address = None if address == "local" else address  # which is Ray's word for starting one
    settings = contextlib.nullcontext(contextlib.nullcontext()) if address else local_settings()
    with settings as starting, display.counting("rows", 0) as progress:
        from nncomp.ray.job import score_parquet

        count = score_parquet(
            artifact,
            source,
            destination,
            address=address,
            starting=starting,
            batch_size=batch_size,
            threads=threads,
            columns=column or (),
            options={} if max_new_tokens is None else {"max_new_tokens": max_new_tokens},
            progress=progress,
        )
    print(f"Wrote {count:,} rows to {destination}")
