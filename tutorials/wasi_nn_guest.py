"""Compile a C program to WebAssembly, and let it classify an image through wasi-nn.

It needs nncomp's `wasi` extra, and Debian's clang, lld, wasi-libc and libclang-rt-dev-wasm32.

python tutorials/wasi_nn_guest.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import wasmtime

import nncomp
from nncomp import wasi_nn
from nncomp.examples import small_cnn


def build_guest(path):
    source = Path(__file__).with_name("guest.c")
    command = ["clang", "--target=wasm32-wasi", "--sysroot=/usr", "-O2", source, "-o", path]
    subprocess.run(command, check=True)
    return path


def run_guest(path, folder, arguments, graphs, log=None):
    """What `nncomp wasm` does, for a program that embeds wasmtime."""
    config = wasmtime.WasiConfig()
    config.argv = ["guest", *arguments]
    config.preopen_dir(str(folder), ".")
    config.inherit_stderr()
    if log:
        config.stdout_file = str(log)
    else:
        config.inherit_stdout()
    store = wasmtime.Store()
    store.set_wasi(config)
    linker = wasmtime.Linker(store.engine)
    linker.define_wasi()
    wasi_nn.add_to_linker(linker, graphs)
    instance = linker.instantiate(store, wasmtime.Module.from_file(store.engine, path))
    instance.exports(store)["_start"](store)


def main(folder):
    guest, artifact = build_guest(folder / "guest.wasm"), folder / "cnn.nnc"
    nncomp.compile(small_cnn()).save(artifact)
    image = np.random.default_rng(0).standard_normal((1, 3, 64, 64), np.float32)
    image.tofile(folder / "image.bin")
    expected = nncomp.load_module(artifact)(image).numpy().ravel()

    # From Python. The guest knows the model only by its name.
    arguments = ["image.bin", "1x3x64x64", "scores.bin", "1", "name", "cnn"]
    run_guest(guest, folder, arguments, {"cnn": artifact})
    np.testing.assert_array_equal(np.fromfile(folder / "scores.bin", np.float32), expected)

    # From the command line.
    options = ["--graph", f"cnn={artifact}", "--dir", f"{folder}::."]
    command = [sys.executable, "-m", "nncomp", "wasm", guest, *options, "--", *arguments]
    subprocess.run(command, check=True)
    print(f"Run directly, the model also says class {expected.argmax()}.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
