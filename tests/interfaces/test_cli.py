"""The command line, through its real entry point."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from streaming import CACHE
from support import assert_close, onnx_model, random_array

from nncomp import runtime
from nncomp.cli import options
from nncomp.runtime.cpu_module import CpuFunction
from nncomp.targets import resolve_target
from nncomp.tools.samples import relative_error


def test_compile_inspect_run_and_bench(command):
    assert command("compile", "mon modèle.onnx", "-o", "m.nnc", "--shape", "x=batch,3")[0] == 0
    assert "float32[batch, 3]" in command("inspect", "m.nnc")[1]
    np.savez("in.npz", x=(x := random_array((2, 3))))
    assert command("run", "m.nnc", "--inputs", "in.npz", "-o", "out.npz")[0] == 0
    assert_close(np.load("out.npz")["file"], np.maximum(x, 0))
    status, output = command("bench", "m.nnc", "--shape", "x=5x3", "--seconds", "0")
    assert status == 0
    assert "x: float32[5, 3]" in output


def test_profile(command):
    command("compile", "mon modèle.onnx", "-o", "m.nnc")
    status, output = command("profile", "m.nnc", "--seconds", "0", "--trace", "trace.json")
    assert status == 0
    assert "Maximum" in output
    assert len(json.loads(Path("trace.json").read_text())["traceEvents"]) == 1


def test_the_report_says_when_only_weights_are_narrow(command):
    target = resolve_target("cpu").name  # without its extensions
    arguments = "compile", "mon modèle.onnx", "--precision", "bfloat16", "--target", target
    assert "widened as they are loaded" in command(*arguments)[1]
    assert "widened as they are loaded" in command("inspect", "mon modèle.nnc")[1]


def test_the_default_output_is_beside_the_model(command):
    command("compile", "mon modèle.onnx")
    assert runtime.load_module("mon modèle.nnc").inputs[0].shape == ("n", "m")


def test_verify_passes_right_code_and_fails_wrong_code(command, monkeypatch):
    assert command("verify", "mon modèle.onnx")[0] == 0
    monkeypatch.setattr(CpuFunction, "run", lambda self, inputs: {"file": inputs["x"]})
    assert "'file' is not within" in command("verify", "mon modèle.onnx")[0]


def test_seeded_inputs_have_the_sizes_that_the_model_needs(command):
    text = "g (float[n, free] x, float[3, 2] w) => (float[n, 2] y) { y = MatMul(x, w) }"
    onnx.save(onnx_model(text), "model.onnx")
    assert command("verify", "model.onnx")[0] == 0


def test_a_stray_nan_counts_as_an_error():
    assert not relative_error(np.array([1, np.nan]), np.array([1.0, 2.0])) < 1
    assert not relative_error(np.array([1.0, 2.0]), np.array([1, np.nan])) < 1


def test_demo(command):
    status, output = command("demo")
    assert status == 0
    assert "transformer" in output


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["compile", "missing.onnx"], "No such file"),
        (["compile", "mon modèle.onnx", "-o", "mon modèle.onnx"], "would overwrite"),
        (["compile", "mon modèle.onnx", "-o", "nowhere/m.nnc"], "does not exist"),
        (["compile", "mon modèle.onnx", "--shape", "1x3"], "NAME=1x128"),
        (["compile", "mon modèle.onnx", "--shape", "x=1x-3"], "neither a size"),
        (["export", "mon modèle.onnx"], "not an nncomp artifact"),
        (["verify", "mon modèle.onnx", "--inputs", "mon modèle.onnx"], "not an .npz file"),
    ],
)
def test_an_error_is_a_short_message(command, arguments, cause):
    message, _ = command(*arguments)  # Python prints an exit status that is text, and gives 1
    assert message.startswith("error: ")
    assert cause in message


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("1x128", (1, 128)),
        ("1X3 x 4", (1, 3, 4)),
        ("(1, 128)", (1, 128)),
        ("batchx128", ("batch", 128)),
        ("1xmax_length", (1, "max_length")),
        ("batch,max_length", ("batch", "max_length")),
        ("", ()),
    ],
)
def test_shapes_as_users_type_them(text, shape):
    assert options.parse_shapes([f"a=b={text}"]) == {"a=b": shape}


def test_several_functions_with_state(command):
    onnx.save(onnx_model(CACHE), "cache.onnx")
    Path("notes.txt").write_text("hello")
    options = "--state", "past", "--metadata", "a=b=c", "--attach", "notes.txt"
    assert command("compile", "cache.onnx", "plain=mon modèle.onnx", *options)[0].startswith(
        "error: --state takes"
    )
    options = "--state", "past=present", *options[2:]
    assert command("compile", "cache.onnx", "plain=mon modèle.onnx", *options)[0] == 0
    shown = command("inspect", "cache.nnc")[1]
    assert all(text in shown for text in ("plain: input", "state", "b=c", "notes.txt"))
    np.savez("in.npz", x=np.ones((1, 2, 3, 4), "float32"))
    run = "run", "cache.nnc", "--inputs", "in.npz", "-o", "out.npz"
    assert "no 'main'" in command(*run)[0]
    assert command(*run, "--function", "cache")[0] == 0
    assert np.load("out.npz")["y"].shape == (1, 2, 4)
    assert command("bench", "cache.nnc", "--function", "cache", "--seconds", "0")[0] == 0


def test_a_model_runs_on_each_kind_of_input(command, monkeypatch):
    model, data = "mon modèle.onnx", np.float32([[-1, 2.5]])
    np.save("x.npy", data)
    Path("x.json").write_text('{"x": [[-1, 2.5]]}\r\n', "utf-8-sig")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"[[-1, 2.5]]")))
    for given in ("x.npy", "x=x.npy", "x.json", "x=[[-1, 2.5]]", "-"):
        assert command("run", model, given) == (0, "file: float32[1, 2]\n  [[0.  2.5]]\n")
    assert command("run", model, "x.npy", "-o", "y.json")[0] == 0
    assert Path("y.json").read_text() == '{"file": [[0.0, 2.5]]}\n'
    assert command("run", model, "x.json", "-o", "y.npy")[0] == 0
    assert np.load("y.npy").tolist() == [[0, 2.5]]
    assert "max 39 at [0, 39]" in command("run", model, str([list(range(40))]))[1]
    assert "given twice" in command("run", model, "x.npy", "x.json")[0]
    assert "not JSON" in command("run", model, "[1,")[0]
    assert "x.npy" in command("run", model, "x.npy", "-o", "x.npy")[0]
    assert "float32[n, m]" in command("inspect", model)[1]
    for name in ("bench", "profile"):
        assert "x: float32[3, 5]" in command(name, model, "--shape", "x=3x5", "--seconds", "0")[1]
