"""The ONNX front end and the evaluator against independent oracles."""

import numpy as np
import onnx
import pytest
import strategies
from hypothesis import given
from hypothesis import strategies as st
from sample_models import TRAPS, assert_passes_trap
from support import assert_close, onnx_model, onnxruntime_outputs, random_array

import nncomp
from nncomp.ir import evaluate


@pytest.mark.parametrize("text", TRAPS, ids=lambda text: text.parent.name)
def test_trap(text):
    assert_passes_trap(text, "cpu")


def assert_matches_onnxruntime(op_type, inputs, constants=(), **attributes):
    """The evaluator and compiled code, on one node."""
    named = {f"x{number}": data for number, data in enumerate(inputs)}
    stored = [onnx.numpy_helper.from_array(x, f"c{n}") for n, x in enumerate(constants)]
    node = onnx.helper.make_node(op_type, [*named, *(x.name for x in stored)], ["y"], **attributes)
    declared = [
        onnx.helper.make_tensor_value_info(
            n, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
        )
        for n, x in named.items()
    ]
    result = onnx.helper.make_empty_tensor_value_info("y")
    graph = onnx.helper.make_graph([node], "one", declared, [result], stored)
    opsets = [onnx.helper.make_opsetid("", 21)]
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets)
    expected = onnxruntime_outputs(model, named)["y"]
    assert_close(evaluate(nncomp.load(model), named)["y"], expected)
    assert_close(nncomp.compile(model).load().run(named)["y"], expected)


