"""Converters for products, windows, normalisations and attention."""

import math
from typing import Any

from nncomp.frontend.openvino.layer import Layer, converts
from nncomp.ir import dims, ops
from nncomp.ir.ops.stretching import all_stretchable, stretchable
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_AUTO_PADS = {"explicit": "", "notset": "", "valid": "VALID"} | {
    name.lower(): name for name in ("SAME_UPPER", "SAME_LOWER")
}


@converts("MatMul")
def matmul(layer: Layer, *operands: Value) -> Value:
    left, right = (
        ops.swap_last_axes(x) if layer.flag(f"transpose_{side}") and x.rank > 1 else x
        for x, side in zip(operands, "ab", strict=True)
    )
    return ops.cast(layer.onnx("MatMul", left, right), left.dtype)


@converts("Einsum-7")
def einsum(layer: Layer, *operands: Value) -> Value:
    return ops.einsum(layer.attributes["equation"], operands)


def _window(layer: Layer, x: Value) -> dict[str, Any]:
    ones, zeros = (",".join(digit * (x.rank - 2)) for digit in "10")
    auto_pad = layer.choose("auto_pad", _AUTO_PADS, "explicit")
    pads = layer.integers("pads_begin", zeros) + layer.integers("pads_end", zeros)
    steps = {name: layer.integers(name, ones) for name in ("strides", "dilations")}
    return steps | ({"auto_pad": auto_pad} if auto_pad else {"pads": pads})


def _ungrouped(layer: Layer, weights: Value) -> tuple[Value, Any]:
    if not layer.type.startswith("Group"):
        return weights, 1
    groups, each, *rest = weights.shape
    return ops.Reshape(weights, (groups * each, *rest)), groups


@converts("Convolution GroupConvolution")
def convolution(layer: Layer, x: Value, weights: Value) -> Value:
    weights, groups = _ungrouped(layer, weights)
    return ops.cast(layer.onnx("Conv", x, weights, group=groups, **_window(layer, x)), x.dtype)


@converts("ConvolutionBackpropData GroupConvolutionBackpropData")
def transposed_convolution(
    layer: Layer, x: Value, weights: Value, sizes: Value | None = None
) -> Value:
    (weights, groups), window = _ungrouped(layer, weights), _window(layer, x)
    wanted, rank = layer.onnx.known(sizes, "output_shape") if sizes else [], x.rank - 2
    opposites = {"SAME_UPPER": "SAME_LOWER", "SAME_LOWER": "SAME_UPPER"}
    if wanted and window.get("auto_pad") in opposites:  # ONNX crops an odd element at the other end
        window |= {"output_shape": wanted, "auto_pad": opposites[window["auto_pad"]]}
    else:  # no padding is then worked out, and the shape decides only where the result ends
        pads = window.pop("pads", [0] * 2 * rank)
        window |= {"auto_pad": "", "pads": pads[:rank] + [0] * rank if wanted else pads}
    extra = layer.integers("output_padding", "") or [0] * rank
    y = layer.onnx("ConvTranspose", x, weights, group=groups, output_padding=extra, **window)
    for axis, size in enumerate(wanted, 2):
        y = ops.crop_or_pad(y, axis, 0, size)
    return y


@converts("MaxPool-1-8-14 AvgPool-1-14-16")
def pool(layer: Layer, x: Value) -> Value:
    window, taps = _window(layer, x), layer.integers("kernel")
    rounding = layer.one_of("rounding_type", "floor", "ceil", "ceil_torch")
    rounds_up = rounding != "floor" and not window.get("auto_pad", "").startswith("SAME")
    counts_padding = not layer.flag("exclude-pad", True)
    op_type = "MaxPool" if layer.type == "MaxPool" else "AveragePool"
    options = window | {"kernel_shape": taps, "count_include_pad": counts_padding}
    y = layer.onnx(op_type, x, ceil_mode=rounds_up, **options)
    pads, rank = window.get("pads", [0] * 2 * len(taps)), len(taps)
    overhanging = list(pads)
    for axis, (size, stride) in enumerate(zip(x.shape[2:] if rounds_up else (), window["strides"])):
        room = size + sum(pads[axis::rank]) - (taps[axis] - 1) * window["dilations"][axis] - 1
        overhanging[rank + axis] += dims.maximum((y.shape[2 + axis] - 1) * stride - room, 0)
        if rounding == "ceil":
            wanted = dims.ceildiv(room, stride) + 1
            y.require_equal(y.shape[2 + axis], wanted, "a window lies wholly past the input")
    if counts_padding and any(pads) and overhanging != pads:  # OpenVINO then counts that too
        whole = layer.onnx(op_type, x, **options | {"pads": overhanging})
        whole.guards.extend(y.guards)
        return ops.reshape(whole, y.shape)
    return y


