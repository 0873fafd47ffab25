"""The wasi-nn host, from guests in WAT and from a real one in C."""

import runpy
import signal
import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from sample_models import OLD, OLD_WEIGHTS
from support import ROOT, assert_close, onnx_model, onnxruntime_outputs, random_array, run_python

import nncomp
from nncomp.runtime.executable import Call

wasmtime = pytest.importorskip("wasmtime", reason="needs nncomp's `wasi` extra")
from nncomp import wasi_nn  # noqa: E402
from nncomp.wasi_nn import host, linker  # noqa: E402
from nncomp.wasi_nn.guest import Errno  # noqa: E402

LOOKUP = onnx_model("""g (int32[n] i) => (float[n] y) <float[3] t = {5, 6, 7}> {
    y = Gather(t, i) }""")
RESULT, PAGE = 8, 1 << 16


class Guest:
    """A WAT module that forwards each import, with its memory in the test's hands."""

    def __init__(self, graphs=None, memory='(memory (export "memory") 2)'):
        calls = linker._PARAMETERS | {"unload": 1}
        types = {name: f"(param{' i32' * count}) (result i32)" for name, count in calls.items()}
        imports = [f'(import "wasi_ephemeral_nn" "{n}" (func ${n} {t}))' for n, t in types.items()]
        for name, count in calls.items():
            given = " ".join(f"(local.get {number})" for number in range(count))
            imports.append(f'(func (export "{name}") {types[name]} (call ${name} {given}))')
        self.store, self._free = wasmtime.Store(), 65  # nothing is aligned
        wasi_nn.add_to_linker(links := wasmtime.Linker(self.store.engine), graphs)
        module = wasmtime.Module(self.store.engine, f"(module {' '.join(imports)} {memory})")
        self.exports = links.instantiate(self.store, module).exports(self.store)

    def __getattr__(self, name):
        return lambda *arguments: self.exports[name](self.store, *arguments)

    def put(self, data):
        self.exports["memory"].write(self.store, data, start := self._free)
        self._free += len(data)
        return start, len(data)

    def get(self, address, length):
        return bytes(self.exports["memory"].read(self.store, address, address + length))

    def load_parts(self, *parts, encoding=1, target=0):
        table = b"".join(struct.pack("<II", *self.put(part)) for part in parts)
        return self.load(self.put(table)[0], len(parts), encoding, target, RESULT)

    def give(self, array, tag, context=0, index=0):
        sizes = self.put(struct.pack(f"<{array.ndim}I", *array.shape))[0]
        record = struct.pack(
            "<IIB3sII", sizes, array.ndim, tag, b"\xff" * 3, *self.put(array.tobytes())
        )
        return self.set_input(context, index, self.put(record)[0])

    def result(self):
        assert (self.compute(0), self.get_output(0, 0, PAGE + 1, 999, RESULT)) == (0, 0)
        return np.frombuffer(self.get(PAGE + 1, *struct.unpack("<I", self.get(RESULT, 4))), "f4")


@pytest.fixture(scope="module")
def lookup():
    return nncomp.compile(LOOKUP).load()


@pytest.fixture
def guest(lookup):
    guest = Guest({"lookup": lookup})
    assert guest.load_by_name(*guest.put(b"lookup"), RESULT) == 0
    assert guest.init_execution_context(0, RESULT) == 0
    return guest


@pytest.mark.parametrize("tag", [4, 3])  # early bindings have another number for int32
def test_inputs_are_copied_and_may_change_size(guest, tag):
    for indices in ([2, 0], [1, 1, 2]):
        assert guest.give(np.array(indices, np.int32), tag) == 0
        guest.exports["memory"].write(guest.store, bytes(999), 0)
        guest.exports["memory"].grow(guest.store, 100)
        assert guest.result().tolist() == [5 + index for index in indices]


def test_autodetect_tells_the_encodings_apart():
    guest = Guest()
    assert guest.load_parts(OLD.encode(), OLD_WEIGHTS, encoding=5) == 0
    assert guest.load_parts(LOOKUP.SerializeToString(), encoding=5) == 0
    assert guest.get(RESULT, 4) == b"\1\0\0\0"
    assert guest.init_execution_context(0, RESULT) == guest.give(np.ones((1, 2), "f4"), 1) == 0
    assert guest.result().tolist() == [1.5, 3]


