"""Converters for random numbers."""

import zlib

import numpy as np

from nncomp.frontend.onnx.files import dtype_name
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import ops
from nncomp.ir.value import Value


@converts("RandomUniform", "RandomNormal", "RandomUniformLike", "RandomNormalLike")
def random(node: Node, like: Value | None = None) -> Value:
    seed = zlib.crc32(
        np.float32(node.get("seed")).tobytes() if "seed" in node.attributes else node.name.encode()
    )
    shape = like.shape if like else node.attributes["shape"]
    dtype = (
        dtype_name(node.get("dtype"))
        if "dtype" in node.attributes
        else like.dtype
        if like
        else "float32"
    )
    if "Normal" in node.op_type:
        y = ops.random_normal(shape, seed) * node.get("scale", 1.0) + node.get("mean", 0.0)
    else:
        y = ops.random_uniform(shape, seed) * (
            node.get("high", 1.0) - node.get("low", 0.0)
        ) + node.get("low", 0.0)
    return ops.cast(y, dtype)
