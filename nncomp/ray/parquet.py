"""The job behind `nncomp batch`: Parquet in, Parquet out."""

import re
from pathlib import Path

import ray

from nncomp.codegen.artifact import Artifact, read_artifact
from nncomp.ray.columns import check_batched, check_names
from nncomp.ray.predictor import Predictor
from nncomp.runtime import InputError, NncompError
from nncomp.runtime.loading import read_manifest

# Reading and writing are brief, and must find room on a cluster whose cores all hold predictors.
_LIGHT = {"num_cpus": 0}


def score_parquet(
    path: Path, source: str, destination: str, address: str | None, batch_size: int, threads: int
) -> int:
    """Gives the number of rows."""
    manifest = read_manifest(path)
    inputs, outputs = ({x["name"]: x["shape"] for x in manifest[k]} for k in ("inputs", "outputs"))
    check_batched(inputs, outputs)
    if "://" not in source and not Path(source).exists():
        raise InputError(f"cannot read {source}: there is no such file or folder")
    if (place := Path(destination)).exists() and (not place.is_dir() or any(place.iterdir())):
        raise InputError(f"{destination} is not an empty folder, so rows could be repeated")
    source, destination = (
        x if "://" in x else str(Path(x).absolute()) for x in (source, destination)
    )
    try:
        with ray.init(address) if address else ray.init("local", include_dashboard=False):
            rows = ray.data.read_parquet(source, ray_remote_args=_LIGHT)
            if not (count := rows.count()):
                raise InputError(f"{source} has no rows")
            check_names(rows.columns(), inputs, outputs)
            mode = ray.data.SaveMode.ERROR if "://" in destination else ray.data.SaveMode.APPEND
            scored = _score(rows, read_artifact(path), batch_size, threads)
            scored.write_parquet(destination, mode=mode, ray_remote_args=_LIGHT)
            written = ray.data.read_parquet(destination, ray_remote_args=_LIGHT).count()
    except NncompError:
        raise
    except (OSError, ValueError, ray.exceptions.RayError) as error:
        raise NncompError(_first_cause(error)) from error
    if written != count:
        raise NncompError(
            f"{destination} has {written:,} rows, and the input has {count:,}; "
            "every node must see the same output folder"
        )
    return count


def _score(rows: ray.data.Dataset, model: Artifact, size: int, threads: int) -> ray.data.Dataset:
    cores = (int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"])
    if not (workers := sum(count // threads for count in cores)):
        raise InputError(f"no node has {threads} cores")
    return rows.map_batches(
        Predictor,
        fn_constructor_args=[ray.put(model)],
        batch_format="pyarrow",
        batch_size=size,
        num_cpus=threads,
        compute=ray.data.ActorPoolStrategy(min_size=1, initial_size=workers, max_size=workers),
    )


def _first_cause(error: Exception) -> str:
    """A worker's exception arrives as the text of a traceback."""
    found = re.search(r"^[\w.]+(?:Error|Invalid): (.+)", str(error), re.MULTILINE)
    return found[1] if found else str(error) or repr(error)
