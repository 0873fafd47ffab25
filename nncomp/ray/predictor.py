"""The Ray Data actor that holds a model."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import ray

from nncomp.files import user_path
from nncomp.ray.arrow import from_arrow, to_arrow
from nncomp.ray.columns import check_batched, check_names, run_columns
from nncomp.ray.task_columns import RESULTS, TASK_FILE, chosen_columns, run_task
from nncomp.runtime import Module, load_module


class Predictor:
    """For `dataset.map_batches(Predictor, fn_constructor_args=[model], batch_format="pyarrow")`.

    `model` is an Artifact, a reference to one from `ray.put`, or a path that every node has. Each
    input is read from the column of its name, and each output becomes a new column.

    A model that holds a task reads text from `columns` instead, and is given the `options`.
    """

    def __init__(self, model: Any, columns: str | Sequence[str] = (), **options: Any) -> None:
        model = ray.get(model) if isinstance(model, ray.ObjectRef) else model
        threads, self.module = _assigned_threads(), model
        if isinstance(model, str | os.PathLike):
            self.module = load_module(user_path(model), threads)
        elif not isinstance(model, Module):
            self.module = model.load(threads)
        self._columns, self._options = [columns] if isinstance(columns, str) else columns, options
        self._task = None
        if TASK_FILE in self.module.attachments or columns or options:
            from nncomp import tasks

            self._task = tasks.load(self.module)
        else:
            sides = self.module.inputs, self.module.outputs
            check_batched(*({x.name: x.shape for x in side} for side in sides))

    def __call__(self, batch: Any) -> Any:
        """Takes and gives a batch in the format "numpy" or "pyarrow"."""
        is_table, module = isinstance(batch, pa.Table), self.module
        if self._task:
            return self._with_task(self._task, batch, is_table)
        names = ([x.name for x in side] for side in (module.inputs, module.outputs))
        check_names(batch.column_names if is_table else batch, *names)
        if not is_table:
            return {**batch, **run_columns(module, batch)}
        columns = {x.name: from_arrow(x.name, batch[x.name]) for x in module.inputs}
        for name, column in run_columns(module, columns).items():
            batch = batch.append_column(name, to_arrow(column))
        return batch

    def _with_task(self, model: Any, batch: Any, is_table: bool) -> Any:
        known, types = batch.column_names if is_table else list(batch), RESULTS[model.task]
        check_names(known, (), types)
        names = chosen_columns(known, self._columns)
        cells = {x: batch[x].to_pylist() if is_table else batch[x].tolist() for x in names}
        results = run_task(model, cells, self._options)
        if not is_table:
            return {**batch, **{name: np.asarray(x) for name, x in results.items()}}
        for name, column in results.items():
            batch = batch.append_column(name, pa.array(list(column), types[name]))
        return batch


def _assigned_threads() -> int | None:
    context = ray.get_runtime_context() if ray.is_initialized() else None
    if context is None or context.worker.mode != ray.WORKER_MODE:
        return None
    return max(int(context.get_assigned_resources().get("CPU", 1)), 1)
