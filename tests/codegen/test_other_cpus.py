"""Cross-compiling, several targets in one artifact, and CPUs that lack features: all emulated."""

import re
import shutil
import sys

import numpy as np
import pytest
from hosts import FOREIGN, NATIVE, emulator, need, run, run_exported, run_unpacked
from quantized_cases import quantized
from support import assert_close, graph_of, random_inputs, tensor, weights

import nncomp
from nncomp.examples import small_cnn, small_transformer
from nncomp.ir import evaluate, ops
from nncomp.runtime.loading import read_manifest

WITH_FMA = {"aarch64": "cpu:aarch64", "x86_64": "cpu:x86-64-v3"}
VECTOR_FMA = {"aarch64": r"fmla\s+v\d+\.4s", "x86_64": r"vfmadd\d+ps.*ymm"}
LEVELS = ["cpu:x86-64-v2", "cpu:x86-64-v4", "cpu:x86-64-v3"]
DENSE = graph_of(ops.Tanh(tensor("x", 9, 70) @ weights(70, 40, scale=0.1)))
INPUTS = random_inputs(DENSE)
EXPECTED = evaluate(DENSE, INPUTS)["y0"]


@pytest.mark.parametrize("make", [small_cnn, small_transformer])
def test_the_other_architecture(tmp_path, make):
    under = emulator(FOREIGN, {"aarch64": "cortex-a72", "x86_64": "Haswell"}[FOREIGN])
    inputs = random_inputs(graph := make(), batch=2, length=19)
    artifact = nncomp.compile(graph, WITH_FMA[FOREIGN], dump=tmp_path / "dump")
    (expected,) = evaluate(graph, inputs).values()
    assert_close(run_exported(tmp_path, artifact, inputs, FOREIGN, under)[1], expected.ravel())
    (assembly,) = (tmp_path / "dump").glob("*.s")
    assert len(re.findall(VECTOR_FMA[FOREIGN], assembly.read_text())) > 50
    with pytest.raises(nncomp.NncompError, match=f"on {FOREIGN}, and this is linux on {NATIVE}"):
        artifact.load()


def assert_runs_on_arm(folder, graph, inputs, extensions, tolerance=1e-5, **options):
    need("qemu-aarch64")
    nncomp.compile(graph, f"cpu:aarch64{extensions}", **options).save(path := folder / "model.nnc")
    assert read_manifest(path)["variants"][0]["target"] == f"cpu:aarch64{extensions}"
    (given,), (expected,) = inputs.values(), evaluate(graph, inputs).values()
    cpu = "max" if extensions else "cortex-a72"
    assert_close(run_unpacked(folder, path, given, expected, "aarch64", cpu), expected, tolerance)


@pytest.mark.parametrize("make", [small_cnn, small_transformer])
def test_bfloat16_on_arm(tmp_path, make):
    inputs = random_inputs(graph := make(), batch=2, length=19)
    assert_runs_on_arm(tmp_path, graph, inputs, "+bf16", 2e-2, precision="bfloat16")


def test_weights_of_four_bits_on_arm(tmp_path):
    x, w = tensor("x", 9, 256), quantized(256, 263, zeros=True)
    graph = graph_of(x @ w + ops.Slice(x, 0, 4, 1) @ w)  # many rows, and one
    assert_runs_on_arm(tmp_path, graph, random_inputs(graph), "")


def integer_product():
    random, x = np.random.default_rng(0), tensor("x", 13, 50, dtype="uint8")
    w = ops.constant(random.integers(-128, 128, (50, 21)), "int8")
    inputs = {"x": random.integers(0, 256, (13, 50)).astype(np.uint8)}
    return ops.integer_product(x @ w, x.like(3), w.like(0)), inputs


@pytest.mark.parametrize("extensions", ["", "+dotprod", "+i8mm"])
def test_integer_products_on_arm(tmp_path, extensions):
    product, inputs = integer_product()
    assert_runs_on_arm(tmp_path, graph_of(product), inputs, extensions)


@pytest.mark.parametrize("extensions", ["", "+dotprod"])
def test_integer_depthwise_convolution_on_arm(tmp_path, extensions):
    random, x = np.random.default_rng(0), tensor("x", 1, 7, 5, 9, dtype="uint8")
    w = ops.constant(random.integers(-128, 128, (7, 1, 3, 3)), "int8")
    conv = ops.Conv(x, w, (1, 1), (1, 1), (1, 1), (1, 1), 7)
    dense = x @ ops.constant(np.eye(9), "int8")  # without it, the artifact needs no extension
    graph = graph_of(ops.integer_product(conv, x.like(3), w.like(0)) + dense)
    inputs = {"x": random.integers(0, 256, x.shape).astype(np.uint8)}
    assert_runs_on_arm(tmp_path, graph, inputs, extensions)


