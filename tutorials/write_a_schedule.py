"""Write a schedule: a softmax that keeps its exponentials, where the built-in one repeats them.

The kernel IR and this interface are experimental.

python tutorials/write_a_schedule.py
"""

import math

from nncomp import workbench
from nncomp.ir import Graph, ops, symbol
from nncomp.ir.kernel import maths
from nncomp.ir.kernel.expressions import across_lanes, literal, masked, maximum
from nncomp.passes import default_pipeline, schedule


class KeptSoftmax(ops.Scheduled, ops.Softmax):
    """It inherits the type rule and the NumPy reference, and brings its own loops."""

    def emit(self, kernel):
        length, lanes = self.shape[-1], kernel.target.lanes
        with kernel.parallel(self.shape[:-1], cycles=12 * self.type.size // lanes) as row:
            powers = kernel.allocate(length)  # on the stack
            peaks = kernel.variable(literal(-math.inf), lanes)
            sums = kernel.variable(literal(0.0), lanes)
            # Each of these bodies is emitted twice: for whole vectors, and for a masked tail.
            for column, mask in kernel.vectors(length, lanes):
                element = masked(mask, kernel.load(self.x, (*row, column), mask), -math.inf)
                kernel.assign(peaks, maximum(peaks, kernel.let(element)))
            peak = kernel.let(across_lanes("max", peaks))
            for column, mask in kernel.vectors(length, lanes):
                power = kernel.let(maths.exp(kernel.load(self.x, (*row, column), mask) - peak))
                kernel.write(powers, column, power, mask)
                kernel.assign(sums, sums + masked(mask, power, 0.0))
            scale = kernel.let(1.0 / across_lanes("sum", sums))
            for column, mask in kernel.vectors(length, lanes):
                # Whatever elementwise ops follow the softmax are computed inside this store.
                kernel.store((*row, column), kernel.read(powers, column, mask) * scale, mask)


@schedule(ops.Softmax)
def kept_softmax(node, target):
    length = node.shape[-1]
    fits = node.axis == node.rank - 1 and isinstance(length, int) and 0 < length <= 16384
    if fits and node.dtype == "float32" and not target.is_gpu:
        return KeptSoftmax(node.x, node.axis)


def main():
    x = ops.Input("x", "float32", (8, symbol("rows"), 1000))
    graph = Graph([x], {"y": ops.Softmax(x, 2) * 100})
    mine = default_pipeline().extended(kept_softmax)
    assert workbench.bisect(graph, mine) is None
    _, result = workbench.compare(graph, {"default": None, "kept": mine}, seconds=2)
    assert (result.firings["kept_softmax"], result.kernels) == (1, 1)
    print(result)


if __name__ == "__main__":
    main()
