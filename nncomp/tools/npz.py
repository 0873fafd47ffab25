"""Reads and writes `.npz` files. A tensor named "file" would clash with numpy.savez."""

import zipfile
from collections.abc import Mapping
from typing import IO, Any

import numpy as np


def add_arrays(file: IO[bytes], arrays: Mapping[str, Any]) -> None:
    """The file is empty, or an `.npz` file already."""
    with zipfile.ZipFile(file, "a") as container:
        for name, data in arrays.items():
            with container.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, np.asarray(data, order="C"))


def read_array(container: zipfile.ZipFile, name: str) -> np.ndarray:
    """NumPy, zipfile and zlib each raise their own errors for a damaged file."""
    with container.open(f"{name}.npy") as member:
        data: np.ndarray = np.lib.format.read_array(member)
        if member.read(1):  # the checksum is compared only at the end
            raise ValueError(f"{name} is longer than its header says")
    return data


def array_names(container: zipfile.ZipFile) -> list[str]:
    return [name.removesuffix(".npy") for name in container.namelist()]
