"""Random ops draw fresh numbers, which a seed makes repeatable."""

import pickle

import numpy as np
import onnx
import pytest
from hosts import run_c, run_exported
from support import assert_close, assert_compiles, graph_of, onnx_model, run_python

import nncomp
from nncomp.ir import evaluate, format_graph, ops, parse_graph
from nncomp.runtime.loading import read_manifest

X = np.zeros(16, np.float32)
NOISE = "g (float[n] x) => (float[n] y) { y = RandomUniformLike %s (x) }"
LOOPS = """
g (float[16] x) => (float[3, 2, 16] inner, float[3, 16] middle, float[16] outer)
<int64 three = {3}, int64 two = {2}>
{
    outer = RandomNormalLike(x)
    inner, middle = Loop(three, "") <body = a (int64 i, bool c) => (bool d, rows, row) {
        d = Identity(c)
        row = RandomNormal <shape = [16] %s> ()
        rows = Loop(two, "") <body = b (int64 j, bool e) => (bool f, noise) {
            f = Identity(e)
            noise = RandomNormalLike(x)
        }>
    }>
}
"""


@pytest.fixture(scope="module")
def noise():
    return nncomp.compile(onnx_model(NOISE % ""))


def draws(module, count=3):
    return np.array([module(X) for _ in range(count)])


def are_distinct(*arrays):
    rows = np.concatenate([np.reshape(x, (-1, 16)) for x in arrays])
    return len(np.unique(rows, axis=0)) == len(rows)


def test_the_distributions():
    keys, size = map(ops.random_key, range(4)), (100_000,)
    makers = ops.random_uniform, ops.random_normal
    graph = graph_of(*(f(size, next(keys), t) for t in ("float32", "float64") for f in makers))
    module = nncomp.compile(graph).load(seed=0)
    first, second = (np.array(module(), float) for _ in range(2))
    assert_close(first, np.array(list(evaluate(graph, {}).values()), float))
    for uniform, normal in first.reshape(2, 2, -1):
        assert np.histogram(uniform, 10, (0, 1))[0] == pytest.approx([10_000] * 10, rel=0.04)
        moments = normal.mean(), normal.std(), (normal**4).mean(), (normal[1:] * normal[:-1]).mean()
        assert moments == pytest.approx((0, 1, 3, 0), abs=0.1)
    assert np.abs(np.corrcoef([*first, *second]) - np.eye(8)).max() < 0.02


def test_calls_and_modules_differ_unless_seeded(noise):
    assert are_distinct(draws(noise.load()), draws(noise.load()))
    seeded = draws(noise.load(seed=7))
    assert are_distinct(seeded, draws(noise.load(seed=2**64 - 1)))
    np.testing.assert_array_equal(draws(noise.load(1, seed=7)), seeded)
    for seed in (-1, 2**64, 0.5):
        with pytest.raises(nncomp.NncompError, match="seed must be"):
            noise.load(seed=seed)


def test_a_seed_in_the_model():
    artifact = nncomp.compile(onnx_model(NOISE % "<seed = 4.0>"))
    first = draws(artifact.load())
    assert are_distinct(first)
    np.testing.assert_array_equal(draws(artifact.load(seed=1)), first)


def test_a_pickle_goes_on_where_its_module_was(noise):
    (seeded := noise.load(seed=3))(X)
    np.testing.assert_array_equal(draws(pickle.loads(pickle.dumps(seeded))), draws(seeded))
    assert are_distinct(draws(pickle.loads(pickle.dumps(fresh := noise.load()))), draws(fresh))


def test_forked_workers_differ(noise, tmp_path):
    noise.save(tmp_path / "noise.nnc")
    script = """
        import os, sys, nncomp
        module = nncomp.load_module(sys.argv[1])
        if os.fork():
            os.wait()
        print(module([0, 0]).numpy().tolist())
    """
    first, second = run_python(script, tmp_path / "noise.nnc").splitlines()
    assert first != second


def test_only_a_random_artifact_needs_the_newer_format(noise, tmp_path):
    noise.save(tmp_path / "noise.nnc")
    nncomp.compile(graph_of(-ops.Input("x", "float32", (2,)))).save(tmp_path / "plain.nnc")
    assert [read_manifest(tmp_path / f"{x}.nnc")["version"] for x in ("plain", "noise")] == [1, 2]
    assert [x.name for x in nncomp.load_module(tmp_path / "noise.nnc").inputs] == ["x"]


@pytest.mark.parametrize("seed", ["", ", seed = 1.0"])
def test_each_step_of_a_loop_differs(seed):
    graph = parse_graph(format_graph(nncomp.load(onnx_model(LOOPS % seed))))
    module = assert_compiles(graph, {"x": X})
    assert are_distinct(*module(X), *module(X))


def test_on_a_gpu(any_gpu):
    graph = nncomp.load(onnx_model(LOOPS % ""))
    module = assert_compiles(graph, {"x": X}, target="cuda")
    assert are_distinct(*module(X), *module(X))


@pytest.mark.gpu
def test_a_gpu_draws_what_a_cpu_does(real_gpu, noise):
    on_gpu = nncomp.compile(onnx_model(NOISE % ""), "cuda").load(seed=5)
    np.testing.assert_array_equal(draws(on_gpu), draws(noise.load(seed=5)))


def test_ops_of_one_name_differ():
    model = onnx_model(
        """g (float[16] x) => (float[16] a, float[16] b) {
            [same] a = RandomUniformLike(x)
            [same] b = RandomUniformLike(x)
        }"""
    )
    assert are_distinct(*nncomp.compile(model).load()(X))


def test_rounding_does_not_reach_the_upper_bound():
    model = onnx_model(NOISE.replace("float[n] y", "float16[n] y") % "<dtype = 10>")
    drawn = nncomp.compile(model).load(seed=0)(np.zeros(100_000, np.float32)).numpy()
    assert drawn.min() >= 0
    assert 0.999 < drawn.max() < 1


def test_bernoulli_gives_one_with_its_probability():
    model = onnx_model("g (float[3, n] p) => (float[3, n] y) { y = Bernoulli(p) }")
    drawn = nncomp.compile(model).load(seed=0)(np.float32([[0], [0.2], [1]]).repeat(10_000, 1))
    assert drawn.numpy().mean(1) == pytest.approx([0, 0.2, 1], rel=0.05, abs=0)


def test_the_commands(command):
    onnx.save(onnx_model(NOISE % ""), "noise.onnx")
    np.savez("in.npz", x=X)
    assert "Every output is within" in command("verify", "noise.onnx")[1]
    assert "Every pass" in command("verify", "noise.onnx", "--bisect")[1]
    command("compile", "noise.onnx")
    command("run", "noise.nnc", "--inputs", "in.npz", "-o", "out.npz", "--seed", "3")
    with np.load("out.npz") as stored:
        assert_close(stored["y"], nncomp.load_module("noise.nnc", seed=3)(X))


def test_from_c(noise, tmp_path):
    assert are_distinct(*(run_exported(tmp_path, noise, {"x": X})[1] for _ in range(2)))
    body = """
    float x[16];
    model_model *model = model_create(1);
    for (int run = 0; run < 4; run++) {
        nncomp_tensor y = {0};
        if (run % 2 == 0) model_seed(model, 9);
        assert(!model_run(model, &(nncomp_tensor){x, {16}}, &y));
        fwrite(y.data, 4, 16, stdout);
    }
    """
    printed = run_c(tmp_path, ["model.h"], body, "model")
    assert printed == 2 * draws(noise.load(seed=9), 2).tobytes()
