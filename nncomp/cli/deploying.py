"""Commands that take an artifact elsewhere: into a C program, or onto a cluster."""

import math
from pathlib import Path
from typing import Annotated

import typer

from nncomp.cli import display, options
from nncomp.runtime.errors import InputError, NncompError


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

    output = output or artifact.parent / f"lib{artifact.stem}.so"
    options.check_output(artifact, output)
    header = read_artifact(artifact).export_library(output, name=name, architecture=architecture)
    print(f"Wrote {output} ({display.size(output.stat().st_size)}) and {header}")


def batch(
    artifact: options.ArtifactPath,
    source: Annotated[str, typer.Argument(metavar="INPUT", help="A Parquet file, folder or URI.")],
    destination: Annotated[str, typer.Argument(metavar="OUTPUT", help="A new folder or URI.")],
    address: Annotated[
        str | None, typer.Option(help="Of a Ray cluster. Default: start Ray on this machine.")
    ] = None,
    batch_size: Annotated[int, typer.Option(min=1, help="The rows in one call.")] = 32,
    threads: Annotated[int, typer.Option(min=1, help="The cores of each worker.")] = 1,
) -> None:
    """Score each row of Parquet data. The output has its columns, and the model's outputs."""
    from nncomp.batches import check_batched
    from nncomp.codegen.artifact import read_artifact
    from nncomp.ray import Predictor, check_columns, ray

    model = read_artifact(artifact)
    shapes = [
        {x["name"]: x["shape"] for x in model._manifest[side]} for side in ("inputs", "outputs")
    ]
    check_batched(*shapes)
    if "://" not in source and not Path(source).exists():
        raise InputError(f"cannot read {source}: there is no such file or folder")
    if (place := Path(destination)).exists() and (not place.is_dir() or any(place.iterdir())):
        raise InputError(f"{destination} is not an empty folder, so rows could be repeated")
    source, destination = (
        x if "://" in x else str(Path(x).absolute()) for x in (source, destination)
    )
    try:
        ray.init(address or "local", **({} if address else {"include_dashboard": False}))
        rows = ray.data.read_parquet(source, ray_remote_args={"num_cpus": 0.01})
        check_columns(rows.columns() or (), *shapes)
        workers = sum(
            node["Resources"].get("CPU", 0) // threads for node in ray.nodes() if node["Alive"]
        )
        if not workers:
            raise InputError(f"no node has {threads} cores")
        count = rows.count()
        rows.map_batches(
            Predictor,
            fn_constructor_args=[ray.put(model)],
            batch_format="pyarrow",
            batch_size=batch_size,
            num_cpus=threads,
            compute=ray.data.ActorPoolStrategy(min_size=1, max_size=math.floor(workers)),
        ).write_parquet(
            destination,
            mode=ray.data.SaveMode.ERROR if "://" in destination else ray.data.SaveMode.APPEND,
        )
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        cause = str(getattr(error, "cause", None) or error).strip().splitlines()[-1:]
        raise NncompError("".join(cause) or repr(error)) from error
    finally:
        ray.shutdown()
    print(f"Wrote {count:,} rows to {destination}")
