"""Plant a rule that is only sometimes right, and let bisection name the firing that is not.

python tutorials/find_a_wrong_rule.py
nncomp verify model.onnx --plugin tutorials/find_a_wrong_rule.py --bisect
"""

import numpy as np

from nncomp import workbench
from nncomp.ir import Graph, ops
from nncomp.passes import default_pipeline, rule


@rule(ops.Maximum)
def scale_after_relu(node):
    """relu(x * s) -> relu(x) * s. Its author forgot that s may be negative."""
    match node:
        case ops.Maximum(ops.Mul(x, ops.Constant() as scale), zero) if ops.scalar(zero) == 0:
            return ops.Maximum(x, zero) * scale


def main():
    random = np.random.default_rng(0)
    y = x = ops.Input("x", "float32", (4, 16))
    for layer, scale in enumerate([0.5, 0.25, -0.5, 0.5, -0.25]):
        y = ops.Maximum(y @ random.standard_normal((16, 16)) * scale, 0, name=f"layer{layer}")
    graph = Graph([x], {"y": y})

    assert workbench.bisect(graph) is None
    found = workbench.bisect(graph, default_pipeline().extended(scale_after_relu))
    print(found)
    assert (found.firing.rule, found.firing.node.name) == ("scale_after_relu", "layer2")


if __name__ == "__main__":
    main()
