"""NEON code and Arm's dot products, under an emulator and through the C calling convention."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, graph_of, random_inputs, tensor

import nncomp
from nncomp.examples import small_cnn, small_transformer
from nncomp.ir import evaluate, ops

pytestmark = pytest.mark.skipif(
    not all(map(shutil.which, ("qemu-aarch64", "aarch64-linux-gnu-gcc"))),
    reason="needs Debian's qemu-user and gcc-aarch64-linux-gnu",
)


def assert_runs_on_arm(folder, graph, inputs, extensions, tolerance=1e-5, **options):
    nncomp.compile(graph, f"cpu:aarch64{extensions}", **options).save(folder / "model.nnc")
    with zipfile.ZipFile(folder / "model.nnc") as container:
        for name in container.namelist():
            (folder / Path(name).name).write_bytes(container.read(name))
    assert f'"cpu:aarch64{extensions}"' in (folder / "manifest.json").read_text()
    source, host = Path(__file__).with_name("data") / "run_artifact.c", folder / "host"
    subprocess.run(["aarch64-linux-gnu-gcc", source, "-o", host], check=True)
    (given,), (expected,) = inputs.values(), evaluate(graph, inputs).values()
    given.tofile(folder / "input.bin")
    emulator = ["qemu-aarch64", "-cpu", "max" if extensions else "cortex-a72"]
    command = [*emulator, "-L", "/usr/aarch64-linux-gnu", host, folder, expected.ndim, *given.shape]
    output = subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout
    assert_close(np.frombuffer(output, expected.dtype).reshape(expected.shape), expected, tolerance)


@pytest.mark.parametrize("make", [small_cnn, small_transformer])
@pytest.mark.parametrize(
    ("extensions", "precision", "tolerance"), [("", "float32", 1e-5), ("+bf16", "bfloat16", 2e-2)]
)
def test_whole_models(tmp_path, make, extensions, precision, tolerance):
    inputs = random_inputs(graph := make(), batch=2, length=19)
    assert_runs_on_arm(tmp_path, graph, inputs, extensions, tolerance, precision=precision)


@pytest.mark.parametrize("extensions", ["", "+dotprod", "+i8mm"])
def test_integer_products(tmp_path, extensions):
    random, x = np.random.default_rng(0), tensor("x", 13, 50, dtype="uint8")
    w = ops.constant(random.integers(-128, 128, (50, 21)), "int8")
    graph = graph_of(ops.integer_product(x @ w, x.like(3), w.like(0)))
    inputs = {"x": random.integers(0, 256, (13, 50)).astype(np.uint8)}
    assert_runs_on_arm(tmp_path, graph, inputs, extensions)
