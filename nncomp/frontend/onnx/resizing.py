"""The converter for Resize."""

import math
from collections.abc import Sequence

import numpy as np

from nncomp.frontend.common.resizing import Resizing, scaled_length
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


def _kept_aspect(policy: str, old: Sequence[Dim], most: Sequence[Dim]) -> tuple[list[Dim], list]:
    """Gives the sizes and scales that fit inside `most`, or cover it."""
    sizes = np.array(dims.static(old), np.float32)
    ratios = np.array(dims.static(most), np.float32) / np.maximum(sizes, 1)
    scale = {"not_larger": min, "not_smaller": max}[policy](ratios)
    return [math.floor(float(size) + 0.5) for size in sizes * scale], [float(scale)] * len(old)


@converts("Resize", "Upsample")
def resize(node: Node, x: Value, *inputs: Value | None) -> Value:
    if is_old := node.opset < 11:
        inputs = None, inputs[0] if inputs else ops.constant(node.get("scales"), "float32")
    region, factors, wanted = (
        x if x and x.type.size != 0 else None for x in (*inputs, None, None, None)[:3]
    )
    resizing = Resizing(
        node.get("mode", "nearest"),
        node.get("coordinate_transformation_mode", "asymmetric" if is_old else "half_pixel"),
        node.get("nearest_mode", "simple" if is_old else "round_prefer_floor"),
        cubic_coefficient=node.get("cubic_coeff_a", -0.75),
        antialias=bool(node.get("antialias")),
        exclude_outside=bool(node.get("exclude_outside")),
        fill=node.get("extrapolation_value", 0),
    )
    axes = node.axes(None, x.rank) or list(range(x.rank))
    old, crops, scales = [x.shape[axis] for axis in axes], None, None
    if region and resizing.coordinates == "tf_crop_and_resize":
        ends = node.known(region, "roi")
        crops = list(zip(ends[: len(axes)], ends[len(axes) :], strict=True))
    if factors and not wanted:
        scales = node.known(factors, "scale")
        sizes = [node.size(scaled_length(*pair)) for pair in zip(old, scales, strict=True)]
    elif wanted and not factors:
        sizes = node.computed(wanted, "sizes")
        if (policy := node.get("keep_aspect_ratio_policy", "stretch")) != "stretch":
            sizes, scales = _kept_aspect(policy, old, sizes)
    else:
        raise ModelError("it needs either scales or sizes")
    return resizing.apply(x, axes, sizes, scales, crops)
