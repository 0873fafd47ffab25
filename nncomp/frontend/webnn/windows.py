"""Convolution, pooling and resampling. Padding is [top, bottom, left, right]."""

import functools
import math
from typing import Annotated

import numpy as np

from nncomp.frontend.common.norms import affine
from nncomp.frontend.common.resizing import Resizing
from nncomp.frontend.webnn.arguments import (
    Image,
    Layout,
    Pair,
    Positive,
    Vector,
    finite,
    integer,
    listed,
    one_of,
    require,
    require_axes,
    require_same_type,
    require_shape,
)
from nncomp.frontend.webnn.operators import define, onnx, operator
from nncomp.ir import dims, ops
from nncomp.ir.value import Value

Padding = Annotated[tuple[int, ...], listed(integer(0), 4)]
TwoCounts = Annotated[tuple[int, ...], listed(integer(0), 2)]


def _reordered(x: Value, given: str, wanted: str) -> Value:
    return x if given == wanted else ops.Transpose(x, tuple(map(given.index, wanted)))


def _finished(y: Value, bias: Value | None, layout: str, dtype: str) -> Value:
    require_shape((y.shape[1],), bias=bias)
    return _reordered(ops.cast(affine(y, None, bias, 1), dtype), "nchw", layout)


@operator
def conv2d(
    input: Image,
    filter: Image,
    strides: Pair = (1, 1),
    dilations: Pair = (1, 1),
    pads: Padding = (0, 0, 0, 0),
    groups: Positive = 1,
    input_layout: Layout = "nchw",
    filter_layout: Annotated[str, one_of("oihw", "hwio", "ohwi", "ihwo")] = "oihw",
    bias: Vector | None = None,
) -> Value:
    require_same_type(input=input, filter=filter, bias=bias)
    x = _reordered(ops.widened(input), input_layout, "nchw")
    weights = _reordered(ops.widened(filter), filter_layout, "oihw")
    y = ops.Conv(x, weights, strides, dilations, pads[::2], pads[1::2], groups)
    return _finished(y, bias, input_layout, input.dtype)


@operator
def conv_transpose2d(
    input: Image,
    filter: Image,
    strides: Pair = (1, 1),
    dilations: Pair = (1, 1),
    pads: Padding = (0, 0, 0, 0),
    output_padding: TwoCounts = (0, 0),
    output_sizes: Pair | None = None,
    groups: Positive = 1,
    input_layout: Layout = "nchw",
    filter_layout: Annotated[str, one_of("iohw", "hwoi", "ohwi")] = "iohw",
    bias: Vector | None = None,
) -> Value:
    require_same_type(input=input, filter=filter, bias=bias)
    x = _reordered(ops.widened(input), input_layout, "nchw")
    weights = _reordered(ops.widened(filter), filter_layout, "iohw")
    fits = x.shape[1] == weights.shape[0] and x.shape[1] % groups == 0
    require(fits, f"the filter and groups do not fit the input's {x.shape[1]} channels")
    taps, after = dims.static(weights.shape[2:]), []
    for axis, (stride, extra) in enumerate(zip(strides, output_padding)):
        before, end = pads[2 * axis : 2 * axis + 2]
        span = (taps[axis] - 1) * dilations[axis] + 1
        natural = (x.shape[2 + axis] - 1) * stride + span - before - end
        extra = output_sizes[axis] - dims.static([natural])[0] if output_sizes else extra
        require(0 <= extra < stride, "the output's padding must be from 0 to less than the stride")
        require(dims.bounds(natural + extra)[1] > 0, "the padding leaves no output")
        after.append(end - extra)
    window = ops.Window(taps, strides, dilations, pads[::2], tuple(after))
    y = ops.conv_transpose(x, weights, window, groups)
    return _finished(y, bias, input_layout, input.dtype)


def _pool(
    op_type: str,
    input: Image,
    window_dimensions: Pair | None = None,
    strides: Pair = (1, 1),
    dilations: Pair = (1, 1),
    pads: Padding = (0, 0, 0, 0),
    layout: Layout = "nchw",
    output_shape_rounding: Annotated[str, one_of("floor", "ceil")] = "floor",
    output_sizes: Pair | None = None,
) -> Value:
    x = _reordered(input, layout, "nchw")
    if window_dimensions in (None, x.shape[2:]) and max(dilations) == 1 and not any(pads):
        require(output_sizes in (None, (1, 1)), "the output's sizes must be [1, 1]")
        return _reordered(onnx(f"Global{op_type}", x), "nchw", layout)
    taps, after = window_dimensions or dims.static(x.shape[2:]), []
    for axis, stride in enumerate(strides):
        before, end = pads[2 * axis : 2 * axis + 2]
        room = before + x.shape[2 + axis] + end - (taps[axis] - 1) * dilations[axis] - 1
        require(dims.bounds(room)[1] >= 0, "the window is larger than the padded input")
        sizes = {"floor": room // stride + 1, "ceil": dims.ceildiv(room, stride) + 1}
        size = output_sizes[axis] if output_sizes else sizes[output_shape_rounding]
        require(size in sizes.values(), f"an output size of {size} is neither rounded down nor up")
        after.append(end if size == sizes["floor"] else end + stride - 1)
    window = {"kernel_shape": taps, "strides": strides, "dilations": dilations}
    pool = functools.partial(onnx, **window, pads=[*pads[::2], *after])
    y = pool(op_type, x)
    if max(*pads, *after) >= min(taps) or max(dilations) > 1:  # a window may see only padding
        seen = pool("MaxPool", ops.broadcast(x.like(1), (1, 1, *x.shape[2:])))
        y = ops.Where(seen > 0, y, y.like(0))
    return _reordered(y, "nchw", layout)


def _global_pool(op_type: str, input: Image, layout: Layout = "nchw") -> Value:
    return _pool(op_type, input, layout=layout)


for _name, _op_type in {"average": "AveragePool", "l2": "LpPool", "max": "MaxPool"}.items():
    define(f"{_name}_pool2d", functools.partial(_pool, _op_type))
define("global_average_pool", functools.partial(_global_pool, "AveragePool"))
define("global_max_pool", functools.partial(_global_pool, "MaxPool"))


@operator
def resample2d(
    input: Image,
    sizes: Pair | None = None,
    scales: Annotated[tuple[float, ...], listed(finite, 2)] = (1.0, 1.0),
    mode: Annotated[str, one_of("nearest-neighbor", "linear")] = "nearest-neighbor",
    axes: TwoCounts = (2, 3),
) -> Value:
    require_axes(input, *axes)
    require(min(scales) > 0, "the scales must be positive")
    if sizes is None:
        old = dims.static(input.shape[axis] for axis in axes)
        sizes = tuple(math.floor(np.float32(size * scale)) for size, scale in zip(old, scales))
    listed(integer(1))(sizes)
    return Resizing(mode.partition("-")[0]).apply(input, axes, sizes)
