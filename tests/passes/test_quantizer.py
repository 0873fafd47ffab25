"""The quantiser, through `compile`."""

import zipfile

import numpy as np
import pytest

import nncomp
from nncomp.ir import Graph, evaluate, format_graph, ops
from nncomp.ir.value import named
from nncomp.passes import current_settings, default_pipeline
from nncomp.runtime.errors import InputError
from nncomp.runtime.loading import read_manifest
from nncomp.tools.cache import load_compiled
from nncomp.tools.samples import relative_error

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape, np.float32)


def two_layers():
    x = ops.Input("x", "float32", (3, 256))
    with named("block.0/first"):
        y = x @ ops.Constant(normal(256, 320))
    with named("block.10/second"):
        z = x @ ops.Constant(normal(256, 320))
    return Graph([x], {"y": y, "z": z})


@pytest.mark.parametrize(("mode", "least", "most"), [("int8", 1e-3, 0.02), ("int4", 0.03, 0.09)])
def test_a_layer_is_rounded_unless_it_is_kept(mode, least, most):
    graph, inputs = two_layers(), {"x": normal(3, 256)}
    actual = nncomp.compile(graph, quantize=mode, keep_float=["block.0"]).load().run(inputs)
    expected = evaluate(graph, inputs)
    assert relative_error(np.asarray(actual["y"]), expected["y"]) < 1e-6
    assert least < relative_error(np.asarray(actual["z"]), expected["z"]) < most


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "there are int8 and int4"),
        ({"quantize": True}, "there are int8 and int4"),
        ({"keep_float": ["block.0"]}, "keep_float needs quantize"),
        ({"calibration": []}, "calibration needs quantize"),
        ({"quantize": "int8", "keep_float": ["block.1"]}, "there is no layer 'block.1'"),
        ({"quantize": "int8", "keep_float": 3}, "a list of layers' names"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        nncomp.compile(two_layers(), **options)


def stored_bytes(model, folder, **options):
    nncomp.compile(model, **options).save(folder / "model.nnc")
    with zipfile.ZipFile(folder / "model.nnc") as container:
        return container.getinfo(
            read_manifest(folder / "model.nnc")["variants"][0]["weights"]
        ).file_size


def language_model(rows, table, matrix):
    tokens = ops.Input("tokens", "int64", (rows,))
    hidden = ops.Gather(ops.Constant(table), tokens, 0) @ ops.Constant(matrix)
    return Graph([tokens], {"logits": hidden @ ops.Constant(table.T)})


@pytest.mark.parametrize(
    ("options", "bytes_each", "error"),
    [
        ({"quantize": "int8"}, 1.35, 0.03),
        ({"quantize": "int4"}, 1.35, 0.1),
        ({"quantize": "int8", "precision": "bfloat16"}, 1.35, 0.03),
        ({"precision": "bfloat16"}, 2.1, 0.01),
        ({"precision": "float16"}, 2.1, 0.001),
    ],
)
def test_functions_share_a_layer_and_a_tied_table(tmp_path, options, bytes_each, error):
    table, matrix = normal(1001, 104), normal(104, 104)
    graphs = {name: language_model(rows, table, matrix) for name, rows in (("a", 1), ("b", 40))}
    assert stored_bytes(graphs, tmp_path, **options) < bytes_each * (table.size + matrix.size)
    module = nncomp.load_module(tmp_path / "model.nnc")
    for name, tokens in (("a", np.int64([1000])), ("b", np.arange(-5, 35))):
        expected = table[tokens] @ matrix @ table.T
        assert relative_error(module[name](tokens).numpy(), expected) < error
    with pytest.raises(InputError, match="1001"):
        module["a"](np.int64([1001]))


@pytest.mark.parametrize(
    ("options", "bytes_each"), [({"quantize": "int8"}, 1.1), ({"precision": "bfloat16"}, 2.1)]
)
def test_a_table_alone_is_narrowed(tmp_path, options, bytes_each):
    tokens, table = ops.Input("tokens", "int64", (2, 3)), normal(700, 100) * normal(700, 1)
    graph = Graph([tokens], {"y": ops.Gather(ops.Constant(table), tokens, 0)})
    assert stored_bytes(graph, tmp_path, **options) < bytes_each * table.size
    at = np.int64([[0, 699, 5], [7, 7, 1]])
    error = np.abs(nncomp.load_module(tmp_path / "model.nnc")(at).numpy() - table[at]).max(-1)
    assert (error <= np.abs(table[at]).max(-1) / 250).all()


def test_what_rounding_would_destroy_stays_float():
    biases = np.where(np.tri(300, dtype=bool), normal(300, 300), np.float32(-1e9))
    matrix = normal(300, 64)
    matrix[3, 4] = np.inf
    at, x = ops.Input("at", "int64", (1,)), ops.Input("x", "float32", (2, 300))
    outputs = {"mask": ops.Gather(ops.Constant(biases), at, 0), "y": x @ ops.Constant(matrix)}
    inputs = {"at": [150], "x": normal(2, 300)}
    actual = nncomp.compile(Graph([at, x], outputs), quantize="int8").load().run(inputs)
    np.testing.assert_array_equal(actual["mask"], biases[[150]])
    np.testing.assert_allclose(actual["y"], inputs["x"] @ matrix, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_state_passes_through_quantised_layers(dtype):
    past, matrix = ops.Input("past", dtype, (1, 128)), (normal(128, 128) / 16).astype(dtype)
    graph = Graph([past], {"present": (y := ops.Tanh(past @ ops.Constant(matrix) + 1)), "y": y})
    session = nncomp.compile(graph, state={"past": "present"}, quantize="int8").load().session()
    expected = np.zeros((1, 128), np.float32)
    for _ in range(3):
        actual, expected = session.run({})["y"], np.tanh(expected @ matrix + 1)
    assert 1e-3 < relative_error(np.asarray(actual, np.float32), expected) < 0.02


def test_the_pass_can_be_replaced():
    def halves(graph):
        assert current_settings().quantization.mode == "int4"
        return graph.with_outputs({name: y * 0.5 for name, y in graph.outputs.items()})

    passes = default_pipeline().before("quantize", halves).without("quantize")
    graph, inputs = two_layers(), {"x": normal(3, 256)}
    actual = nncomp.compile(graph, quantize="int4", passes=passes).load().run(inputs)["y"]
    assert relative_error(2 * np.asarray(actual), evaluate(graph, inputs)["y"]) < 1e-6


def test_the_cache_tells_the_modes_apart(monkeypatch, tmp_path):
    monkeypatch.setenv("NNCOMP_CACHE_DIR", str(tmp_path))
    graph, inputs = two_layers(), {"x": normal(3, 256)}
    modes = [{}, {"quantize": "int8"}, {"quantize": "int4"}]
    results = [load_compiled(graph, nncomp.cpu(), **x).run(inputs)["y"] for x in modes]
    assert len({np.asarray(y).tobytes() for y in results}) == len(list(tmp_path.glob("*.nnc"))) == 3


def test_the_flags(command, tmp_path):
    graph, inputs = two_layers(), {"x": normal(3, 256)}
    (tmp_path / "m.nnir").write_text(format_graph(graph))
    flags = "--quantize", "int8", "--keep-float", "*/first"
    assert not command("compile", str(tmp_path / "m.nnir"), *flags)[0]
    actual, expected = nncomp.load_module(tmp_path / "m.nnc").run(inputs), evaluate(graph, inputs)
    y, z = (relative_error(np.asarray(actual[name]), expected[name]) for name in "yz")
    assert y < 1e-6 and 1e-3 < z < 0.02


def test_features_of_very_different_sizes():
    sizes = np.where(np.arange(256) % 9, 1, 10 ** RANDOM.uniform(-4, 4, 256)).astype(np.float32)
    x, matrix = normal(3, 256) * sizes, normal(256, 64) / sizes[:, None]
    given = ops.Input("x", "float32", x.shape)
    module = nncomp.compile(Graph([given], {"y": given @ ops.Constant(matrix)}), quantize="int8")
    assert 1e-3 < relative_error(module.load()(x).numpy(), x @ matrix) < 0.04
