"""Build a graph by hand, read its text, and watch the passes turn it into kernels.

python tutorials/build_a_graph.py
"""

import numpy as np

import nncomp
from nncomp.ir import Graph, evaluate, format_graph, ops, parse_graph, symbol
from nncomp.passes import default_pipeline

random = np.random.default_rng(0)
weights = random.standard_normal((8, 2), np.float32)

# Operators make nodes. A number or an array beside a value becomes a constant of its type.
x = ops.Input("x", "float32", (symbol("batch"), 8))
centered = x - ops.reduce(x, "mean", [1])
normalized = centered / ops.Sqrt(ops.reduce(centered**2, "mean", [1]) + 1e-5)
graph = Graph([x], {"y": ops.Maximum(normalized @ weights * 0.5, 0)})

# A pipeline is a list, in which names serve as positions. These passes know no target.
tidy = default_pipeline()[:"match_signs"].run(graph)
print(text := format_graph(tidy))
assert [value.op for value in tidy.values if value.operands] == ["Normalize", "MatMul", "Maximum"]


def show(run):
    if run.changed:
        print(f"{run.name:20}{run.seconds * 1e3:5.1f} ms", *(x.rule for x in run.firings))


# The text reads back, and a hook sees every pass of a compile.
module = nncomp.compile(parse_graph(text), hooks=[show]).load()
inputs = {"x": random.standard_normal((5, 8), np.float32)}
np.testing.assert_allclose(module(**inputs), evaluate(graph, inputs)["y"], 1e-5, 1e-6)
print("The compiled model agrees with the NumPy evaluator.")
