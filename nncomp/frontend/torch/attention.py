"""Converters for attention: the op that an export keeps, and the kernels that it dispatches to."""

import math
from typing import Any

from nncomp.frontend.torch.call import Call, converts
from nncomp.ir import dims, ops
from nncomp.ir.ops.views import behind_views
from nncomp.ir.types import any_index
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


def _uniform(x: Value) -> Any:
    return ops.scalar(behind_views(x, any_index(x.shape))[0])


def _bias_and_flags(call: Call, mask: Value | None) -> tuple[Value, Value]:
    """PyTorch hands its kernels flags as 0 and -inf. As flags again, they let blocks be skipped."""
    if isinstance(mask, ops.Where):
        flags, kept, hidden = mask.operands
        if (_uniform(call.onnx.fold(kept)), _uniform(call.onnx.fold(hidden))) == (0, -math.inf):
            mask = flags
    if mask and mask.dtype != "bool":
        return call.value(mask), ops.constant(True)
    return call.value(0), mask or ops.constant(True)


@converts("scaled_dot_product_attention")
def attention(call: Call, queries: Value, keys: Value, values: Value, *options: Any) -> Value:
    mask, dropout, causal, scale, grouped = options
    if dropout:
        raise ModelError("it has dropout, as in training; call .eval() first")
    bias, flags = _bias_and_flags(call, mask)
    if causal:
        earlier = ops.Iota(keys.shape[-2]) <= ops.along(ops.Iota(queries.shape[-2]), 0, 2)
        flags = earlier if ops.scalar(flags) else flags & earlier
    if grouped:  # each head of keys broadcasts to a group of queries
        heads = keys.shape[-3]

        def in_groups(x: Value) -> Value:
            if x.rank < 3:
                return x
            outer = 1 if x.shape[-3] == 1 else heads
            return ops.Reshape(x, (*x.shape[:-3], outer, x.shape[-3] // outer, *x.shape[-2:]))

        queries, keys, values, bias, flags = map(in_groups, (queries, keys, values, bias, flags))
    scale = 1 / math.sqrt(*dims.static(queries.shape[-1:])) if scale is None else scale
    return ops.Attention(queries, keys, values, bias, flags, scale, zero_hidden=True)


def _kernel(call: Call, queries: Value, keys: Value, values: Value, *options: Any) -> Value:
    return attention(call, queries, keys, values, *options, queries.shape[-3] != keys.shape[-3])


@converts("_scaled_dot_product_flash_attention_for_cpu")
def cpu_kernel(call: Call, queries: Value, keys: Value, values: Value, *rest: Any) -> list[Value]:
    """With the logarithm of each row's sum, which only a backward pass reads."""
    dropout, causal, mask, scale = rest
    y = _kernel(call, queries, keys, values, mask, dropout, causal, scale)
    assert isinstance(y, ops.Attention)
    queries, keys, _, bias, flags = y.operands
    scores = queries @ ops.swap_last_axes(keys) * y.scale + bias
    scores = ops.Where(flags, scores, scores.like(-math.inf))
    top = ops.reduce(scores, "max", last := [scores.rank - 1])
    total = top + ops.Log(ops.reduce(ops.Exp(scores - top), "sum", last))
    return [y, ops.Where(ops.Equal(top, top.like(-math.inf)), top.like(0), total)]


@converts("_scaled_dot_product_flash_attention.default")
def flash_kernel(call: Call, queries: Value, keys: Value, values: Value, *rest: Any) -> list[Value]:
    dropout, causal, _, scale = rest
    if causal:  # this kernel aligns the last query with the last key
        queries.require_equal(queries.shape[-2], keys.shape[-2], "the lengths differ")
    return [_kernel(call, queries, keys, values, None, dropout, causal, scale)]


@converts("_scaled_dot_product_efficient_attention", "_scaled_dot_product_cudnn_attention")
def biased_kernel(
    call: Call, queries: Value, keys: Value, values: Value, *rest: Any
) -> list[Value]:
    mask, _, dropout, causal, *_, scale = rest
    return [_kernel(call, queries, keys, values, mask, dropout, causal, scale)]
