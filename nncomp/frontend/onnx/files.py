"""Reads a model file and the tensors stored in it or beside it."""

import math
import os
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from nncomp.frontend.common.files import LFS_ADVICE, LFS_POINTER, file_beside, read_bytes
from nncomp.runtime.dtypes import DTYPE_NAMES, numpy_dtype
from nncomp.runtime.errors import ModelError

_LARGEST_PROTOBUF = 1 << 31
_FEW_BITS = {"INT4": 4, "UINT4": 4, "INT2": 2, "UINT2": 2}


def read_model(source: Path | bytes) -> onnx.ModelProto:
    path = source if isinstance(source, Path) else "the model"
    data = read_bytes(source, _LARGEST_PROTOBUF) if isinstance(source, Path) else source
    if not data:
        raise ModelError(f"{path} is empty")
    try:
        model = onnx.load_model_from_string(data)
    except DecodeError:
        model = onnx.ModelProto()
    if not model.HasField("graph") or not (model.opset_import or model.ir_version < 3):
        raise ModelError(f"{path} is truncated, is nested too deeply, or is not an ONNX model")
    return model


def dtype_name(code: int) -> str:
    if code not in onnx.TensorProto.DataType.values():
        raise ModelError(f"{code} is not an ONNX element type")
    name = onnx.TensorProto.DataType.Name(code).lower()
    name = {"float": "float32", "double": "float64"}.get(name, name)
    if name not in DTYPE_NAMES:
        raise ModelError(f"the type {name} is not supported")
    return name


def read_tensor(
    tensor: onnx.TensorProto, model_path: Path | None, may_widen: bool = False
) -> np.ndarray:
    """With `may_widen`, integers of 2 or 4 bits become int8. Otherwise they are refused."""
    try:
        if any(size < 0 for size in tensor.dims):
            raise ModelError(f"the shape {list(tensor.dims)} is not valid")
        count, external = math.prod(tensor.dims), tensor.data_location == onnx.TensorProto.EXTERNAL
        if may_widen and (bits := _FEW_BITS.get(onnx.TensorProto.DataType.Name(tensor.data_type))):
            if external:
                packed = _read_external(tensor, (count * bits + 7) // 8, model_path).tobytes()
                tensor = onnx.TensorProto(
                    dims=tensor.dims, data_type=tensor.data_type, raw_data=packed
                )
            return onnx.numpy_helper.to_array(tensor).astype(np.int8)
        dtype = numpy_dtype(dtype_name(tensor.data_type))
        if not external:
            return onnx.numpy_helper.to_array(tensor)
        data = _read_external(tensor, count * dtype.itemsize, model_path)
        return data.view(dtype).reshape(tuple(tensor.dims))
    except ValueError as error:  # ModelError is one too
        raise ModelError(f"tensor {tensor.name!r}: {error}") from None


def _read_external(tensor: onnx.TensorProto, length: int, model_path: Path | None) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    if model_path is None:
        raise ModelError(f"its data is in the file {location!r}; pass the model's path instead")
    if not os.path.isfile(path := file_beside(model_path, location)):
        raise ModelError(f"its weight file {path} is missing; keep it beside the model")
    if offset < 0 or int(entries.get("length", length)) != length:
        raise ModelError(f"its place in {path} does not fit its shape {list(tensor.dims)}")
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ModelError(f"its weight file {path} {LFS_ADVICE}")
            if offset + length > path.stat().st_size:
                raise ModelError(f"its weight file {path} is truncated")
            file.seek(offset)
            return np.fromfile(file, np.uint8, length)
    except OSError as error:
        raise ModelError(f"cannot read its weight file {path}: {error.strerror}") from None
