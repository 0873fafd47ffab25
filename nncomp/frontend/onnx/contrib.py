"""Converters for the ops that ONNX Runtime's optimisers leave in published files."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from nncomp.frontend.onnx import arithmetic, layers, reductions, windows
from nncomp.frontend.onnx.node import Node, convert, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_LOWEST = float(np.finfo(np.float32).min)
# Each activation that a product may have, with the names of its parameters.
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    **{"Clip": ("min", "max"), "HardSigmoid": ("alpha", "beta"), "Selu": ("alpha", "gamma")},
}


@converts("com.microsoft.Gelu", "com.microsoft.BiasGelu", "com.microsoft.FastGelu")
def gelu(node: Node, x: Value, bias: Value | None = None) -> Value:
    return (ops.GeluTanh if node.op_type == "FastGelu" else ops.Gelu)(x + bias if bias else x)


@converts("com.microsoft.QuickGelu")
@arithmetic.in_wide_floats
def quick_gelu(node: Node, x: Value) -> Value:
    return x * ops.Sigmoid(x * node.get("alpha", 1.702))


@converts("com.microsoft.FusedMatMul")
def fused_matmul(node: Node, *operands: Value) -> Value:
    def arranged(x: Value, side: str) -> Value:
        x = ops.move_axis(x, 0, -2) if node.get(f"transBatch{side}") else x
        return ops.swap_last_axes(x) if node.get(f"trans{side}") and x.rank > 1 else x

    y = reductions.matmul(node, *map(arranged, operands, "AB"))
    return ops.cast(ops.widened(y) * node.get("alpha", 1.0), y.dtype)


def _activated(node: Node, y: Value) -> Value:
    """A convolution lists the parameters, and a matrix product names each."""
    if not (name := node.get("activation")):
        return y
    if name not in _ACTIVATIONS:
        raise ModelError(f"the activation {name!r} is not supported")
    named = {key: node.get(f"activation_{key}") for key in _ACTIVATIONS[name]}
    named |= zip(_ACTIVATIONS[name], node.get("activation_params", []))
    attributes = {key: value for key, value in named.items() if value is not None}
    return convert(replace(node, op_type=name, attributes=attributes), y)


@converts("com.microsoft.FusedGemm")
def fused_gemm(node: Node, *inputs: Value) -> Value:
    return _activated(node, reductions.gemm(node, *inputs))


@converts("com.microsoft.FusedConv")
def fused_conv(node: Node, *inputs: Value) -> Value:
    y = windows.conv(node, *inputs[:3])
    return _activated(node, y + inputs[3] if any(inputs[3:]) else y)


converts("SimplifiedLayerNormalization")(layers.rms_norm)


def _normalized(node: Node, x: Value, scale: Value, bias: Value | None) -> Value:
    y = ops.Normalize(x, x.rank - 1, node.get("epsilon", 1e-12), "Simplified" not in node.op_type)
    return y * scale + bias if bias else y * scale


@converts("com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization")
def skip_layer_norm(
    node: Node, x: Value, skip: Value, scale: Value, *optional: Value | None
) -> list:
    given = (None, *optional) if "Simplified" in node.op_type else optional
    shift, bias = (*given, None, None)[:2]
    total = (x + bias if bias else x) + skip
    return [_normalized(node, total, scale, shift), None, None, total]


@converts("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(node: Node, ids: Value, *inputs: Value) -> list[Value]:
    segments, words, places, kinds, scale, bias, mask, positions = (*inputs, None, None)[:8]
    assert words and places and scale
    total = ops.Gather(words, ids, 0) + ops.Gather(places, positions or ops.Iota(ids.shape[1]), 0)
    total = total + ops.Gather(kinds, segments, 0) if segments and kinds else total
    ones = ops.Equal(mask or ops.broadcast(ids.like(0), ids.shape), ids.like(1))
    lengths = ops.reduce(ops.cast(ones, "int32"), "sum", [1])
    return [_normalized(node, total, scale, bias), ops.reshape(lengths, ids.shape[:1]), total]


def split_heads(x: Value, heads: Dim) -> Value:
    """As [batch, heads, length, depth], unless it is already."""
    if x.rank == 4:
        return x
    return ops.move_axis(ops.Reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 2, 1)


def joined_heads(x: Value) -> Value:
    batch, *heads, length, depth = x.shape
    return ops.Reshape(ops.move_axis(x, -2, 1), (batch, length, dims.product(heads) * depth))


def _visible(mask: Value, queries: Value, keys: Value) -> Value:
    batch, key = queries.shape[0], ops.Iota(keys.shape[2])
    if mask.rank in (2, 3):
        return ops.Reshape(mask, (mask.shape[0], 1, *[1] * (3 - mask.rank), *mask.shape[1:])) > 0
    if mask.rank != 1:
        raise ModelError("a mask of rank 4 is not supported")
    ends = ops.cast(mask, "int64")
    if isinstance(batch, int) and mask.shape[0] == 2 * batch:  # the ends, and then the starts
        end, start = (ops.along(ops.Slice(ends, 0, at, batch), 0, 4) for at in (0, batch))
        return (key < end) & (key >= start)
    ends.require_equal(mask.shape[0], batch, "the mask needs one length for each sequence")
    return key < ops.along(ends, 0, 4)


def _attend(
    node: Node, parts: list[Value], past: Dim, mask: Value | None, bias: Value | None
) -> Value:
    """The first query stands at the first key after the `past` ones."""
    node.refuse("do_rotary", "past_present_share_buffer")
    dtype, fill = parts[0].dtype, node.get("mask_filter_value", -10000.0)
    if mask and not math.isfinite(ops.scalar(parts[0].like(fill))):  # too large for float16
        parts, bias = list(map(ops.widened, parts)), bias and ops.widened(bias)
    queries, keys, values = parts
    # ONNX Runtime's score for a later key counts only in a row that the mask or bias hides.
    later = _LOWEST if node.flag("unidirectional") and (mask or bias) else -math.inf
    bias = bias or queries.like(0)
    if mask:
        bias += ops.Where(_visible(mask, queries, keys), queries.like(0), queries.like(fill))
    visible: Value = ops.constant(True)
    if node.flag("unidirectional"):
        query = ops.along(ops.Iota(length := queries.shape[2]), 0, 2)
        visible = ops.Iota(keys.shape[2]) <= query + ops.sizes([past])
        if not dims.at_most(keys.shape[2], past + length):  # the last query sees all that follow
            visible |= ops.Equal(query, ops.sizes([length - 1]))
    scale = node.get("scale") or 1 / math.sqrt(*dims.static(queries.shape[-1:]))
    y = ops.Attention(queries, keys, values, bias, visible, scale, later)
    return ops.cast(joined_heads(y), dtype)


@converts("com.microsoft.Attention")
def attention(node: Node, x: Value, weights: Value, *optional: Value | None) -> list[Value]:
    """The last input, `past_sequence_length`, matters only to a shared cache."""
    bias, mask, past, score_bias = [*optional, *[None] * 4][:4]

    def project(start: Dim, size: Dim) -> Value:
        y = x @ ops.Slice(weights, 1, start, size)
        return y + ops.Slice(bias, 0, start, size) if bias else y

    return self_attention(node, project, weights.shape[1], mask, past, score_bias)


def self_attention(
    node: Node,
    project: Callable[[Dim, Dim], Value],
    width: Dim,
    mask: Value | None,
    past: Value | None,
    score_bias: Value | None,
) -> list[Value]:
    """`project` gives some of the `width` columns that hold the queries, keys and values."""
    sizes, parts = node.get("qkv_hidden_sizes") or [width // 3] * 3, []
    for number, size in enumerate(sizes):
        y = split_heads(project(sum(sizes[:number]), size), node.attributes["num_heads"])
        parts.append(ops.Concat((ops.pick(past, 0, number - 1), y), 2) if past and number else y)
    if mask and mask.shape[1:] == (1,):  # a placeholder, as ONNX Runtime has it
        mask = None
    results = [_attend(node, parts, past.shape[3] if past else 0, mask, score_bias)]
    if node.output_count > 1:
        results.append(ops.Concat(tuple(ops.Reshape(y, (1, *y.shape)) for y in parts[1:]), 0))
    return results


@converts("com.microsoft.MultiHeadAttention")
def multi_head_attention(node: Node, queries: Value, *optional: Value | None) -> list[Value]:
    given: list[Value | None] = [*optional, *[None] * 7]
    keys, values, bias, mask, score_bias, past_keys, past_values = given[:7]
    if not (keys and values) or any(given[7:]):
        raise ModelError("packed inputs and a shared cache are not supported")
    if bool(past_keys) != bool(past_values):
        raise ModelError("past keys and past values must come together")
    parts, start = [], 0
    for x, past in ((queries, None), (keys, past_keys), (values, past_values)):
        if bias and x.rank == 3:
            x += ops.Slice(bias, 0, start, x.shape[2])
        start += dims.static(queries.shape[2:])[0]
        x = split_heads(x, node.attributes["num_heads"])
        parts.append(ops.Concat((past, x), 2) if past else x)
    y = _attend(node, parts, past_keys.shape[2] if past_keys else 0, mask, score_bias)
    return [y, *parts[1:]]