def test_bad_pointers_handles_and_tensors(guest):
    one, end = np.zeros(1, np.int32), 2 * PAGE
    errnos = [
        *(guest.compute(0), guest.get_output(0, 0, 0, 99, RESULT), guest.compute(1)),
        *(guest.give(one, 4, context=-1), guest.give(one, 4, index=1), guest.give(one, 9)),
        *(guest.give(one, 1), guest.give(one, 5), guest.give(one.reshape(1, 1), 4)),
        *(guest.set_input(0, 0, end - 19), guest.set_input(0, 0, -4)),
        guest.set_input(0, 0, guest.put(struct.pack("<5I", 0, 1 << 30, 4, 0, 0))[0]),
        guest.set_input(
            0, 0, guest.put(struct.pack("<5I", guest.put(b"\1\0\0\0")[0], 1, 4, end - 3, 4))[0]
        ),
        *(guest.init_execution_context(1, RESULT), guest.init_execution_context(0, end - 3)),
        *(guest.load_by_name(1, -1, RESULT), guest.load(end - 7, 1, 1, 0, RESULT)),
        *(
            guest.load(0, -1, 1, 0, RESULT),
            guest.load_parts(b"a", b"b"),
            guest.load_parts(b"a", target=9),
        ),
    ]
    assert set(errnos) == {Errno.INVALID_ARGUMENT}
    assert guest.give(one, 4) == guest.compute(0) == 0
    assert guest.get_output(0, 0, end - 3, 4, RESULT) == Errno.INVALID_ARGUMENT
    assert guest.get_output(0, 0, 0, 3, RESULT) == Errno.TOO_LARGE


def test_a_failed_run_leaves_no_result(guest, caplog):
    assert guest.give(np.array([0], np.int32), 4) == guest.compute(0) == 0
    assert guest.give(np.array([3], np.int32), 4) == 0
    assert guest.compute(0) == Errno.RUNTIME_ERROR
    assert "index 3 is out of range" in caplog.text
    assert guest.get_output(0, 0, 0, 99, RESULT) == Errno.INVALID_ARGUMENT


def test_the_other_errnos(guest, lookup, monkeypatch):
    assert guest.load_parts(b"a", encoding=2) == guest.load_parts(b"a") == Errno.INVALID_ENCODING
    assert guest.load_parts(b"a", target=2) == guest.unload(0) == Errno.UNSUPPORTED_OPERATION
    assert Guest(memory="").compute(0) == Errno.MISSING_MEMORY
    assert Guest(memory='(memory (export "memory") 0)').set_input(0, 0, 0) == 1
    overlapping, adopt = [], Call.adopt_output
    monkeypatch.setattr(
        Call, "adopt_output", lambda *x: overlapping.append(guest.compute(0)) or adopt(*x)
    )
    assert guest.give(np.zeros(1, np.int32), 4) == guest.compute(0) == 0
    assert overlapping == [Errno.BUSY]


def test_a_guest_reaches_no_file_and_loads_no_native_code(guest, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    nncomp.compile(LOOKUP).save("model.nnc")
    assert guest.load_by_name(*guest.put(b"model.nnc"), RESULT) == Errno.NOT_FOUND
    guest.exports["memory"].grow(guest.store, 10)
    for encoding in (1, 5):
        assert guest.load_parts(Path("model.nnc").read_bytes(), encoding=encoding) == 2
    model = onnx.ModelProto.FromString(LOOKUP.SerializeToString())
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.zeros(3, "f4"), "t"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="secret", size_threshold=0)
    assert guest.load_parts(Path("m.onnx").read_bytes()) == Errno.INVALID_ENCODING
    assert "secret" in caplog.text


def test_limits(guest, monkeypatch):
    contexts = [guest.init_execution_context(0, RESULT) for _ in range(host.MOST_CONTEXTS)]
    assert contexts[-2:] == [0, Errno.TOO_LARGE]
    monkeypatch.setattr(host, "MOST_TENSOR_BYTES", 12)
    assert guest.give(np.zeros(4, np.int32), 4) == Errno.TOO_LARGE
    assert (guest.give(np.zeros(2, np.int32), 4), guest.compute(0)) == (0, Errno.TOO_LARGE)
    for limit in ("MOST_GRAPHS", "MOST_MODEL_BYTES"):
        with monkeypatch.context() as patch:
            patch.setattr(host, limit, 1)
            assert guest.load_parts(LOOKUP.SerializeToString()) == Errno.TOO_LARGE


