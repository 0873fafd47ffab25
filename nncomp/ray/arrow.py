"""Between Arrow's columns and NumPy's."""

import math

import numpy as np
import pyarrow as pa

from nncomp.runtime import InputError


def from_arrow(name: str, column: pa.ChunkedArray) -> np.ndarray:
    whole = inner = column.combine_chunks()
    while not inner.null_count and hasattr(inner.type, "value_type") and hasattr(inner, "flatten"):
        inner = inner.flatten()
    if inner.null_count:  # NumPy would read one as NaN
        raise InputError(f"column {name!r} has missing values")
    if isinstance(whole, pa.FixedShapeTensorArray):
        return whole.to_numpy_ndarray()
    return whole.to_numpy(zero_copy_only=False)


def to_arrow(column: np.ndarray) -> pa.Array:
    """Plain nested lists, which any reader of Parquet understands."""
    if column.dtype == object:
        rows = [to_arrow(cell[None]) for cell in column]
        return pa.concat_arrays(rows) if rows else pa.nulls(0)
    flat = column.ravel()
    result = pa.array(flat.astype(np.float32) if flat.dtype.name == "bfloat16" else flat)
    for axis in range(column.ndim - 1, 0, -1):
        lists = np.arange(math.prod(column.shape[:axis]) + 1)
        result = pa.LargeListArray.from_arrays(lists * column.shape[axis], result)
    return result
