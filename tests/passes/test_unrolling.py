"""Loops on a GPU, which are unrolled, against ONNX Runtime."""

import numpy as np
import pytest
from sample_models import BRANCH
from support import (
    assert_close,
    lowered,
    onnx_model,
    onnxruntime_outputs,
    program_of,
    random_array,
    random_inputs,
)

import nncomp
from nncomp.ir import evaluate
from nncomp.ir.control import Loop
from nncomp.passes import default_pipeline

# A Scan that runs backwards, inside a Loop that has a condition but never stops early.
NESTED = """g (float[3, n] x, float[n] start) => (float[n] last, float[steps, 3, n] trail)
    <int64 count = {COUNT}, bool yes = {1}> {
    last, trail = Loop(count, yes, start) <body = outer
        (int64 i, bool c, float[n] v) => (bool more, float[n] w, float[3, n] rows) {
        more = Identity(c)
        number = Cast <to = 1> (i)
        w, rows = Scan(v, x) <num_scan_inputs = 1, scan_input_directions = [1], body = inner
            (float[n] total, float[n] item) => (float[n] next, float[n] row) {
            row = Mul(item, number)
            bent = Tanh(total)
            next = Add(bent, row)
        }>
    }>
}"""


# As Keras exports a recurrent layer: a counter among the states stops the loop.
COUNTED = """g (float[5, 2] x, float[2] start) => (float[2] last, float[steps, 2] trail)
    <int64 most = {9223372036854775807}, int64 first = {0}, float zero = {0}> {
    shape = Shape(x)
    steps = Gather(shape, first)
    any = Less(first, steps)
    end, last, trail = Loop(most, any, first, start) <body = step
        (int64 i, bool c, int64 time, float[2] v) =>
        (bool more, int64 next, float[2] w, float[2] row) <int64 one = {1}> {
        item = Gather(x, time)
        bent = Tanh(v)
        w = Add(bent, item)
        row = Neg(w)
        sum = ReduceSum <keepdims = 0> (w)
        next = Add(time, one)
        more = Less(next, steps)
    }>
}"""


def counted(steps):
    return onnx_model(COUNTED.replace("float[5, 2] x", f"float[{steps}, 2] x"))


def nested(count):
    return onnx_model(NESTED.replace("COUNT", str(count)))


def recurrent(op_type, steps, lengths=""):
    width = 8 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op_type]
    model = onnx_model(f"""g (float[{steps}, n, 4] x, int32[n] lengths, float[2, {width}, 4] w,
        float[2, {width}, 8] r) => (float[{steps}, 2, n, 8] y, float[2, n, 8] h) {{
        y, h = {op_type} <hidden_size = 8, direction = "bidirectional"> (x, w, r, "", "{lengths}")
    }}""")
    return model, {"w": random_array((2, width, 4)) / 2, "r": random_array((2, width, 8)) / 3}


@pytest.mark.parametrize("count", [0, 1, 8, 9, 70])
def test_the_pass_keeps_results(count):
    graph = default_pipeline()[:"simplify"].run(nncomp.load(nested(count)), "cuda:sm_80")
    assert not any(isinstance(value, Loop) for value in graph.values)
    inputs = {"x": random_array((3, 5)), "start": random_array(5)}
    expected = onnxruntime_outputs(nested(count), inputs)
    expected["trail"] = expected["trail"].reshape(count, 3, 5)  # with no rows, it guesses
    for results in (evaluate(graph, inputs), nncomp.compile(nested(count)).load().run(inputs)):
        for name in expected:
            assert_close(results[name], expected[name])


@pytest.mark.parametrize(
    "model",
    [
        counted(0),
        counted(11),
        onnx_model(COUNTED.replace("9223372036854775807", "3")),
        onnx_model(COUNTED.replace("9223372036854775807", "7")),
        onnx_model(NESTED.replace("COUNT", "3").replace("Identity", "Not").replace(" n]", " 2]")),
    ],
    ids=["never", "by its counter", "by its limit", "before its limit", "at once"],
)
def test_a_loop_whose_end_is_known_at_compile_time(model):
    graph = default_pipeline()[:"simplify"].run(nncomp.load(model), "cuda:sm_80")
    assert not graph.binds
    assert not any(isinstance(value, Loop) for value in graph.values)
    inputs = random_inputs(graph, n=2)
    for name, expected in onnxruntime_outputs(model, inputs).items():
        assert_close(evaluate(graph, inputs)[name], expected)


