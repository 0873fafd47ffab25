"""Resize, one axis at a time: each result is a weighted sum of a few gathered neighbours."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncomp.frontend.common.ratios import scaled_size
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Polynomial
from nncomp.ir.ops.elementwise import in_floats
from nncomp.ir.types import FLOATS, integer_range
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_MOST_TAPS = 256  # along one axis, which antialiasing reaches when it shrinks 64 times
_SLACK = 1e-6  # ONNX Runtime allows it in a tie, and OpenVINO adds it to a scale for a size
_NEGLIGIBLE = 2.0**-60  # a weight that changes no sum, and unlike 0 leaves an infinity as it is


def real(size: Dim, dtype: str = "float64") -> Value:
    return ops.cast(ops.sizes([size]), dtype)


def scaled_length(size: Dim, scale: float, like_openvino: bool = False) -> Value:
    if not 0 < scale < math.inf:
        raise ModelError(f"the scale {scale} is not positive")
    if scale == 1:
        return ops.sizes([size])
    factor = np.float32(scale) + np.float32(_SLACK if like_openvino else 0)
    if isinstance(size, Polynomial) and (formula := scaled_size(size, scale, float(factor))):
        return formula
    return ops.cast(real(size, "float32") * factor, "int64")


def in_resizing_order(steps: Iterable[Any], old: Iterable[Dim], new: Iterable[Dim]) -> list[Any]:
    """The last axis gathers single elements, so its step goes while the tensor is smallest."""
    return sorted(steps, reverse=dims.typical(dims.product(new)) > dims.typical(dims.product(old)))


def _same(old: Sequence[Dim], new: Sequence[Dim]) -> Value:
    pairs: list[Value] = [ops.Equal(ops.sizes([a]), ops.sizes([b])) for a, b in zip(old, new)]
    return functools.reduce(ops.And, pairs)


def clamped(position: Value, size: Dim) -> Value:
    """Makes a whole number in a float the index of the nearest element that exists."""
    index = ops.cast(position, "int64")
    return ops.Maximum(ops.Minimum(index, ops.sizes([size - 1])), index.like(0))


def cubic_weight(distance: Value, a: float) -> Value:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return ops.Where(distance <= 1, near, ops.Where(distance < 2, far, distance.like(0)))


@dataclass(frozen=True)
class Resizing:
    """A resize's options. The words for `coordinates` and `rounding` are ONNX's."""

    mode: str = "nearest"
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    fill: float = 0  # for what a crop takes from outside
    like_openvino: bool = False  # that engine rounds some steps in its own way

    @classmethod
    def like_pillow(cls, mode: str) -> "Resizing":
        return cls(mode, cubic_coefficient=-0.5, antialias=True, exclude_outside=True)

    def apply(
        self,
        x: Value,
        axes: Sequence[int],
        sizes: Sequence[Dim],
        scales: Sequence[float] | None = None,
        crops: Sequence[tuple[float, float]] | None = None,
    ) -> Value:
        old, nothing = [x.shape[axis] for axis in axes], [None] * len(axes)
        blends, outside = self.mode != "nearest", []
        y = in_floats(x) if blends else x
        steps: list[Any] = list(zip(axes, sizes, scales or nothing, crops or nothing, strict=True))
        # As in Pillow, whose filter this is, whole pixels stay whole between the axes.
        whole = self.antialias and blends and x.dtype not in FLOATS
        steps = sorted(steps, reverse=True) if whole else in_resizing_order(steps, old, sizes)
        for axis, size, scale, crop in steps:
            before, crop = x.shape[axis], None if crop == (0, 1) else crop
            if not crop and size == before and (scale in (None, 1) or list(sizes) == old):
                continue
            dtype = x.dtype if blends and x.dtype == "float64" else "float32"
            index = ops.cast(ops.Iota(size), dtype)
            positions = self._source_positions(index, before, scale, crop or (0, 1))
            if not crop:  # the engines copy what keeps its size, whatever the scale
                alone = scale is None or self.antialias or self.like_openvino
                copied = _same([before], [size]) if alone else _same(old, sizes)
                positions = ops.Where(copied, index, positions)
            y = self.interpolate(y, axis, positions, scale)
            y = ops.clip(ops.Floor(y + 0.5), *integer_range(x.dtype)) if whole else y
            if crop:
                beyond = (positions < 0) | (positions > real(before - 1, index.dtype))
                outside.append(ops.along(beyond, axis, x.rank))
        y = ops.cast(ops.Round(y) if blends and x.dtype not in FLOATS else y, x.dtype)
        fill = y.like(self.fill)
        return ops.Where(functools.reduce(ops.Or, outside), fill, y) if outside else y

    def _source_positions(
        self, index: Value, size: Dim, factor: float | None, crop: tuple[float, float]
    ) -> Value:
        """Gives the place in the source of each position of the result.

        The steps are the engines' own, since their rounding decides which pixel is nearest:
        float32's 1/3 is above a third, yet 1 divided by it is 3.
        """
        old, new = real(size, index.dtype), real(index.shape[0], index.dtype)
        scale = index.like(factor) if factor else new / old
        last, gaps = old - 1, ops.clip(new - 1, 1, None)
        match self.coordinates:
            case "asymmetric":
                return index / scale
            case "align_corners":
                return index * (last / gaps) if self.like_openvino else index * last / gaps
            case "half_pixel":
                return (index + 0.5) / scale - 0.5
            case "tf_half_pixel_for_nn":
                return (index + 0.5) / scale
            case "pytorch_half_pixel":
                return ops.Where(new > 1, (index + 0.5) / scale - 0.5, index.like(0))
            case "half_pixel_symmetric":
                offset = old / 2 * (1 - new / (scale * old))
                at, offset, scale = (ops.cast(y, "float64") for y in (index, offset, scale))
                return ops.cast(offset + (at + 0.5) / scale - 0.5, index.dtype)
            case "tf_crop_and_resize":
                start, end = map(index.like, crop)
                spanned = start * last + index * (end - start) * last / gaps
                return ops.Where(new > 1, spanned, (start + end) * 0.5 * last)
            case other:
                raise ModelError(f"there is no coordinate transformation {other!r}")

    def _nearest(self, positions: Value, scale: float | None) -> Value:
        low, slack = ops.Floor(positions), 0 if self.like_openvino else _SLACK
        past_half = positions - low - 0.5
        return {
            "round_prefer_floor": ops.Where(past_half > slack, low + 1, low),
            "round_prefer_ceil": ops.Where(past_half < -slack, low, low + 1),
            "floor": low,
            "ceil": ops.Ceil(positions),
            "simple": ops.Ceil(positions) if (scale or 1) < 1 else low,
        }[self.rounding]

    def interpolate(self, x: Value, axis: int, positions: Value, scale: float | None) -> Value:
        size, mode = x.shape[axis], self.mode
        if mode == "nearest":
            return ops.Gather(x, clamped(self._nearest(positions, scale), size), axis)
        radius, squeeze = {"linear": 1, "bilinear": 1, "cubic": 2}[mode], 1.0
        last = real(size - 1, positions.dtype)
        if self.antialias:
            new, old = (scale, 1) if scale else dims.static((positions.shape[0], size))
            squeeze = min(new / old, 1) if new and old else 1
        elif radius == 1:
            positions = ops.clip(positions, 0, last)
        reach = math.ceil(radius / squeeze)
        if 2 * reach > _MOST_TAPS:
            raise ModelError(f"it would average more than {_MOST_TAPS} elements along one axis")
        weights: list[Value] = []
        taps, copied = [], _same([size], positions.shape)
        trimmed = radius == 1 or self.antialias  # plain cubic filters read past the border
        for offset in range(1 - reach, reach + 1):
            tap = ops.Floor(positions) + offset
            distance = ops.Abs(tap - positions) * squeeze
            weight: Value = ops.Maximum(1 - distance, tap.like(0))
            if mode == "cubic":
                weight = cubic_weight(distance, self.cubic_coefficient)
            outside = (tap < 0) | (tap > last)
            if self.exclude_outside:
                weight = ops.Where(outside, tap.like(0), weight)
            # 0 times a NaN is NaN, so a tap that no engine reads moves to the nearest pixel.
            unread = distance >= radius if offset < 1 else distance > radius
            unread |= ops.Equal(weight, tap.like(0)) & (outside | copied if trimmed else copied)
            taps.append(ops.Where(unread, ops.Round(positions), tap))
            weights.append(ops.Where(unread, tap.like(_NEGLIGIBLE), weight))
        total = functools.reduce(ops.Add, weights)
        terms = (
            ops.Gather(x, clamped(tap, size), axis)
            * ops.along(ops.cast(w / total, x.dtype), axis, x.rank)
            for tap, w in zip(taps, weights)
        )
        return functools.reduce(ops.Add, terms)
