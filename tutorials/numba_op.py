"""Write an op in numba, use it from the builder and from ONNX, and run it without numba.

python tutorials/numba_op.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import nncomp
from nncomp.ir import Graph, TensorType, ops, symbol


def same_matrix(x, *, decay=0.9):
    """The type rule. Its keyword-only parameters are the op's attributes."""
    return TensorType(x.dtype, x.shape)


@nncomp.custom_op(same_matrix, onnx="example.MovingAverage")
def moving_average(x, y, decay):
    """Inputs, then outputs, then attributes. It fills in `y`, and makes no array of its own."""
    for row in range(x.shape[0]):
        level = 0.0
        for column in range(x.shape[1]):
            level = decay * level + (1 - decay) * x[row, column]
            y[row, column] = level


MODEL = """<ir_version: 10, opset_import: ["": 18, "example": 1]>
smooth (float[batch, length] x) => (float[batch, length] y) {
    size = Abs(x)
    y = example.MovingAverage <decay = 0.5> (size)
}"""
DEPLOYED = """
import sys
sys.modules.update(numba=None, llvmlite=None, onnx=None)  # importing any of these now fails
from nncomp import runtime
print(runtime.load_module(sys.argv[1])([[-4, 2, 0]]).numpy().tolist())
"""


def main():
    x = ops.Input("x", "float32", (symbol("batch"), symbol("length")))
    graph = Graph([x], {"y": moving_average(ops.Abs(x), decay=0.5)})
    np.testing.assert_array_equal(nncomp.compile(graph).load()([[-4, 2, 0]]), [[2, 2, 1]])

    with tempfile.TemporaryDirectory() as folder:
        nncomp.compile(onnx.parser.parse_model(MODEL)).save(path := Path(folder, "smooth.nnc"))
        printed = subprocess.check_output([sys.executable, "-c", DEPLOYED, path], text=True)
    print("With NumPy alone:", printed.strip())
    assert printed.strip() == "[[2.0, 2.0, 1.0]]"


if __name__ == "__main__":
    main()
