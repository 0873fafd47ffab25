"""Converters for the fused ops that nn.MultiheadAttention and nn.TransformerEncoderLayer call."""

import math
from typing import Any

from nncomp.frontend.torch.call import Call, converts
from nncomp.frontend.torch.layers import linear
from nncomp.ir import dims, ops
from nncomp.ir.value import Value

_PADDING_MASK = 1  # of [batch, keys]. The other kinds broadcast to the scores as they are.


@converts("_native_multi_head_attention")
def multi_head_attention(call: Call, *arguments: Any) -> list[Value]:
    """A mask hides the keys where it is not zero, even if it is of floats."""
    *inputs, width, heads, weights, bias, last_weights, last_bias = arguments[:9]
    mask, _, averages, kind = arguments[9:]
    (depth,) = dims.static([width // heads])

    def projected(number: int, x: Value) -> Value:
        x = linear(call, x, *(ops.Slice(y, 0, number * width, width) for y in (weights, bias)))
        return ops.move_axis(ops.Reshape(x, (*x.shape[:2], heads, depth)), 2, 1)

    queries, keys, values = (projected(*each) for each in enumerate(inputs))
    visible: Value = ops.Not(ops.cast(mask, "bool")) if mask else ops.constant(True)
    if mask and mask.rank == 2 and kind == _PADDING_MASK:
        visible = ops.Reshape(visible, (mask.shape[0], 1, 1, mask.shape[1]))
    y = ops.Attention(queries, keys, values, call.value(0), visible, scale := depth**-0.5)
    scores = ops.Where(visible, queries @ ops.swap_last_axes(keys) * scale, call.value(-math.inf))
    shares = ops.Softmax(scores, 3)
    return [
        linear(call, ops.Reshape(ops.move_axis(y, 1, 2), call.shape), last_weights, last_bias),
        ops.reduce(shares, "mean", [1]) if averages else shares,
    ]


@converts("_transformer_encoder_layer_fwd")
def encoder_layer(call: Call, x: Value, *arguments: Any) -> Value:
    attention, (gelu, norm_first, epsilon) = arguments[:6], arguments[6:9]
    norms, dense, (mask, kind) = arguments[9:13], arguments[13:17], arguments[17:]

    def attend(x: Value) -> Value:
        return multi_head_attention(call, x, x, x, *attention, mask, False, False, kind)[0]

    def feed_forward(x: Value) -> Value:
        y = linear(call, x, *dense[:2])
        return linear(call, ops.Gelu(y) if gelu else ops.Maximum(y, y.like(0)), *dense[2:])

    for block, scale, bias in (attend, *norms[:2]), (feed_forward, *norms[2:]):
        if norm_first:
            x = x + block(ops.Normalize(x, 2, epsilon) * scale + bias)
        else:
            x = ops.Normalize(x + block(x), 2, epsilon) * scale + bias
    return x
