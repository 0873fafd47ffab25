"""Reads a model file and the tensors stored in it or beside it."""

import math
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from nncomp.frontend.files import LFS_ADVICE, LFS_POINTER, read_bytes
from nncomp.runtime.dtypes import DTYPE_NAMES, numpy_dtype
from nncomp.runtime.errors import ModelError

_LARGEST_PROTOBUF = 1 << 31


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


def read_tensor(tensor: onnx.TensorProto, model_path: Path | None) -> np.ndarray:
    try:
        dtype = numpy_dtype(dtype_name(tensor.data_type))
        if any(size < 0 for size in tensor.dims):
            raise ModelError(f"the shape {list(tensor.dims)} is not valid")
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return onnx.numpy_helper.to_array(tensor)
        return _read_external(tensor, dtype, model_path)
    except ValueError as error:  # ModelError is one too
        raise ModelError(f"tensor {tensor.name!r}: {error}") from None


def _read_external(
    tensor: onnx.TensorProto, dtype: np.dtype, model_path: Path | None
) -> np.ndarray:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    if model_path is None:
        raise ModelError(f"its data is in the file {location!r}; pass the model's path instead")
    path = model_path.parent / location
    # In a download cache, the model and its weights are both links into another folder.
    folders = model_path.parent.resolve(), model_path.resolve().parent
    if Path(location).is_absolute() or not any(map(path.resolve().is_relative_to, folders)):
        raise ModelError(f"its weight file {location!r} is outside the model's folder")
    if not path.is_file():
        raise ModelError(f"its weight file {path} is missing; keep it beside the model")
    count = math.prod(tensor.dims)
    if offset < 0 or int(entries.get("length", count * dtype.itemsize)) != count * dtype.itemsize:
        raise ModelError(f"its place in {path} does not fit its shape {list(tensor.dims)}")
    try:
        with path.open("rb") as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ModelError(f"its weight file {path} {LFS_ADVICE}")
            if offset + count * dtype.itemsize > path.stat().st_size:
                raise ModelError(f"its weight file {path} is truncated")
            file.seek(offset)
            return np.fromfile(file, dtype, count).reshape(tuple(tensor.dims))
    except OSError as error:
        raise ModelError(f"cannot read its weight file {path}: {error.strerror}") from None
