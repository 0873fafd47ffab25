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

_MOST_UNROLLED = 256  # taps, beyond which they become an axis to sum over
_RADII = {"linear": 1, "bilinear": 1, "cubic": 2}
_SLACK = 1e-6  # ONNX Runtime allows it in a tie, and OpenVINO adds it to a scale for a size
_NEGLIGIBLE = 2.0**-60  # a weight that changes no sum, and unlike 0 leaves an infinity as it is


Number = float | Value  # a scalar that is computed at run time


def real(size: Dim, dtype: str = "float64") -> Value:
    return ops.cast(ops.sizes([size]), dtype)


def scaled_length(size: Dim, scale: Number, like_openvino: bool = False) -> Value:
    if isinstance(scale, Value):
        factor = ops.cast(scale, "float32") + (_SLACK if like_openvino else 0)
        length = ops.cast(real(size, "float32") * factor, "int64")
        return ops.Where(scale > 0, length, length.like(-1))  # which fails the run
    if not 0 < scale < math.inf:
        raise ModelError(f"the scale {scale} is not positive")
    if scale == 1:
        return ops.sizes([size])
    near = np.float32(scale) + np.float32(_SLACK if like_openvino else 0)
    if isinstance(size, Polynomial) and (formula := scaled_size(size, scale, float(near))):
        return formula
    return ops.cast(real(size, "float32") * near, "int64")


def _scalar(number: Number, like: Value) -> Value:
    return ops.cast(like.like(number), like.dtype)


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
        scales: Sequence[Number] | None = None,
        crops: Sequence[tuple[Number, Number]] | None = None,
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
        self, index: Value, size: Dim, factor: Number | None, crop: tuple[Number, Number]
    ) -> Value:
        """Gives the place in the source of each position of the result.

        The steps are the engines' own, since their rounding decides which pixel is nearest:
        float32's 1/3 is above a third, yet 1 divided by it is 3.
        """
        old, new = real(size, index.dtype), real(index.shape[0], index.dtype)
        scale = _scalar(factor, index) if factor else new / old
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
                start, end = (_scalar(x, index) for x in crop)
                spanned = start * last + index * (end - start) * last / gaps
                return ops.Where(new > 1, spanned, (start + end) * 0.5 * last)
            case other:
                raise ModelError(f"there is no coordinate transformation {other!r}")

    def _nearest(self, positions: Value, scale: Number | None) -> Value:
        low, slack = ops.Floor(positions), 0 if self.like_openvino else _SLACK
        past_half = positions - low - 0.5
        return {
            "round_prefer_floor": ops.Where(past_half > slack, low + 1, low),
            "round_prefer_ceil": ops.Where(past_half < -slack, low, low + 1),
            "floor": low,
            "ceil": ops.Ceil(positions),
            "simple": ops.Where(_scalar(scale or 1, low) < 1, ops.Ceil(positions), low),
        }[self.rounding]

    def _filter(self, old: Dim, positions: Value, scale: Number | None) -> tuple[Dim, Number]:
        """Gives the taps on each side, and the factor by which antialiasing shrinks distances."""
        radius, (new,) = _RADII[self.mode], positions.shape
        if not self.antialias:
            return radius, 1.0
        if not scale and isinstance(old, int) and isinstance(new, int):
            scale = new / old if new and old else 1
        if isinstance(scale, int | float):
            return math.ceil(radius / min(scale, 1)), min(scale, 1)
        ratio = (
            _scalar(scale, positions)
            if scale
            else real(new, positions.dtype) / real(old, positions.dtype)
        )
        # A size that was rounded up is at most a half too large.
        reach = dims.ceildiv(2 * radius * old, dims.maximum(2 * new - 1, 1))
        return dims.maximum(reach, radius), ops.clip(ratio, None, 1)

    def interpolate(self, x: Value, axis: int, positions: Value, scale: Number | None) -> Value:
        size = x.shape[axis]
        if self.mode == "nearest":
            return ops.Gather(x, clamped(self._nearest(positions, scale), size), axis)
        radius, (reach, squeeze) = _RADII[self.mode], self._filter(size, positions, scale)
        last, copied = real(size - 1, positions.dtype), _same([size], positions.shape)
        if radius == 1 and not self.antialias:
            positions = ops.clip(positions, 0, last)
        trimmed = radius == 1 or self.antialias  # plain cubic filters read past the border

        def tap_at(offset: Value, centers: Value) -> tuple[Value, Value]:
            tap = ops.Floor(centers) + offset
            distance = ops.Abs(tap - centers) * squeeze
            weight: Value = ops.Maximum(1 - distance, tap.like(0))
            if self.mode == "cubic":
                weight = cubic_weight(distance, self.cubic_coefficient)
            outside = (tap < 0) | (tap > last)
            if self.exclude_outside:
                weight = ops.Where(outside, tap.like(0), weight)
            # 0 times a NaN is NaN, so a tap that no engine reads moves to the nearest pixel.
            if (known := ops.scalar(offset)) is None:
                unread: Value = ops.Where(offset < 1, distance >= radius, distance > radius)
            else:
                unread = distance >= radius if known < 1 else distance > radius
            unread |= ops.Equal(weight, tap.like(0)) & (outside | copied if trimmed else copied)
            place = clamped(ops.Where(unread, ops.Round(centers), tap), size)
            return ops.Gather(x, place, axis), ops.Where(unread, tap.like(_NEGLIGIBLE), weight)

        if isinstance(reach, int) and 2 * reach <= _MOST_UNROLLED:
            taps = [tap_at(positions.like(n), positions) for n in range(1 - reach, reach + 1)]
            total = functools.reduce(ops.Add, (weight for _, weight in taps))
            terms = (y * ops.along(ops.cast(w / total, x.dtype), axis, x.rank) for y, w in taps)
            return functools.reduce(ops.Add, terms)
        offsets = ops.cast(ops.Iota(2 * reach) + ops.sizes([1 - reach]), positions.dtype)
        y, weights = tap_at(offsets, ops.along(positions, 0, 2))
        weights = ops.cast(weights / ops.reduce(weights, "sum", [1]), x.dtype)
        y *= ops.reshape(weights, weights.shape + (1,) * (x.rank - 1 - axis))
        return ops.pick(ops.reduce(y, "sum", [axis + 1]), axis + 1, 0)
