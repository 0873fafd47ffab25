"""WebNN's contexts, builders, graphs and tensors, and the `.webnn` format."""

import asyncio
import json
import shutil

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from support import SHARED_DATA, assert_close, random_array

import nncomp
from nncomp import NncompError, webnn


@pytest.fixture
def context():
    return webnn.ML().create_context()


def doubling(builder):
    x = builder.input("x", [2], "float32")
    builder.input("unused", [1], "int32")
    return builder.build({"y": builder.mul(x, builder.constant(2))})


def test_dispatches_chain_on_the_tensors_own_memory(context):
    graph = doubling(context.create_graph_builder())
    first, middle, last = (context.create_tensor([2], "float32", n == 2, n == 0) for n in range(3))
    shared = np.from_dlpack(middle)
    assert shared.tolist() == [0, 0]
    context.write_tensor(first, [1, 2])
    context.dispatch(graph, {"x": first}, {"y": middle})
    context.dispatch(graph, {"x": middle}, {"y": last})
    assert (shared.tolist(), context.read_tensor(last).tolist()) == ([2, 4], [4, 8])
    assert context.read_tensor(last, into := np.zeros(2, np.float32)) is into
    assert (into.tolist(), graph.get_input_names()) == ([4, 8], ["x"])


def test_a_repeated_dispatch_sees_what_became_of_its_tensors(context):
    graph = doubling(context.create_graph_builder())
    x, y = (context.create_host_tensor([2], "float32") for _ in range(2))
    for number in range(4):
        context.write_tensor(x, [number, 1])
        context.dispatch(graph, {"x": x}, {"y": y})
        assert context.read_tensor(y).tolist() == [2 * number, 2]
        if number == 1:
            context.resize_tensor(y, [2])  # which gives it other memory
    with pytest.raises(NncompError, match="'z'"):
        context.dispatch(graph, {"x": x}, {"z": y})
    y.destroy()
    with pytest.raises(webnn.InvalidStateError, match="destroyed"):
        context.dispatch(graph, {"x": x}, {"y": y})


def test_a_gpu_context_keeps_its_tensors_there(any_gpu):
    context = webnn.ML().create_context(device_type="gpu")
    x, y = (context.create_host_tensor([2], "float32") for _ in range(2))
    context.write_tensor(x, [1, 2])
    context.dispatch(doubling(context.create_graph_builder()), {"x": x}, {"y": y})
    assert (y.__dlpack_device__(), context.read_tensor(y).tolist()) == ((2, 0), [2, 4])


def test_what_dispatch_refuses(context):
    graph, other = doubling(context.create_graph_builder()), webnn.ML().create_context()
    x, y, gone = (context.create_tensor([2], "float32") for _ in range(3))
    gone.destroy()
    gone.destroy()
    for message, inputs, outputs in (
        ("bound twice", {"x": x}, {"y": x}),
        ("missing input", {}, {"y": y}),
        ("no input 'unused'", {"x": x, "unused": gone}, {"y": y}),
        ("destroyed", {"x": gone}, {"y": y}),
        ("different MLContext", {"x": other.create_tensor([2], "float32")}, {"y": y}),
        ("constant", {"x": context.create_constant_tensor([2], "float32", [1, 2])}, {"y": y}),
        ("must be float32", {"x": context.create_tensor([2], "int32")}, {"y": y}),
        ("must be 2, got 3", {"x": x}, {"y": context.create_tensor([3], "float32")}),
        ("must be an MLTensor", {"x": np.zeros(2, np.float32)}, {"y": y}),
    ):
        with pytest.raises(NncompError, match=message):
            context.dispatch(graph, inputs, outputs)
    with pytest.raises(ValueError, match="different MLContext"):
        other.compute(graph, {"x": [1, 2]})
    graph.destroy()
    with pytest.raises(webnn.InvalidStateError, match="graph has been destroyed"):
        context.dispatch(graph, {"x": x}, {"y": y})


