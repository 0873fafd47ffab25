"""Recurrent layers that run as one kernel, against ONNX Runtime, and loops that must not."""

import numpy as np
import onnx
import pytest
from support import (
    RUNNABLE_TARGETS,
    assert_close,
    assert_compiles,
    graph_of,
    onnx_model,
    onnxruntime_outputs,
    program_of,
    random_array,
    random_inputs,
    tensor,
    weights,
)

import nncomp
from nncomp.ir import evaluate, format_graph, ops, parse_graph
from nncomp.ir.control import Loop, body_graph, body_inputs
from nncomp.passes import default_pipeline
from nncomp.runtime.errors import InputError


def is_one_kernel(graph):
    return any("Recurrence" in step.ops for step in program_of(graph).steps)


@pytest.mark.parametrize(
    ("call", "gates", "sides", "batch"),
    [
        ('LSTM<hidden_size = 19, direction = "bidirectional">(x, w, r, b, l, h, h, p)', 4, 2, "n"),
        ("LSTM<hidden_size = 19, clip = 0.5>(x, w, r)", 4, 1, 11),
        ("GRU<hidden_size = 19, linear_before_reset = 1>(x, w, r, b, l, h)", 3, 1, 1),
        ('GRU<hidden_size = 19, direction = "reverse">(x, w, r, b, , h)', 3, 1, "n"),
        ("RNN<hidden_size = 19>(x, w, r, b)", 1, 1, 3),
    ],
)
def test_layers(call, gates, sides, batch):
    declared = f"float[t, {batch}, 5] x, int32[{batch}] l, float[{sides}, {batch}, 19] h"
    results = "float[?, ?, ?, ?] y, float[?, ?, ?] last"
    model = onnx_model(f"g ({declared}) => ({results}) {{ y, last = {call} }}")
    shapes = {"w": (gates * 19, 5), "r": (gates * 19, 19), "b": (gates * 38,), "p": (57,)}
    for name, shape in shapes.items():
        data = random_array((sides, *shape)) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    assert is_one_kernel(nncomp.load(model))
    module = nncomp.compile(model).load()
    for steps, rows in [(1, 1), (6, 3), (7, 9), (2, 16)]:
        rows = rows if batch == "n" else batch
        inputs = {
            "x": random_array((steps, rows, 5)),
            "l": (np.arange(rows, dtype=np.int32) + 2) % steps + 1,
            "h": random_array((sides, rows, 19), seed=1),
        }
        actual = module.run(inputs)
        for name, expected in onnxruntime_outputs(model, inputs).items():
            assert_close(actual[name], expected)


def loop_of(step, steps=5):
    states, captured = (ops.constant(True), tensor("h", 4, 4)), (tensor("x", 5, 4, 4),)
    inputs = time, going, h, x = body_inputs([ops.sizes([0]), *states, *captured])
    new = ops.Tanh(step(h @ weights(4, 4, scale=0.5)) + ops.Gather(x, time, 0))
    loop = Loop(ops.sizes([steps]), states, captured, body_graph(inputs, [going, new, h]), steps)
    done, finals, stacks = loop.results()
    return graph_of(done, *finals, *stacks)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_any_loop_of_that_form(target):
    graph = loop_of(lambda y: ops.flip(y, 1) * y)
    assert is_one_kernel(graph)
    assert_compiles(graph, target=target)


@pytest.mark.parametrize(
    "step", [ops.swap_last_axes, lambda y: ops.flip(y, 0), lambda y: ops.Softmax(y, 0)]
)
def test_rows_that_read_each_other_stay_a_loop(step):
    graph = loop_of(step)
    assert not is_one_kernel(graph)
    assert_compiles(graph)


def test_a_step_beyond_the_sequence_still_fails():
    graph = loop_of(lambda y: y, steps=6)
    assert is_one_kernel(graph)
    with pytest.raises(InputError, match="index 5 is out of range"):
        nncomp.compile(graph).load().run(random_inputs(graph))


def test_the_scheduled_graph_reads_back_and_evaluates():
    graph = loop_of(lambda y: y * y)
    scheduled = parse_graph(format_graph(default_pipeline().run(graph, "cpu")))
    assert "Recurrence" in {x.op for x in scheduled.values}
    inputs = random_inputs(graph)
    for name, expected in evaluate(graph, inputs).items():
        assert_close(evaluate(scheduled, inputs)[name], expected)
