"""bfloat16, float16 and 8-bit products, with and without instructions for them."""

import math

import numpy as np
import onnx
import pytest
import strategies
from hypothesis import assume, given
from hypothesis import strategies as st
from onnxruntime import quantization
from quantized_cases import any_bytes, assert_exact
from strategies import maybe_symbolic, positive_sizes, small_sizes, targets
from support import (
    RUNNABLE_TARGETS,
    assert_close,
    assert_compiles,
    graph_of,
    lowered,
    onnx_model,
    onnxruntime_outputs,
    program_of,
    random_array,
    random_inputs,
    scheduled,
    tensor,
    weights,
)

import nncomp
from nncomp.examples import small_cnn, small_transformer
from nncomp.ir import evaluate, ops
from nncomp.passes.quantization import find_integer_products
from nncomp.schedules.cpu import microkernels
from nncomp.schedules.cpu.winograd.matrices import matrices
from nncomp.targets import resolve_target

byte_types = st.sampled_from(["uint8", "int8"])


def centered(x, zero):
    return ops.cast(x, "int32") - ops.cast(zero, "int32")


@given(st.data(), positive_sizes, positive_sizes, byte_types, byte_types, targets)
def test_integer_matmul(data, depth, columns, left_type, right_type, target):
    x = tensor("x", 2, maybe_symbolic(data.draw, "n", 13), depth, dtype=left_type)
    w = ops.constant(any_bytes((depth, columns), right_type, 1))
    if right_type == "int8" and data.draw(st.booleans()):  # these have a faster route
        w = ops.constant(w.data.clip(-64, 64))
    x_zero = x.like(data.draw(st.sampled_from([0, 127])))
    w_zero = (
        ops.constant(any_bytes(columns, right_type, 2)) if data.draw(st.booleans()) else w.like(0)
    )
    product = ops.integer_product(x @ w, x_zero, w_zero)
    assert_exact(product, centered(x, x_zero) @ centered(w, w_zero), x, target)


@given(
    st.data(), st.sampled_from([1, 2]), small_sizes, positive_sizes, byte_types, byte_types, targets
)
def test_integer_convolution(data, groups, channels, filters, left_type, right_type, target):
    window, shape = data.draw(strategies.windows(2))
    x = tensor("x", 2, groups * channels, *shape, dtype=left_type)
    w = ops.constant(any_bytes((groups * filters, channels, *window.taps), right_type, 1))
    x_zero, w_zero = x.like(100), ops.constant(any_bytes((groups * filters, 1, 1, 1), right_type))
    conv = ops.Conv(x, w, window.strides, window.dilations, window.before, window.after, groups)
    reference = conv.rebuilt([centered(x, x_zero), centered(w, w_zero)])
    assert_exact(ops.integer_product(conv, x_zero, w_zero), reference, x, target)


def assert_exact_depthwise(data, channels, target):
    window, shape = data.draw(strategies.windows(2))
    x = tensor("x", 1, channels, *shape, dtype=data.draw(byte_types))
    w = ops.constant(any_bytes((channels, 1, *window.taps), data.draw(byte_types), 1))
    x_zero, w_zero = x.like(100), ops.constant(any_bytes((channels, 1, 1, 1), w.dtype))
    conv = ops.Conv(x, w, window.strides, window.dilations, window.before, window.after, channels)
    product = ops.integer_product(conv, x_zero, w_zero)
    assert_exact(product, conv.rebuilt([centered(x, x_zero), centered(w, w_zero)]), x, target)
    return {op for step in program_of(graph_of(product), target).steps for op in step.ops}


@given(st.data(), positive_sizes, targets)
def test_integer_depthwise_convolution(data, channels, target):
    assert not any("MatMul" in op for op in assert_exact_depthwise(data, channels, target))


@given(st.data(), st.sampled_from([3, 4]))
def test_integer_products_on_a_gpu(any_gpu, data, channels):
    assert_exact_depthwise(data, channels, "cuda")
    x = tensor("x", 3, channels, dtype=data.draw(byte_types))
    w, zero = ops.constant(any_bytes((channels, 5), "int8", 1)), x.like(100)
    product = ops.integer_product(x @ w, zero, w.like(0))
    assert_exact(product, centered(x, zero) @ ops.cast(w, "int32"), x, "cuda")


