"""Peak memory to compile and to run a model, and the time to load its artifact.

python benchmarks/footprint.py [NAME]
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import zoo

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

if __name__ == "__main__":
    folder = zoo.build(sys.argv[1] if sys.argv[1:] else "bert-base")
    with tempfile.TemporaryDirectory() as scratch:
        artifact = Path(scratch, "model.nnc")
        for script in (COMPILE, RUN):
            subprocess.run([sys.executable, "-c", PRELUDE + script, folder, artifact], check=True)
        manifest = read_manifest(artifact)
    print(
        f"weights: {manifest['members'][manifest['variants'][0]['weights']]['size'] / 1e6:.0f} MB"
    )