@converts("AdaptiveAvgPool-8 AdaptiveMaxPool-8")
def adaptive_pool(layer: Layer, x: Value, sizes: Value) -> Value:
    kind = "max" if "Max" in layer.type else "mean"
    return ops.adaptive_pool(x, layer.onnx.known(sizes, "sizes"), kind)


@converts("LRN")
def local_response_norm(layer: Layer, x: Value, axes: Value) -> Value:
    if layer.static(axes, "axes") != (1,) or (size := layer.integer("size")) % 2 == 0:
        raise ModelError("only a window of an odd number of channels is supported")
    numbers = {name: layer.number(name) for name in ("alpha", "beta", "bias")}
    return layer.onnx("LRN", x, size=size, **numbers)


@converts("SoftMax-1-8 Softmax-1-8 LogSoftmax-5")
def softmax(layer: Layer, x: Value) -> Value:
    return layer.onnx(layer.type.replace("Max", "max"), x, axis=layer.integer("axis", 1))


@converts("MVN-6")
def normalize(layer: Layer, x: Value, axes: Value) -> Value:
    chosen, epsilon = layer.onnx.axes(axes, x.rank), layer.number("eps")
    centered = (wide := ops.widened(x)) - ops.reduce(wide, "mean", chosen)
    variance = ops.reduce(centered * centered, "mean", chosen)
    divisors = {
        "inside_sqrt": ops.Sqrt(variance + epsilon),
        "outside_sqrt": ops.Sqrt(variance) + epsilon,
    }
    scaled = centered / layer.choose("eps_mode", divisors)
    return ops.cast(scaled if layer.flag("normalize_variance") else centered, x.dtype)


@converts("NormalizeL2")
def normalize_length(layer: Layer, x: Value, axes: Value) -> Value:
    chosen, wide = layer.onnx.axes(axes, x.rank), ops.widened(x)
    if not chosen:
        raise ModelError("it has no axes")
    guarded = layer.choose("eps_mode", {"add": ops.Add, "max": ops.Maximum})
    total = guarded(ops.reduce(wide * wide, "sum", chosen), wide.like(layer.number("eps")))
    return ops.cast(wide / ops.Sqrt(total), x.dtype)


@converts("BatchNormInference-5")
def batch_norm(layer: Layer, x: Value, *parameters: Value) -> Value:
    return layer.onnx("BatchNormalization", x, *parameters, epsilon=layer.number("epsilon"))


@converts("GroupNormalization-12")
def group_norm(layer: Layer, x: Value, scale: Value, bias: Value) -> Value:
    options = {"num_groups": layer.integer("num_groups"), "epsilon": layer.number("epsilon")}
    return layer.onnx("GroupNormalization", x, scale, bias, **options)


@converts("ScaledDotProductAttention-13")
def attention(
    layer: Layer,
    queries: Value,
    keys: Value,
    values: Value,
    mask: Value | None = None,
    scale: Value | None = None,
) -> Value:
    queries, keys, values = all_stretchable([queries, keys, values], kept=2)
    mask = mask and stretchable(mask, (*queries.shape[:-1], keys.shape[-2]))
    if layer.flag("causal"):
        mask = ops.Iota(keys.shape[-2]) <= ops.along(ops.Iota(queries.shape[-2]), 0, 2)
    known = layer.onnx.fold(scale) if scale else None
    factor = ops.scalar(known) if known else 1 / math.sqrt(*dims.static(queries.shape[-1:]))
    if scale and factor is None:
        queries, factor = queries * ops.reshape(scale, ()), 1.0
    if mask and mask.dtype == "bool":
        return ops.Attention(queries, keys, values, queries.like(0), mask, factor, zero_nan=True)
    return ops.Attention(queries, keys, values, mask or queries.like(0), ops.constant(True), factor)
