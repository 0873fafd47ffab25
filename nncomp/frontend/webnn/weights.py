"""The weights beside a `.webnn` file: safetensors, or raw bytes with a manifest."""

import functools
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from nncomp.frontend.common.files import file_beside, fingerprint, read_bytes, read_text
from nncomp.frontend.webnn.arguments import FOUR_BIT_RANGES, require, stored_as
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import ModelError

SHORT_TYPES = {
    "float32": "f32", "float16": "f16", "int32": "i32", "uint32": "u32", "int64": "i64",
    "uint64": "u64", "int8": "i8", "uint8": "u8", "int4": "i4", "uint4": "u4",
}  # fmt: skip
LONG_TYPES = {short: name for name, short in SHORT_TYPES.items()}
OWN_KEY = re.compile("t_*[0-9]+-([0-9a-f]{32})")  # a constant's name, and its fingerprint


def packed(data: np.ndarray, data_type: str) -> np.ndarray:
    """As it is stored: 4-bit values go two to a byte, the earlier one in the low half."""
    if data_type not in FOUR_BIT_RANGES:
        return np.array(data, order="C", copy=None)
    halves = np.pad(data.ravel(), (0, data.size % 2)).astype(np.uint8) & 15
    return halves[::2] | halves[1::2] << 4


def unpacked(raw: Any, shape: tuple[int, ...], data_type: str) -> np.ndarray:
    dtype, count = numpy_dtype(stored_as(data_type)), math.prod(shape)
    needed = (count + 1) // 2 if data_type in FOUR_BIT_RANGES else count * dtype.itemsize
    require(len(raw) == needed, f"{data_type}{list(shape)} takes {needed} bytes, got {len(raw)}")
    data = np.frombuffer(raw, dtype)
    if data_type in FOUR_BIT_RANGES:
        data = (np.stack([data << 4, data], -1) >> 4).ravel()[:count]
    return data.reshape(shape)


def _spelling(key: str) -> str:
    return key.replace("::", "__").replace(".", "_")


class Weights:
    """Nothing is opened until a constant asks for its data."""

    def __init__(self, model: Path, manifest: Path | None, weights: Path | None) -> None:
        self._model, self._manifest, self._weights = model, manifest, weights

    def read(self, key: str, shape: tuple[int, ...], data_type: str) -> np.ndarray:
        own = OWN_KEY.fullmatch(key)
        if not own:
            self._check_owner()
        data = self._read(key, shape, data_type)
        is_whole = not own or own[1] == fingerprint(data)
        require(is_whole, f"{self._path} is damaged: {key!r} is not the tensor that was saved")
        return data

    def _check_owner(self) -> None:
        """A key without a fingerprint could match by chance in the weights of `model.webnn`."""
        owner = self._path.with_suffix(".webnn")
        if not self._weights and self._path.stem != self._model.stem and owner.exists():
            raise ModelError(
                f"{self._model.stem}{self._path.suffix} is not beside the model, and "
                f"{self._path.name} belongs to {owner.name}; to share it, link it under that name"
            )

    def _read(self, key: str, shape: tuple[int, ...], data_type: str) -> np.ndarray:
        matches = [key] if key in self._entries else self._spellings.get(_spelling(key), [])
        problem = f"{len(matches) or 'no'} weights match {key!r} in {self._path}"
        require(len(matches) == 1, f"{problem}; it may belong to another model")
        found_type, found_shape, raw = self._entries[matches[0]]
        if data_type in FOUR_BIT_RANGES:  # safetensors has no name for these
            return unpacked(raw, shape, data_type)
        widens = (found_type, data_type) == ("bfloat16", "float32")
        fits = (widens or found_type == data_type) and (
            [size for size in found_shape if size != 1] == [size for size in shape if size != 1]
        )
        require(fits, f"{key!r} is {found_type}{list(found_shape)} in {self._path}")
        return unpacked(raw, shape, found_type).astype(data_type, copy=False)

    def _beside(self, *names: str) -> Path:
        candidates = [self._model.with_name(name) for name in names]
        found = next(filter(Path.exists, candidates), None)
        if found is None:
            raise ModelError(f"none of {', '.join(dict.fromkeys(names))} is beside the model")
        return file_beside(self._model, found.name)

    @functools.cached_property
    def _path(self) -> Path:
        stems = self._model.stem, "model"
        names = (f"{stem}.{suffix}" for stem in stems for suffix in ("safetensors", "weights"))
        return self._weights or self._beside(*names)

    @functools.cached_property
    def _spellings(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for key in self._entries:
            found.setdefault(_spelling(key), []).append(key)
        return found

    @functools.cached_property
    def _entries(self) -> dict[str, tuple[str, list[int], Any]]:
        """For each key, the type, the shape and the bytes."""
        data = read_bytes(self._path)
        if self._path.suffix == ".safetensors":
            try:
                stored = safetensors.deserialize(data)
            except safetensors.SafetensorError as error:
                raise ModelError(f"{self._path} is damaged: {error}") from None
            types = LONG_TYPES | {"bf16": "bfloat16"}
            return {
                key: (types.get(x["dtype"].lower(), x["dtype"]), x["shape"], x["data"])
                for key, x in stored
            }
        path = self._manifest or self._beside(f"{self._model.stem}.manifest.json", "manifest.json")
        try:
            manifest, entries = json.loads(read_text(path)), {}
            require(manifest.get("endianness", "little") == "little", "it is not little-endian")
            for key, x in manifest["tensors"].items():
                require(min(x["byteOffset"], x["byteLength"]) >= 0, "an offset is negative")
                raw = memoryview(data)[x["byteOffset"] :][: x["byteLength"]]
                entries[key] = x["dataType"], list(x["shape"]), raw
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise ModelError(f"{path} is not a manifest of weights: {error}") from None
        return entries
