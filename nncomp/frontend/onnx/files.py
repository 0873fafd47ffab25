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
_LARGEST_SPARSE = 1 << 31  # elements, which are all stored
# Each has ml_dtypes' name, and its bits.
NARROW_TYPES = {
    **{f"float8_{name}": 8 for name in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")},
    **{f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4)},
    "float4_e2m1fn": 4,
}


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


def any_dtype_name(code: int) -> str:
    """This also names the narrow types."""
    is_known = code in onnx.helper.get_all_tensor_dtypes()
    name = onnx.helper.tensor_dtype_to_np_dtype(code).name if is_known else ""
    return name if name in NARROW_TYPES else dtype_name(code)


def read_tensor(
    tensor: onnx.TensorProto | onnx.SparseTensorProto, model_path: Path | None
) -> np.ndarray:
    name = tensor.name if isinstance(tensor, onnx.TensorProto) else tensor.values.name
    try:
        if any(size < 0 for size in tensor.dims):
            raise ModelError(f"the shape {list(tensor.dims)} is not valid")
        if isinstance(tensor, onnx.SparseTensorProto):
            return _read_sparse(tensor, model_path)
        count, dtype = math.prod(tensor.dims), any_dtype_name(tensor.data_type)
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            return onnx.numpy_helper.to_array(tensor)
        if bits := NARROW_TYPES.get(dtype):
            packed = _read_external(tensor, (count * bits + 7) // 8, model_path).tobytes()
            tensor = onnx.TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=packed)
            return onnx.numpy_helper.to_array(tensor)
        data = _read_external(tensor, count * numpy_dtype(dtype).itemsize, model_path)
        return data.view(numpy_dtype(dtype)).reshape(tuple(tensor.dims))
    except ValueError as error:  # ModelError is one too
        raise ModelError(f"tensor {name!r}: {error}") from None


def _read_sparse(tensor: onnx.SparseTensorProto, model_path: Path | None) -> np.ndarray:
    """Its indices are rows of coordinates, or count through the flattened tensor."""
    if (count := math.prod(tensor.dims)) > _LARGEST_SPARSE:
        raise ModelError(f"it has {count:,} elements; a sparse one may have {_LARGEST_SPARSE:,}")
    values, indices = (read_tensor(x, model_path) for x in (tensor.values, tensor.indices))
    if indices.dtype.kind != "i" or indices.shape[:1] != values.shape:
        raise ModelError("it needs an integer index for each value")
    dense = np.zeros(count, values.dtype)
    points, shape = (indices.T, tensor.dims) if indices.ndim > 1 else ([indices], [count])
    if values.size:
        dense[np.ravel_multi_index(tuple(points), tuple(shape))] = values
    return dense.reshape(tuple(tensor.dims))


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
