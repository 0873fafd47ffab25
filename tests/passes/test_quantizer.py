"""The quantiser, through `compile`."""

import numpy as np
import pytest

import nncomp
from nncomp.ir import Graph, evaluate, ops
from nncomp.ir.value import named
from nncomp.runtime.errors import InputError
from nncomp.tools.samples import relative_error

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def two_layers():
    x = ops.Input("x", "float32", (3, 256))
    with named("block.0/first"):
        y = x @ ops.Constant(normal(256, 320))
    with named("block.10/second"):
        z = x @ ops.Constant(normal(256, 320))
    return Graph([x], {"y": y, "z": z})


@pytest.mark.parametrize(("mode", "least", "most"), [("int8", 1e-3, 0.02), ("int4", 0.03, 0.09)])
def test_a_layer_is_rounded_unless_it_is_kept(mode, least, most):
    graph, inputs = two_layers(), {"x": normal(3, 256)}
    actual = nncomp.compile(graph, quantize=mode, keep_float=["block.0"]).load().run(inputs)
    expected = evaluate(graph, inputs)
    assert relative_error(np.asarray(actual["y"]), expected["y"]) < 1e-6
    assert least < relative_error(np.asarray(actual["z"]), expected["z"]) < most


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "there are int8 and int4"),
        ({"quantize": True}, "there are int8 and int4"),
        ({"keep_float": ["block.0"]}, "keep_float needs quantize"),
        ({"calibration": []}, "calibration needs quantize"),
        ({"quantize": "int8", "keep_float": ["block.1"]}, "there is no layer 'block.1'"),
        ({"quantize": "int8", "keep_float": 3}, "a list of layers' names"),
        ({"quantize": "int8", "target": "cuda:sm_90"}, "quantize is for CPUs"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        nncomp.compile(two_layers(), **options)