def test_a_preloaded_artifact_needs_no_compiler(tmp_path):
    nncomp.compile(LOOKUP).save(tmp_path / "model.nnc")
    script = """
        import sys, wasmtime, nncomp.wasi_nn
        nncomp.wasi_nn.add_to_linker(wasmtime.Linker(wasmtime.Engine()), {"g": sys.argv[1]})
        print(sorted({"llvmlite", "onnx", "nncomp.ir"} & set(sys.modules)))"""
    assert run_python(script, tmp_path) == "[]"


STARTING = """(module
  (import "wasi_snapshot_preview1" "proc_exit" (func $exit (param i32)))
  (import "wasi_ephemeral_nn" "load_by_name" (func $find (param i32 i32 i32) (result i32)))
  (memory (export "memory") 1)
  (func $work {}) {}
  (data (i32.const 0) "m{}"))"""
FINDING = """(call $exit (i32.add (i32.const 40)
  (call $find (i32.const {}) (i32.const 1) (i32.const 8))))"""


@pytest.mark.parametrize(
    ("body", "start", "status"),
    [
        ("", "(start $work)", 0),
        ("(call $exit (i32.const 0)) unreachable", "(start $work)", 0),
        (FINDING.format(0), "(start $work)", 40),
        (FINDING.format(1), "(start $work)", 40 + Errno.NOT_FOUND),
        ("unreachable", "(start $work)", "unreachable"),
        ("", "", "not a command"),
    ],
)
def test_a_guest_that_works_from_its_start_section(command, body, start, status):
    nncomp.compile(LOOKUP).save("m.nnc")
    Path("g.wat").write_text(STARTING.format(body, start, "." * 300))
    found, _ = command("wasm", "g.wat", "--graph", "m=m.nnc")
    assert status in found if isinstance(status, str) else found == status


def test_an_endless_guest_can_be_interrupted(tmp_path):
    (tmp_path / "g.wat").write_text("""(module
      (import "wasi_snapshot_preview1" "fd_write"
        (func $write (param i32 i32 i32 i32) (result i32)))
      (memory (export "memory") 1)
      (data (i32.const 0) "\\00\\00\\00\\00\\01")
      (func (export "_start")
        (drop (call $write (i32.const 1) (i32.const 0) (i32.const 1) (i32.const 8)))
        (loop (br 0))))""")
    with subprocess.Popen(
        [sys.executable, "-m", "nncomp", "wasm", tmp_path / "g.wat"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as guest:
        try:
            guest.stdout.read(1)
            guest.send_signal(signal.SIGINT)
            assert guest.wait(60) == -signal.SIGINT
        finally:
            guest.kill()


def test_a_guest_in_c(command, tmp_path):
    try:
        runpy.run_path(ROOT / "tutorials/wasi_nn_guest.py")["build_guest"](tmp_path / "g.wasm")
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("needs clang, lld, wasi-libc and libclang-rt-dev-wasm32")
    model = onnx_model(
        "g (float[n, 2] x) => (float[n, 2] y) <float[2] b = {0.5, 2}> {y = Add(x, b)}"
    )
    onnx.save(model, "model.onnx")
    Path("model.xml").write_text(OLD)
    Path("model.bin").write_bytes(OLD_WEIGHTS)
    (x := random_array((3, 2))).tofile("in")

    def run(*route):
        options = "--graph", "m=model.xml", "--dir", f"{tmp_path}::."
        return command("wasm", "g.wasm", *options, "--", "in", "3x2", route[0], "1", *route)[0]

    for route in (("name", "m"), ("onnx", "model.onnx"), ("openvino", "model.xml", "model.bin")):
        assert run(*route) == 0
        assert_close(np.fromfile(route[0], "f4"), onnxruntime_outputs(model, {"x": x})["y"].ravel())
    assert run("name", "other") == Errno.NOT_FOUND
    assert "error: model.onnx" in command("wasm", "model.onnx")[0]
