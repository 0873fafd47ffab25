"""Converters for layers that read or write an image at computed positions."""

from nncomp.frontend.common.resizing import Resizing, scaled_length
from nncomp.frontend.openvino.layer import Layer, converts
from nncomp.ir import ops
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_PILLOW = {"bilinear_pillow": "linear", "bicubic_pillow": "cubic"}


@converts("Interpolate-4-11")
def interpolate(layer: Layer, x: Value, *inputs: Value) -> Value:
    by_sizes = layer.choose("shape_calculation_mode", {"sizes": True, "scales": False})
    target = inputs[0 if by_sizes or layer.opset > 4 else 1]
    axes = inputs[1:] if layer.opset > 4 else inputs[2:]
    chosen = layer.onnx.axes(axes[0], x.rank) if axes else range(x.rank)
    if any(layer.integers("pads_begin", "") + layer.integers("pads_end", "")):
        raise ModelError("padding is not supported")
    if by_sizes:
        sizes, scales = layer.onnx.computed(target, "sizes"), None
    else:
        scales = layer.onnx.numbers(target)
        pairs = zip((x.shape[axis] for axis in chosen), scales, strict=True)
        sizes = [layer.onnx.size(scaled_length(*pair, like_openvino=True)) for pair in pairs]
    if mode := _PILLOW.get(layer.word("mode")):
        # Whatever the attributes say, these take only the shape from the scales, as Pillow does.
        return Resizing.like_pillow(mode).apply(x, chosen, sizes)
    if layer.flag("antialias"):
        raise ModelError("antialiasing is supported only in Pillow's modes")
    modes = {"nearest": "nearest", "linear": "linear", "linear_onnx": "linear", "cubic": "cubic"}
    mode, roundings = layer.choose("mode", modes), ("round_prefer_ceil", "floor", "ceil")
    resizing = Resizing(
        mode,
        layer.word("coordinate_transformation_mode", "half_pixel"),
        layer.one_of("nearest_mode", "round_prefer_floor", *roundings) if mode == "nearest" else "",
        float(layer.word("cube_coeff", "-0.75")),
        like_openvino=True,
    )
    return resizing.apply(x, chosen, sizes, scales)


@converts("GridSample-9")
def grid_sample(layer: Layer, x: Value, grid: Value) -> Value:
    mode, corners = layer.word("mode", "bilinear"), layer.flag("align_corners")
    padding = layer.one_of("padding_mode", "zeros", "border", "reflection")
    return layer.onnx("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=corners)


@converts("ROIAlign-3-9")
def align_regions(layer: Layer, x: Value, regions: Value, images: Value) -> Value:
    layer.choose("mode", {"avg": 0})  # ONNX's maximum is of other terms
    modes = {"asymmetric": "", "half_pixel_for_nn": "half_pixel", "half_pixel": "half_pixel"}
    regions = ops.widened(regions) + (0.5 if layer.word("aligned_mode", "") == "half_pixel" else 0)
    names = {"output_height": "pooled_h", "output_width": "pooled_w"}
    options: dict = {x: layer.integer(names.get(x, x)) for x in (*names, "sampling_ratio")}
    options["coordinate_transformation_mode"] = layer.choose("aligned_mode", modes, "asymmetric")
    scale = layer.number("spatial_scale")
    return layer.onnx("RoiAlign", x, regions, images, spatial_scale=scale, **options)


@converts("Col2Im-15")
def fold_columns(layer: Layer, x: Value, image: Value, block: Value) -> Value:
    steps = {name: layer.integers(name, "1,1") for name in ("strides", "dilations")}
    pads = layer.integers("pads_begin", "0,0") + layer.integers("pads_end", "0,0")
    batch = ops.reshape(x, (1, *x.shape)[-3:])
    y = layer.onnx("Col2Im", batch, image, block, pads=pads, **steps)
    return ops.reshape(y, y.shape[3 - x.rank :])
