"""The text form after every pass, reproducible bytes, and compile time on huge graphs.

python benchmarks/workbench.py [text] [bytes] [huge]
"""

import filecmp
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import zoo

import nncomp
from nncomp.ir import Graph, evaluate, format_graph, ops, parse_graph
from nncomp.passes import default_pipeline


def round_trips():
    def check(run):
        text = format_graph(run.after, tensors := {})
        again = format_graph(parse_graph(text, tensors), kept := {})
        results.append(again == text and all(kept[key] is tensors[key] for key in tensors))

    for name in zoo.TORCH_MODELS:
        results = []
        default_pipeline().run(nncomp.load(zoo.build(name) / "model.onnx"), hooks=[check])
        print(f"{name:21} the text reads back after {sum(results)} of {len(results)} passes")
        yield all(results)


def equal_bytes():
    for name in zoo.TORCH_MODELS:
        with tempfile.TemporaryDirectory() as folder:
            paths = [Path(folder, seed) for seed in ("1", "2")]
            for path in paths:
                command = [
                    sys.executable,
                    "-m",
                    "nncomp",
                    "compile",
                    zoo.build(name) / "model.onnx",
                ]
                environment = os.environ | {"PYTHONHASHSEED": path.name}
                subprocess.run(
                    [*command, "-o", path], env=environment, check=True, capture_output=True
                )
            same = filecmp.cmp(*paths, shallow=False)
        print(f"{name:21} {'the same' if same else 'DIFFERENT'} bytes under two hash seeds")
        yield same


def deep(x, nodes):
    weights = x.like(np.eye(16))
    for _ in range(nodes // 4):
        x = ops.Tanh(x @ weights + x) - x
    return x


def elementwise(x, nodes):
    for _ in range(nodes // 2):
        x = ops.Tanh(x) + x
    return x


def wide(x, nodes):
    """Every branch reads one product, and all of their results are alive at once."""
    shared = x @ x.like(np.eye(16))
    branches = [ops.Softmax(shared * (1 + n / nodes), 1) for n in range(nodes // 5)]
    forwards, backwards = (sum(order[1:], order[0]) for order in (branches, branches[::-1]))
    return forwards + backwards


def huge_graphs():
    x, inputs = ops.Input("x", "float32", (4, 16)), {"x": zoo.normal(4, 16)}
    for make in (deep, elementwise, wide):
        seconds = []
        for nodes in (5_000, 50_000):
            graph, start = Graph([x], {"y": make(x, nodes)}), time.perf_counter()
            module = nncomp.compile(parse_graph(format_graph(graph))).load()
            seconds.append(time.perf_counter() - start)
            yield np.allclose(module(**inputs), evaluate(graph, inputs)["y"], 1e-2, 1e-3)
        print(
            f"{make.__name__:12} 5,000 nodes: {seconds[0]:.1f} s; 50,000: {seconds[1]:.1f} s",
            flush=True,
        )


if __name__ == "__main__":
    parts = {"text": round_trips, "bytes": equal_bytes, "huge": huge_graphs}
    results = [result for name in sys.argv[1:] or parts for result in parts[name]()]
    sys.exit(not all(results))
