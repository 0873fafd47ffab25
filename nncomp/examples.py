"""Two small models with seeded weights, built with the graph builder. `nncomp demo` runs them."""

import math

import numpy as np

from nncomp.ir import Graph, Value, ops, symbol


def _weights(random: np.random.Generator, shape: tuple[int, ...], fan_in: int) -> Value:
    return ops.constant(random.standard_normal(shape) / math.sqrt(fan_in), "float32")


def _dense(random: np.random.Generator, x: Value, inputs: int, outputs: int) -> Value:
    return x @ _weights(random, (inputs, outputs), inputs) + _weights(random, (outputs,), inputs)


def small_cnn() -> Graph:
    """Class probabilities for a batch of 64 x 64 images."""
    random = np.random.default_rng(0)

    def conv(x: Value, inputs: int, outputs: int, size: int, stride: int, groups: int = 1) -> Value:
        shape, halo = (outputs, inputs // groups, size, size), (size // 2,) * 2
        weights = _weights(random, shape, math.prod(shape[1:]))
        y = ops.Conv(x, weights, (stride,) * 2, (1, 1), halo, halo, groups)
        return ops.Maximum(y + _weights(random, (outputs, 1, 1), outputs), y.like(0))

    image = ops.Input("image", "float32", (symbol("batch"), 3, 64, 64))
    x = conv(image, 3, 32, 3, stride=2)
    x = x + conv(x, 32, 32, 3, stride=1)
    x = conv(conv(x, 32, 32, 3, stride=2, groups=32), 32, 64, 1, stride=1)
    features = ops.reshape(ops.reduce(x, "mean", (2, 3)), (image.shape[0], 64))
    return Graph([image], {"probabilities": ops.Softmax(_dense(random, features, 64, 10), 1)})


def small_transformer(layers: int = 2) -> Graph:
    """An encoder for a batch of token sequences of any length."""
    random, width, heads = np.random.default_rng(0), 128, 4
    batch, length = symbol("batch"), symbol("length")

    def by_head(x: Value) -> Value:
        split = ops.reshape(_dense(random, x, width, width), (batch, length, heads, width // heads))
        return ops.Transpose(split, (0, 2, 1, 3))

    tokens = ops.Input("tokens", "int64", (batch, length))
    x: Value = ops.Gather(_weights(random, (1000, width), 1), tokens, 0)
    for _ in range(layers):
        scores = by_head(x) @ ops.swap_last_axes(by_head(x)) / math.sqrt(width // heads)
        mixed = ops.Transpose(ops.Softmax(scores, 3) @ by_head(x), (0, 2, 1, 3))
        x = ops.Normalize(x + _dense(random, ops.reshape(mixed, x.shape), width, width), 2, 1e-5)
        hidden = ops.Gelu(_dense(random, x, width, 4 * width))
        x = ops.Normalize(x + _dense(random, hidden, 4 * width, width), 2, 1e-5)
    return Graph([tokens], {"states": x})
