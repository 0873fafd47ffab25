"""A formula for a size gives what the model's own arithmetic would, or the run is refused."""

import numpy as np
import pytest
from support import assert_close, onnx_model, onnxruntime_outputs

import nncomp
from nncomp.ir import evaluate

FILL = "y = ConstantOfShape(size)"
DIVISIONS = [
    "y = Div(p, q)",
    "y = Mod(p, q)",
    "y = Mod <fmod = 1> (p, q)",
    "r = Mul(p, q) y = Div(r, q)",
    "y = Div(q, q)",
    f"r = Div(p, q) size = Add(r, p) {FILL}",
    f"a = Cast <to = 1> (p) b = Cast <to = 1> (q) r = Div(a, b) size = Cast <to = 7> (r) {FILL}",
    "a = Squeeze(p) b = Squeeze(q) y = Range(b, a, b)",
    "b = Squeeze(q) s = SplitToSequence(x, b) y = SequenceLength(s)",
    "size = Concat <axis = 0> (rest, q) y = Reshape(x, size)",
]


def model_of(nodes):
    return onnx_model(f"""g (float[m] x, float[n] z) => (y)
    <int64[1] rest = {{-1}}, int64[1] zero = {{0}}> {{ p = Shape(x) q = Shape(z) {nodes} }}""")


def feeds_of(m, n):
    return {"x": np.ones(m, np.float32), "z": np.ones(n, np.float32)}


@pytest.mark.parametrize("nodes", DIVISIONS)
def test_a_size_divided_by_zero_is_an_error(nodes):
    module = nncomp.compile(model := model_of(nodes)).load()
    for feeds in feeds_of(6, 2), feeds_of(0, 2):
        assert_close(module.run(feeds)["y"], onnxruntime_outputs(model, feeds)["y"])
    for feeds in feeds_of(6, 0), feeds_of(0, 0):
        with pytest.raises(nncomp.NncompError, match=r"by zero|n must be at least 1"):
            module.run(feeds)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("nodes", [DIVISIONS[0], DIVISIONS[6]])
def test_a_branch_that_is_not_taken_divides_nothing(request, nodes, target):
    if target == "cuda":
        request.getfixturevalue("fake_driver")
    model = model_of(f"""filled = Greater(q, zero) out = If(filled) <
        then_branch = a () => (u) {{ {nodes} t = ReduceSum(y) u = Cast <to = 7> (t) }},
        else_branch = b () => (v) {{ v = Identity(p) }}>""")
    model.graph.output[0].name = "out"
    module = nncomp.compile(model, target).load()
    for feeds in feeds_of(6, 2), feeds_of(6, 0):
        assert_close(module.run(feeds)["out"], onnxruntime_outputs(model, feeds)["out"])


@pytest.mark.parametrize("declared", ["n, m", "0, 6"])
def test_an_empty_axis_that_is_kept_plays_no_part_in_a_reshape(declared):
    model = onnx_model(f"""g (float[{declared}] x) => (y) <int64[3] size = {{0, 2, -1}}> {{
        y = Reshape(x, size) }}""")
    assert evaluate(nncomp.load(model), {"x": np.ones((0, 6), "f")})["y"].shape == (0, 2, 3)


def test_a_minus_one_from_data_beside_a_zero_is_an_error():
    model = onnx_model("g (float[0, 4] x, int64[2] size) => (y) { y = Reshape(x, size) }")
    graph, x = nncomp.load(model), np.ones((0, 4), np.float32)
    assert evaluate(graph, {"x": x, "size": np.int64([0, 7])})["y"].shape == (0, 7)
    with pytest.raises(nncomp.NncompError, match="by zero"):
        evaluate(graph, {"x": x, "size": np.int64([0, -1])})


@pytest.mark.parametrize(
    "steps",
    [
        "r = Div(h, three)",
        "s = Div(h, three) r = Ceil(s)",
        "s = Div(h, three) r = Add(s, half)",
        "s = Mul(h, half) r = Ceil(s)",
        "s = Mul(h, three) r = Mul(s, half)",
        "r = Mul(h, most)",
    ],
)
def test_a_size_that_passes_through_floats_is_float32s_or_is_refused(steps):
    model = onnx_model(f"""g (float[n, 0] x) => (y)
    <float three = {{3}}, float half = {{0.5}}, float most = {{0.7}}, int64[1] zero = {{0}}> {{
        p = Shape <end = 1> (x) h = Cast <to = 1> (p) {steps} whole = Cast <to = 7> (r)
        size = Concat <axis = 0> (whole, zero) {FILL} }}""")
    graph = nncomp.load(model)
    for n in (0, 10, 90, 999_999, *(2**bits + more for bits in (23, 24, 25) for more in (1, 3, 7))):
        feeds = {"x": np.ones((n, 0), np.float32)}
        try:
            shape = evaluate(graph, feeds)["y"].shape
        except nncomp.NncompError as error:
            assert n > 2**22 and "floats would round" in str(error)
            shape = evaluate(nncomp.load(model, shapes={"x": (n, 0)}), feeds)["y"].shape
        assert shape == onnxruntime_outputs(model, feeds)["y"].shape
