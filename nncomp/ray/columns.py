"""Runs a model on columns. A row holds one item of each input, without the batch axis."""

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nncomp.runtime import InputError, Module, TensorSpec
from nncomp.runtime.errors import unknown_name

Shape = Sequence[int | str]


def check_batched(inputs: Mapping[str, Shape], outputs: Mapping[str, Shape]) -> None:
    given, made = ({name: tuple(shape[:1]) for name, shape in x.items()} for x in (inputs, outputs))
    if () in given.values() or not set(made.values()) <= set(given.values()):
        firsts = ", ".join(
            f"{name}{list(first)}" for name, first in [*given.items(), *made.items()]
        )
        raise InputError(
            f"the first axis of every input and output must be the batch, got {firsts}"
        )


def check_names(columns: Iterable[str], inputs: Iterable[str], outputs: Iterable[str]) -> None:
    columns = list(columns)
    for name in inputs:
        if name not in columns:
            raise unknown_name("column for the input", name, columns)
    for name in set(outputs).intersection(columns):
        raise InputError(f"the output {name!r} would replace a column; rename that column")


def _as_array(cell: Any) -> np.ndarray:
    """Nested lists arrive as arrays of arrays."""
    if isinstance(cell, np.ndarray) and cell.dtype == object and cell.size:
        return np.stack(list(map(_as_array, cell)))
    return np.asarray(cell)


def _is_missing(cell: Any) -> bool:
    if isinstance(cell, list) or (
        isinstance(cell, np.ndarray) and cell.dtype == object and cell.ndim
    ):
        return any(map(_is_missing, cell))
    return cell is None or np.ma.is_masked(cell)


def _item(cell: Any, spec: TensorSpec) -> np.ndarray:
    if _is_missing(cell):
        raise InputError(f"column {spec.name!r} has missing values")
    try:
        data = _as_array(cell)
    except ValueError:
        raise InputError(f"column {spec.name!r} has a row whose lists differ in length") from None
    if data.dtype.kind not in "biuf" and data.dtype != spec.dtype:
        raise InputError(f"column {spec.name!r} must hold {spec.dtype}, got {cell!r:.60}")
    with np.errstate(all="ignore"):
        converted = data.astype(spec.dtype, copy=False)
    if spec.dtype.kind in "biu" and converted is not data and not np.array_equal(converted, data):
        raise InputError(f"column {spec.name!r} holds numbers that {spec.dtype} cannot represent")
    fixed = [size for size in spec.shape[1:] if isinstance(size, int)]
    is_flat = data.ndim <= 1 and len(fixed) == len(spec.shape) - 1 and math.prod(fixed) == data.size
    return converted.reshape(fixed) if is_flat else converted


def _calls(module: Module, items: Mapping[str, list[np.ndarray]]) -> Iterator[list[int]]:
    """Rows of equal shapes run together, so ragged ones need no padding."""
    groups = collections.defaultdict(list)
    for row, cells in enumerate(zip(*items.values())):
        groups[tuple(cell.shape for cell in cells)].append(row)
    fixed = next((x.shape[0] for x in module.inputs if isinstance(x.shape[0], int)), 0)
    for rows in groups.values():
        size = fixed or len(rows)
        for start in range(0, len(rows), size):
            part = rows[start : start + size]
            yield part + part[-1:] * (size - len(part))


def run_columns(module: Module, columns: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """A column for each output: one array, or an array of arrays if its rows differ in shape."""
    items = {x.name: [_item(cell, x) for cell in columns[x.name]] for x in module.inputs}
    count = len(next(iter(items.values())))
    cells = {spec.name: np.empty(count, object) for spec in module.outputs}
    for rows in _calls(module, items):
        inputs = {name: np.stack([column[row] for row in rows]) for name, column in items.items()}
        for name, result in module.run(inputs).items():
            for row, cell in zip(rows, np.asarray(result)):
                cells[name][row] = cell
    return {
        name: np.stack(list(column)) if len({cell.shape for cell in column}) == 1 else column
        for name, column in cells.items()
    }
