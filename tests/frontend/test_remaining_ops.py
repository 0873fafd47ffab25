"""Rarer ONNX ops, and options that are given at run time, against ONNX Runtime or the reference."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support import assert_close, onnx_model, onnxruntime_outputs, random_array

import nncomp
from nncomp.frontend.onnx.packed import FORMATS
from nncomp.ir import evaluate

PROTO = onnx.TensorProto


def model_of(text, opset=21, **stored):
    model = onnx_model(f"g {text}", opset)
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 3))
    model.graph.initializer.extend(
        x if isinstance(x, PROTO) else onnx.numpy_helper.from_array(x, name)
        for name, x in stored.items()
    )
    return model


def reference_outputs(model, feeds):
    return dict(
        zip((x.name for x in model.graph.output), ReferenceEvaluator(model).run(None, feeds))
    )


def assert_agrees(model, *runs, oracle=onnxruntime_outputs, compiled=True, tolerance=1e-5):
    """A tuple stands for random floats of that shape, and a list for int64."""
    graph = nncomp.load(model)
    module = compiled and nncomp.compile(graph).load()
    for run in runs:
        feeds = {
            x.label: random_array(y, seed=n) if isinstance(y, tuple) else np.asarray(y, x.dtype)
            for n, (x, y) in enumerate(zip(graph.inputs, run, strict=True))
        }
        for results in (evaluate(graph, feeds), *([module.run(feeds)] if module else [])):
            for name, wanted in oracle(model, feeds).items():
                assert_close(results[name], wanted, tolerance)


X = 2, 3, 1, 5
AT_RUN_TIME = {
    "reduce": (
        """(float[a, 3, c, 5] x, int64[2] axes) => (y, z) { y = ReduceMean <keepdims = 0> (x, axes)
        z = ReduceLogSumExp(x, axes) }""",
        [(X, [0, -1]), (X, [2, 1])],
    ),
    "squeeze": (
        """(float[a, b, c, d] x, int64[1] one, int64[2] two) => (y, z) {
        y = Squeeze(x, one) z = Unsqueeze(x, two) }""",
        [(X, [-2], [5, 0]), ((1, 2, 3, 4), [0], [-3, 2])],
    ),
    "slice": (
        """(float[a, 3, c, 5] x, int64[2] s, int64[2] e, int64[2] axes, int64[2] by) => (y, z)
        <int64[2] fixed = {3, 1}> { y = Slice(x, s, e, axes, by) z = Slice(x, s, e, fixed, by) }""",
        [(X, [0, -1], [9, -9], [-1, 1], [2, -1]), (X, [4, 1], [0, 1], [3, 0], [-3, 1])],
    ),
    "pad and sum": (
        """(float[a, 3, c, 5] x, int64[2] pads, int64[1] axes, int64 axis) => (y, z) {
        y = Pad(x, pads, , axes) z = CumSum <reverse = 1> (x, axis) }""",
        [(X, [1, 2], [-1], 1), (X, [2, -1], [1], -1)],
    ),
    "transform": (
        """(float[a, 3, c, 1] x, int64 n, int64 axis) => (y) {
        y = DFT <onesided = 1> (x, n, axis) }""",
        [((2, 3, 6, 1), 8, -2), ((2, 3, 6, 1), 3, 1)],
    ),
    "frames": (
        "(float[1, n, 1] x, int64 hop, float[w] window) => (y) { y = STFT(x, hop, window) }",
        [((1, 50, 1), 7, (12,)), ((1, 40, 1), 3, (16,))],
    ),
    "one hot": (
        "(int64[n] x, int64 depth, float[2] v) => (y) { y = OneHot(x, depth, v) }",
        [([0, -1, 2], 3, (2,)), ([4], 6, (2,))],
    ),
    "filters": (
        """(float[n, 4, h, w] x, float[m, 2, a, b] k) => (y) {
        y = Conv <group = 2, strides = [2, 1], dilations = [1, 2], pads = [1, 0, 2, 1]> (x, k) }""",
        [((2, 4, 9, 11), (6, 2, 3, 4)), ((1, 4, 5, 5), (2, 2, 5, 1))],
    ),
    "filters with their size declared": (
        """(float[n, c, h] x, float[m, d, a] k) => (y, z) { y = Conv <kernel_shape = [3]> (x, k)
        z = Conv <auto_pad = "SAME_LOWER"> (x, k) }""",
        [((2, 4, 9), (6, 4, 3)), ((1, 1, 3), (1, 1, 3))],
    ),
    "transposed filters": (
        """(float[n, 4, h] x, float[4, m, a] k) => (y) {
        y = ConvTranspose <group = 2, strides = [3], pads = [1, 2], output_padding = [1]>
        (x, k) }""",
        [((2, 4, 5), (4, 3, 4)), ((1, 4, 3), (4, 1, 1))],
    ),
    "recurrent weights": (
        """(float[t, b, d] x, float[1, g, d] w, float[1, g, h] r) => (y) {
        y = GRU <hidden_size = 2> (x, w, r) }""",
        [((3, 2, 4), (1, 6, 4), (1, 6, 2))],
    ),
    "determinant": ("(float[b, n, n] x) => (y) { y = Det(x) }", [((2, 5, 5),), ((1, 1, 1),)]),
    "crop": (
        """(float[1, 2, h, w] x, float[8] roi, int64[4] sizes) => (y) { y = Resize <mode = "linear",
        coordinate_transformation_mode = "tf_crop_and_resize"> (x, roi, , sizes) }""",
        [((1, 2, 6, 7), [0, 0, 0.1, -0.2, 1, 1, 0.7, 0.9], [1, 2, 4, 5])],
    ),
    "aspect": (
        """(float[1, 2, h, w] x, int64[2] sizes) => (y) { y = Resize <mode = "linear",
        axes = [2, 3], keep_aspect_ratio_policy = "not_larger"> (x, , , sizes) }""",
        [((1, 2, 6, 9), [4, 4]), ((1, 2, 5, 3), [11, 20])],
    ),
    "size of another tensor": (
        """(float[1, 1, h, w] x, float[1, 1, a, b] z) => (y) { s = Shape(z)
        y = Resize <mode = "cubic", antialias = 1> (x, , , s) }""",
        [((1, 1, 20, 9), (1, 1, 3, 14)), ((1, 1, 4, 31), (1, 1, 4, 2))],
    ),
    "ratio of shapes": (
        """(float[1, 2, h, w] x, float[1, 2, a, b] z) => (y) { s = Shape(x) t = Shape(z)
        u = Cast <to = 1> (s) v = Cast <to = 1> (t) r = Div(v, u) y = Resize(x, , r) }""",
        [((1, 2, 4, 6), (1, 2, 8, 9)), ((1, 2, 7, 3), (1, 2, 3, 10))],
    ),
    **{
        f"scales, {options}": (
            f"(float[1, 2, h, w] x, float[4] s) => (y) {{ y = Resize <{options}> (x, , s) }}",
            [((1, 2, 8, 11), [1, 1, *scales]) for scales in ((0.3, 1.7), (1, 1.05), (2, 0.5))],
        )
        for options in ('mode = "nearest"', 'mode = "linear", antialias = 1')
    },
}


@pytest.mark.parametrize(("text", "runs"), AT_RUN_TIME.values(), ids=AT_RUN_TIME)
def test_options_and_sizes_at_run_time(text, runs):
    assert_agrees(model_of(text), *runs)


@pytest.mark.parametrize(
    ("name", "feeds"),
    [('scales, mode = "nearest"', [(1, 2, 3, 3), [1, 1, -1, 1]]), ("reduce", [X, [0, 4]])],
)
def test_a_bad_option_fails_the_run(name, feeds):
    graph = nncomp.load(model_of(AT_RUN_TIME[name][0]))
    given = random_array(feeds[0]), np.array(feeds[1], graph.inputs[1].dtype)
    with pytest.raises(nncomp.NncompError, match=r"node '[yz]'"):
        nncomp.compile(graph).load()(*given)


def linear(kind, rows, options):
    numbers = (random_array((n,), seed=n).tolist() for n in (3 * rows, rows))
    return "ai.onnx.ml.Linear{} <coefficients = {}, intercepts = {}, {}>".format(
        kind, *numbers, options
    )


@pytest.mark.parametrize(
    "node",
    [
        "y = ai.onnx.ml.Scaler <offset = [1.0], scale = [2.0]>",
        *(f'y = ai.onnx.ml.Normalizer <norm = "{norm}">' for norm in ("MAX", "L1", "L2")),
        "y = ai.onnx.ml.Imputer <imputed_value_floats = [5.0, 6.0, 7.0]>",
        "y = ai.onnx.ml.Binarizer <threshold = 0.5>",
        "y = " + linear("Regressor", 1, "targets = 1"),
        "y = " + linear("Regressor", 2, 'targets = 2, post_transform = "SOFTMAX_ZERO"'),
        "y, z = " + linear("Classifier", 1, "classlabels_ints = [4, 9]"),
        *(
            "y, z = "
            + linear("Classifier", 3, f'classlabels_ints = [4, 9, 2], post_transform = "{x}"')
            for x in ("NONE", "LOGISTIC", "SOFTMAX")
        ),
    ],
)
def test_classical_ops(node):
    model = model_of(f"(float[n, 3] x) => ({node.partition(' =')[0]}) {{ {node} (x) }}")
    assert_agrees(model, ([[0, 0, 0], [-1, -2, -3], [0.5, 0, 2]],), ((9, 3),), compiled=False)


def test_a_final_map_is_a_tensor_and_strings_are_refused_by_name():
    model = model_of(
        f"""(float[n, 3] x) => (label, y) {{
        label, z = {linear("Classifier", 2, 'classlabels_strings = ["a", "b"]')} (x)
        y = ai.onnx.ml.ZipMap <classlabels_strings = ["a", "b"]> (z) }}"""
    )
    feeds = {"x": random_array((4, 3))}
    wanted = [list(row.values()) for row in onnxruntime_outputs(model, feeds)["y"]]
    assert_close(evaluate(nncomp.load(model, outputs=["y"]), feeds)["y"], np.float32(wanted))
    with pytest.raises(nncomp.NncompError, match=r"node 'label'.*strings.*outputs="):
        nncomp.load(model)


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (8, "y = ImageScaler <scale = 0.5, bias = [1.0, 2.0, 3.0, 4.0]> (x)"),
        (8, "y = Affine <alpha = 0.5, beta = 2.0> (x)"),
        (8, "y = ScaledTanh <alpha = 0.5, beta = 2.0> (x)"),
        (8, "y = Crop <border = [1, 2, 0, 1]> (x)"),
        (8, "y = Crop <border = [1, 2, 0, 1], scale = [2, 3]> (x)"),
        (18, "y = GroupNormalization <num_groups = 2> (x, w, w)"),
        (18, "z, y = MaxPool <kernel_shape = [2, 3], pads = [1, 0, 0, 1], storage_order = 1> (x)"),
    ],
)
def test_ops_on_images(opset, node):
    model = model_of(f"(float[n, 4, 5, 6] x) => (y) {{ {node} }}", opset, w=random_array((2,)))
    assert_agrees(model, ((2, 4, 5, 6),), compiled=False)


def test_a_deformable_convolution():
    text = """(float[n, 12, h, 6] x, float[n, 36, a, 4] offsets, float[n, 18, a, 4] mask) => (y) {
        y = DeformConv <group = 2, offset_group = 3, strides = [2, 1], dilations = [1, 2],
            pads = [1, 2, 0, 0]> (x, w, offsets, b, mask) }"""
    model = model_of(text, w=random_array((4, 6, 2, 3)), b=random_array((4,)))
    assert_agrees(model, ((2, 12, 7, 6), (2, 36, 4, 4), (2, 18, 4, 4)))


def test_multinomial_draws_by_the_softmax():
    model = model_of("(float[n, 4] x) => (y) { y = Multinomial <sample_size = 20000> (x) }")
    chances = np.array([[0.1, 0, 0.6, 0.3], [0, 0.5, 0.5, 0]])
    with np.errstate(divide="ignore"):
        drawn = nncomp.compile(model).load(seed=0)(np.float32(np.log(chances) + 90)).numpy()
    shares = np.array([np.bincount(row, minlength=4) / row.size for row in drawn])
    assert drawn.dtype == "int32" and ((shares > 0) == (chances > 0)).all()
    np.testing.assert_allclose(shares, chances, 0, 0.015)


def test_a_mean_of_integers_neither_overflows_nor_rounds_up():
    text = """(int64[3] x, int64[4] i, int64[4] u) => (int64[3] y) {
        y = ScatterElements <reduction = "mean"> (x, i, u) }"""
    run = [2**63 - 1, -4, 7], [0, 0, 1, 1], [2**63 - 2, 2**63 - 9, -1, 0]
    assert_agrees(model_of(text, 29), run, oracle=reference_outputs)


@pytest.mark.parametrize("name", FORMATS)
def test_packed_weights(name):
    size = FORMATS[name][0]
    width = 256 if size > 50 else 128 if name == "q1_0" else 64 if name in ("q2_0", "nvfp4") else 32
    x = np.random.default_rng(0).integers(0, 256, 6 * size).astype("uint8")
    node = f'y = DequantizePacked <format = "gguf:{name}", shape = [3, {2 * width}]> (x)'
    given = model_of(f"(uint8[{x.size}] x) => (float[3, w] y) {{ {node} }}", 29)
    with np.errstate(all="ignore"):
        wanted = reference_outputs(given, {"x": x})["y"]
    results = [evaluate(nncomp.load(given, constants={"x": x}), {})["y"]]
    results += [nncomp.compile(given).load()(x).numpy()] if name in ("q5_k", "tq1_0") else []
    for y in results:
        np.testing.assert_allclose(y, wanted, 1e-6)


FLOAT8S = "FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"


@pytest.mark.parametrize(
    ("name", "saturate"),
    [
        *((x, n) for x in FLOAT8S for n in (0, 1)),
        *((x, 1) for x in ("INT4", "UINT4", "FLOAT4E2M1")),
    ],
)
def test_narrow_types_round_and_saturate(name, saturate):
    """The zero point reaches QuantizeLinear inside a branch."""
    text = f"""(float[n] x, bool c) => (float[n] y) <float s = {{0.5}}> {{ y = If(c) <
        then_branch = a () => (float[n] r) {{ q = QuantizeLinear <saturate = {saturate}> (x, s, z)
            t = Transpose(q) r = DequantizeLinear(t, s, z) }},
        else_branch = b () => (float[n] e) {{ e = Identity(x) }}> }}"""
    zero = onnx.helper.make_tensor("z", getattr(PROTO, name), [], [3 if "INT" in name else 0])
    x = np.outer(2.0 ** np.arange(-22, 19), np.arange(-64, 65) / 64).ravel()
    model, feeds = model_of(text, 23, z=zero), {"x": np.float32(x), "c": np.array(True)}
    graph, wanted = nncomp.load(model), reference_outputs(model, feeds)["y"]
    run = nncomp.compile(graph).load().run(feeds) if "M2" in name else evaluate(graph, feeds)
    np.testing.assert_array_equal(run["y"], wanted)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = Identity(q)", "output 'y' is int4"),
        ("y = Abs(q)", r"node 'y' \(Abs\).*cannot read int4"),
    ],
)
def test_a_narrow_tensor_is_never_taken_for_a_wide_one(nodes, message):
    text = (
        f"(float[4] x, float s) => (y) {{ q = QuantizeLinear <output_dtype = 22> (x, s) {nodes} }}"
    )
    with pytest.raises(nncomp.NncompError, match=message):
        nncomp.load(model_of(text))


@pytest.mark.parametrize("indices", [[1, 5, 9], [[0, 1], [1, 2], [3, 0]], [1, 5, 12], [-1, 2, 3]])
def test_sparse_weights(indices):
    model = model_of("(float[n, 4] x) => (y) { y = MatMul(x, w) }")
    values = onnx.numpy_helper.from_array(random_array((3,)), "w")
    places = onnx.numpy_helper.from_array(np.array(indices))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, places, [4, 3]))
    if np.min(indices) >= 0 and np.max(indices) < 12:
        assert_agrees(model, ((2, 4),), compiled=False)
    else:
        with pytest.raises(nncomp.NncompError, match="tensor 'w'"):
            nncomp.load(model)
