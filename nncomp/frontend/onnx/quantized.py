"""Converters for quantised models, with the ops that ONNX Runtime's quantiser adds."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from nncomp.frontend.onnx import contrib, narrow, recurrent, reductions, windows
from nncomp.frontend.onnx.files import NARROW_TYPES, any_dtype_name, dtype_name
from nncomp.frontend.onnx.node import Node, convert, converts
from nncomp.ir import dims, ops
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


def _spread(parameter: Value, x: Value, axis: int, block: int = 0) -> Value:
    """A scale or zero point for the tensor, for each position of an axis, or for each block."""
    if parameter.type.size == 1:
        return ops.reshape(parameter, ())
    if block:
        return ops.Gather(parameter, ops.Iota(x.shape[axis]) / block, axis % x.rank)
    return ops.along(parameter, axis % x.rank, x.rank) if parameter.rank == 1 else parameter


def _parameters(node: Node, x: Value, *parameters: Value) -> list[Value]:
    axis = node.axis(x.rank, 1) if parameters[0].type.size != 1 else 0
    return [_spread(parameter, x, axis, node.get("block_size", 0)) for parameter in parameters]


@converts("QuantizeLinear", "com.microsoft.QuantizeLinear")
def quantize(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    name = any_dtype_name(node.get("output_dtype") or 2)
    name = narrow.type_of(node.translation, zero) or zero.dtype if zero else name
    dtype = dtype_name(node.get("precision")) if node.get("precision") else scale.dtype
    dtype = dtype if "float" in dtype else "float64"
    zero = zero or ops.constant(0, "int8" if name in NARROW_TYPES else name)
    x, (scale, zero) = ops.cast(x, dtype), _parameters(node, x, ops.cast(scale, dtype), zero)
    if "float" in name and name in NARROW_TYPES:
        return narrow.cast(node, x / scale + ops.cast(zero, dtype), name)
    y = ops.Quantize(x, scale, zero)
    return narrow.saturated(node, y, name) if name in NARROW_TYPES else y


@converts("DequantizeLinear", "com.microsoft.DequantizeLinear")
def dequantize(node: Node, x: Value, scale: Value, zero: Value | None = None) -> Value:
    dtype = dtype_name(node.get("output_dtype")) if node.get("output_dtype") else scale.dtype
    scale, zero = _parameters(node, x, ops.cast(scale, dtype), zero or x.like(0))
    if "float" in x.dtype:
        return ops.cast((x - zero) * ops.cast(scale, x.dtype), dtype)
    return ops.Dequantize(x, scale, zero)


@converts("DynamicQuantizeLinear")
def quantize_dynamically(node: Node, x: Value) -> list[Value]:
    low, high = (ops.reshape(ops.reduce(x, kind, range(x.rank)), ()) for kind in ("min", "max"))
    low, high = ops.Minimum(low, x.like(0)), ops.Maximum(high, x.like(0))
    scale = ops.Where(ops.Equal(low, high), x.like(1), (high - low) / 255)
    zero = ops.cast(ops.Round(-low / scale), "uint8")
    return [ops.Quantize(x, scale, zero), scale, zero]


@converts("MatMulInteger")
def integer_matmul(
    node: Node, a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None
) -> Value:
    zeros = _spread(a_zero or a.like(0), a, -2), _spread(b_zero or b.like(0), b, -1)
    return reductions.any_rank(node, a, b, lambda *xs: ops.integer_product(ops.MatMul(*xs), *zeros))


@converts("com.microsoft.MatMulIntegerToFloat")
def scaled_matmul(
    node: Node, a: Value, b: Value, a_scale: Value, b_scale: Value, *rest: Value | None
) -> Value:
    a_zero, b_zero, bias = (*rest, None, None, None)[:3]
    y = ops.cast(integer_matmul(node, a, b, a_zero, b_zero), "float32")
    y *= ops.widened(a_scale) * ops.widened(b_scale)  # either may be the one for each column
    return ops.cast(y + ops.widened(bias) if bias else y, a_scale.dtype)


@converts("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(node: Node, x: Value, b: Value, b_scale: Value, *rest: Value) -> Value:
    a, a_scale, a_zero = quantize_dynamically(node, x)
    return scaled_matmul(node, a, b, a_scale, b_scale, a_zero, *rest)


@converts("ConvInteger")
def integer_conv(
    node: Node, x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None
) -> Value:
    product = windows.conv(node, x, ops.reshape(w, dims.static(w.shape)))
    assert isinstance(product, ops.Conv)
    return ops.integer_product(product, x_zero or x.like(0), _spread(w_zero or w.like(0), w, 0))


# A QLinear op is its float op between Dequantize and Quantize. A pass finds the integer products.


def _real(inputs: Sequence[Value], axis: int) -> Value:
    x, scale, zero = inputs
    return ops.Dequantize(x, _spread(scale, x, axis), _spread(zero or x.like(0), x, axis))


def _quantized(y: Value, scale: Value, zero: Value | None, like: Value, axis: int = 1) -> Value:
    return ops.Quantize(y, _spread(scale, y, axis), _spread(zero or like.like(0), y, axis))


def _real_bias(bias: Value, *scales: Value) -> Value:
    first, second = (ops.flat(scale) for scale in scales)
    return ops.cast(bias, first.dtype) * (first * second)


@converts("QLinearMatMul")
def quantized_matmul(node: Node, *inputs: Value) -> Value:
    y = reductions.matmul(node, _real(inputs[:3], -2), _real(inputs[3:6], -1))
    return _quantized(y, inputs[6], inputs[7], inputs[0], -2)


@converts("QLinearConv")
def quantized_conv(node: Node, *inputs: Value) -> Value:
    bias = _real_bias(inputs[8], inputs[1], inputs[4]) if any(inputs[8:]) else None
    y = windows.conv(node, _real(inputs[:3], 1), _real(inputs[3:6], 0), bias)
    return _quantized(y, inputs[6], inputs[7], inputs[0])


@converts("com.microsoft.QGemm")
def quantized_gemm(node: Node, *inputs: Value) -> Value:
    bias, scale, zero = (*inputs[6:], None, None, None)[:3]
    left, right = _real(inputs[:3], 0), _real(inputs[3:6], 1 - node.get("transB", 0))
    node = replace(node, attributes=node.attributes | {"beta": node.get("alpha", 1)})
    y = reductions.gemm(node, left, right, bias and _real_bias(bias, inputs[1], inputs[4]))
    return _quantized(y, scale, zero, inputs[0]) if scale else y


@converts("com.microsoft.QAttention")
def quantized_attention(node: Node, x: Value, weights: Value, *inputs: Value) -> list[Value]:
    bias, x_scale, scale, *optional = inputs
    mask, x_zero, zero, past = [*optional, *[None] * 4][:4]
    y = scaled_matmul(node, x, weights, x_scale, scale, x_zero, zero, bias)
    project = functools.partial(ops.Slice, y, 2)
    return contrib.self_attention(node, project, y.shape[2], mask, past, None)


@converts("com.microsoft.QEmbedLayerNormalization")
def quantized_embedding(node: Node, ids: Value, segments: Value, *inputs: Value) -> list[Value]:
    """Five tables and a mask, and then the tables' scales and their zero points."""
    tables = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    real = (table[0] and _real(table, 0) for table in tables)
    return contrib.embed_layer_norm(node, ids, segments, *real, inputs[5])


