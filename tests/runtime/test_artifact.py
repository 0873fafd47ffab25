"""Saving and loading, and files that are damaged or are not for this machine."""

import json
import os
import pickle
import platform
import random
import zipfile
import zlib

import numpy as np
import pytest
from support import assert_close, graph_of, random_array, run_python, tensor, weights

import nncomp
from nncomp import NncompError, runtime
from nncomp.codegen.artifact import read_artifact
from nncomp.runtime import reading

X = random_array((2, 600))


@pytest.fixture(scope="module")
def artifact():
    return nncomp.compile(graph_of(tensor("x", 2, 600) @ weights(600, 500)))


@pytest.fixture
def path(artifact, tmp_path):
    artifact.save(path := tmp_path / "mon modèle.nnc")
    return path


def assert_works(module):
    assert_close(module(X), X @ weights(600, 500).data)


def test_the_file_is_a_plain_zip(path):
    with zipfile.ZipFile(path) as container:
        assert container.testzip() is None
        manifest = json.loads(container.read("manifest.json"))
    assert (manifest["version"], manifest["compiler"]) == (1, f"nncomp {nncomp.__version__}")


def test_the_file_may_go_while_its_module_lives(path):
    mapped, copied = runtime.load_module(path, mmap=True), runtime.load_module(str(path))
    nncomp.compile(graph_of(-tensor("x", 1))).save(path)
    assert runtime.load_module(path)([2]).numpy() == [-2]
    path.unlink()
    assert_works(mapped)
    assert_works(copied)


def test_the_file_may_be_overwritten_in_place(path):
    module, artifact = runtime.load_module(path), read_artifact(path)
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert_works(module)
    assert_works(artifact.load())


@pytest.mark.parametrize("mmap", [False, True])
def test_damaged_weights_load_only_when_asked_to(path, mmap):
    damaged = bytearray(path.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(NncompError, match=r"weights\.bin fails its checksum"):
        runtime.load_module(path, mmap=mmap)
    assert runtime.load_module(path, mmap=mmap, verify=False)(X).shape == (2, 500)


@pytest.mark.parametrize("cores", [1, 3, 8])
def test_weights_are_read_in_parts(path, monkeypatch, cores):
    monkeypatch.setattr(reading, "_LEAST_PART_BYTES", 1000)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    assert_works(runtime.load_module(path))
    whole = path.read_bytes()
    with path.open("rb") as file:
        data = memoryview(bytearray(len(whole) - 7))
        assert reading.read_into(data, file.fileno(), 7, True) == zlib.crc32(whole[7:])
        with pytest.raises(OSError, match="cut short"):
            reading.read_into(data, file.fileno(), 8, True)


def test_pickles_need_neither_the_file_nor_the_compiler(artifact, path):
    module = runtime.load_module(path, threads=1)
    path.unlink()
    assert_works(again := pickle.loads(pickle.dumps(module)))
    path.write_bytes(pickle.dumps((artifact, again, X, again(X).numpy())))
    script = """
        import pickle, sys
        artifact, module, x, y = pickle.load(open(sys.argv[1], "rb"))
        same = all((each(x).numpy() == y).all() for each in (artifact.load(), module))
        print(same, module.threads, {"llvmlite", "numba", "onnx"} & set(sys.modules))
    """
    assert run_python(script, path) == "True 1 set()"


def test_an_interrupted_save_leaves_the_earlier_file(path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        nncomp.compile(graph_of(-tensor("x", 1))).save(path)
    assert list(path.parent.iterdir()) == [path]
    assert_works(runtime.load_module(path))


def test_saving_where_no_file_can_be(artifact, tmp_path):
    for place in (tmp_path, tmp_path / "missing" / "model.nnc"):
        with pytest.raises(NncompError, match="cannot save"):
            artifact.save(place)


def test_a_truncated_file(path):
    whole = path.read_bytes()
    for length in (0, 3, 5000, len(whole) // 2, len(whole) - 1):
        path.write_bytes(whole[:length])
        with pytest.raises(NncompError, match="truncated"):
            runtime.load_module(path)


def test_a_corrupted_file_is_refused_or_right(path):
    whole, places, refused = path.read_bytes(), random.Random(0), 0
    for _ in range(300):
        damaged = bytearray(whole)
        span = places.choice([(0, 40_000), (-600, 0), (-5000, 0), (0, len(whole))])
        damaged[places.randrange(*span)] ^= 1 << places.randrange(8)
        path.write_bytes(damaged)
        try:
            assert_works(runtime.load_module(path))
        except NncompError:
            refused += 1
    assert refused > 150


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda manifest: manifest.update(version=99), "version 99.*upgrade"),
        (lambda manifest: manifest["variants"][0]["features"].append("amx-fp4"), "lacks: amx-fp4"),
        (lambda manifest: manifest["variants"][0].update(architecture="riscv64"), "on riscv64"),
        (lambda manifest: manifest.pop("inputs"), "malformed"),
    ],
)
def test_a_manifest_that_does_not_fit(path, change, cause):
    with zipfile.ZipFile(path) as container:
        members = {name: container.read(name) for name in container.namelist()}
    change(manifest := json.loads(members["manifest.json"]))
    with zipfile.ZipFile(path, "w") as container:
        for name, content in (members | {"manifest.json": json.dumps(manifest)}).items():
            container.writestr(name, content)
    with pytest.raises(NncompError, match=cause):
        runtime.load_module(path)


def test_other_operating_systems_are_refused(path, monkeypatch):
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    with pytest.raises(NncompError, match=r"is for linux .* this is darwin"):
        runtime.load_module(path)
    for target in ("cpu", "cpu:aarch64"):
        with pytest.raises(NncompError, match="needs Linux, and this is Darwin"):
            nncomp.compile(graph_of(-tensor("x", 1)), target)
    script = """
        import sys
        sys.platform = "win32"
        try:
            import nncomp.runtime
        except ImportError as error:
            print(error)
    """
    assert "needs Linux" in run_python(script)


def test_another_kind_of_zip(tmp_path):
    np.savez(tmp_path / "arrays.npz", x=X)
    with pytest.raises(NncompError, match="not an nncomp artifact"):
        runtime.load_module(tmp_path / "arrays.npz")