def test_what_tensors_refuse(context):
    closed, small = context.create_tensor([2], "float32"), context.create_host_tensor([2], "uint4")
    for message, call in (
        ("not readable", lambda: context.read_tensor(closed)),
        ("not writable", lambda: context.write_tensor(closed, [1, 2])),
        ("needs 2 elements", lambda: context.write_tensor(small, b"\1")),
        ("from 0 to 15", lambda: context.write_tensor(small, [1, 16])),
        ("not uint4", lambda: context.write_tensor(small, np.array([1, 257]))),
        ("from 1", lambda: context.create_tensor([0], "float32")),
        ("one of float32", lambda: context.create_tensor([1], "float64")),
        ("past the limit", lambda: context.create_tensor([1 << 30] * 2, "float32")),
    ):
        with pytest.raises(NncompError, match=message):
            call()
    builder = context.create_graph_builder()
    context.destroy()
    for call in (small.read, context.create_graph_builder, lambda: builder.constant(1)):
        with pytest.raises(webnn.InvalidStateError, match="destroyed"):
            call()


def test_what_a_builder_refuses():
    builder = webnn.MLGraphBuilder.new_uncompiled()
    x = builder.input("x", [2], "float32")
    y = builder.relu(x)
    for message, call in (
        ("already an input", lambda: builder.input("x", [1], "int8")),
        ("needs a name", lambda: builder.input("", [1], "int8")),
        ("needs 3 elements", lambda: builder.constant([1, 2], [3])),
        ("must map names", lambda: builder.build({})),
        ("needs a name", lambda: builder.build({"": y})),
        ("is an input or a constant", lambda: builder.build({"y": x})),
    ):
        with pytest.raises(NncompError, match=message):
            call()
    graph = builder.build({"y": y})
    for call in (lambda: builder.build({"y": y}), lambda: builder.relu(x)):
        with pytest.raises(RuntimeError, match="already called"):
            call()
    assert (y.shape, y.data_type, y.name, x.name) == ([2], "float32", None, "x")
    assert nncomp.compile(graph).load()([-1, 1]).numpy().tolist() == [0, 1]


def test_constants_are_copied_and_scalars_saturate(context):
    builder, data = context.create_graph_builder(), np.array([1, 2], np.int8)
    held = context.create_constant_tensor([2], "int8", data)
    total = builder.add(builder.constant(data), builder.constant(held))
    data[:] = 0
    graph = builder.build({"y": builder.sub(builder.constant(300, data_type="int8"), total)})
    assert context.compute(graph, {})["y"].tolist() == [125, 123]


def test_limits_cover_the_specification(context):
    limits = context.op_support_limits()
    extras = {"squeeze", "unsqueeze", "shape", "globalAveragePool", "globalMaxPool"}
    general = {"preferredInputLayout", "maxTensorByteLength", "input", "constant", "output"}
    assert len(set(limits) - extras - general) == 95
    assert limits["conv2d"]["filter"]["rankRange"] == {"min": 4, "max": 4}
    assert limits["isNaN"]["output"]["dataTypes"] == ["uint8"]


def test_the_asynchronous_context(context):
    async def run(wrapper):
        x, y = (wrapper.create_tensor([2], "float32") for _ in range(2))
        graph = doubling(wrapper.create_graph_builder())
        calls = wrapper.write_tensor_async(x, [3, 4]), wrapper.dispatch(graph, {"x": x}, {"y": y})
        return (await asyncio.gather(*calls, wrapper.read_tensor_async(y)))[-1]

    assert asyncio.run(run(webnn.AsyncMLContext(context))).tolist() == [6, 8]


TEXT = """webnn_graph "all of it" v1 @quantized {
  outputs { a, b; x }
  nodes {
    h = gemm(x, layer.w, c=half, bTranspose=true);  # a comment
    h = concat(h, h, axis=1);
    [a, rest] = split(h, splits=[1, 3], axis=1);
    real = dequantizeLinear(small, one);
    b = cast(real, type="int32");
  }
  consts {
    layer.w: f32[2, 2] @weights("layer.w");
    half: f32[] @scalar(0.5);
    one: f32[1] @scalar(1);
    small: i4[3] @bytes([241, 8]);
  }
  inputs { x: f32[dyn("batch", 4), 2]; }
}
"""


@pytest.fixture
def text_file(tmp_path):
    weights = {"layer_w": np.array([[1, 2], [3, 4]], ml_dtypes.bfloat16)}
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    (path := tmp_path / "mon modèle.webnn").write_text(TEXT)
    return path


