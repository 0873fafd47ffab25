"""Between Arrow's columns and NumPy's."""

import math

import numpy as np
import pyarrow as pa

from nncomp.runtime import InputError


def from_arrow(name: str, column: pa.ChunkedArray) -> np.ndarray:
    whole = column.combine_chunks()
    if _has_nulls(whole):  # NumPy would read one as 0 or NaN
        raise InputError(f"column {name!r} has missing values")
    if isinstance(whole, pa.FixedShapeTensorArray):
        return whole.to_numpy_ndarray()
    return whole.to_numpy(zero_copy_only=False)


def _has_nulls(array: pa.Array) -> bool:
    """A slice shares its parent's values, so only those that it uses are looked at."""
    if array.null_count:
        return True
    if isinstance(array, pa.ExtensionArray):  # Arrow's tensor type, and Ray's
        return _has_nulls(array.storage)
    if isinstance(array, pa.DictionaryArray):
        return _has_nulls(array.dictionary_decode())
    if isinstance(array, pa.RunEndEncodedArray):
        return _has_nulls(
            array.values.slice(array.find_physical_offset(), array.find_physical_length())
        )
    if isinstance(array, pa.StructArray):
        return any(map(_has_nulls, array.flatten()))
    return hasattr(array.type, "value_type") and _has_nulls(array.flatten())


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
