"""Converters that sort, search, accumulate, or keep a number of elements that depends on data."""

from nncomp.frontend.openvino.layer import Layer, converts
from nncomp.ir import ops
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


@converts("CumSum-3")
def cumulative_sum(layer: Layer, x: Value, axis: Value | None = None) -> Value:
    along = layer.axis(axis, x.rank) if axis else 0
    return ops.cumulate(x, "sum", along, layer.flag("exclusive"), layer.flag("reverse"))


@converts("TopK-1-3-11")
def top(layer: Layer, x: Value, count: Value) -> list[Value]:
    layer.choose("sort", {"value": 0, "none": 0})
    largest = layer.choose("mode", {"max": True, "min": False})
    values, positions = layer.onnx.several(
        "TopK", 2, x, count, axis=layer.integer("axis"), largest=largest
    )
    return [values, ops.cast(positions, layer.dtype("index_element_type", "i32"))]


@converts("SearchSorted-15")
def search(layer: Layer, rows: Value, x: Value) -> Value:
    return layer.as_output(ops.place_among(rows, x, layer.flag("right_mode")))


@converts("Bucketize-3")
def bucket(layer: Layer, x: Value, bounds: Value) -> Value:
    if x.dtype != bounds.dtype:
        x, bounds = ops.cast(x, "float64"), ops.cast(bounds, "float64")
    return layer.as_output(ops.place_among(bounds, x, not layer.flag("with_right_bound", True)))


@converts("NonZero-3")
def nonzero(layer: Layer, x: Value) -> Value:
    return layer.as_output(layer.onnx("NonZero", x if x.rank else ops.Reshape(x, (1,))))


@converts("Unique-10")
def unique(layer: Layer, x: Value, axis: Value | None = None) -> list[Value]:
    options = {"axis": layer.axis(axis, x.rank)} if axis else {}
    y, *numbers = layer.onnx.several("Unique", 4, x, sorted=layer.flag("sorted", True), **options)
    types = (layer.dtype(f"{kind}_element_type", "i64") for kind in ("index", "index", "count"))
    return [y, *map(ops.cast, numbers, types)]


@converts("NonMaxSuppression-5-9")
def suppress(layer: Layer, boxes: Value, scores: Value, *given: Value) -> list[Value]:
    most, overlap, least, softness = *given, *[scores.like(0)] * (4 - len(given))
    if any(layer.onnx.known(softness, "soft_nms_sigma")):
        raise ModelError("soft suppression is not supported")
    centered = layer.choose("box_encoding", {"corner": 0, "center": 1}, "corner")
    limits = ops.cast(most, "int64"), overlap, least
    kept = layer.onnx("NonMaxSuppression", boxes, scores, *limits, center_point_box=centered)
    best: Value = ops.GatherND(scores, kept)
    (count,) = best.shape
    if layer.flag("sort_result_descending", True):
        order = ops.TopPositions(best, count, True)
        kept, best = ops.Gather(kept, order, 0), ops.Gather(best, order, 0)
    scored = ops.Concat((ops.cast(ops.Slice(kept, 1, 0, 2), best.dtype), ops.along(best, 0, 2)), 1)
    return [layer.as_output(kept), scored, layer.as_output(ops.sizes([count], (1,)))]
