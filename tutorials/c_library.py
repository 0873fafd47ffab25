"""Export a model as a shared library, and run it from a C program with no Python.

python tutorials/c_library.py
"""

import platform
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import nncomp
from nncomp.examples import small_cnn


def main(folder):
    # With several targets, the library picks the best that the CPU it lands on can run.
    levels = ["cpu:x86-64-v2", "cpu:x86-64-v3"] if platform.machine() == "x86_64" else ["cpu"]
    header = nncomp.compile(small_cnn(), levels).export_library(folder / "libcnn.so")
    print(header.read_text().partition("*/")[0])

    source, program = Path(__file__).with_name("classify.c"), folder / "classify"
    options = ["-I", folder, "-L", folder, "-lcnn", "-Wl,-rpath,$ORIGIN"]
    subprocess.run(["cc", source, *options, "-o", program], check=True)
    images = np.random.default_rng(0).standard_normal((3, 3, 64, 64), np.float32)
    images.tofile(folder / "images.bin")
    subprocess.run([program, folder / "images.bin", "3", folder / "scores.bin"], check=True)

    # The Python runtime opens the same file.
    expected = nncomp.load_module(folder / "libcnn.so")(images).numpy()
    np.testing.assert_array_equal(np.fromfile(folder / "scores.bin", np.float32), expected.ravel())
    print("C and Python agree on the classes", expected.argmax(1))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
