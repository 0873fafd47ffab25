"""Converters for constants, and for the arithmetic that decompresses them."""

import math

import numpy as np

from nncomp.frontend.openvino.layer import Layer, converts
from nncomp.ir import ops
from nncomp.ir.types import FLOATS, INT8S
from nncomp.ir.value import Value
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import ModelError

_FOUR_BITS = {"u4": "uint8", "i4": "int8"}


def has_four_bits(layer: Layer) -> bool:
    """Such a constant is widened to bytes, which only a Convert cannot tell."""
    return layer.type == "Const" and layer.word("element_type", "") in _FOUR_BITS


@converts("Const")
def constant(layer: Layer) -> Value:
    name, shape = layer.word("element_type"), layer.integers("shape")
    dtype = numpy_dtype(_FOUR_BITS.get(name) or layer.dtype("element_type"))
    offset, size, count = layer.integer("offset"), layer.integer("size"), math.prod(shape)
    stored = (count + 1) // 2 if has_four_bits(layer) else count
    if min(offset, *shape, 0) < 0 or (count and size != stored * dtype.itemsize):
        raise ModelError(f"its offset and size do not fit {name}{shape}")
    if count and offset + size > len(layer.weights):
        raise ModelError("the weights are truncated, or belong to another model")
    data = np.frombuffer(layer.weights, dtype, stored, offset if count else 0)
    if has_four_bits(layer):  # the low half comes first
        data = np.stack([data << 4 >> 4, data >> 4], -1).ravel()[:count]
    data = data.reshape(shape)
    return ops.Constant(np.asarray(data.view(np.uint8) != 0) if dtype == np.bool_ else data)


@converts("Multiply")
def multiply(layer: Layer, a: Value, b: Value) -> Value:
    """Compressed weights are converted, perhaps less their zero points, and then scaled."""
    match a:
        case ops.Cast(ops.Constant() as x) if x.dtype in INT8S and a.dtype in FLOATS:
            return ops.Dequantize(x, b, x.like(0))
        case ops.Sub(ops.Cast(ops.Constant() as x), ops.Cast(ops.Constant() as zero)):
            if x.dtype == zero.dtype and x.dtype in INT8S and a.dtype in FLOATS:
                return ops.Dequantize(x, b, zero)
    return a * b
