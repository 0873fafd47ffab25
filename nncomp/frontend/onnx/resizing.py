"""The converter for Resize."""

from collections.abc import Sequence

from nncomp.frontend.common.resizing import Resizing, scaled_length
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import ops
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


def _kept_aspect(node: Node, old: Sequence[Dim], most: Sequence[Dim]) -> tuple[list[Dim], list]:
    """Gives the sizes and scales that fit inside `most`, or cover it."""
    sizes, wanted = (ops.cast(ops.sizes(x, (len(x),)), "float32") for x in (old, most))
    kind = {"not_larger": "min", "not_smaller": "max"}[node.get("keep_aspect_ratio_policy")]
    scale = ops.reduce(wanted / ops.clip(sizes, 1, None), kind, [0])
    rounded = ops.cast(ops.cast(sizes * scale, "float64") + 0.5, "int64")
    return node.computed(rounded, "sizes"), node.numbers(scale) * len(old)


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
        ends = node.numbers(region)
        crops = list(zip(ends[: len(axes)], ends[len(axes) :], strict=True))
    if factors and not wanted:
        scales = node.numbers(factors)
        sizes = [node.size(scaled_length(*pair)) for pair in zip(old, scales, strict=True)]
    elif wanted and not factors:
        sizes = node.computed(wanted, "sizes")
        if node.get("keep_aspect_ratio_policy", "stretch") != "stretch":
            sizes, scales = _kept_aspect(node, old, sizes)
    else:
        raise ModelError("it needs either scales or sizes")
    return resizing.apply(x, axes, sizes, scales, crops)