@pytest.mark.parametrize(("channels", "groups", "zero"), [(3, 1, 100), (16, 1, 0), (12, 2, 7)])
def test_an_integer_convolution_on_tensor_cores(any_gpu, channels, groups, zero):
    x = tensor("x", 1, channels, 4, 5, dtype="uint8")
    w = ops.constant(any_bytes((6, channels // groups, 3, 3), "int8", 1))
    conv = ops.Conv(x, w, (1, 2), (1, 1), (1, 1), (1, 0), groups)
    product = ops.integer_product(conv, x.like(zero), w.like(0))
    assert_exact(
        product, conv.rebuilt([centered(x, x.like(zero)), centered(w, w.like(0))]), x, "cuda"
    )
    assert "uint8" in {step.arithmetic for step in program_of(graph_of(product), "cuda").steps}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(2049, 512, 1000), (200, 4099, 64), (1, 70_000, 3)]
)
def test_a_large_integer_matmul_on_a_gpu(real_gpu, rows, depth, columns):
    x, w = (
        tensor("x", rows, depth, dtype="uint8"),
        ops.constant(any_bytes((depth, columns), "int8")),
    )
    assert_exact(x @ w, x @ w, x, "cuda")


@pytest.fixture(scope="module")
def without_vnni():
    found = [x for x in RUNNABLE_TARGETS if microkernels.saturates("uint8", resolve_target(x))]
    return found or pytest.skip("only x86 without VNNI multiplies bytes in 16 bits")


def winograd_sides(graph):
    return [value.side for value in graph.values if value.op == "WinogradInput"]


@given(st.data(), st.sampled_from([4, 2]), st.sampled_from([1, 2]), positive_sizes, positive_sizes)
def test_integer_winograd_is_exact(without_vnni, data, side, groups, channels, filters):
    assume(channels * filters > 1)  # or it is depthwise
    before, after = (data.draw(st.tuples(*[st.integers(0, 2)] * 2)) for _ in range(2))
    height, width = maybe_symbolic(data.draw, "n", 5), data.draw(st.sampled_from([3, 6, 13]))
    x = tensor("x", 2, groups * channels, height, width, dtype="uint8")
    w = ops.constant(any_bytes((groups * filters, channels, 3, 3), "int8", 1))
    conv = ops.Conv(x, w, (1, 1), (1, 1), before, after, groups)
    target = data.draw(st.sampled_from(without_vnni))
    graph = scheduled(graph_of(conv), target, winograd=side)
    assert winograd_sides(graph) == [side]
    inputs = {"x": any_bytes((2, groups * channels, 5, width), "uint8")}
    expected = evaluate(graph_of(conv), inputs)["y0"]
    np.testing.assert_array_equal(evaluate(graph, inputs)["y0"], expected)
    np.testing.assert_array_equal(nncomp.compile(graph, target).load()(**inputs), expected)


@pytest.mark.parametrize(
    ("side", "channels", "fits"),
    [(4, 114, True), (4, 115, False), (2, 1827, True), (2, 1828, False)],
)
def test_integer_winograd_at_the_limits_of_its_sums(without_vnni, side, channels, fits):
    """All weights are extreme, and the images hold the patterns that the transform grows most."""
    lines = matrices(side, whole=True).inputs
    patterns = [np.outer(a, b) * sign > 0 for a in lines for b in lines for sign in (1, -1)]
    images = 255 * np.array([*patterns, np.ones_like(patterns[0])], np.uint8)[:, None]
    inputs = {"x": np.repeat(images, channels, 1)}
    taps = np.array([np.full((3, 3), -128), np.full((3, 3), 127)], np.int8)
    w = ops.constant(np.repeat(taps[:, None], channels, 1))
    x = tensor("x", *inputs["x"].shape, dtype="uint8")
    conv = ops.Conv(x, w, (1, 1), (1, 1), (0, 0), (0, 0))
    graph = scheduled(graph_of(conv), without_vnni[0], winograd=side)
    assert winograd_sides(graph) == [side] * fits
    actual = nncomp.compile(graph, without_vnni[0]).load()(**inputs).numpy()
    np.testing.assert_array_equal(actual, evaluate(graph_of(conv), inputs)["y0"])
    assert actual.min() == -128 * 255 * 9 * channels


def test_only_bytes_that_could_saturate_are_widened():
    def arithmetic(largest):
        y = tensor("x", 8, 16, dtype="uint8") @ ops.constant(np.full((16, 8), largest, np.int8))
        return program_of(graph_of(y), "cpu:x86-64-v3").steps[-1].arithmetic

    assert [arithmetic(64), arithmetic(65)] == ["uint8", "int16"]


@pytest.mark.parametrize(("dtype", "zero"), [("uint8", 0), ("uint8", 77), ("int8", -9)])
def test_a_round_trip_makes_no_bytes_and_keeps_every_bit(dtype, zero):
    data = np.array([*np.arange(-300, 600) / 8, -0.0, 1e30, np.inf, -np.inf], np.float32)
    data = np.append(data, np.float32([np.nan] * (dtype == "uint8")))
    x = tensor("x", len(data))
    parameters = x.like(0.25), ops.constant(zero, dtype)
    stored = ops.Quantize(x, *parameters)
    alone = graph_of(y := ops.Dequantize(stored, *parameters))
    assert not any(value.dtype == "uint8" for value in find_integer_products(alone).values)
    expected = evaluate(alone, {"x": data})["y0"]
    for graph in (alone, graph_of(y, stored)):
        assert (
            nncomp.compile(graph).load().run({"x": data})["y0"].numpy().tobytes()
            == expected.tobytes()
        )


def rounded(x):
    return ops.cast(ops.cast(x, "bfloat16"), "float32")


@given(st.data(), small_sizes | st.just(18), positive_sizes, targets)
def test_bfloat16_products_lose_nothing_beyond_their_operands(data, channels, filters, target):
    window, shape = data.draw(strategies.windows(2))
    x, w = rounded(tensor("x", 2, channels, *shape)), tensor("w", filters, channels, *window.taps)
    y = ops.Conv(x, rounded(w), window.strides, window.dilations, window.before, window.after)
    assert_compiles(graph_of(y, x @ rounded(tensor("m", shape[-1], filters))), target=target)


@given(st.data(), positive_sizes, positive_sizes, positive_sizes, st.sampled_from([2, 7, 40]))
def test_bfloat16_attention(data, queries, keys, width, depth):
    length = maybe_symbolic(data.draw, "n", keys)
    scores = tensor("q", 2, queries, depth) @ ops.swap_last_axes(tensor("k", 2, length, depth))
    scores = scores / math.sqrt(depth) + tensor("bias", length)
    graph = graph_of(ops.Softmax(scores, 2) @ tensor("v", 2, length, width))
    assert_compiles(graph, random_inputs(graph, n=keys), precision="bfloat16", tolerance=2e-2)


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
@pytest.mark.parametrize("target", RUNNABLE_TARGETS[:2])
def test_whole_models_in_16_bits(precision, target):
    cnn, transformer = small_cnn(), small_transformer()
    options = {"target": target, "precision": precision, "tolerance": 2e-2}
    assert_compiles(cnn, random_inputs(cnn, batch=2), **options)
    assert_compiles(transformer, random_inputs(transformer, batch=2, length=19), **options)
    program = lowered(transformer, target, precision)
    assert sum(w.dtype.name == precision for w in program.weights) == 13  # with the embeddings
    native = resolve_target(target).dot_extension(precision)
    assert (precision in {step.arithmetic for step in program.main.steps}) == bool(native)


def test_shallow_products_and_large_weights_keep_their_digits():
    angles = tensor("positions", 5, 1) @ weights(1, 8, scale=1000)
    assert_compiles(graph_of(angles), precision="bfloat16")
    assert_compiles(graph_of(tensor("x", 5, 32) @ weights(32, 8, scale=1e6)), precision="float16")


def test_an_artifact_needs_only_the_extensions_that_it_uses():
    def features(precision):
        module = nncomp.compile(small_transformer(1), precision=precision).load()
        return set(module._variant["features"]) - set(host.features)

    host = resolve_target("cpu")
    assert features("float32") == set()
    best = host.matrix_extension("bfloat16") or host.dot_extension("bfloat16")
    assert features("bfloat16") == {best} - {None}


@pytest.fixture(scope="module")
def float_model():
    model = onnx_model("""g (float[1, 3, 12, 12] x) => (float[1, 10] y) {
        c1 = Conv <pads = [1, 1, 1, 1]> (x, w1, b1)
        r1 = Relu(c1)
        p = MaxPool <kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]> (r1)
        c2 = Conv <pads = [1, 1, 1, 1]> (p, w2)
        sum = Add(c2, p)
        d = Conv <group = 8> (sum, w3)
        gate = Sigmoid(d)
        gated = Mul(d, gate)
        both = Concat <axis = 1> (gated, d)
        mean = GlobalAveragePool(both)
        flat = Flatten(mean)
        dense = Gemm <transB = 1> (flat, w4, b4)
        y = MatMul(dense, w5)
    }""")
    shapes = {"w1": (8, 3, 3, 3), "b1": (8,), "w2": (8, 8, 3, 3), "w3": (8, 1, 3, 3)}
    shapes |= {"w4": (20, 16), "b4": (20,), "w5": (20, 10)}
    for seed, (name, shape) in enumerate(shapes.items()):
        data = random_array(shape, seed=seed) / 4
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    del model.opset_import[1]
    return model


@pytest.mark.parametrize(
    ("form", "activations", "per_channel"),
    [
        ("QDQ", "QInt8", True),
        ("QDQ", "QUInt8", False),
        ("QOperator", "QUInt8", True),
        ("dynamic", "QUInt8", False),
    ],
)
def test_models_from_onnxruntimes_quantiser(float_model, tmp_path, form, activations, per_channel):
    inputs, source, path = (
        {"x": random_array((1, 3, 12, 12))},
        tmp_path / "f.onnx",
        tmp_path / "q.onnx",
    )
    onnx.save(float_model, source)

    class Samples(quantization.CalibrationDataReader):
        remaining = iter([inputs])

        def get_next(self):
            return next(self.remaining, None)

    kind = quantization.QuantType[activations]
    if form == "dynamic":
        quantization.quantize_dynamic(source, path, weight_type=kind)
    else:  # with 7-bit weights, because ONNX Runtime itself saturates on AVX2
        options = {"activation_type": kind, "per_channel": per_channel, "reduce_range": True}
        quantization.quantize_static(
            source, path, Samples(), quantization.QuantFormat[form], **options
        )
    expected = onnxruntime_outputs(onnx.load(path), inputs)["y"]
    assert_close(nncomp.compile(path).load()(**inputs), expected, 2e-2)
    steps = program_of(nncomp.load(path)).steps
    kinds = {step.arithmetic for step in steps if {"TiledMatMul", "MatrixMatMul"} & {*step.ops}}
    assert kinds <= {"uint8", "int8", "int16"}
