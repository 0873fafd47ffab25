"""Converters for layers that read or write an image at computed positions."""

from nncomp.frontend.openvino.layer import Layer, converts
from nncomp.ir import ops
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_PILLOW = {"bilinear_pillow": "linear", "bicubic_pillow": "cubic"}


@converts("Interpolate-4-11")
def interpolate(layer: Layer, x: Value, *inputs: Value) -> Value:
    by_sizes = layer.choose("shape_calculation_mode", {"sizes": True, "scales": False})
    target, axes = (
        (inputs[0], inputs[1:]) if layer.opset > 4 else (inputs[not by_sizes], inputs[2:])
    )
    chosen = layer.static(axes[0], "axes") if axes else ()
    resized = x, None, None if by_sizes else target, target if by_sizes else None
    if any(layer.integers("pads_begin", "") + layer.integers("pads_end", "")):
        raise ModelError("padding is not supported")
    if mode := _PILLOW.get(layer.word("mode")):
        # Whatever the attributes say, these take only the shape from the scales, as Pillow does.
        shape = layer.onnx("Resize", *resized, axes=chosen, as_openvino=True).shape
        sizes = ops.sizes(shape, (x.rank,))
        options = {"antialias": True, "exclude_outside": True, "cubic_coeff_a": -0.5}
        return layer.onnx("Resize", x, None, None, sizes, mode=mode, **options)
    if layer.flag("antialias"):
        raise ModelError("antialiasing is supported only in Pillow's modes")
    modes = {"nearest": "nearest", "linear": "linear", "linear_onnx": "linear", "cubic": "cubic"}
    roundings = {x: x for x in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")}
    mode = layer.choose("mode", modes)
    return layer.onnx(
        *("Resize", *resized),
        axes=chosen,
        as_openvino=True,
        mode=mode,
        nearest_mode=mode == "nearest"
        and layer.choose("nearest_mode", roundings, "round_prefer_floor"),
        coordinate_transformation_mode=layer.word("coordinate_transformation_mode", "half_pixel"),
        cubic_coeff_a=float(layer.word("cube_coeff", "-0.75")),
    )


@converts("GridSample-9")
def grid_sample(layer: Layer, x: Value, grid: Value) -> Value:
    paddings = {name: name for name in ("zeros", "border", "reflection")}
    return layer.onnx(
        *("GridSample", x, grid),
        mode=layer.word("mode", "bilinear"),
        padding_mode=layer.choose("padding_mode", paddings, "zeros"),
        align_corners=layer.flag("align_corners"),
    )


@converts("ROIAlign-3-9")
def align_regions(layer: Layer, x: Value, regions: Value, images: Value) -> Value:
    layer.choose("mode", {"avg": 0})  # ONNX's maximum is of other terms
    modes = {"asymmetric": "", "half_pixel_for_nn": "half_pixel", "half_pixel": "half_pixel"}
    regions = ops.widened(regions) + 0.5 * (layer.word("aligned_mode", "") == "half_pixel")
    return layer.onnx(
        *("RoiAlign", x, regions, images),
        coordinate_transformation_mode=layer.choose("aligned_mode", modes, "asymmetric"),
        output_height=layer.integer("pooled_h"),
        output_width=layer.integer("pooled_w"),
        sampling_ratio=layer.integer("sampling_ratio"),
        spatial_scale=layer.number("spatial_scale"),
    )


@converts("Col2Im-15")
def fold_columns(layer: Layer, x: Value, image: Value, block: Value) -> Value:
    steps = {name: layer.integers(name, "1,1") for name in ("strides", "dilations")}
    pads = layer.integers("pads_begin", "0,0") + layer.integers("pads_end", "0,0")
    batch = ops.reshape(x, (1, *x.shape)[-3:])
    y = layer.onnx("Col2Im", batch, image, block, pads=pads, **steps)
    return ops.reshape(y, y.shape[3 - x.rank :])
