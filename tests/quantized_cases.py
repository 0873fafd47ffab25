"""Quantised tensors, and the check that an integer product is exact."""

import numpy as np
from support import (
    assert_close,
    graph_of,
    random_array,
)

import nncomp
from nncomp.ir import dims, evaluate, ops


def random_bytes(*shape, limit=256):
    return np.random.default_rng(sum(shape)).integers(0, limit, shape, np.uint8)


def quantized(
    depth, columns, bits=4, block=32, signed=False, zeros=False, dtype="float32", stated=False
):
    """Weights whose Dequantize states their blocks, or has a scale for each weight."""

    def numbers(*shape):
        data = random_bytes(*shape, limit=1 << bits)
        return (data - (1 << bits - 1)).view(np.int8) if signed else data

    weights, blocks = ops.Constant(numbers(depth, columns)), (dims.ceildiv(depth, block), columns)
    zero = ops.Constant(numbers(*blocks)) if zeros else weights.like(1)
    scale = ops.constant(random_array(blocks, dtype) / np.int8(8), dtype)
    real = ops.Dequantize(weights, scale, zero, 0, block, bits)
    return real if stated else real.without_blocks()


def any_bytes(shape, dtype, seed=0):
    """Half of them are extreme, which is where a 16-bit sum would saturate."""
    random, limits = np.random.default_rng(seed), np.iinfo(dtype)
    return np.asarray(random.integers(-400, 500, shape).clip(limits.min, limits.max), dtype)


def assert_exact(product, reference, x, target):
    inputs = {"x": any_bytes([5 if str(size) == "n" else size for size in x.shape], x.dtype)}
    actual = nncomp.compile(graph_of(product), target).load()(**inputs)
    assert_close(actual.numpy(), evaluate(graph_of(reference), inputs)["y0"])