def test_steps_that_a_counter_numbers_share_their_kernels(any_gpu):
    programs = (program_of(nncomp.load(counted(steps)), "cuda:sm_80") for steps in (34, 50))
    assert len({len({step.kernel.name for step in x.steps}) for x in programs}) == 1
    inputs = {"x": random_array((3, 2)), "start": random_array(2)}
    results = nncomp.compile(counted(3), "cuda").load().run(inputs)
    for name, expected in onnxruntime_outputs(counted(3), inputs).items():
        assert_close(results[name], expected)


@pytest.mark.parametrize(("op_type", "lengths"), [("LSTM", ""), ("GRU", "lengths")])
def test_recurrent_layers(any_gpu, op_type, lengths):
    model, constants = recurrent(op_type, 3, lengths)
    inputs = {"x": random_array((3, 2, 4)), "lengths": np.int32([2, 3])}
    results = nncomp.compile(model, "cuda", constants=constants).load().run(inputs)
    for name, expected in onnxruntime_outputs(model, inputs | constants).items():
        assert_close(results[name], expected)


def test_both_branches_run_and_one_is_kept(any_gpu):
    model = onnx_model("""g (float[n] x, bool flag) => (float[n] y, float[n] z) <int64 one = {1}> {
        y = If(flag) <
            then_branch = a () => (float[n] root) { root = Sqrt(x) },
            else_branch = b () => (float[n] negated) { negated = Neg(x) }>
        z = Loop(one, flag, y) <body = once
            (int64 i, bool c, float[n] v) => (bool more, float[n] w) {
            more = Not(c)
            w = Add(v, v)
        }>
    }""")
    module = nncomp.compile(model, "cuda").load()
    for flag in (True, False):  # the root of -1 is NaN, and must not leak
        inputs = {"x": np.float32([4, -1, 9]), "flag": np.array(flag)}
        for name, expected in onnxruntime_outputs(model, inputs).items():
            assert_close(module.run(inputs)[name], expected)


def test_a_bad_index_in_either_branch_is_an_error(any_gpu):
    module = nncomp.compile(onnx_model(BRANCH), "cuda").load()
    assert module(np.float32([4, 5]), 1).numpy() == 5
    with pytest.raises(nncomp.NncompError, match="index 2 is out of range"):
        module(np.float32([4, 5]), 2)


def test_steps_share_their_kernels_and_weights():
    def sizes(steps):
        model, constants = recurrent("LSTM", steps)
        program = lowered(nncomp.load(model, constants=constants), "cuda:sm_80", "float16")
        kernels = {step.kernel.name for step in program.main.steps}
        return len(kernels), sum(x.nbytes for x in program.weights if x.size > 1)

    assert sizes(34) == sizes(50)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (recurrent("RNN", "steps")[0], "fixed number of steps"),
        (onnx_model(COUNTED.replace("Less(next, steps)", "Less(sum, zero)")), "a GPU cannot run"),
        (counted("n"), "a GPU cannot run"),
        (nested(10**9), "the limit is 100,000 nodes"),
    ],
)
def test_refusals(model, cause):
    with pytest.raises(nncomp.NncompError, match=cause):
        program_of(nncomp.load(model), "cuda:sm_80")


def test_the_guards_of_a_body_outlive_it():
    text = NESTED.replace("COUNT", "2").replace("float[n] start", "float[n] start, float[m] bias")
    unread = "sum = Add(total, bias) shape = Shape(sum) bent = Reshape(total, shape)"
    graph = nncomp.load(onnx_model(text.replace("bent = Tanh(total)", unread)))
    graph = default_pipeline()[:"simplify"].run(graph, "cuda:sm_80")
    with pytest.raises(nncomp.NncompError, match=r"broadcast|'bias' must be"):
        evaluate(graph, {"x": random_array((3, 5)), "start": random_array(5), "bias": [1.0, 2.0]})
