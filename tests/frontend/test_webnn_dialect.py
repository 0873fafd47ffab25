"""Text as exporters write it. The expected results are PyTorch's."""

import numpy as np
import pytest
from support import assert_close, random_array

import nncomp
from nncomp import NncompError, webnn
from nncomp.ir import evaluate

torch = pytest.importorskip("torch")
INPUTS = {
    "x": random_array((2, 3, 4)),
    "w": random_array((5, 4)),
    "inf": random_array(4),
    "half": np.float16([1000, -0.5, 60000]),
    "ids": np.int64([1, -7, 1 << 40]),
    "small": np.uint8([1, 2]),
}
TEXT = """webnn_graph "model" v1 {{
  inputs {{ x: f32[2, 3, 4]; w: f32[5, 4]; inf: f32[4]; half: f16[3]; ids: i64[3]; small: u8[2]; }}
  consts {{
    two: i32[] @scalar(2); huge: i32[] @scalar(10000000000); yes: i32[] @scalar(True);
    tiny: f32[] @scalar(1e-08); third: f32[] @scalar(0.3); lowest: f32[] @scalar(-inf);
    highest: f32[] @scalar(inf); none: f32[] @scalar(nan); twos: i32[4] @scalar(2);
  }}
  nodes {{ [y] = {}; }}
  outputs {{ y; }}
}}"""


def load(tmp_path, call):
    (path := tmp_path / "g.webnn").write_text(TEXT.format(call))
    return path


@pytest.mark.parametrize(
    ("call", "expression"),
    [
        ("mul(x, two)", "x * 2"),
        ("div(two, x)", "2 / x"),
        ("pow(x, two)", "x**2"),
        ("mul(x, huge)", "x * 10000000000"),
        ("add(x, yes)", "x + True"),
        ("mul(half, tiny)", "half * 1e-8"),
        ("div(half, two)", "half / 2"),
        ("add(ids, huge)", "ids + 10000000000"),
        ("mul(ids, third)", "ids * 0.3"),
        ("mul(two, third)", "2 * torch.tensor(0.3)"),
        ("greater(half, two)", "(half > 2).byte()"),
        ("max(x, lowest)", "x"),
        ("min(x, highest)", "x"),
        ("add(x, none)", "x + torch.nan"),
        ("clamp(inf, minValue=-inf, maxValue=0.5)", "inf.clamp(max=0.5)"),
        ("clamp(inf, minValue=0, maxValue=inf)", "inf.relu()"),
        ("clamp(small, minValue=-Infinity, maxValue=Infinity)", "small"),
        ("pad(inf, padding=[1, 0], value=-inf)", "F.pad(inf, (1, 0), value=-torch.inf)"),
        ("cast(x, type=f16)", "x.half()"),
        ('argMax(x, axis=1, outputDataType="i64")', "x.argmax(1)"),
        ("concat([x, x], axis=-1)", "torch.cat([x, x], -1)"),
        ("reduceMean(x, axes=[-1, 0], keepDimensions=true)", "x.mean((-1, 0), True)"),
        ("softmax(x, axis=-2)", "x.softmax(-2)"),
        ("transpose(x, permutation=[-1, 0, 1])", "x.permute(-1, 0, 1)"),
        ("expand(w, newShape=[2, -1, -1])", "w.expand(2, -1, -1)"),
        ("gemm(x, w, bTranspose=true)", "F.linear(x, w)"),
        ("layerNormalization(x, scale=inf, epsilon=1e-05)", "F.layer_norm(x, [4], inf)"),
    ],
)
def test_loose_text(tmp_path, call, expression):
    names = {name: torch.from_numpy(x) for name, x in INPUTS.items()}
    expected = eval(expression, names | {"torch": torch, "F": torch.nn.functional}).numpy()
    webnn.MLGraph.load(path := load(tmp_path, call)).save(again := tmp_path / "again.webnn")
    for graph in map(nncomp.load, (path, again)):
        actual = evaluate(graph, {x.label: INPUTS[x.label] for x in graph.inputs})["y"]
        assert actual.dtype == expected.dtype
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        ("mul(x, twos)", "types must be equal"),
        ("div(ids, two)", "types must be equal"),
        ("add(small, huge)", "types must be equal"),
        ("softmax(x, axis=-4)", "expected an integer"),
        ("expand(w, newShape=[-1, 5, 4])", "expected an integer"),
        ("gemm(x, w, bTranspose=true, alpha=2)", "rank must be 2"),
    ],
)
def test_what_has_no_one_meaning_is_refused(tmp_path, call, cause):
    with pytest.raises(NncompError, match=cause):
        nncomp.load(load(tmp_path, call))


def test_the_builder_stays_strict():
    builder = webnn.MLGraphBuilder.new_uncompiled()
    x = builder.input("x", [2])
    for call in (
        lambda: builder.mul(x, builder.constant(2, data_type="int32")),
        lambda: builder.cast(x, "f16"),
        lambda: builder.softmax(x, -1),
    ):
        with pytest.raises(NncompError):
            call()
