"""Inputs for a model that came without any, and the distance between two results."""

from collections.abc import Mapping, Sequence

import numpy as np

from nncomp.runtime.errors import InputError, unknown_name
from nncomp.runtime.signature import TensorSpec

_BATCH, _LENGTH = 1, 64  # for a symbolic first axis, and for any other


def random_arrays(
    specs: Sequence[TensorSpec], shapes: Mapping[str, Sequence[int | str]]
) -> dict[str, np.ndarray]:
    """Seeded inputs. Integers are 0 or 1, which suits indices, masks and token types alike."""
    declared = {spec.name: spec for spec in specs}
    sizes: dict[int | str, int | str] = {}
    for name, shape in shapes.items():
        if name not in declared:
            raise unknown_name("input", name, declared)
        sizes |= {old: new for old, new in zip(declared[name].shape, shape) if isinstance(old, str)}
    random, arrays = np.random.default_rng(0), {}
    for spec in specs:
        wanted = shapes.get(spec.name) or [sizes.get(size, size) for size in spec.shape]
        concrete = [
            size
            if isinstance(size, int)
            else int(sizes.setdefault(size, _LENGTH if axis else _BATCH))
            for axis, size in enumerate(wanted)
        ]
        try:
            floats = "float" in spec.dtype.name
            data = random.standard_normal(concrete) if floats else random.integers(0, 2, concrete)
        except (MemoryError, ValueError) as error:
            raise InputError(f"input {spec.name!r} of shape {concrete} is too large") from error
        arrays[spec.name] = np.asarray(data).astype(spec.dtype)
    return arrays


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The L2 distance over the expected norm. Infinities and NaNs must be in the same places."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if actual.shape != expected.shape or not np.array_equal(
        actual[~finite], expected[~finite], equal_nan=True
    ):
        return np.inf
    distance = np.linalg.norm(actual[finite] - expected[finite])
    return float(distance / (np.linalg.norm(expected[finite]) or 1))
