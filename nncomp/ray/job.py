"""The job behind `nncomp batch`. This process reads and writes, and Ray tasks run the model.

Ray runs a task again if its worker dies. Results are taken in order, once each, so no row is lost
or repeated, and the nodes need no shared storage.
"""

import collections
import functools
import itertools
import json
import logging
import socket
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import numpy as np
import pyarrow as pa
import ray

from nncomp.codegen.artifact import read_artifact
from nncomp.ray.arrow import to_arrow
from nncomp.ray.columns import check_batched, check_names
from nncomp.ray.parquet import Destination, Source
from nncomp.ray.predictor import Predictor
from nncomp.ray.task_columns import RESULTS, TASK_FILE, chosen_columns
from nncomp.runtime import InputError, NncompError
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.loading import opened_archive, read_manifest

_TASKS_PER_WORKER = 8  # queued, so that one slow batch leaves no worker idle
_CONNECT_SECONDS = 15
_predictors: dict[str, Predictor] = {}  # in a worker, which Ray gives to one job only


def score_parquet(
    path: Path,
    source: str,
    destination: str,
    *,
    address: str | None,
    starting: AbstractContextManager[None],
    batch_size: int,
    threads: int,
    columns: Sequence[str],
    options: Mapping[str, Any],
    progress: Callable[[int, int], None],
) -> int:
    """Gives the number of rows. `progress` takes how many are done, and of how many.

    With no `address`, this starts Ray, inside the context `starting`.
    """
    manifest, artifact, rows = read_manifest(path), read_artifact(path), Source(source)
    if manifest["variants"][0]["kind"] != "cpu":
        raise InputError("this runs on CPUs only; for GPUs, use nncomp.ray.Predictor with num_gpus")
    if member := manifest.get("attachments", {}).get(TASK_FILE):
        with opened_archive(path) as archive:
            outputs = RESULTS[json.loads(archive.read(member))["task"]]
        if options and outputs not in (RESULTS["generate"], RESULTS["transcribe"]):
            raise InputError(f"{next(iter(options))} is for a task that generates")
        inputs = columns = chosen_columns(rows.schema.names, columns)
    elif columns or options:
        raise InputError(
            "this artifact holds no task, so it reads the columns of its inputs' names"
        )
    else:
        check_batched(
            *({x["name"]: x["shape"] for x in manifest[k]} for k in ("inputs", "outputs"))
        )
        inputs = [x["name"] for x in manifest["inputs"]]
        outputs = {x["name"]: _arrow_type(x) for x in manifest["outputs"]}
    check_names(rows.schema.names, inputs, outputs)
    schema, results = (
        pa.schema([*rows.schema, *outputs.items()], rows.schema.metadata),
        Destination(destination),
    )
    with _connect(address, starting):
        make = functools.partial(Predictor, artifact, columns, **options)
        results.write(schema, _scored(make, inputs, rows, batch_size, threads, progress))
    return rows.count


def _arrow_type(output: Mapping[str, Any]) -> pa.DataType:
    return to_arrow(np.empty([0] * len(output["shape"]), numpy_dtype(output["dtype"]))).type


def _connect(address: str | None, starting: AbstractContextManager[None]) -> Any:
    try:
        if address:
            # Ray would go on trying a wrong address for many minutes.
            if (parts := urlsplit(address if "//" in address else f"//{address}")).port:
                socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
            return ray.init(address, logging_level=logging.ERROR)
        with starting:
            # Ray would ask the cloud's metadata service about any TPUs that it found.
            return ray.init(
                "local", include_dashboard=False, logging_level=logging.ERROR, resources={"TPU": 0}
            )
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise NncompError(f"cannot reach Ray at {address or 'this machine'}: {error}") from error


def _predict(make: Callable[[], Predictor], batch: pa.Table) -> pa.Table:
    if (job := ray.get_runtime_context().get_job_id()) not in _predictors:
        _predictors[job] = make()
    return _predictors[job](batch).drop_columns(batch.column_names)


def _scored(
    make: Callable[[], Predictor],
    inputs: Sequence[str],
    rows: Source,
    batch_size: int,
    threads: int,
    progress: Callable[[int, int], None],
) -> Iterator[pa.Table]:
    cores = [int(node["Resources"].get("CPU", 0)) for node in ray.nodes() if node["Alive"]]
    if 0 < max(cores) < threads:  # with none at all, the cluster may yet grow
        raise InputError(f"no node has {threads} cores; the largest has {max(cores)}")
    task, model = ray.remote(num_cpus=threads)(_predict), ray.put(make)
    batches, done, window = rows.batches(batch_size), 0, 0
    running: collections.deque[tuple[pa.Table, Any]] = collections.deque()
    while done < rows.count:
        progress(done, rows.count)
        if len(running) <= window // 2:  # the cluster's size may change
            window = _TASKS_PER_WORKER * max(
                int(ray.cluster_resources().get("CPU", 0)) // threads, 1
            )
            for batch in itertools.islice(batches, max(window - len(running), 0)):
                running.append((batch, task.remote(model, batch.select(inputs))))
        batch, reference = running.popleft()
        try:
            result = ray.get(reference)
        except ray.exceptions.RayError as error:
            cause = getattr(error, "cause", None) or error
            raise NncompError(f"in rows {done:,} to {done + len(batch) - 1:,}: {cause}") from error
        yield pa.table(batch.columns + result.columns, batch.column_names + result.column_names)
        done += len(batch)
    progress(done, rows.count)
