"""Installed size, peak memory to compile and to run a model, and the time to load its artifact.

python benchmarks/footprint.py [NAME]
"""

import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import zoo
from packaging.requirements import Requirement

import nncomp
from nncomp.runtime.loading import read_manifest

PRELUDE = """
import sys, time, numpy as np, nncomp
def megabytes(field):
    line = next(line for line in open("/proc/self/status") if line.startswith(field))
    return int(line.split()[1]) * 1024 / 1e6
folder, artifact = sys.argv[1:]
"""
COMPILE = """
nncomp.compile(f"{folder}/model.onnx").save(artifact)
print(f"compiling: peak of {megabytes('VmHWM'):.0f} MB")
"""
RUN = """
inputs = dict(np.load(f"{folder}/inputs.npz"))
before, start = megabytes("VmRSS"), time.perf_counter()
module = nncomp.load_module(artifact)
print(f"loading: {1e3 * (time.perf_counter() - start):.1f} ms")
for _ in range(10):
    module.run(inputs)
print(f"running: peak of {megabytes('VmHWM') - before:.0f} MB beyond Python and NumPy")
"""


def with_dependencies(name):
    needs = map(Requirement, metadata.requires(name) or ())
    needed = (x.name for x in needs if not x.marker or x.marker.evaluate({"extra": ""}))
    return {name}.union(*map(with_dependencies, needed))


def megabytes(paths):
    return sum(x.stat().st_size for x in paths if x.is_file() and x.suffix != ".pyc") / 1e6


def installed_sizes():
    def size(names):
        return megabytes(Path(file.locate()) for name in names for file in metadata.files(name))

    own, beside = megabytes(Path(nncomp.__file__).parent.rglob("*")), {"numpy", "nncomp"}
    print(f"Installed beside NumPy's {size(['numpy']):.0f} MB: nncomp's runtime {own:.1f} MB,")
    print(f"  with the compiler {own + size(with_dependencies('nncomp') - beside):.0f} MB,")
    print(f"  ONNX Runtime {size(with_dependencies('onnxruntime') - beside):.0f} MB")


if __name__ == "__main__":
    installed_sizes()
    folder = zoo.build(sys.argv[1] if sys.argv[1:] else "bert-base")
    with tempfile.TemporaryDirectory() as scratch:
        artifact = Path(scratch, "model.nnc")
        for script in (COMPILE, RUN):
            subprocess.run([sys.executable, "-c", PRELUDE + script, folder, artifact], check=True)
        manifest = read_manifest(artifact)
    print(
        f"weights: {manifest['members'][manifest['variants'][0]['weights']]['size'] / 1e6:.0f} MB"
    )
