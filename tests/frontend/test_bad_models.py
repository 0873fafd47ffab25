"""A model that cannot be compiled gets an error that names the cause."""

import sys

import numpy as np
import onnx
import pytest
from support import assert_close, onnx_model, random_array

import nncomp
from nncomp import NncompError
from nncomp.frontend.onnx import survey

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90387606\n"
RELU = "g (float[n] x) => (float[n] y) { y = Relu(x) }"


def test_every_unsupported_op_is_listed_with_its_nodes():
    model = onnx_model("""g (float[2] x) => (float[2] y) {
        [first] a = acme.Frobnicate(x)
        [second] b = acme.Frobnicate(a)
        [third] y = NoSuchOp(b)
    }""")
    with pytest.raises(NncompError, match=r"(?s)NoSuchOp.*'third'.*Frobnicate: 'first', 'second'"):
        nncomp.compile(model)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "is empty"),
        (LFS_POINTER, "Git LFS pointer"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
        (b"PK\x03\x04" + bytes(100), "not an ONNX model"),
        (None, "No such file"),
    ],
)
def test_a_file_that_is_not_a_model(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(NncompError, match=cause):
        nncomp.compile(tmp_path / "model.onnx")


def test_a_model_cut_at_any_byte(tmp_path):
    whole = onnx_model(RELU).SerializeToString()
    for length in range(1, len(whole) - len(b"B\t\n\x05local\x10\x01")):
        (tmp_path / "model.onnx").write_bytes(whole[:length])
        with pytest.raises(NncompError, match="truncated"):
            nncomp.load(tmp_path / "model.onnx")


@pytest.fixture
def folder(tmp_path):
    """A model whose weights are in the file beside it."""
    model = onnx_model("g (float[400] x) => (float[400] y) { y = Add(x, w) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(random_array(400), "w"))
    (folder := tmp_path / "modèle à part").mkdir()
    onnx.save(model, folder / "model.onnx", save_as_external_data=True, location="w.bin")
    return folder


def test_external_weights(folder):
    module = nncomp.compile(folder / "model.onnx").load()
    assert_close(module(np.zeros(400, np.float32)), random_array(400))


def test_external_weights_in_a_download_cache(folder):
    (snapshot := folder.parent / "snapshot").mkdir()
    for name in ("model.onnx", "w.bin"):
        (snapshot / name).symlink_to((folder / name).rename(folder / f"blob-{name}"))
    assert nncomp.load(snapshot / "model.onnx").outputs["y"].shape == (400,)


@pytest.mark.parametrize(
    ("content", "cause"), [(None, "missing"), (bytes(99), "truncated"), (LFS_POINTER, "LFS")]
)
def test_a_damaged_weight_file(folder, content, cause):
    (folder / "w.bin").unlink()
    if content:
        (folder / "w.bin").write_bytes(content)
    with pytest.raises(NncompError, match=rf"'w'.*w\.bin.*{cause}"):
        nncomp.load(folder / "model.onnx")


@pytest.mark.parametrize("route", ["relative", "absolute", "link"])
def test_a_weight_file_outside_the_folder(folder, route):
    outside = (folder / "w.bin").rename(folder.parent / "w.bin")
    (folder / "w.bin").symlink_to(outside)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    location = {"relative": "../w.bin", "absolute": str(outside), "link": "w.bin"}[route]
    model.graph.initializer[0].external_data[0].value = location
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(NncompError, match="outside the model's folder"):
        nncomp.load(folder / "model.onnx")


def nested_functions(depth, calls):
    """Each function calls the next one `calls` times."""
    text = "g (float[2] x) => (float[2] y) { y = local.F0(x) }"
    for level in range(depth):
        callee = f"local.F{level + 1}" if level + 1 < depth else "Neg"
        body = " ".join(f"t{n + 1} = {callee}(t{n})" for n in range(calls))
        text += f'<domain: "local", opset_import: ["": 18, "local": 1]> F{level} (t0) => (t{calls})'
        text += f"{{ {body} }}"
    return onnx_model(text)


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (nested_functions(70, 1), "nest more than 64"),
        (nested_functions(40, 2), "more than 1,000,000 nodes"),
        (onnx_model(RELU.replace("[n]", str([1] * 17))), "rank 17; the limit is 16"),
        (onnx_model(RELU.replace("[n]", str([1 << 30] * 3))), "no memory can hold"),
        (onnx_model(RELU, opset=survey.NEWEST_OPSET + 1), "opset"),
        (onnx_model(RELU.replace("float", "string")), "'x'.*string is not supported"),
        (onnx_model(RELU.replace("Relu(x)", "Relu(z)")), "'z' is never defined"),
        (onnx_model(RELU.replace("Relu(x)", "Add(x, y)")), "'y' depends on itself"),
        (onnx_model(RELU.replace("Relu(x)", "Softmax <axis = 4> (x)")), "'y'.*axis 4"),
        (onnx_model("g (float[2] a, float[3] b) => (float y) { [sum] y = Add(a, b) }"), "'sum'"),
    ],
)
def test_a_malformed_or_oversized_model(model, cause):
    with pytest.raises(NncompError, match=cause):
        nncomp.compile(model)


def test_folding_does_not_inflate_a_small_model(tmp_path):
    model = onnx_model("""g (float[1] x) => (float[20000, 20000] y) <int64[2] s = {20000, 20000}> {
        ones = ConstantOfShape <value = float[1] {1}> (s)
        twice = Add(ones, ones)
        y = Mul(twice, x)
    }""")
    nncomp.compile(model).save(tmp_path / "model.nnc")
    assert (tmp_path / "model.nnc").stat().st_size < 100_000


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"shapes": {"xx": (1,)}}, "did you mean 'x'"),
        ({"shapes": {"x": (1, 2)}}, "each of its 1 axes"),
        ({"shapes": {"x": (-1,)}}, "neither a name nor a size"),
        ({"outputs": ["yy"]}, "did you mean 'y'"),
        ({"constants": {"x": np.zeros(2)}}, "expected float32, got float64"),
        ({"target": "cpu:x86-64-v5"}, "did you mean"),
        ({"precision": "float8"}, "precision 'float8'"),
    ],
)
def test_a_wrong_option(options, cause):
    with pytest.raises(NncompError, match=cause):
        nncomp.compile(onnx_model(RELU), **options)


def test_a_missing_linker_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(NncompError, match=r"`cc`.*`cross` extra"):
        nncomp.compile(onnx_model(RELU))
