"""Files that earlier releases wrote. The expected results are ONNX Runtime's."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from fixtures import make_control  # noqa: F401 (it defines the stored graphs' custom ops)
from hosts import FOREIGN, NATIVE, run_exported, run_unpacked
from support import assert_close, assert_compiles, run_python

import nncomp
from nncomp.codegen.artifact import read_artifact
from nncomp.ir import ops
from nncomp.ir.text import TEXT_VERSION
from nncomp.runtime.archive import FORMAT_VERSION
from nncomp.runtime.loading import read_manifest
from nncomp.schedules.choices import Choices
from nncomp.targets import resolve_target
from nncomp.tools.tuning import CACHE_VERSION, Tuner

FIXTURES = Path(__file__).parents[1] / "fixtures"


def stored(*patterns, architecture=None):
    paths = sorted(path for pattern in patterns for path in FIXTURES.glob(f"*/{pattern}"))
    if architecture:
        paths = [x for x in paths if architecture in architectures(x)]
    assert paths
    return paths


def architectures(path):
    return {variant.get("architecture", "cuda") for variant in read_manifest(path)["variants"]}


def each(paths):
    return pytest.mark.parametrize("path", paths, ids=lambda x: f"{x.parent.name}/{x.name}")


def example(path):
    with np.load(path.with_name("example.npz")) as arrays:
        return arrays["image"], arrays["scores"]


def test_every_version_has_a_file():
    def up_to(version):
        return set(range(1, version + 1))

    for architecture in (NATIVE, FOREIGN):
        artifacts = stored("*.nnc", architecture=architecture)
        assert {read_manifest(x)["version"] for x in artifacts} == up_to(FORMAT_VERSION)
    texts = "".join(path.read_text() for path in stored("*.nnir"))
    assert all(f"version({version})" in texts for version in up_to(TEXT_VERSION))
    assert {json.loads(x.read_text())["version"] for x in stored("*.json")} == up_to(CACHE_VERSION)


@each(stored("*.nnc", "*.so", architecture=NATIVE))
def test_artifacts_run_on_each_others_thread_pools(path):
    """The first to load gives a process its support library."""
    script = """
        import sys, pathlib, numpy as np, nncomp
        for path in map(pathlib.Path, sys.argv[1:]):
            example = np.load(path.with_name("example.npz"))
            scores = nncomp.load_module(path, verify=True)(example["image"]).numpy()
            np.testing.assert_allclose(scores, example["scores"], atol=1e-5, rtol=1e-5)
        scores = nncomp.compile(path.with_name("graph.nnir")).load()(example["image"]).numpy()
        print(np.allclose(scores, example["scores"], atol=1e-5, rtol=1e-5))
    """
    assert run_python(script, path, *stored("*.nnc", architecture=NATIVE)) == "True"


@each(stored("*.nnc", architecture=FOREIGN))
def test_artifacts_for_the_other_architecture(path, tmp_path):
    image, scores = example(path)
    assert_close(run_unpacked(tmp_path, path, image, scores, FOREIGN), scores)


@each(stored("*.nnc", architecture=NATIVE))
def test_artifacts_export_if_they_hold_their_object_code(path, tmp_path):
    (image, scores), artifact = example(path), read_artifact(path)
    if "object" in read_manifest(path)["variants"][0]:
        assert_close(run_exported(tmp_path, artifact, {"image": image})[1], scores.ravel())
    else:
        with pytest.raises(nncomp.NncompError, match="compile it again"):
            artifact.export_library(tmp_path / "libmodel.so")


@each(stored("*.nnc", architecture="cuda"))
def test_artifacts_for_a_gpu_run_from_their_ptx(emulated_gpu, monkeypatch, path):
    # In version 1's attention a thread updates its own scores, which the emulator takes for a race.
    monkeypatch.setattr("emulator.memory.SharedMemory._any_since_barrier", lambda *_: False)
    emulated_gpu.capability, (image, scores) = (10, 0), example(path)
    assert_close(nncomp.load_module(path, verify=True)(image), scores)


@pytest.mark.gpu
@each(stored("*.nnc", architecture="cuda"))
def test_artifacts_for_a_gpu(hardware, path):
    if resolve_target("cuda").capability != (9, 0):
        pytest.skip("needs a card of compute capability 9.0")
    image, scores = example(path)
    assert_close(nncomp.load_module(path, verify=True)(image), scores)


def test_functions_and_states():
    module = nncomp.load_module(FIXTURES / "v3-state" / "both.nnc")
    assert (module.metadata, module.attachments) == ({"k": "v"}, {"a": b"bytes"})
    session = module.session({"past": [[1], [2]]})
    assert session["append"]([[3], [4]]).numpy().tolist() == [[-1, -3], [-2, -4]]


@each(stored("*.pickle"))
def test_pickles(path):
    if path.stem != NATIVE:
        pytest.skip(f"needs {path.stem}")
    (image, scores), (artifact, module, tensor) = example(path), pickle.loads(path.read_bytes())
    for result in (artifact.load()(image), module(image), tensor):
        assert_close(result, scores)


@each(stored("*.nnir"))
def test_graphs_as_text(path):
    image, scores = example(path)
    assert_close(assert_compiles(nncomp.load(path), {"image": image})(image), scores)


def test_a_tuning_cache(monkeypatch):
    folder = FIXTURES / "v1-one-target"
    (conv,) = (x for x in nncomp.load(folder / "graph.nnir").values if isinstance(x, ops.Conv))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    tuner = Tuner(resolve_target("cpu:x86-64-v2"), "znver4", folder / "tuning.json", build=None)
    assert tuner.choose(conv) == Choices(vectors=2, block_rows=1024, winograd=0)
