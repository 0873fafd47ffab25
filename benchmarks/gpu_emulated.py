"""Check the models of gpu.py with no GPU, by running their PTX in the tests' emulator.

python benchmarks/gpu_emulated.py [--target cuda:sm_90a] [--precision float16] [NAME ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path

import gpu
import numpy as np
import pytest
import torch
import zoo

import nncomp
from nncomp.targets import resolve_target

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import fake_driver


def error(name, target, precision):
    """Relative L2, against PyTorch's float32."""
    model, feeds = gpu.seeded(name), gpu.feeds_for(name, 1)
    with torch.no_grad():
        expected = zoo.first_output(model, list(feeds))(*map(torch.from_numpy, feeds.values()))
    with (
        tempfile.TemporaryDirectory() as folder,
        pytest.MonkeyPatch.context() as patch,
        fake_driver.installed(patch, emulated=True, capability=resolve_target(target).capability),
    ):
        zoo.export(Path(folder), model, feeds)
        module = nncomp.compile(Path(folder, "model.onnx"), target, precision=precision).load()
        result = module.run(feeds)["output"].numpy()
    return np.linalg.norm(result - expected.numpy()) / np.linalg.norm(expected.numpy())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(gpu.MODELS))
    parser.add_argument("--target", default="cuda:sm_90a")
    parser.add_argument("--precision", choices=list(gpu.LIMITS), default="float16")
    args, passed = parser.parse_args(), True
    for name in args.names:
        found, limit = error(name, args.target, args.precision), gpu.LIMITS[args.precision]
        print(f"{name} {args.precision}: error {found:.1e}, limit {limit:.0e}", flush=True)
        passed &= bool(found <= limit)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
