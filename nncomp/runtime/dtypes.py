"""The element types that tensors may have."""

from typing import Any

import numpy as np

from nncomp.runtime.errors import InputError, NncompError

DTYPE_NAMES = (
    "bool",
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    "float16",
    "bfloat16",
    "float32",
    "float64",
)


def numpy_dtype(dtype: Any) -> np.dtype:
    """The native-order NumPy type for a name or a type. Only bfloat16 imports ml_dtypes."""
    if isinstance(dtype, str) and dtype == "bfloat16":
        try:
            import ml_dtypes
        except ModuleNotFoundError as error:
            raise NncompError("bfloat16 tensors need a package: pip install ml_dtypes") from error
        return np.dtype(ml_dtypes.bfloat16)
    try:
        found = np.dtype(dtype)
    except TypeError:
        found = None
    if found is None or found.name not in DTYPE_NAMES:
        raise InputError(f"{dtype} is not a tensor type; the types are {', '.join(DTYPE_NAMES)}")
    return found if found.isnative else found.newbyteorder("=")
