"""Converters that read an image between its pixels.

PyTorch's decompositions gather every corner of every result. One axis at a time is much faster.
"""

import functools
from typing import Any

from nncomp.frontend.onnx.node import Node
from nncomp.frontend.onnx.resizing import in_resizing_order, interpolate, real
from nncomp.frontend.torch.call import CONVERTERS, Call, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.types import FLOATS, integer_range
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_ANTIALIASED = {"antialias": True, "exclude_outside": True, "cubic_coeff_a": -0.5}


def _source_positions(
    node: Node, old: Dim, new: Dim, corners: bool, scale: float | None, dtype: str
) -> Value:
    """In the image's own type, as PyTorch rounds them."""
    index = ops.cast(ops.Iota(new), dtype)
    if corners:
        return index * (real(old - 1, dtype) / real(dims.maximum(new - 1, 1), dtype))
    step = index.like(1 / scale) if scale else real(old, dtype) / real(new, dtype)
    if node.get("mode") == "linear" or node.get("antialias"):
        # These ignore a scale that leaves the size as it is.
        step = ops.Where(ops.Equal(ops.sizes([old]), ops.sizes([new])), step.like(1), step)
    return (index + 0.5) * step - 0.5


def _upsample(
    options: dict[str, Any], call: Call, x: Value, _: Any, corners: bool, *scales: Any
) -> Value:
    """The scales come one by one or, in the `vec` overloads, as a list or None."""
    node = call.onnx.node(**options)
    if corners and node.get("antialias"):
        raise ModelError("antialiasing with align_corners is not supported")
    if len(scales) == 1 and not isinstance(scales[0], float):
        scales = tuple(scales[0] or [None] * (x.rank - 2))
    y, axes = x, range(2, x.rank)
    if whole := x.dtype not in FLOATS:
        y = ops.cast(x, "float32")
    for axis in axes[::-1] if whole else in_resizing_order(axes, x.shape, call.shape):
        old, new, scale = x.shape[axis], call.shape[axis], scales[axis - 2]
        if old != new or scale not in (None, 1):
            positions = _source_positions(node, old, new, corners, scale, y.dtype)
            y = interpolate(node, y, axis, positions, scale)
            y = ops.clip(ops.Floor(y + 0.5), *integer_range(x.dtype)) if whole else y
    return y


for _mode in ("linear", "cubic"):
    CONVERTERS[f"upsample_bi{_mode}2d"] = functools.partial(_upsample, {"mode": _mode})
    CONVERTERS[f"_upsample_bi{_mode}2d_aa"] = functools.partial(
        _upsample, {"mode": _mode, **_ANTIALIASED}
    )
for _name in ("linear1d", "trilinear3d"):
    CONVERTERS[f"upsample_{_name}"] = functools.partial(_upsample, {"mode": "linear"})


@converts("grid_sampler_2d", "grid_sampler_3d")
def grid_sample(call: Call, x: Value, grid: Value, mode: int, padding: int, corners: bool) -> Value:
    return call.onnx(
        *("GridSample", x, grid),
        mode=("linear", "nearest", "cubic")[mode],
        padding_mode=("zeros", "border", "reflection")[padding],
        align_corners=corners,
    )