@pytest.mark.parametrize(("cpu", "chosen"), [("cortex-a53", ""), ("cortex-a76", "+dotprod")])
def test_an_arm_library_picks_by_features(tmp_path, cpu, chosen):
    (product, inputs), under = integer_product(), emulator("aarch64", cpu)
    graph = graph_of(ops.cast(product, "float32"))
    artifact = nncomp.compile(graph, ["cpu:aarch64", "cpu:aarch64+dotprod"])
    target, output = run_exported(tmp_path, artifact, inputs, "aarch64", under)
    assert target == f"cpu:aarch64{chosen}"
    assert_close(output, evaluate(graph, inputs)["y0"].ravel())


@pytest.fixture(scope="module")
def levels():
    need("qemu-x86_64")
    return nncomp.compile(DENSE, LEVELS)


def load_in_python(folder, artifact, cpu):
    if NATIVE != "x86_64":
        pytest.skip("needs a Python for x86-64")
    artifact.save(folder / "model.nnc")
    np.save(folder / "x.npy", INPUTS["x"])
    script = (
        "import numpy, nncomp; module = nncomp.load_module('model.nnc')\n"
        "numpy.save('y.npy', module(numpy.load('x.npy'))); print(module._variant['target'])"
    )
    target = run(folder, *emulator("x86_64", cpu), sys.executable, "-c", script)
    return target.decode().strip(), np.load(folder / "y.npy").ravel()


def load_in_c(folder, artifact, cpu):
    return run_exported(folder, artifact, INPUTS, "x86_64", emulator("x86_64", cpu))


@pytest.mark.parametrize("load", [load_in_python, load_in_c])
@pytest.mark.parametrize(("cpu", "level"), [("Nehalem", 2), ("Haswell", 3)])
def test_an_older_cpu_gets_the_older_variant(tmp_path, levels, load, cpu, level):
    target, output = load(tmp_path, levels, cpu)
    assert target == f"cpu:x86-64-v{level}"
    assert_close(output, EXPECTED.ravel())


@pytest.mark.parametrize("load", [load_in_python, load_in_c])
def test_an_older_cpu_refuses_newer_code(tmp_path, load):
    need("qemu-x86_64")
    with pytest.raises(ChildProcessError, match=r"(?s)status 1: .*x86-64-v3 needs .*lacks"):
        load(tmp_path, nncomp.compile(DENSE, "cpu:x86-64-v3"), "Nehalem")


def test_targets_on_the_command_line(command, tmp_path):
    need(f"{FOREIGN}-linux-gnu-gcc")
    both = "--target", "cpu:aarch64", "--target", "cpu:x86-64-v2", "--target", "cpu:aarch64"
    assert not command("compile", "mon modèle.onnx", "-o", "both.nnc", *both)[0]
    variants = read_manifest("both.nnc")["variants"]
    assert sorted(x["target"] for x in variants) == ["cpu:aarch64", "cpu:x86-64-v2"]
    assert variants[0]["weights"] == variants[1]["weights"]
    assert nncomp.load_module("both.nnc")([[-1, 2]]).numpy().tolist() == [[0, 2]]


def test_a_machine_without_a_c_compiler(tmp_path, monkeypatch):
    pytest.importorskip("ziglang", reason="needs nncomp's `cross` extra")
    under = emulator(FOREIGN)
    need(f"{FOREIGN}-linux-gnu-gcc")
    with monkeypatch.context() as bare:
        bare.setenv("PATH", "")
        artifact = nncomp.compile(DENSE, ["cpu", WITH_FMA[FOREIGN]])
        artifact.export_library(tmp_path / "native.so")
        artifact.export_library(tmp_path / "foreign.so", name="model", architecture=FOREIGN)
    assert_close(nncomp.load_module(tmp_path / "native.so")(**INPUTS), EXPECTED)
    monkeypatch.setattr(
        artifact, "export_library", lambda path, **_: shutil.copy(tmp_path / "foreign.so", path)
    )
    assert_close(run_exported(tmp_path, artifact, INPUTS, FOREIGN, under)[1], EXPECTED.ravel())
