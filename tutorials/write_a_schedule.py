"""Write a schedule: a sparse product (SpMM), for the adjacency matrix of a graph network.

The built-in schedule multiplies all of that matrix's zeros. This one skips them, so a NaN reaches
only its node's neighbours. The kernel IR and this interface are experimental.

python tutorials/write_a_schedule.py
"""

import numpy as np

from nncomp import workbench
from nncomp.ir import Graph, TensorType, Value, ops
from nncomp.ir.kernel.expressions import fma, literal
from nncomp.passes import default_pipeline, schedule


class SparseMatMul(ops.Scheduled):
    """Row i is the sum over k of `weights[i, k] * x[sources[i, k]]`, as in ELLPACK."""

    weights: Value
    sources: Value
    x: Value

    def infer(self):
        return TensorType(self.x.dtype, (self.weights.shape[0], self.x.shape[1]))

    def evaluate(self, weights, sources, x):
        """The NumPy reference, against which the kernel is checked."""
        return np.einsum("ik,ikj->ij", weights, x[sources])

    def emit(self, kernel):
        (rows, columns), terms = self.shape, self.weights.shape[1]
        lanes = 4 * kernel.target.lanes  # four registers, so that their sums overlap
        # Each row is a task. The guess of all their cycles decides whether threads are worth it.
        with kernel.parallel([rows], cycles=rows * columns * terms // 8) as (row,):
            # This body is emitted twice: for whole vectors, and for a masked tail.
            for column, mask in kernel.vectors(columns, lanes):
                total = kernel.variable(literal(0.0), lanes)
                with kernel.loop(terms) as term:
                    source = kernel.bind(kernel.load(self.sources, (row, term)), self.x.shape[0])
                    weight = kernel.load(self.weights, (row, term))
                    element = kernel.load(self.x, (source, column), mask)
                    kernel.assign(total, fma(weight, element, total))
                kernel.store((row, column), total, mask)  # the ops that follow are computed in here


@schedule(ops.MatMul)
def sparse_product(node, target):
    matrix = node.left
    if not isinstance(matrix, ops.Constant) or node.rank != 2 or node.dtype != "float32":
        return None
    terms = np.count_nonzero(matrix.data, axis=1).max(initial=1)
    if target.is_gpu or terms > matrix.shape[1] // 8:
        return None
    sources = np.argsort(matrix.data == 0, axis=1, kind="stable")[:, :terms]
    weights = np.take_along_axis(matrix.data, sources, 1)
    return SparseMatMul(ops.Constant(weights), ops.Constant(sources), node.right)


def main():
    random, nodes = np.random.default_rng(0), 1500
    links = np.eye(nodes) + (random.random((nodes, nodes)) < 0.004)
    adjacency = ops.constant(links / links.sum(1, keepdims=True), "float32")
    y = x = ops.Input("x", "float32", (nodes, 72))
    for _ in range(2):
        y = ops.Maximum(adjacency @ (y @ random.standard_normal((72, 72), np.float32)), 0)
    graph, mine = Graph([x], {"y": y}), default_pipeline().extended(sparse_product)

    assert workbench.bisect(graph, mine) is None  # no pass and no kernel changes the result
    _, result = workbench.compare(graph, {"default": None, "sparse": mine}, seconds=2)
    assert result.firings["sparse_product"] == 2
    print(f"{1 / result.ratio:.1f} times as fast as the default")


if __name__ == "__main__":
    main()
