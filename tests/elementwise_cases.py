"""Every elementwise op on awkward numbers, for any target."""

import numpy as np
from strategies import awkward_values
from support import graph_of, tensor

import nncomp
from nncomp.ir import Value, evaluate, ops
from nncomp.runtime.dtypes import DTYPE_NAMES

CONCRETE = [op for op in Value.ops.values() if hasattr(op, "numpy")]


def assert_each_element(graph, inputs, target="cpu"):
    actual = nncomp.compile(graph, target).load().run(inputs)
    for name, expected in evaluate(graph, inputs).items():
        got, message = actual[name].numpy(), str(graph.outputs[name])
        if "float" not in expected.dtype.name:
            np.testing.assert_array_equal(got, expected, message)
            continue
        relative = {"float16": 1e-3, "bfloat16": 8e-3}.get(expected.dtype.name, 2e-6)
        np.testing.assert_allclose(
            got.astype(float), expected.astype(float), relative, 4e-7, err_msg=message
        )


def every_op_in(dtype):
    left, right = awkward_values(dtype, 1), awkward_values(dtype, 2)
    if "int" in dtype:  # a zero divisor is an error; the lowest integer over -1 is not
        right[(right == 0) | (left == np.iinfo(dtype).min)] = np.array(-1).astype(dtype)
    a, b = (tensor(name, len(left), dtype=dtype) for name in "ab")
    allowed = [op for op in [*CONCRETE, ops.Pow] if dtype in op.dtypes]
    results = [op(a) for op in allowed if issubclass(op, ops.Unary)]
    results += [op(a, b) for op in allowed if issubclass(op, ops.Binary)]
    results += [ops.Cast(a, other) for other in DTYPE_NAMES]
    return graph_of(*results), {"a": left, "b": right}


def every_library_function():
    values = np.concatenate([awkward_values("float32", 1), 3.0 ** np.arange(-5, 80)], dtype="f")
    x = tensor("x", len(values))
    return graph_of(*(ops.LibraryFunction(x, f) for f in ops.LibraryFunction.functions)), {
        "x": values
    }
