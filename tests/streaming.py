"""Small models that keep state between calls."""

import numpy as np
from onnx import numpy_helper
from support import onnx_model, random_array

CACHE = """g (float[b, 2, n, 4] x, float[b, 2, p, 4] past) => (y, present) <int64[1] axes = {2}> {
    present = Concat <axis = 2> (past, x)
    y = ReduceMax <keepdims = 0> (present, axes)
}"""


def with_weights(text, **shapes):
    model = onnx_model(text)
    for seed, (name, shape) in enumerate(shapes.items()):
        model.graph.initializer.append(
            numpy_helper.from_array(random_array(shape, seed=seed), name)
        )
    return model


def counter():
    return onnx_model("g (int64[1] step, int64[1] count) => (next) { next = Add(count, step) }")


def lstm():
    """The model, its states, a signal, the axis of time, and the first states as inputs."""
    text = """g (float[t, b, 3] x, float[1, hb, 5] h, float[1, cb, 5] c) => (y, h2, c2) {
        y, h2, c2 = LSTM <hidden_size = 5> (x, w, r, "", "", h, c)
    }"""
    zeros = {name: np.zeros((1, 2, 5), "float32") for name in "hc"}
    model = with_weights(text, w=(1, 20, 3), r=(1, 20, 5))
    return model, {"h": "h2", "c": "c2"}, random_array((20, 2, 3)), 0, zeros


def causal_convolution():
    text = """g (float[b, 3, t] x, float[b, 3, 4] past) => (y, present)
    <int64[1] start = {-4}, int64[1] end = {999999999999}, int64[1] axis = {2}> {
        joined = Concat <axis = 2> (past, x)
        y = Conv (joined, w)
        present = Slice(joined, start, end, axis)
    }"""
    zeros = {"past": np.zeros((2, 3, 4), "float32")}
    return with_weights(text, w=(6, 3, 5)), {"past": "present"}, random_array((2, 3, 20)), 2, zeros
