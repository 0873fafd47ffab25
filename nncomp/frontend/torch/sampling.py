"""Converters that read an image between its pixels.

PyTorch's decompositions gather every corner of every result. One axis at a time is much faster.
"""

import functools
from typing import Any

from nncomp.frontend.common.resizing import Resizing, in_resizing_order, real
from nncomp.frontend.torch.call import CONVERTERS, Call, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.types import FLOATS
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_SMALL_IMAGE = 128  # the result's height plus its width
_UNSURE = "PyTorch's result depends on the memory format; give a size in place of the scale"


def _scales_by_axis(x: Value, scales: Any) -> dict[int, float | None]:
    """The scales come one by one or, in the `vec` overloads, as a list or None."""
    if len(scales) == 1 and not isinstance(scales[0], int | float):
        scales = scales[0] or [None] * (x.rank - 2)
    return dict(enumerate(scales, 2))


def _step(old: Dim, new: Dim, scale: float | None, dtype: str) -> Value:
    return ops.constant(1 / scale, dtype) if scale else real(old, dtype) / real(new, dtype)


def _source_positions(
    resizing: Resizing, old: Dim, new: Dim, corners: bool, scale: float | None, dtype: str
) -> Value:
    """In the image's own type, as PyTorch rounds them."""
    index = ops.cast(ops.Iota(new), dtype)
    if corners:
        return index * (real(old - 1, dtype) / real(dims.maximum(new - 1, 1), dtype))
    step = _step(old, new, scale, dtype)
    if resizing.mode == "linear" or resizing.antialias:
        # These ignore a scale that leaves the size as it is.
        step = ops.Where(ops.Equal(ops.sizes([old]), ops.sizes([new])), step.like(1), step)
    return (index + 0.5) * step - 0.5


def _upsample(
    resizing: Resizing, call: Call, x: Value, _: Any, corners: bool, *scales: Any
) -> Value:
    if corners and resizing.antialias:
        raise ModelError("antialiasing with align_corners is not supported")
    if x.dtype not in FLOATS:
        raise ModelError("PyTorch resizes bytes in fixed point; resize floats and round them")
    y, by_axis = x, _scales_by_axis(x, scales)
    for axis in in_resizing_order(by_axis, x.shape, call.shape):
        old, new, scale = x.shape[axis], call.shape[axis], by_axis[axis]
        if old != new or scale not in (None, 1):
            positions = _source_positions(resizing, old, new, corners, scale, y.dtype)
            y = resizing.interpolate(y, axis, positions, scale)
    return y


def _nearest_positions(old: Dim, new: Dim, scale: float | None, exact: bool, dtype: str) -> Value:
    index = ops.cast(ops.Iota(new), dtype)
    positions = (index + 0.5 if exact else index) * _step(old, new, scale, dtype)
    return ops.Minimum(ops.cast(ops.cast(positions, "float32"), "int64"), ops.sizes([old - 1]))


def _nearest(exact: bool, call: Call, x: Value, _: Any, *scales: Any) -> Value:
    """PyTorch has a second kernel, for small images and for those with many channels last.

    That one computes in float32 only, and ignores a scale that keeps or doubles a size.
    """
    y, by_axis = x, _scales_by_axis(x, scales)
    is_small = ops.sizes([sum(call.shape[2:])]) <= (_SMALL_IMAGE if x.rank == 4 else -1)
    for axis in in_resizing_order(by_axis, x.shape, call.shape):
        old, new, scale = x.shape[axis], call.shape[axis], by_axis[axis]
        dtype = "float64" if x.dtype == "float64" else "float32"
        positions = _nearest_positions(old, new, scale, exact, dtype)
        may_ignore = not exact and scale and 1 < scale < 3 and scale != 2
        if x.rank > 3 and (may_ignore or dtype == "float64"):
            second = _nearest_positions(old, new, scale, exact, "float32")
            for factor in (1, 2) if may_ignore else ():
                is_whole = ops.Equal(ops.sizes([new]), ops.sizes([old * factor]))
                second = ops.Where(is_whole, ops.Iota(new) / factor, second)
            positions = ops.Where(is_small, second, positions)
            unsure = ops.Not(ops.Equal(positions, second)) & (ops.sizes([x.shape[1]]) > 3)
            if ops.scalar(call.onnx.fold(unsure := ops.reduce(unsure, "max", [0]))):
                raise ModelError(_UNSURE)
            call.onnx.check(unsure, _UNSURE)
        y = ops.Gather(y, positions, axis)
    return y


for _rank in (1, 2, 3):
    CONVERTERS[f"upsample_nearest{_rank}d"] = functools.partial(_nearest, False)
    CONVERTERS[f"_upsample_nearest_exact{_rank}d"] = functools.partial(_nearest, True)
for _mode in ("linear", "cubic"):
    CONVERTERS[f"upsample_bi{_mode}2d"] = functools.partial(_upsample, Resizing(_mode))
    CONVERTERS[f"_upsample_bi{_mode}2d_aa"] = functools.partial(
        _upsample, Resizing.like_pillow(_mode)
    )
for _name in ("linear1d", "trilinear3d"):
    CONVERTERS[f"upsample_{_name}"] = functools.partial(_upsample, Resizing("linear"))


@converts("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(call: Call, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    kind, border = ("linear", "nearest", "cubic")[mode], ("zeros", "border", "reflection")[padding]
    return call.onnx("GridSample", x, grid, mode=kind, padding_mode=border, align_corners=corners)
