"""Resize, one axis at a time: each result is a weighted sum of a few gathered neighbours."""

import functools
import math
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.types import FLOATS, computed_as
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_MOST_TAPS = 256  # along one axis, which antialiasing reaches when it shrinks 64 times


def real(size: Dim, dtype: str = "float64") -> Value:
    return ops.cast(ops.sizes([size]), dtype)


def _scaled(size: Dim, scale: float) -> Dim:
    if not 0 < scale < math.inf:
        raise ModelError(f"the scale {scale} is not positive")
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    ratio = Fraction(scale).limit_denominator(1 << 16)  # 0.7 was meant as 7 / 10
    return size * ratio.numerator // ratio.denominator


def in_resizing_order(steps: Iterable[Any], old: Iterable[Dim], new: Iterable[Dim]) -> list[Any]:
    """The last axis gathers single elements, so its step goes while the tensor is smallest."""
    return sorted(steps, reverse=dims.typical(dims.product(new)) > dims.typical(dims.product(old)))


@converts("Resize", "Upsample")
def resize(node: Node, x: Value, *inputs: Value | None) -> Value:
    if node.opset < 11:
        inputs = None, inputs[0] if inputs else ops.constant(node.get("scales"), "float32")
    *numbers, wanted = (
        x if x and x.type.size != 0 else None for x in (*inputs, None, None, None)[:3]
    )
    region, scales = (node.known(given, "scale") if given else [] for given in numbers)
    sizes = node.computed(wanted, "sizes")
    axes = node.axes(None, x.rank) or list(range(x.rank))
    old = [x.shape[axis] for axis in axes]
    if (policy := node.get("keep_aspect_ratio_policy", "stretch")) != "stretch" and sizes:
        ratios = (a / b for a, b in zip(dims.static(sizes), dims.static(old), strict=True))
        scales = [{"not_larger": min, "not_smaller": max}[policy](ratios)] * len(axes)
        sizes = [math.floor(scales[0] * size + 0.5) for size in dims.static(old)]
    sizes = sizes or [_scaled(size, scale) for size, scale in zip(old, scales, strict=True)]
    crops = zip(region, region[len(axes) :]) if region else [(0.0, 1.0)] * len(axes)
    y, outside = x, []
    if node.get("mode", "nearest") != "nearest":
        y = ops.cast(x, computed_as(x.dtype) if x.dtype in FLOATS else "float64")
    steps = list(zip(axes, sizes, scales or [None] * len(axes), crops, strict=True))
    for axis, size, scale, crop in in_resizing_order(steps, old, sizes):
        if size != x.shape[axis] or scale not in (None, 1) or crop != (0, 1):
            positions = _source_positions(node, x.shape[axis], size, scale, crop)
            y = interpolate(node, y, axis, positions, scale)
            beyond = (positions < 0) | (positions > real(x.shape[axis] - 1))
            outside.append(ops.along(beyond, axis, x.rank))
    if outside and node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        y = ops.Where(
            functools.reduce(ops.Or, outside), y.like(node.get("extrapolation_value", 0)), y
        )
    return ops.cast(ops.Round(y) if y.dtype in FLOATS and x.dtype not in FLOATS else y, x.dtype)


def _source_positions(
    node: Node, old: Dim, new: Dim, scale: float | None, crop: tuple[float, float]
) -> Value:
    """For each position of the result, where it lies in the source."""
    index, last = ops.cast(ops.Iota(new), "float64"), real(old - 1)
    spanned = index * last / real(dims.maximum(new - 1, 1))

    def shrunk(position: Value) -> Value:
        return position / scale if scale else position * real(old) / real(new)

    match node.get(
        "coordinate_transformation_mode", "half_pixel" if node.opset > 10 else "asymmetric"
    ):
        case "asymmetric":
            return shrunk(index)
        case "align_corners":
            return spanned
        case "half_pixel":
            return shrunk(index + 0.5) - 0.5
        case "tf_half_pixel_for_nn":
            return shrunk(index + 0.5)
        case "pytorch_half_pixel":
            return ops.Where(real(new) > 1, shrunk(index + 0.5) - 0.5, index.like(0))
        case "half_pixel_symmetric":
            return shrunk(index + 0.5) - 0.5 + (real(old) - shrunk(real(new))) / 2
        case "tf_crop_and_resize":
            inside = ops.Where(real(new) > 1, spanned, last / 2)
            return inside * (crop[1] - crop[0]) + last * crop[0]
        case other:
            raise ModelError(f"there is no coordinate transformation {other!r}")


def clamped(position: Value, size: Dim) -> Value:
    """A whole number in a float, as an index of the nearest element that exists."""
    index = ops.cast(position, "int64")
    return ops.Maximum(ops.Minimum(index, ops.sizes([size - 1])), index.like(0))


def cubic_weight(distance: Value, a: float) -> Value:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return ops.Where(distance <= 1, near, ops.Where(distance < 2, far, distance.like(0)))


def interpolate(node: Node, x: Value, axis: int, positions: Value, scale: float | None) -> Value:
    size, mode = x.shape[axis], node.get("mode", "nearest")
    if mode == "nearest":
        shrinks = node.opset < 11 and (scale or 1) < 1
        rounding = "round_prefer_floor" if node.opset > 10 else "ceil" if shrinks else "floor"
        nearest = {
            "round_prefer_floor": ops.Ceil(positions - 0.5),
            "round_prefer_ceil": ops.Floor(positions + 0.5),
            "floor": ops.Floor(positions),
            "ceil": ops.Ceil(positions),
        }[node.get("nearest_mode", rounding)]
        return ops.Gather(x, clamped(nearest, size), axis)
    squeeze = 1.0
    if node.get("antialias"):
        new, old = (scale, 1) if scale else dims.static((positions.shape[0], size))
        squeeze = min(new / old, 1)
    reach = math.ceil({"linear": 1, "bilinear": 1, "cubic": 2}[mode] / squeeze)
    if 2 * reach > _MOST_TAPS:
        raise ModelError(f"it would average more than {_MOST_TAPS} elements along one axis")
    taps, weights = [ops.Floor(positions) + offset for offset in range(1 - reach, reach + 1)], []
    for tap in taps:
        distance = ops.Abs(tap - positions) * squeeze
        weight: Value = ops.Maximum(1 - distance, tap.like(0))
        weight = (
            cubic_weight(distance, node.get("cubic_coeff_a", -0.75)) if mode == "cubic" else weight
        )
        if node.get("exclude_outside"):
            weight = ops.Where((tap >= 0) & (tap < real(size, tap.dtype)), weight, tap.like(0))
        weights.append(weight)
    total = functools.reduce(ops.Add, weights)
    terms = (
        ops.Gather(x, clamped(tap, size), axis)
        * ops.along(ops.cast(w / total, x.dtype), axis, x.rank)
        for tap, w in zip(taps, weights)
    )
    return functools.reduce(ops.Add, terms)
