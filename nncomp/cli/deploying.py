"""Commands that take an artifact elsewhere: into a C program, or onto a cluster."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import click

from nncomp.cli import display, options
from nncomp.cli.local_ray import local_settings


@options.artifact
@click.option(
    "--output", "-o", type=Path, metavar="libNAME.so", help="Default: beside the artifact."
)
@click.option("--name", help="Of the header, and the start of each function's.")
@click.option("--architecture", help="x86_64 or aarch64, if the artifact has both.")
def export(artifact: Path, output: Path | None, name: str | None, architecture: str | None) -> None:
    """Make an artifact into a shared library and a C header."""
    from nncomp.codegen.artifact import read_artifact

    output = output or options.default_artifact(artifact.parent / f"lib{artifact.stem}.so")
    options.check_output(output, artifact)
    header = read_artifact(artifact).export_library(output, name=name, architecture=architecture)
    print(f"Wrote {output} ({display.size(output.stat().st_size)}) and {header}")


@options.artifact
@click.argument("source", metavar="INPUT", help="A Parquet file, folder or URI.")
@click.argument("destination", metavar="OUTPUT", help="A new .parquet file, or a folder for one.")
@click.option("--address", help="Of a Ray cluster. Default: start Ray on this machine.")
@click.option("--batch-size", default=32, type=click.IntRange(1), help="The rows in one call.")
@click.option("--threads", default=1, type=click.IntRange(1), help="The cores of each worker.")
@click.option(
    "--column",
    multiple=True,
    metavar="NAME",
    help="What a task reads; twice for pairs. Default: text.",
)
@click.option("--max-new-tokens", type=int, help="For a task that generates.")
def batch(
    artifact: Path,
    source: str,
    destination: str,
    address: str | None,
    batch_size: int,
    threads: int,
    column: Sequence[str],
    max_new_tokens: int | None,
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
            columns=column,
            options={} if max_new_tokens is None else {"max_new_tokens": max_new_tokens},
            progress=progress,
        )
    print(f"Wrote {count:,} rows to {destination}")
