"""The ops of ONNX Runtime's optimisers and quantiser, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnxruntime import quantization
from support import assert_close, contrib_model, onnx_model, onnxruntime_outputs, random_array

import nncomp
from nncomp.frontend.onnx.contrib_schemas import SCHEMAS
from nncomp.frontend.onnx.node import CONVERTERS
from nncomp.ir import evaluate

X, ROW = (2, 5, 8), (8,)
MASK, IDS = np.int32([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]]), np.int32([[0, 1, 2, 3, 1]] * 2)
IMAGE, FILTERS, STEP = (1, 2, 4, 4), (3, 2, 3, 3), np.array(0.05, np.float32)
LOWEST = float(np.finfo(np.float32).min)


def integers(*shape, dtype="int8"):
    """Small, because ONNX Runtime saturates on AVX2."""
    return random_array(shape, dtype, seed=sum(shape))


@pytest.mark.parametrize(
    ("op_type", "inputs", "outputs", "attributes"),
    [
        ("Gelu", [X], 1, {}),
        ("BiasGelu", [X, ROW], 1, {}),
        ("FastGelu", [X, ROW], 1, {}),
        ("QuickGelu", [X], 1, {"alpha": 1.5}),
        ("FusedMatMul", [X, (2, 3, 8)], 1, {"alpha": 0.5, "transB": 1}),
        ("FusedMatMul", [(5, 2, 8), X], 1, {"transBatchA": 1, "transA": 1}),
        ("FusedGemm", [(2, 8), (3, 8), (3,)], 1, {"transB": 1, "alpha": 2.0, "activation": "Relu"}),
        ("FusedGemm", [(2, 8), (8, 3)], 1, {"activation": "LeakyRelu", "activation_alpha": 0.3}),
        (
            "FusedConv",
            [IMAGE, FILTERS],
            1,
            {"activation": "Clip", "activation_params": [-0.2, 0.3]},
        ),
        ("FusedConv", [IMAGE, FILTERS, (3,), (1, 3, 2, 2)], 1, {"activation": "Tanh"}),
        ("DynamicQuantizeMatMul", [X, integers(8, 3), (3,), integers(3), (3,)], 1, {}),
        (
            "MatMulIntegerToFloat",
            [integers(*X, dtype="uint8"), integers(8, 5), (5,), STEP, integers(dtype="uint8")],
            1,
            {},
        ),
        (
            "QAttention",
            [
                integers(*X, dtype="uint8"),
                integers(8, 24),
                (24,),
                STEP,
                (24,),
                MASK,
                integers(dtype="uint8"),
                integers(24),
            ],
            1,
            {"num_heads": 2},
        ),
        (
            "QEmbedLayerNormalization",
            [
                IDS,
                MASK,
                *(integers(*x, dtype="uint8") for x in ((4, 8), (9, 8), (2, 8), ROW, ROW)),
                MASK,
                *(np.array(n / 50, np.float32) for n in range(1, 6)),
                *(np.array(n, np.uint8) for n in range(5)),
            ],
            2,
            {},
        ),
        ("SkipLayerNormalization", [X, X, ROW, ROW, ROW], 1, {"epsilon": 0.1}),
        ("SkipSimplifiedLayerNormalization", [X, X, ROW, ROW], 1, {"epsilon": 0.1}),
        ("EmbedLayerNormalization", [IDS, MASK, (4, 8), (9, 8), (2, 8), ROW, ROW, MASK], 2, {}),
        ("EmbedLayerNormalization", [IDS, MASK, (4, 8), (9, 8), (2, 8), ROW, ROW, IDS], 2, {}),
        ("Attention", [X, (8, 24), (24,), MASK], 1, {"num_heads": 2}),
        (
            "MultiHeadAttention",
            [(2, 3, 8), X, X, None, 1 - MASK],
            1,
            {"num_heads": 2, "unidirectional": 1, "mask_filter_value": LOWEST},
        ),
        (
            "MultiHeadAttention",
            [*[random_array(X, "float16")] * 3, None, 1 - MASK],
            1,
            {"num_heads": 2, "mask_filter_value": LOWEST},
        ),
        (
            "QLinearSoftmax",
            [integers(*X, dtype="uint8"), *[STEP, np.array(0, np.uint8)] * 2],
            1,
            {"opset": 11},
        ),
        (
            "Attention",
            [X, (8, 24), (24,), np.int32([5, 2]), None, (2, 2, 5, 5)],
            1,
            {"num_heads": 2},
        ),
        (
            "Attention",
            [X, (8, 24), (24,), None, (2, 2, 2, 3, 4)],
            2,
            {"num_heads": 2, "unidirectional": 1},
        ),
        ("MultiHeadAttention", [(2, 3, 8), X, X, (24,), MASK], 1, {"num_heads": 4, "scale": 0.3}),
        (
            "MultiHeadAttention",
            [X, X, X, None, None, None, (2, 2, 3, 4), (2, 2, 3, 4)],
            3,
            {"num_heads": 2},
        ),
    ],
)
def test_against_onnxruntime(op_type, inputs, outputs, attributes):
    model, feeds = contrib_model(op_type, inputs, outputs, **attributes)
    actual = nncomp.compile(model).load().run(feeds)
    for name, expected in onnxruntime_outputs(model, feeds).items():
        assert_close(actual[name], expected)


@pytest.mark.parametrize("op_type", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_norms_in_an_opset_that_lacks_them(op_type):
    model = onnx_model(f"""g (float[2, 8] x, float[8] gain) => (float[2, 8] y) {{
        y = {op_type} <epsilon = 0.1, axis = -1> (x, gain)
    }}""")
    model.opset_import[0].version = 12
    inputs = {"x": random_array((2, 8)), "gain": random_array(8, seed=1)}
    assert_close(evaluate(nncomp.load(model), inputs)["y"], onnxruntime_outputs(model, inputs)["y"])


@pytest.mark.parametrize("per_channel", [False, True])
def test_a_quantised_lstm(tmp_path, per_channel):
    model = onnx_model("""g (float[5, 3, 4] x, int32[3] lengths) => (float[5, 2, 3, 8] y) {
        y = LSTM <hidden_size = 8, direction = "bidirectional"> (x, w, r, b, lengths)
    }""")
    for seed, (name, shape) in enumerate({"w": (2, 32, 4), "r": (2, 32, 8), "b": (2, 64)}.items()):
        data = random_array(shape, seed=seed) / 2
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    del model.opset_import[1]
    # With 7-bit weights, because ONNX Runtime itself saturates on AVX2.
    path = tmp_path / "model.onnx"
    quantization.quantize_dynamic(model, path, per_channel=per_channel, reduce_range=True)
    assert [node.op_type for node in onnx.load(path).graph.node] == ["DynamicQuantizeLSTM"]
    inputs = {"x": random_array((5, 3, 4), seed=9), "lengths": np.int32([5, 2, 4])}
    expected = onnxruntime_outputs(onnx.load(path), inputs)["y"]
    assert_close(evaluate(nncomp.load(path), inputs)["y"], expected, 1e-2)


@pytest.mark.parametrize("seed", range(60))
def test_attention_with_any_options(seed):
    random = np.random.default_rng(seed)

    def pick(*choices):
        return choices[random.integers(len(choices))]

    queries, past, packed = pick(1, 3), pick(0, 2), pick(False, False, True)
    new = queries if packed else pick(1, 3, 5)
    keys, flags = past + new, random.integers(0, 2, (2, queries, past + new), np.int32)
    mask = pick(None, flags, flags[:, 0].copy(), np.int32([keys, 1] + [1, 0] * packed))
    bias = pick(None, (pick(1, 2), pick(1, 2), queries, keys))
    attributes = {"num_heads": 2, "unidirectional": pick(0, 1, 1), "scale": pick(0.0, 0.3)}
    attributes["mask_filter_value"] = pick(-2.0, -50.0, LOWEST)
    if packed:
        cache = [(2, 2, 2, past, 4)] if past else [None, bias]
        op_type, inputs = "Attention", [(2, new, 8), (8, 24), (24,), mask, *cache]
    else:
        source, cache = pick((2, new, 8), (2, 2, new, 4)), [(2, 2, past, 4)] * past
        op_type = "MultiHeadAttention"
        inputs = [(2, queries, 8), source, source, pick(None, (24,)), mask, bias, *cache]
    model, feeds = contrib_model(op_type, inputs, 3 - packed, **attributes)
    actual = evaluate(nncomp.load(model), feeds)
    for name, expected in onnxruntime_outputs(model, feeds).items():
        assert_close(actual[name], expected)


@pytest.mark.parametrize(
    ("op_type", "inputs", "attributes", "message"),
    [
        ("MultiHeadAttention", [X] * 3, {"num_heads": 2, "window": 2}, "the attribute 'window'"),
        ("MultiHeadAttention", [X] * 3, {"num_heads": 2, "unidirectional": 2}, "must be 0 or 1"),
        ("SkipLayerNormalization", [X, X, *[ROW] * 4], {}, "more than 5 inputs"),
        (
            "RotaryEmbedding",
            [X, np.int64([0]), (9, 4), (9, 4)],
            {"num_heads": 1, "rotary_embedding_dim": 4},
            "one column for each pair",
        ),
        ("RotaryEmbedding", [X, np.int64(IDS) - 1, (9, 4), (9, 4)], {}, "out of range"),
        (
            "QLinearAveragePool",
            [integers(*IMAGE), *[STEP, integers()] * 2],
            {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, "count_include_pad": 1},
            "engines disagree",
        ),
    ],
)
def test_what_is_not_understood_is_refused(op_type, inputs, attributes, message):
    model, feeds = contrib_model(op_type, inputs, **attributes)
    with pytest.raises(nncomp.NncompError, match=message):
        evaluate(nncomp.load(model), feeds)


def test_each_op_lists_its_inputs_and_attributes():
    names = (name.rpartition(".") for name in CONVERTERS)
    assert {op for domain, _, op in names if domain == "com.microsoft"} <= set(SCHEMAS)
