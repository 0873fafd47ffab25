"""Converters for experimental ops that left the standard, and that old Core ML exports have."""

from nncomp.frontend.common.norms import affine
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import ops
from nncomp.ir.value import Value


@converts("ImageScaler")
def scale_image(node: Node, x: Value) -> Value:
    return affine(x * node.get("scale", 1.0), None, x.like(node.get("bias") or [0]), 1)


@converts("Affine")
def scale_and_shift(node: Node, x: Value) -> Value:
    return x * node.get("alpha", 1.0) + node.get("beta", 0.0)


@converts("ScaledTanh")
def scaled_tanh(node: Node, x: Value) -> Value:
    return ops.Tanh(x * node.get("beta", 0.0)) * node.get("alpha", 1.0)


@converts("Crop")
def crop(node: Node, x: Value) -> Value:
    """`scale` is the result's height and width."""
    left, top, right, bottom = node.attributes["border"]
    height, width = node.get("scale") or (x.shape[2] - top - bottom, x.shape[3] - left - right)
    return ops.Slice(ops.Slice(x, 2, top, height), 3, left, width)
