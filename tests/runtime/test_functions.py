"""Artifacts with several functions, metadata and attached files."""

import pickle

import numpy as np
import onnx
import pytest
from streaming import counter
from support import assert_close, onnx_model, random_array, random_inputs, tensor, weights

import nncomp
from nncomp import runtime
from nncomp.ir import Graph, evaluate, ops, symbol
from nncomp.tools.samples import relative_error

WEIGHTS = random_array((256, 384))


def layer(rows, activation):
    x = tensor("x", rows, 256)
    return Graph([x], {"y": activation(x @ ops.constant(WEIGHTS))})


@pytest.mark.parametrize("rows", [(1, 64), (symbol("n"), 1), (3, 500)])
@pytest.mark.parametrize("target", ["cpu", "cpu:x86-64-v4", "cpu:aarch64"])
def test_a_layer_that_two_functions_share_is_stored_once(rows, target, tmp_path):
    models = {"encode": layer(rows[0], ops.Tanh), "decode": layer(rows[1], ops.Neg)}
    nncomp.compile(models, target).save(tmp_path / "model.nnc")
    assert (tmp_path / "model.nnc").stat().st_size < 1.5 * WEIGHTS.nbytes


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_shared_layers_give_each_functions_own_results(precision):
    def model(batch, side):
        x = tensor("x", batch, 32, side, side)
        y = ops.Conv(x, weights(64, 32, 3, 3), (1, 1), (1, 1), (1, 1), (1, 1), 1)
        return Graph([x], {"y": ops.Transpose(y, (0, 2, 3, 1)) @ weights(64, 96)})

    models = {"small": model(1, 1), "large": model(2, 30)}
    artifact = nncomp.compile(models, precision=precision)
    alone = nncomp.compile(model(symbol("n"), symbol("s")), precision=precision)
    sizes = [sum(x.nbytes for x in next(iter(y._weights.values()))) for y in (artifact, alone)]
    assert sizes[0] <= sizes[1]
    for name, graph in models.items():
        inputs = random_inputs(graph)
        actual, expected = artifact.load()[name](**inputs), evaluate(graph, inputs)["y"]
        assert relative_error(np.asarray(actual), expected) < (
            1e-5 if precision == "float32" else 2e-2
        )


def check_functions(module):
    x = random_array((2, 256))
    assert list(module.functions) == ["encode", "decode"]
    assert [spec.shape for spec in module.functions["encode"].outputs] == [(2, 384)]
    assert_close(module["encode"](x), np.tanh(x @ WEIGHTS))
    assert_close(module.get_function("decode").run({"x": x})["y"], -(x @ WEIGHTS))
    assert_close(module.decode(x=x), -(x @ WEIGHTS))
    with pytest.raises(runtime.InputError, match=r"no 'main'.*'encode'"):
        module(x)
    with pytest.raises(runtime.InputError, match="did you mean 'encode'"):
        module["encoder"]
    assert module.time_evaluator(func_name="decode", dev=module.device, number=1)(x).mean > 0


def test_each_function_is_called_by_name(tmp_path):
    artifact = nncomp.compile({"encode": layer(2, ops.Tanh), "decode": layer(2, ops.Neg)})
    artifact.save(tmp_path / "model.nnc")
    check_functions(pickle.loads(pickle.dumps(runtime.load_module(tmp_path / "model.nnc"))))


def test_functions_on_a_gpu(any_gpu):
    x = tensor("x", 5)
    models = {"other": Graph([x], {"y": -x}), "main": Graph([x], {"z": x * 2})}
    module, data = nncomp.compile(models, "cuda").load(), random_array((5,))
    assert_close(module["other"](data), -data)
    assert_close(module.session()(data), data * 2)


def test_one_function_writes_a_state_that_another_reads():
    x, memory = tensor("x", symbol("n"), 2), tensor("memory", symbol("m"), 2)
    models = {
        "encode": Graph([x], {"encoded": x * 2}),
        "decode": Graph([memory], {"y": ops.reduce(memory, "sum", [0])}),
        "plain": Graph([x], {"y": -x}),
    }
    module = nncomp.compile(models, state={"memory": "encoded"}).load()
    session = module.session()
    with pytest.raises(runtime.InputError, match="state 'memory' has no size yet"):
        session["decode"]()
    for length in (3, 5):
        session["encode"](data := random_array((length, 2)))
        assert_close(session["decode"](), 2 * data.sum(0, keepdims=True))
    assert_close(module["plain"](data), -data)


def test_only_what_an_old_runtime_would_misread_has_a_new_version():
    def version(model, **options):
        return nncomp.compile(model, **options)._manifest["version"]

    assert version({"main": counter()}, metadata={"a": "b"}, attachments={"c": b"d"}) == 1
    assert version({"step": counter()}) == version(counter(), state={"count": "next"}) == 3


def test_metadata_and_attachments_travel_with_the_model(tmp_path):
    model = onnx_model("g (float[2] x) => (y) { y = Neg(x) }")
    onnx.helper.set_model_props(model, {"labels": "chat, café", "rate": "8000"})
    (tmp_path / "vocabulary.txt").write_bytes(b"\xff\x00a")
    attachments = {"../v": tmp_path / "vocabulary.txt", "empty": b""}
    artifact = nncomp.compile(
        nncomp.load(model), metadata={"rate": "16000"}, attachments=attachments
    )
    artifact.save(tmp_path / "model.nnc")
    artifact.export_library(tmp_path / "libmodel.so")
    for name in ("model.nnc", "libmodel.so"):
        module = pickle.loads(pickle.dumps(runtime.load_module(tmp_path / name)))
        assert module.metadata == {"labels": "chat, café", "rate": "16000"}
        assert module.attachments == {"../v": b"\xff\x00a", "empty": b""}
        assert_close(module.main([1, 2]), np.float32([-1, -2]))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ({}, {}, "functions need names"),
        ({"a": "absent.onnx", "b": None}, {}, "function 'a': .*absent"),
        ({"a": None, "b": None}, {"shapes": {}}, "nncomp.load"),
        (None, {"metadata": {"rate": 8000}}, "only text"),
        (None, {"attachments": ["absent.txt"]}, "cannot attach .*absent.txt"),
        (None, {"attachments": "one.txt"}, "a list of paths"),
    ],
)
def test_mistakes_are_named(model, options, message):
    with pytest.raises(nncomp.NncompError, match=message):
        nncomp.compile(model, **options)
