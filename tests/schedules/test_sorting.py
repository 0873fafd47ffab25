"""The radix sort, against NumPy's stable sort."""

import numpy as np
import pytest
from support import assert_compiles, graph_of, program_of, random_array, tensor

from nncomp.ir import evaluate, ops, symbol
from nncomp.ir.types import integer_range
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.schedules.cpu.sorting import radix_sort


def awkward(shape, dtype):
    """With many ties, and the ends of the range."""
    random = np.random.default_rng(0)
    if "float" in dtype:
        x, special = random_array(shape, dtype), [np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1e-40]
    else:
        x = random.integers(*(special := integer_range(dtype)), shape, dtype)
    chosen = random.choice(np.array(special, numpy_dtype(dtype)), shape)
    return np.where(random.random(shape) < 0.3, chosen, x)


@pytest.mark.parametrize(
    ("dtype", "largest"),
    [
        ("float32", True),
        ("float64", False),
        ("float16", False),
        ("int64", True),
        ("uint64", False),
        ("uint32", True),
        ("int8", False),
    ],
)
def test_every_type_and_length(dtype, largest):
    x = tensor("x", symbol("rows"), symbol("n"), dtype=dtype)
    graph = graph_of(node := ops.TopPositions(x, x.shape[1], largest))
    shapes = (3, 0), (0, 5), (2, 1), (3, 131), (2, 4097), (1, 131_075)
    assert_compiles(graph, *({"x": awkward(shape, dtype)} for shape in shapes))
    scheduled, inputs = graph_of(radix_sort(node, None, None)), {"x": awkward((2, 5000), dtype)}
    np.testing.assert_array_equal(evaluate(scheduled, inputs)["y0"], evaluate(graph, inputs)["y0"])


@pytest.mark.parametrize(("count", "by_radix"), [(300, True), (100, True), (5, False)])
def test_a_few_of_many_are_left_to_the_heap(count, by_radix):
    graph = graph_of(*ops.top(tensor("x", 2, 300, 3), count, 1, True))
    assert any("SortByDigit" in step.ops for step in program_of(graph).steps) == by_radix
    assert_compiles(graph, {"x": awkward((2, 300, 3), "float32")})
