"""Assignments to slices, alone and in chains, against NumPy and ONNX Runtime."""

import numpy as np
import pytest
from support import (
    assert_close,
    assert_compiles,
    graph_of,
    onnx_model,
    onnxruntime_outputs,
    program_of,
    random_array,
    tensor,
)

import nncomp
from nncomp.ir import evaluate, ops
from nncomp.ir.ops.assigning import assign_slices
from nncomp.passes.assignments import join_assignments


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


def sliced(x, box):
    for axis, (start, length) in box.items():
        x = ops.Slice(x, axis, start, length)
    return x


def assigned(x, box, part):
    return assign_slices(x, part, {axis: (start, 1) for axis, (start, _) in box.items()})


def recurrence(x, steps):
    """As an export to ONNX has `y[:, step] = y[:, step - 1] * 0.5 + x[:, step]`."""
    y = x
    for step in range(1, steps):
        row = ops.Gather(y, ops.sizes([step - 1]), 1) * 0.5 + ops.Gather(x, ops.sizes([step]), 1)
        y = assigned(y, {1: (step, 1)}, ops.reshape(row, (2, 1, 8)))
    return y


def overlap_add(x, steps):
    y = x * 0
    for step in range(steps - 3):
        y = assigned(y, box := {1: (step, 4)}, sliced(y, box) + sliced(x, box))
    return y


def transposed_overlap_add(x, steps):
    order = (1, 0, 2)
    y = ops.Transpose(x, order)
    for step in range(steps - 3):
        part = sliced(ops.Transpose(y, order), {1: (step, 4)}) + 1
        y = assigned(y, {0: (step, 4)}, ops.Transpose(part, order))
    return y


def nested(x, steps):
    """As PyTorch has `y[row, step] = ...`, with the row as the inner loop."""
    y = x
    for step in range(steps):
        for row in ({0: (0, 1)}, {0: (1, 1)}):
            part = -sliced(x, row | {1: (steps - 1 - step, 1)})
            y = assigned(y, row, assigned(sliced(y, row), {1: (step, 1)}, part))
    return y


@pytest.mark.parametrize("fill", [recurrence, overlap_add, transposed_overlap_add, nested])
def test_a_loop_that_fills_a_tensor_moves_each_element_a_few_times(fill):
    short, long = (graph_of(fill(tensor("x", 2, steps, 8), steps)) for steps in (15, 30))
    moved = [sum(step.bytes for step in program_of(graph).steps) for graph in (short, long)]
    assert moved[1] < 2.4 * moved[0]
    assert_compiles(short)


def test_a_filled_tensor_on_a_gpu(any_gpu):
    assert_compiles(graph_of(overlap_add(tensor("x", 1, 9, 2), 9)), target="cuda")


def test_a_long_axis_is_not_copied_for_each_assignment():
    y = overlap_add(tensor("x", 1, 70_000), 12)
    assert sum(x.bytes for x in program_of(graph_of(y)).steps) < 5 * y.type.bytes


def test_a_few_assignments_stay_one_formula():
    graph = graph_of(overlap_add(tensor("x", 2, 7, 8), 7))
    assert join_assignments(graph) is graph


def test_any_chain_of_assignments_keeps_its_results():
    random, joined = np.random.default_rng(0), 0
    for _ in range(60):
        data = random_array(tuple(random.integers(2, 9, random.integers(1, 4))))
        y, expected, kept = (x := tensor("x", *data.shape)), data.copy(), []
        axes = [axis for axis in range(data.ndim) if random.random() < 0.6] or [0]
        for _ in range(random.integers(5, 10)):
            lengths = {axis: int(random.integers(1, data.shape[axis])) for axis in axes}
            to, source = (
                {at: (int(random.integers(data.shape[at] - n + 1)), n) for at, n in lengths.items()}
                for _ in range(2)
            )
            whole, array = (y, expected) if random.random() < 0.3 else (x, data)
            expected[index_of(to, data)] = array[index_of(source, data)] + 1
            y = assigned(y, to, sliced(whole, source) + 1)
            kept += [(y, expected.copy())] * (random.random() < 0.05)
        values, arrays = zip((y, expected), *kept)
        graph = join_assignments(graph_of(*values))
        joined += any(isinstance(value, ops.Concat) for value in graph.values)
        for actual, array in zip(evaluate(graph, {"x": data}).values(), arrays, strict=True):
            np.testing.assert_array_equal(actual, array)
    assert joined > 20


def index_of(box, array):
    spans = (box.get(axis, (0, size)) for axis, size in enumerate(array.shape))
    return tuple(slice(start, start + length) for start, length in spans)


def row_widths(graph):
    return [x.shape[1] for x in graph.values if isinstance(x, ops.ScatterRows)]


def test_any_scatter_with_expanded_indices_matches_numpy():
    random, widths = np.random.default_rng(0), []
    for _ in range(200):
        shape = random.integers(1, 5, random.integers(1, 5))
        axis, covered = random.integers(len(shape)), np.maximum(shape - random.integers(3) // 2, 1)
        covered[axis] = random.integers(1, 7)
        shape, covered = tuple(shape.tolist()), tuple(covered.tolist())
        given = random.integers(-shape[axis], shape[axis], [random.choice([1, n]) for n in covered])
        x, updates = random_array(shape, "int32"), random_array(covered, "int32", 1)
        indices = ops.broadcast(tensor("i", *given.shape, dtype="int64"), covered)
        y = ops.scatter_elements(ops.constant(x), indices, ops.constant(updates), int(axis), "sum")
        points, expected = list(np.indices(covered)), x.copy()
        points[axis] = np.broadcast_to(given, covered)
        np.add.at(expected, tuple(points), updates)
        assert_close(evaluate(graph_of(y), {"i": given})["y0"], expected)
        widths += row_widths(graph_of(y))
    assert sum(width > 1 for width in widths) > 30


@pytest.mark.parametrize(("count", "width"), [(50, 32), (1, 8)])
def test_a_few_updates_do_not_transpose_what_they_update(count, width):
    indices = ops.broadcast(tensor("i", count, 1, dtype="int64"), (4, count, 8))
    y = ops.scatter_elements(tensor("x", 4, 100, 8), indices, tensor("y", 4, count, 8), 1)
    assert row_widths(graph_of(y)) == [width]