@pytest.mark.parametrize("spelling", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n")])
def test_reading_text_and_writing_it_again(context, text_file, spelling):
    text_file.write_bytes(spelling.encode())
    webnn.MLGraph.load(text_file).save(again := text_file.with_name("again.webnn"))
    for graph in map(context.load_graph, (text_file, again)):
        assert graph.input_descriptors["x"]["shape"] == [{"name": "batch", "maxSize": 4}, 2]
        results = context.compute(graph, {"x": [[1, 1], [0, 1]]})
        expected = {"a": [[3.5], [2.5]], "b": [1, -1, -8], "x": [[1, 1], [0, 1]]}
        assert {name: y.tolist() for name, y in results.items()} == expected
        with pytest.raises(NncompError, match="batch must be at most 4"):
            context.compute(graph, {"x": np.zeros((5, 2))})


def test_a_resized_tensor_serves_a_dynamic_size(context):
    builder = context.create_graph_builder()
    graph = builder.build({"y": builder.neg(builder.input("x", [{"name": "n", "maxSize": 8}]))})
    x, y = (context.create_host_tensor([2], "float32") for _ in range(2))
    context.write_tensor(x, [1, 2])
    for tensor in (x, y):
        context.resize_tensor(tensor, [3])
    context.dispatch(graph, {"x": x}, {"y": y})
    assert context.read_tensor(y).tolist() == [-1, -2, 0]


@pytest.mark.parametrize(
    "old, new, message",
    [
        ("axis=1);\n    [", "axis=1)\n    [", "line 6, column 5: did not expect '\\['"),
        ("gemm", "gemn", "line 4: there is no operator 'gemn'; did you mean 'gemm'"),
        ("bTranspose", "bTransposed", "did you mean 'bTranspose'"),
        ("c=half", "c=whole", "no operand 'whole'"),
        ("[1, 3]", "[1, 2]", r"line 6: split \[a\]"),
        ("[a, rest]", "a", "2 results for 1 names"),
        ("[241, 8]", "[241]", "takes 2 bytes"),
        ("f32[2, 2]", "f32[4, 1]", r"is bfloat16\[2, 2\]"),
        ('"layer.w"', '"other"', "no weights match 'other'"),
        (" v1", " v9", "version v9"),
        (TEXT, "{}", "is JSON"),
        (TEXT, TEXT[:200], "the end of the file"),
    ],
)
def test_faults_in_text_are_placed(text_file, old, new, message):
    text_file.write_text(TEXT.replace(old, new))
    with pytest.raises(NncompError, match=message):
        nncomp.load(text_file)


def test_text_holds_any_label_and_its_constants(context, tmp_path):
    builder = webnn.MLGraphBuilder.new_uncompiled()
    y = builder.add(builder.input("t1", [1]), builder.constant([2]), label='"); #\n\\ é Infinity')
    y = builder.clamp(y, -np.inf, np.nan)
    (path := tmp_path / "g.webnn").write_text(builder.rustnn_webnn_text_for_outputs({"t1": y}))
    assert context.compute(context.load_graph(path), {"t1": [1]})["t1"].tolist() == [3]
    assert '"); #\n\\ é Infinity' in [value.name for value in nncomp.load(path).values]
    with pytest.raises(NncompError, match="cannot hold the name 'a b'"):
        builder.save({"a b": y}, path)


@pytest.mark.skipif(not SHARED_DATA.exists(), reason="the samples are not beside the project")
def test_other_tools_samples(context, command, tmp_path):
    for source in (SHARED_DATA / "webnn-text").iterdir():
        shutil.copyfile(source, tmp_path / source.name)
    results = context.compute(context.load_graph("sample_graph.webnn"), {"lhs": [[1, 2], [3, 4]]})
    assert results["sum"].tolist() == [[2, 3], [4, 5]]
    assert "resnet_head.weights" in command("compile", "resnet_head.webnn")[0]
    listed = json.loads((tmp_path / "resnet_head.manifest.json").read_text())["tensors"]
    w, b, x = random_array(listed["W"]["shape"]) / 50, random_array(1000), random_array((1, 2048))
    (tmp_path / "resnet_head.weights").write_bytes(b"WGWT\1\0\0\0" + w.tobytes() + b.tobytes())
    assert command("compile", "resnet_head.webnn")[0] == 0
    powers = np.exp(x @ w + b)
    assert_close(nncomp.load_module("resnet_head.nnc")(x), powers / powers.sum())
