"""Converters for random numbers."""

import numpy as np
import onnx

from nncomp.frontend.onnx.files import dtype_name
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import ops
from nncomp.ir.value import Value


def _key(node: Node) -> Value:
    """As in ONNX Runtime, ops with one seed draw the same numbers."""
    if "seed" not in node.attributes:
        return ops.random_key(node.new_stream())
    return ops.random_key(0, int(np.float32(node.get("seed")).view(np.uint32)))


def _result_type(node: Node, like: Value | None) -> str:
    if "dtype" in node.attributes:
        return dtype_name(node.get("dtype"))
    return like.dtype if like else "float32"


@converts("RandomUniform", "RandomNormal", "RandomUniformLike", "RandomNormalLike")
def random(node: Node, like: Value | None = None) -> Value:
    shape, dtype = like.shape if like else node.attributes["shape"], _result_type(node, like)
    wide = "float64" if dtype == "float64" else "float32"
    if "Normal" in node.op_type:
        y = ops.random_normal(shape, _key(node), wide)
        return ops.cast(y * node.get("scale", 1.0) + node.get("mean", 0.0), dtype)
    low, high = node.get("low", 0.0), node.get("high", 1.0)
    return ops.spread(ops.random_uniform(shape, _key(node), wide), low, high, dtype)


@converts("Bernoulli")
def bernoulli(node: Node, chance: Value) -> Value:
    """The standard's function body has its comparison the wrong way round, unlike its text."""
    wide = ops.widened(chance)
    drawn = ops.random_uniform(chance.shape, _key(node), wide.dtype) < wide
    return ops.cast(drawn, _result_type(node, chance))


@converts("Multinomial")
def multinomial(node: Node, logits: Value) -> Value:
    """As in ONNX Runtime, a class whose logit is not finite is never drawn."""
    wide = ops.cast(logits, "float64")
    wide = ops.Where(ops.Abs(wide) < np.inf, wide, wide.like(-np.inf))
    totals = ops.cumulate(ops.Exp(wide - ops.reduce(wide, "max", [1])), "sum", 1)
    uniform = ops.random_uniform((wide.shape[0], node.get("sample_size", 1)), _key(node), "float64")
    drawn = ops.place_among(totals, uniform * ops.reduce(totals, "max", [1]), True)
    return ops.cast(drawn, dtype_name(node.get("dtype", onnx.TensorProto.INT32)))
