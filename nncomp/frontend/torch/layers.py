"""Converters for products, windows and norms."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nncomp.frontend.common.norms import affine, statistics
from nncomp.frontend.torch.call import CONVERTERS, Call, converts
from nncomp.ir import dims, ops
from nncomp.ir.ops.compositions import positions_of_maxima
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


@converts("mm", "bmm", "matmul")
def matmul(call: Call, left: Value, right: Value) -> Value:
    left = ops.reshape(left, (1, *left.shape)) if left.rank == 1 else left
    return left @ (ops.reshape(right, (*right.shape, 1)) if right.rank == 1 else right)


@converts("_int_mm")
def multiply_bytes(call: Call, left: Value, right: Value) -> Value:
    return ops.integer_product(ops.MatMul(left, right), left.like(0), right.like(0))


@converts("linear")
def linear(call: Call, x: Value, weights: Value, bias: Value | None) -> Value:
    y = matmul(call, x, ops.swap_last_axes(weights) if weights.rank > 1 else weights)
    return y + bias if bias else y


@converts("bilinear")
def bilinear(call: Call, a: Value, b: Value, weights: Value, bias: Value | None) -> Value:
    return affine(ops.einsum("...i,oij,...j->...o", [a, weights, b]), None, bias)


@converts("addmm")
def add_product(
    call: Call, bias: Value, left: Value, right: Value, beta: float, alpha: float
) -> Value:
    return left @ right * alpha + bias * beta if beta else left @ right * alpha


@converts("addbmm")
def add_products(call: Call, bias: Value, left: Value, right: Value, *factors: float) -> Value:
    depth = left.shape[0] * left.shape[2]
    left = ops.Reshape(ops.move_axis(left, 0, 1), (left.shape[1], depth))
    return add_product(call, bias, left, ops.Reshape(right, (depth, right.shape[2])), *factors)


def _window(
    x: Value, taps: Sequence[Any], strides: Any, padding: Any, dilations: Any = 1
) -> ops.Window:
    def each_axis(given: Any) -> tuple[int, ...]:
        return tuple(np.broadcast_to(given, x.rank - 2).tolist())

    return ops.Window(*map(each_axis, (taps, strides or taps, dilations, padding, padding)))


@converts("convolution")
def convolution(call: Call, x: Value, weights: Value, bias: Value | None, *options: Any) -> Value:
    strides, padding, dilations, transposed, extra, groups = options
    w = _window(x, weights.shape[2:], strides, padding, dilations)
    if transposed:
        after = tuple(np.subtract(dims.static(w.after), extra).tolist())
        y = ops.conv_transpose(x, weights, replace(w, after=after), groups)
    else:
        y = ops.Conv(x, weights, w.strides, w.dilations, w.before, w.after, groups)
    return affine(y, None, bias, 1)


def _pool(call: Call, x: Value, kind: str, window: ops.Window) -> ops.Pool:
    """The padding after each axis is whatever gives PyTorch's size, which covers ceil_mode."""
    parts = zip(call.shape[2 - x.rank :], window.strides, window.spans, x.shape[2:], window.before)
    after = (dims.maximum((n - 1) * step + span - size - b, b) for n, step, span, size, b in parts)
    return ops.Pool(
        x, kind, window.taps, window.strides, window.dilations, window.before, tuple(after)
    )


def _batched(x: Value, axes: int) -> Value:
    return ops.reshape(x, (1,) * (2 + axes - x.rank) + x.shape)


def _max_pool(axes: int, call: Call, x: Value, *options: Any) -> list[Value]:
    y = _pool(call, x := _batched(x, axes), "max", _window(x, *options[:4]))
    return [y, positions_of_maxima(y)]


def _average_pool(axes: int, call: Call, x: Value, *options: Any) -> Value:
    window, (count_padding, divisor) = _window(x := _batched(x, axes), *options[:3]), options[4:]
    sums = _pool(call, x, "sum", window)
    ones: Value = ops.broadcast(x.like(1), (1, 1, *x.shape[2:]))
    ones = ops.Pad(ones, x.like(count_padding), (0, 0, *window.before), (0, 0, *window.after))
    overhang = tuple(total - own for total, own in zip(sums.after, window.after))
    return sums / (divisor or replace(sums, x=ones, before=(0,) * axes, after=overhang))


for _axes in (2, 3):
    CONVERTERS[f"max_pool{_axes}d_with_indices"] = functools.partial(_max_pool, _axes)
    CONVERTERS[f"avg_pool{_axes}d"] = functools.partial(_average_pool, _axes)


@converts("adaptive_avg_pool1d", *(f"{x}adaptive_avg_pool{n}d" for x in ("", "_") for n in (2, 3)))
def adaptive_pool(call: Call, x: Value, sizes: Sequence[Any]) -> Value:
    return ops.adaptive_pool(x, sizes, "mean")


@converts("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(call: Call, x: Value, sizes: Sequence[Any]) -> list[Value]:
    return [ops.adaptive_pool(x, sizes, "max")]


@converts("native_layer_norm")
def layer_norm(
    call: Call, x: Value, shape: Sequence[Any], scale: Any, bias: Any, epsilon: float
) -> list[Value]:
    first = x.rank - len(shape)
    return [affine(ops.Normalize(x, first, epsilon), scale, bias), *statistics(x, first, epsilon)]


@converts("native_group_norm")
def group_norm(call: Call, x: Value, scale: Any, bias: Any, *options: Any) -> list[Value]:
    batch, channels, size, groups, epsilon = options
    rows = ops.Reshape(x, (batch, groups, channels // groups * size))
    y = ops.reshape(ops.Normalize(rows, 2, epsilon), x.shape)
    return [affine(y, scale, bias, 1), *statistics(rows, 2, epsilon)]


@converts("_native_batch_norm_legit_no_training")
def batch_norm(
    call: Call, x: Value, scale: Any, bias: Any, mean: Value, variance: Value, *options: float
) -> list[Value]:
    factor = (scale or 1) / ops.Sqrt(variance + options[1])
    nothing = ops.broadcast(x.like(0), (0,))  # no statistics are saved
    return [affine(x, factor, (bias or 0) - mean * factor, 1), nothing, nothing]


@converts("_native_batch_norm_legit.no_stats")
def batch_norm_by_itself(call: Call, x: Value, scale: Any, bias: Any, *options: Any) -> list[Value]:
    channels, epsilon = ops.move_axis(x, 1, 0), options[2]
    y = ops.move_axis(ops.Normalize(channels, 1, epsilon), 0, 1)
    return [affine(y, scale, bias, 1), *statistics(channels, 1, epsilon)]


@converts("instance_norm")
def instance_norm(call: Call, x: Value, scale: Any, bias: Any, *options: Any) -> Value:
    mean, variance, uses_own, momentum, epsilon, _ = options
    if not uses_own:
        return batch_norm(call, x, scale, bias, mean, variance, momentum, epsilon)[0]
    if mean or variance:
        raise ModelError("it updates its running statistics, as in training; call .eval() first")
    return affine(ops.Normalize(x, 2, epsilon), scale, bias, 1)


@converts("_softmax")
def softmax(call: Call, x: Value, axis: int, *_: Any) -> Value:
    return ops.Softmax(x, axis % x.rank)


@converts("_log_softmax")
def log_softmax(call: Call, x: Value, axis: int, *_: Any) -> Value:
    return ops.LogSoftmax(x, axis % x.rank)