@converts("com.microsoft.DynamicQuantizeLSTM")
def quantized_lstm(node: Node, x: Value, *inputs: Value) -> list[Value]:
    """It runs in floats. Weights are [directions, depth, gates], and scales lack the depth."""

    def real(weights: Value, *given: Value) -> Value:
        scale, zero = (ops.Reshape(p, (p.shape[0], 1, dims.product(p.shape[1:]))) for p in given)
        return ops.swap_last_axes(ops.Dequantize(weights, scale, zero))

    w, r = real(inputs[0], *inputs[7:9]), real(inputs[1], *inputs[9:11])
    return recurrent.recurrent(replace(node, op_type="LSTM"), x, w, r, *inputs[2:7])


def _in_floats(node: Node, *operands: Value) -> Value:
    if node.get("channels_last"):
        raise ModelError("channels_last is not supported; use the model before it was optimised")
    op_type = node.op_type.removeprefix("QLinear")
    if op_type == "AveragePool" and node.get("ceil_mode") and node.get("count_include_pad"):
        raise ModelError("engines disagree on count_include_pad with ceil_mode")
    opset, attributes = node.get("opset", node.opset), {"axis": -1} | node.attributes
    return convert(replace(node, op_type=op_type, opset=opset, attributes=attributes), *operands)


_UNARY = "AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"


@converts(*(f"com.microsoft.QLinear{name}" for name in (*_UNARY, "Add", "Mul")))
def quantized_op(node: Node, *inputs: Value) -> Value:
    end = 3 if node.op_type.removeprefix("QLinear") in _UNARY else 6
    y = _in_floats(node, *(_real(inputs[at : at + 3], 1) for at in range(0, end, 3)))
    return _quantized(y, inputs[end], (*inputs, None)[end + 1], inputs[0])


@converts("com.microsoft.QLinearConcat")
def quantized_concat(node: Node, scale: Value, zero: Value, *inputs: Value) -> Value:
    pieces = (_real(inputs[at : at + 3], 1) for at in range(0, len(inputs), 3))
    return _quantized(_in_floats(node, *pieces), scale, zero, zero)
