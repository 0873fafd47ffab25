"""Where the command line gets its inputs and puts its outputs."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nncomp.runtime.errors import InputError, unknown_name
from nncomp.runtime.signature import TensorSpec

_BATCH, _LENGTH = 1, 64  # for a symbolic first axis, and for any other


def read_arrays(path: Path, specs: Sequence[TensorSpec]) -> dict[str, np.ndarray]:
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as stored:
            arrays = {name: np.asarray(stored[name]) for name in stored.files}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # NumPy, zipfile and zlib each have their own for a damaged file
        raise InputError(f"{path} is not an .npz file of numeric arrays ({error})") from error
    for spec in specs:  # the format has no name for bfloat16, and stores it as raw pairs of bytes
        if (
            spec.dtype.name == "bfloat16"
            and spec.name in arrays
            and arrays[spec.name].dtype == "V2"
        ):
            arrays[spec.name] = arrays[spec.name].view(spec.dtype)
    return arrays


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    try:  # not numpy.savez, whose own parameters would clash with a tensor named "file"
        with zipfile.ZipFile(path, "w") as container:
            for name, data in arrays.items():
                with container.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, np.asarray(data))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror or error}") from error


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


def choose_inputs(
    specs: Sequence[TensorSpec], path: Path | None, shapes: Mapping[str, Sequence[int | str]]
) -> dict[str, np.ndarray]:
    return read_arrays(path, specs) if path else random_arrays(specs, shapes)
