"""Time `nncomp.compile` against another checkout, with an empty cache and with a warm one.

    python benchmarks/compile_time.py OLD_CHECKOUT [NAME ...] [--runs N]

Each compile has a fresh process, and the checkouts take turns. "Warm" compiles a copy of the model
with other weights, after the cold compile has filled the cache. The first ratios are of the call
alone, with nncomp and onnx imported; those in brackets are of the whole process.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
import zoo

ROOT = Path(__file__).resolve().parents[1]
SCRIPT = """
import os, sys, time
import nncomp.driver, nncomp.frontend.onnx.importer
assert nncomp.__file__.startswith(os.environ["PYTHONPATH"])
start = time.perf_counter()
nncomp.compile(sys.argv[1])
print(time.perf_counter() - start)
"""


def with_other_weights(source, path):
    """Single numbers stay, since they are exponents, bounds and the like."""
    model, random = onnx.load(source), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        data = onnx.numpy_helper.to_array(tensor)
        if data.dtype == np.float32 and data.size > 1:
            factors = 0.5 + random.random(data.shape, np.float32)
            tensor.CopyFrom(onnx.numpy_helper.from_array(data * factors, tensor.name))
    onnx.save(model, path, save_as_external_data=source.with_suffix(".onnx.data").exists())


def seconds(checkout, model, cache):
    """Of the call, and of the process."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "NNCOMP_CACHE_DIR": cache}
    environment.pop("NNCOMP_CACHE_BYTES", None)
    start = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-P", "-c", SCRIPT, model], env=environment)
    return np.array([float(output), time.perf_counter() - start])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("old", type=Path)
    parser.add_argument("names", nargs="*", default=["resnet50", "mobilenet-v2", "piper-tts"])
    parser.add_argument("--runs", type=int, default=2)
    args = parser.parse_args()
    print(f"{len(os.sched_getaffinity(0))} cores; medians of {args.runs} runs")
    for name in args.names:
        model, runs = zoo.build(name) / "model.onnx", []
        with tempfile.TemporaryDirectory() as folder:
            with_other_weights(model, other := Path(folder, "other.onnx"))
            for run in range(args.runs):
                turns = (args.old.resolve(), model), (ROOT, model), (ROOT, other)
                runs.append([seconds(*turn, f"{folder}/cache{run}") for turn in turns])
        line = f"{name:14} old {statistics.median(run[0][0] for run in runs):5.2f} s"
        for number, label in ((1, "cold"), (2, "warm")):
            call, process = np.median([run[number] / run[0] for run in runs], axis=0)
            taken = statistics.median(run[number][0] for run in runs)
            line += f"   {label} {taken:5.2f} s, {call:.2f} ({process:.2f})"
        print(line, flush=True)


if __name__ == "__main__":
    main()
