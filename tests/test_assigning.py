"""Scatters that assign slices, and their near misses, against NumPy and ONNX Runtime."""

import numpy as np
import pytest
from support import assert_close, graph_of, onnx_model, onnxruntime_outputs, random_array, tensor

import nncomp
from nncomp.ir import evaluate, ops


def scatters(graph):
    return any(isinstance(value, ops.ScatterRows) for value in graph.values)


def check(x, points):
    """Returns whether it stayed a scatter."""
    updates = random_array(x[points].shape, seed=1)
    stacked = ops.constant(np.stack(np.broadcast_arrays(*points), -1))
    picked = [ops.pick(stacked, -1, axis) for axis in range(len(points))]
    graph = graph_of(ops.scatter_points(ops.constant(x), picked, tensor("updates", *updates.shape)))
    (actual,) = evaluate(graph, {"updates": updates}).values()
    expected = x.copy()
    expected[points] = updates
    assert actual.tobytes() == expected.tobytes()
    return scatters(graph)


def test_evenly_spaced_positions_need_no_scatter():
    random = np.random.default_rng(0)
    for _ in range(100):
        shape = random.integers(1, 9, random.integers(1, 5))
        lines = [
            np.arange(random.integers(size), size, random.integers(1, 5))[: random.integers(1, 9)]
            for size in shape[: random.integers(1, len(shape) + 1)]
        ]
        assert not check(random_array(tuple(shape)), np.ix_(*lines))


@pytest.mark.parametrize("fill", [0.0, -0.0])
def test_a_position_may_count_from_the_end_of_a_tensor_of_zeros(fill):
    assert not check(np.full((3, 4), fill, "float32"), np.ix_([0, 2], [-1]))


@pytest.mark.parametrize(
    "points",
    [
        np.ix_([0, 1, 3], [1, 2]),
        np.ix_([2, 1], [0]),
        np.ix_([-1, 0, 1]),
        np.ix_([0, 1], [1, 2, 3])[::-1],
        (np.arange(3), np.arange(3)),
        (np.arange(4).reshape(2, 2),),
        (np.array([[0, 0], [2, 2]]), np.array([[0, 1], [1, 2]])),
        (np.array([1, 1]),),
    ],
    ids=["uneven", "falling", "wrapping", "swapped", "diagonal", "folded", "sheared", "repeated"],
)
def test_other_positions_keep_their_scatter(points):
    assert check(random_array((4, 5)), points)


def test_a_slice_that_runs_out_of_range_fails_the_run():
    y = ops.scatter_points(tensor("x", 4), [ops.Iota(3) * 2], ops.constant([1, 2, 3], "float32"))
    with pytest.raises(nncomp.NncompError, match="index 4 is out of range"):
        evaluate(graph_of(y), {"x": random_array((4,))})


@pytest.mark.parametrize(("start", "step"), [(1, 1), (1, 2), (1, 3)])
def test_an_exported_assignment_on_axes_of_any_size(start, step):
    model = onnx_model(f"""g (float[b, n, 3] x) => (y)
    <int64 zero = {{0}}, int64 one = {{1}}, int64[1] start = {{{start}}},
     int64[1] step = {{{step}}}, int64[1] end = {{9999999999}}, int64[1] first = {{0}},
     int64[1] second = {{1}}, int64[1] last = {{-1}}> {{
        shape = Shape(x) b = Gather(shape, zero) n = Gather(shape, one)
        part = Slice(x, start, end, second, step) updates = Neg(part) grid = Shape <end = 2> (part)
        rows = Range(zero, b, one) column = Unsqueeze(rows, last)
        all = Range(zero, n, one) some = Slice(all, start, end, first, step)
        p = Expand(column, grid) q = Expand(some, grid)
        pp = Unsqueeze(p, last) qq = Unsqueeze(q, last) points = Concat <axis = -1> (pp, qq)
        y = ScatterND(x, points, updates)
    }}""")
    graph = nncomp.load(model)
    assert not scatters(graph)
    module = nncomp.compile(graph).load()
    for shape in ((2, 1, 3), (1, 2, 3), (3, 21, 3), (2, 22, 3)):
        inputs = {"x": random_array(shape)}
        assert_close(module.run(inputs)["y"], onnxruntime_outputs(model, inputs)["y"])
