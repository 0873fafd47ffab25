"""The Ray Data actor that holds a model."""

import os
from typing import Any

import pyarrow as pa
import ray

from nncomp.files import user_path
from nncomp.ray.arrow import from_arrow, to_arrow
from nncomp.ray.columns import check_batched, check_names, run_columns
from nncomp.runtime import Module, load_module


class Predictor:
    """For `dataset.map_batches(Predictor, fn_constructor_args=[model], batch_format="pyarrow")`.

    `model` is an Artifact, a reference to one from `ray.put`, or a path that every node has. Each
    input is read from the column of its name, and each output becomes a new column.
    """

    def __init__(self, model: Any) -> None:
        model = ray.get(model) if isinstance(model, ray.ObjectRef) else model
        threads, self.module = _assigned_threads(), model
        if isinstance(model, str | os.PathLike):
            self.module = load_module(user_path(model), threads)
        elif not isinstance(model, Module):
            self.module = model.load(threads)
        check_batched(
            *({x.name: x.shape for x in side} for side in (self.module.inputs, self.module.outputs))
        )

    def __call__(self, batch: Any) -> Any:
        """Takes and gives a batch in the format "numpy" or "pyarrow"."""
        is_table, module = isinstance(batch, pa.Table), self.module
        names = ([x.name for x in side] for side in (module.inputs, module.outputs))
        check_names(batch.column_names if is_table else batch, *names)
        if not is_table:
            return {**batch, **run_columns(module, batch)}
        columns = {x.name: from_arrow(x.name, batch[x.name]) for x in module.inputs}
        for name, column in run_columns(module, columns).items():
            batch = batch.append_column(name, to_arrow(column))
        return batch


def _assigned_threads() -> int | None:
    context = ray.get_runtime_context() if ray.is_initialized() else None
    if context is None or context.worker.mode != ray.WORKER_MODE:
        return None
    return max(int(context.get_assigned_resources().get("CPU", 1)), 1)
