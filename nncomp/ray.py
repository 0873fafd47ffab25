"""Batch inference on Ray Data. Workers need only the runtime. See docs/deployment.md."""

import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from nncomp.batches import check_batched, run_columns
from nncomp.runtime import InputError, Module, NncompError, load_module
from nncomp.runtime.errors import unknown_name

try:
    import pyarrow as pa
    import ray
except ModuleNotFoundError as error:
    raise NncompError(f"this needs nncomp's `ray` extra ({error})") from error

__all__ = ["Predictor"]


class Predictor:
    """For `dataset.map_batches(Predictor, fn_constructor_args=[model], num_cpus=...)`.

    `model` is an Artifact, a reference to one from `ray.put`, or a path that every node has. Each
    input is read from the column of its name, and each output becomes a new column.
    """

    def __init__(self, model: Any) -> None:
        model = ray.get(model) if isinstance(model, ray.ObjectRef) else model
        threads, self.module = _assigned_threads(), model
        if isinstance(model, str | os.PathLike):
            self.module = load_module(model, threads)
        elif not isinstance(model, Module):
            self.module = model.load(threads)
        check_batched(
            *({x.name: x.shape for x in side} for side in (self.module.inputs, self.module.outputs))
        )

    def __call__(self, batch: Any) -> Any:
        """Takes and gives a batch in the format "numpy" or "pyarrow"."""
        is_table, module = isinstance(batch, pa.Table), self.module
        names = ([x.name for x in side] for side in (module.inputs, module.outputs))
        check_columns(batch.column_names if is_table else batch, *names)
        if not is_table:
            return {**batch, **run_columns(module, batch)}
        columns = {x.name: _from_arrow(x.name, batch[x.name]) for x in module.inputs}
        for name, column in run_columns(module, columns).items():
            batch = batch.append_column(name, _to_arrow(column))
        return batch


def _assigned_threads() -> int | None:
    context = ray.get_runtime_context() if ray.is_initialized() else None
    if context is None or context.worker.mode != ray.WORKER_MODE:
        return None
    return max(int(context.get_assigned_resources().get("CPU", 1)), 1)


def check_columns(columns: Iterable[str], inputs: Iterable[str], outputs: Iterable[str]) -> None:
    columns = list(columns)
    for name in inputs:
        if name not in columns:
            raise unknown_name("column for the input", name, columns)
    for name in set(outputs).intersection(columns):
        raise InputError(f"the output {name!r} would replace a column; rename that column")


def _from_arrow(name: str, column: pa.ChunkedArray) -> Any:
    whole = inner = column.combine_chunks()
    while not inner.null_count and hasattr(inner.type, "value_type") and hasattr(inner, "flatten"):
        inner = inner.flatten()
    if inner.null_count:  # NumPy would read one as NaN
        raise InputError(f"column {name!r} has missing values")
    if isinstance(whole, pa.FixedShapeTensorArray):
        return whole.to_numpy_ndarray()
    return whole.to_numpy(zero_copy_only=False)


def _to_arrow(column: np.ndarray) -> pa.Array:
    """Plain nested lists, which any reader of Parquet understands."""
    if column.dtype == object:
        return (
            pa.concat_arrays([_to_arrow(cell[None]) for cell in column])
            if len(column)
            else pa.nulls(0)
        )
    result = pa.array(
        column.ravel().astype(np.float32) if column.dtype.name == "bfloat16" else column.ravel()
    )
    for axis in range(column.ndim - 1, 0, -1):
        lists = np.arange(np.prod(column.shape[:axis]) + 1)
        result = pa.LargeListArray.from_arrays(lists * column.shape[axis], result)
    return result
