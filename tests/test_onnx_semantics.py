"""The ONNX front end and the evaluator against independent oracles."""

import re
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
import strategies
from hypothesis import given
from hypothesis import strategies as st
from onnx.backend.test.loader import load_model_tests
from support import assert_close, onnx_model, onnxruntime_outputs, random_array

import nncomp
from nncomp.ir import evaluate

TRAPS = sorted(Path(__file__).with_name("data").glob("onnx-traps/*/model.onnxtxt"))


def assert_passes_trap(text, target):
    module = nncomp.compile(onnx.parser.parse_model(text.read_text("utf-8")), target).load()
    inputs, outputs = (np.load(text.with_name(f"{kind}.npz")) for kind in ("inputs", "outputs"))
    results = module.run({spec.name: inputs[f"arr_{n}"] for n, spec in enumerate(module.inputs)})
    assert len(results) == len(outputs)
    for number, actual in enumerate(results.values()):
        assert_close(actual, outputs[f"arr_{number}"], 1e-4)


@pytest.mark.parametrize("text", TRAPS, ids=lambda text: text.parent.name)
def test_trap(text):
    assert_passes_trap(text, "cpu")


def test_the_evaluator_passes_the_standards_own_tests():
    # ONNX Runtime disagrees with the last one's expected values too, and nncomp agrees with it.
    skipped = re.compile(
        "dropout|averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_T"
    )
    with warnings.catch_warnings(action="ignore"):
        cases = [case for case in load_model_tests(kind="node") if not skipped.search(case.name)]
    passed = 0
    for case in cases:
        inputs, outputs = (
            [
                onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x
                for x in arrays
            ]
            for arrays in case.data_sets[0]
        )
        constants = dict(zip((entry.name for entry in case.model.graph.input), inputs))
        try:
            graph = nncomp.load(case.model, constants=constants)
        except nncomp.NncompError:
            continue
        for actual, expected in zip(evaluate(graph, {}).values(), outputs, strict=True):
            try:
                assert_close(actual, expected, 1e-3)
            except AssertionError as error:
                raise AssertionError(case.name) from error
        passed += 1
    assert passed > 1400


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