@given(st.data(), st.sampled_from([2, 1]), st.sampled_from([1, 2]), st.booleans())
def test_convolutions(data, rank, groups, transposed):
    window, shape = data.draw(strategies.windows(rank))
    assert_matches_onnxruntime(
        "ConvTranspose" if transposed else "Conv",
        [random_array((2, 6, *(size + 4 * transposed for size in shape)))],
        [random_array((6, 6 // groups, *window.taps), seed=1), random_array(6, seed=2)],
        group=groups,
        strides=window.strides,
        dilations=window.dilations,
        pads=window.before + window.after,
    )


@given(st.data(), st.sampled_from(["MaxPool", "AveragePool"]), st.booleans(), st.booleans())
def test_pools(data, op_type, ceil_mode, count_padding):
    window, shape = data.draw(strategies.windows(2))
    pads = [
        min(amount, taps - 1) for amount, taps in zip(window.before + window.after, window.taps * 2)
    ]
    assert_matches_onnxruntime(
        op_type,
        [random_array((2, 3, *shape))],
        kernel_shape=window.taps,
        strides=window.strides,
        pads=pads,
        ceil_mode=ceil_mode,
        **({"count_include_pad": count_padding} if op_type == "AveragePool" else {}),
    )


@given(
    st.sampled_from(["nearest", "linear", "cubic"]),
    st.sampled_from(["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]),
    st.tuples(*[st.sampled_from([2.0, 0.5, 1.0, 3.0])] * 2),
)
def test_resize(mode, transformation, scales):
    constants = [np.zeros(0, np.float32), np.float32([1, 1, *scales])]
    options = {"mode": mode, "coordinate_transformation_mode": transformation}
    assert_matches_onnxruntime("Resize", [random_array((1, 3, 8, 4))], constants, **options)


@given(st.sampled_from(["LSTM", "GRU", "RNN"]), st.sampled_from(["bidirectional", "reverse"]))
def test_recurrent_layers_with_ragged_lengths(op_type, direction):
    sides, width = 1 + (direction == "bidirectional"), 5 * {"LSTM": 4, "GRU": 3, "RNN": 1}[op_type]
    shapes = (sides, width, 3), (sides, width, 5), (sides, 2 * width)
    constants = [random_array(shape, seed=seed) / 2 for seed, shape in enumerate(shapes)]
    options = {"hidden_size": 5, "direction": direction}
    inputs = [random_array((6, 2, 3))]
    assert_matches_onnxruntime(op_type, inputs, [*constants, np.int32([6, 4])], **options)


@pytest.mark.parametrize(
    ("op_type", "inputs"),
    [
        ("ReduceMean", [np.int32([2**31 - 5] * 4)]),
        ("Mean", [np.float16([4e4, 1])] * 2),
        ("Pow", [np.float16([-1, 1.001]), np.int32([2049, 99])]),
        ("Pow", [np.float16([-2, 3]), np.float32([2.0004, 2])]),
        ("Pow", [np.float32([-1, 2]), np.int64([2**24 + 1, 3])]),
        ("Pow", [np.int32([0, -1]), np.int64([2**32, 2**32 + 1])]),
    ],
)
def test_no_step_is_narrower_than_its_operands_need(op_type, inputs):
    assert_matches_onnxruntime(op_type, inputs)


def test_positions_of_maxima_count_through_the_whole_tensor():
    model = onnx_model("""g (float[n, 3, h, 7] x) => (float[n, 3, a, b] y, int64[n, 3, a, b] at) {
        y, at = MaxPool <kernel_shape = [3, 2], strides = [2, 1], pads = [1, 1, 1, 0],
            dilations = [1, 2], ceil_mode = 1> (x)
    }""")
    inputs = {"x": random_array((2, 3, 6, 7)).round()}  # with ties
    actual = nncomp.compile(model).load().run(inputs)
    for name, expected in onnxruntime_outputs(model, inputs).items():
        assert_close(actual[name], expected)


bounds = st.integers(-9, 9) | st.sampled_from([-(2**62), 2**62])


@given(bounds, bounds, st.sampled_from([1, 2, -1, -3]))
def test_slice_of_a_symbolic_axis(start, end, step):
    model = onnx_model(f"""g (float[n] x) => (float[m] y)
        <int64[1] a = {{{start}}}, int64[1] b = {{{end}}},
         int64[1] c = {{0}}, int64[1] d = {{{step}}}>
        {{ y = Slice(x, a, b, c, d) }}""")
    module = nncomp.compile(model).load()
    for length in range(12):
        inputs = {"x": random_array(length)}
        assert_close(module(**inputs), onnxruntime_outputs(model, inputs)["y"])


def test_shape_subgraphs_and_local_functions():
    model = onnx_model("""
        g (float[batch, length, 12] x) => (float[batch, 3, length, 4] y) {
            y = local.SplitHeads <scale = 0.5> (x)
        }
        <domain: "local", opset_import: ["": 18]>
        SplitHeads <scale> (x) => (y) {
            leading = Shape <end = 2> (x)
            rest = Constant <value_ints = [3, -1]> ()
            shape = Concat <axis = 0> (leading, rest)
            split = Reshape(x, shape)
            moved = Transpose <perm = [0, 2, 1, 3]> (split)
            factor = Constant <value_float: float = @scale> ()
            y = Mul(moved, factor)
        }""")
    module = nncomp.compile(model).load()
    assert module.outputs[0].shape == ("batch", 3, "length", 4)
    for shape in ((1, 1, 12), (3, 17, 12)):
        inputs = {"x": random_array(shape)}
        assert_close(module(**inputs), onnxruntime_outputs(model, inputs)["y"])


def test_shapes_outputs_and_constants_options():
    model = onnx_model("""g (float[n, 3] x, float[3] w) => (float[n, 3] y) {
        inner = Mul(x, w)
        y = Relu(inner)
    }""")
    options = {"shapes": {"x": (2, 3)}, "outputs": ["inner"], "constants": {"w": [1, -2, 3]}}
    for source in (model, nncomp.load(model)):
        module = nncomp.compile(source, **options).load()
        assert [(x.name, x.shape) for x in module.inputs] == [("x", (2, 3))]
        assert_close(module.run({"x": [[1] * 3] * 2})["inner"], np.float32([[1, -2, 3]] * 2))


def test_the_first_and_last_terms_of_a_real_signals_transform_are_real():
    model = onnx_model(
        "g (float[50, 20, 1] x) => (float[50, 11, 2] y) { y = DFT<axis = 1, onesided = 1>(x) }"
    )
    x = random_array((50, 20, 1))
    y = nncomp.compile(model).load()(x).numpy()
    np.testing.assert_allclose(
        np.arctan2(y[..., 1], y[..., 0]), np.angle(np.fft.rfft(x[..., 0])), atol=1e-4
    )


def test_squeezing_every_axis_of_a_symbolic_size():
    model = onnx_model("g (float[n, 1] x) => (float[n] y) { y = Squeeze(x) }")
    module = nncomp.compile(model).load()
    assert [module(np.ones((n, 1), np.float32)).shape for n in (0, 2)] == [(0,), (2,)]
    with pytest.raises(
        nncomp.NncompError, match=r"the rank changes if n is 1\. Give that in `shapes`"
    ):
        module([[1.0]])
    assert nncomp.load(model, shapes={"x": (1, 1)}).outputs["y"].shape == ()


@pytest.mark.parametrize(
    ("op_type", "x", "attributes"),
    [
        ("Shrink", np.uint8([2, 6, 51, 254]), {"bias": -4.5, "lambd": 5.5}),
        ("Shrink", np.int8([-128, -2, -1, 1, 2]), {"bias": 0.5, "lambd": 1.5}),
        ("Shrink", np.int8([-100, 0, 100]), {"lambd": 300.0}),
        ("Shrink", np.float16([0.3, -0.3, 0.2]), {"lambd": 0.3}),
        ("ThresholdedRelu", np.float16([0.3, 0.2]), {"alpha": 0.3}),
        ("LeakyRelu", np.float16([-0.001, 2]), {"alpha": 1e5}),
        ("Elu", np.float16([-1e-4, 0]), {"alpha": 1e4}),
    ],
)
def test_a_float_attribute_is_not_cut_to_the_type_of_the_tensor(op_type, x, attributes):
    assert_matches_onnxruntime(op_type, [x], **attributes)


def test_a_gemm_of_integers_is_cut_short_once():
    model = onnx_model("""g (int32[1, 1] x) => (int32[1, 1] y) {
        y = Gemm <alpha = 0.5, beta = 0.5> (x, x, x) }""")
    assert evaluate(nncomp.load(model), {"x": np.int32([[3]])})["y"].item() == (9 + 3) / 2
