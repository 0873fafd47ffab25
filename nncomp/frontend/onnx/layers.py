"""Converters for softmax and the normalisations."""

from nncomp.frontend.common.norms import affine, statistics
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import dims, ops
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


@converts("Softmax", "LogSoftmax", "Hardmax")
def softmax(node: Node, x: Value) -> Value:
    axis, rows = node.axis(x.rank, -1 if node.opset >= 13 else 1), x
    if node.opset < 13:  # these treat every axis from `axis` on as one
        rows = ops.reshape(x, (*x.shape[:axis], dims.product(x.shape[axis:])))
    if node.op_type == "Softmax":
        result: Value = ops.Softmax(rows, axis)
    elif node.op_type == "LogSoftmax":
        result = ops.LogSoftmax(rows, axis)
    else:
        positions = ops.along(ops.Iota(rows.shape[axis]), axis, rows.rank)
        result = ops.Equal(positions, ops.position_of_extreme(rows, "max", axis))
    return ops.reshape(ops.cast(result, x.dtype), x.shape)


def _epsilon(node: Node) -> float:
    return node.get("epsilon", 1e-5)


@converts("LayerNormalization")
def layer_norm(node: Node, x: Value, scale: Value, bias: Value | None = None) -> list[Value]:
    axis = node.axis(x.rank, -1)
    y = ops.Normalize(x, axis, _epsilon(node)) * scale
    return [y + bias if bias else y, *statistics(ops.cast(x, "float32"), axis, _epsilon(node))]


@converts("RMSNormalization")
def rms_norm(node: Node, x: Value, scale: Value) -> Value:
    y = ops.Normalize(x, node.axis(x.rank, -1), _epsilon(node), centered=False)
    return ops.cast(y, scale.dtype) * scale


def _per_channel(x: Value, parameter: Value) -> Value:
    if parameter.rank > 1:  # one for each channel and position, as opset 7 allows
        return ops.cast(parameter, x.dtype)
    return ops.along(ops.cast(parameter, x.dtype), min(1, x.rank - 1), x.rank)


@converts("InstanceNormalization")
def instance_norm(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    return ops.Normalize(x, 2, _epsilon(node)) * _per_channel(x, scale) + _per_channel(x, bias)


@converts("GroupNormalization")
def group_norm(node: Node, x: Value, scale: Value, bias: Value) -> Value:
    (batch, channels, *sizes), groups = x.shape, node.attributes["num_groups"]
    grouped = ops.Reshape(x, (batch, groups, channels // groups, *sizes))
    y = ops.Normalize(grouped, 2, _epsilon(node))
    if node.opset < 21 and scale.shape == (groups,):  # the standard then had one for each group
        return ops.Reshape(affine(y, scale, bias, 1), x.shape)
    return affine(ops.Reshape(y, x.shape), scale, bias, 1)


@converts("BatchNormalization")
def batch_norm(node: Node, x: Value, *parameters: Value) -> Value:
    wide = ops.widened(x)
    scale, bias, mean, variance = (_per_channel(wide, parameter) for parameter in parameters)
    if node.get("training_mode") or (node.opset < 14 and node.output_count > 1):
        if not isinstance(node.fold(x), ops.Constant):  # as BiT and NFNet standardise their weights
            raise ModelError("it is in training mode; export the model for inference")
        by_channel = ops.Normalize(ops.move_axis(wide, 1, 0), 1, _epsilon(node))
        return ops.cast(ops.move_axis(by_channel, 0, 1) * scale + bias, x.dtype)
    factor = scale / ops.Sqrt(variance + _epsilon(node))
    return ops.cast(wide * factor + (bias - mean * factor), x.dtype)


@converts("LpNormalization")
def lp_norm(node: Node, x: Value) -> Value:
    axes, wide = [node.axis(x.rank, -1)], ops.widened(x)
    norm = {
        1: ops.reduce(ops.Abs(wide), "sum", axes),
        2: ops.Sqrt(ops.reduce(wide * wide, "sum", axes)),
    }[node.get("p", 2)]
    return ops.cast(ops.Where(ops.Equal(norm, norm.like(0)), norm, wide / norm), x.dtype)


@converts("LRN")
def local_response_norm(node: Node, x: Value) -> Value:
    size, ones, zeros = node.attributes["size"], (1,) * (x.rank - 2), (0,) * (x.rank - 2)
    wide = ops.widened(x)
    squares = ops.Reshape(wide * wide, (x.shape[0], 1, *x.shape[1:]))  # the channels become spatial
    before, after, unit = ((size - 1) // 2, *zeros), (size // 2, *zeros), (1, *ones)
    sums = ops.Reshape(ops.Pool(squares, "sum", (size, *ones), unit, unit, before, after), x.shape)
    base = sums * (node.get("alpha", 1e-4) / size) + node.get("bias", 1.0)
    return ops.cast(wide * ops.Exp(ops.Log(base) * -node.get("beta", 0.75)), x.dtype)
