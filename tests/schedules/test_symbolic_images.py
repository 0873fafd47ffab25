"""Images and signals whose sizes are known only at run time."""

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
    random_inputs,
    tensor,
    weights,
)

import nncomp
from nncomp.ir import dims, evaluate, ops, symbol
from nncomp.ir.kernel.expressions import is_contiguous
from nncomp.ir.kernel.statements import memory_accesses
from nncomp.passes.cleanup import unify_symbols
from nncomp.passes.size_hints import guess_sizes

N, H, W = symbol("n"), symbol("h", 1), symbol("w", 1)
TARGET = "cpu:x86-64-v3"


def convolutions(signature, count, attributes, taps):
    layers = (f"x{n + 1} = Conv <{attributes}> (x{n}, k)" for n in range(count))
    model = onnx_model(f"""g (float[{signature}] x0, float[{taps}] k) => (y) {{
        {" ".join(layers)} y = Identity(x{count}) }}""")
    return nncomp.load(model, constants={"k": random_array(tuple(map(int, taps.split(","))))})


def streams(graph):
    phases = (x for step in program_of(graph, TARGET).steps for x in step.kernel.phases)
    return all(is_contiguous(x.offset) for p in phases for x in memory_accesses(p.tasks.body))


def test_an_image_of_any_size_is_scheduled_as_a_large_one():
    pinned, free = (
        program_of(convolutions(sizes, 1, "pads = [1, 1, 1, 1]", "64, 64, 3, 3"), TARGET)
        for sizes in ("1, 64, 384, 384", "n, 64, h, w")
    )
    assert [step.ops for step in free.steps] == [step.ops for step in pinned.steps]


def test_a_recording_is_taken_to_be_long_enough_for_its_strides():
    graph = convolutions("n, 1, t", 3, "strides = [5]", "1, 1, 10")
    with dims.guessing(guess_sizes(graph)):
        assert 60 <= dims.typical(graph.outputs["y"].shape[2]) <= 64
    assert dims.typical(symbol("t")) == 64


def test_windows_behind_strides_give_a_least_size():
    graph = unify_symbols(convolutions("1, 1, t", 3, "strides = [5]", "1, 1, 10"))
    assert [x.lower for x in graph.symbols] == [10 + 5 * 9 + 25 * 9]
    assert not graph.guards


def test_halves_that_must_be_equal_are_read_without_dividing():
    x = tensor("x", 3, H, W)
    even, odd = ops.Slice(x, 1, 0, (H + 1) // 2, 2), ops.Slice(x, 1, 1, H // 2, 2)
    graph = graph_of(ops.Reshape(even + odd, even.shape) * even)
    assert not any(isinstance(x, ops.Reshape) for x in unify_symbols(graph).values)
    module = assert_compiles(graph, random_inputs(graph, h=6, w=11))
    with pytest.raises(nncomp.NncompError, match="do not broadcast"):
        module.run(random_inputs(graph, h=5, w=11))


def test_a_reshape_to_other_sizes_stays():
    x = tensor("x", H, W)
    graph = graph_of(ops.Reshape(x + tensor("y", H, 2 * (W // 2)), (W, H)))
    assert_compiles(graph, {name: random_array((3, 4)) for name in "xy"})


@pytest.mark.parametrize("sides", [(H, W), (12, 21)])
def test_a_crop_that_is_flattened_is_copied_row_by_row(sides):
    x = ops.Slice(tensor("x", 3, *sides), 2, 0, sides[1] - 1)
    graph = graph_of(ops.Reshape(x * weights(3, 1, 1), (x.type.size,)))
    assert streams(graph)
    assert_compiles(graph, random_inputs(graph, h=5, w=19))


def test_patches_of_an_image_of_any_size_are_a_view():
    def windows(size):
        return ops.along(ops.Iota(3), 0, 2) + ops.Iota(size - 2)

    height, width = symbol("h", 3), symbol("w", 3)
    rows = ops.reshape(windows(height) * ops.sizes([width]), (3, height - 2, 1, 1))
    flat = ops.Reshape(tensor("x", 2, height, width), (2, height * width))
    graph = graph_of(ops.Gather(flat, rows + windows(width), 1))
    assert [step.ops for step in program_of(graph).steps] == [()]
    assert_compiles(graph, *(random_inputs(graph, h=h, w=w) for h, w in ((3, 3), (7, 20))))


@pytest.mark.parametrize("negated", [False, True])
def test_a_branch_that_resizes_only_if_sizes_differ(negated):
    branches = [
        'a () => (p) { p = Resize(table, "", "", size) }',
        "b () => (q) { q = Identity(table) }",
    ]
    model = onnx_model(f"""g (float[h, w] x, float[4, 5] table) => (y)
    <int64[2] own = {{4, 5}}, int64 first = {{0}}, int64 second = {{1}}> {{
        size = Shape(x) equal = Equal(size, own) rows = Gather(equal, first)
        columns = Gather(equal, second) same = And(rows, columns) other = Not(same)
        fitted = If({"same" if negated else "other"})
            <then_branch = {branches[negated]}, else_branch = {branches[not negated]}>
        y = Add(x, fitted) }}""")
    graph = nncomp.load(model)
    assert not graph.binds
    for shape in (4, 5), (4, 9), (2, 3):
        inputs = {"x": random_array(shape), "table": random_array((4, 5), seed=1)}
        assert_close(evaluate(graph, inputs)["y"], onnxruntime_outputs(model, inputs)["y"])


def test_weights_may_be_standardised_by_a_batch_norm_in_training_mode():
    model = onnx_model("""g (float[1, 3, 8] k) => (y)
    <float[3] scale = {1, 2, 3}, float[3] bias = {0, 0.5, 0},
     float[3] mean = {0, 0, 0}, float[3] variance = {1, 1, 1}> {
        y, m, v = BatchNormalization <training_mode = 1> (k, scale, bias, mean, variance) }""")
    given = {"k": random_array((1, 3, 8)) + np.float32(2)}
    graph = nncomp.load(model, constants=given)
    assert_close(evaluate(graph, {})["y"], onnxruntime_outputs(model, given)["y"])
    with pytest.raises(nncomp.NncompError, match="training mode"):
        nncomp.load(model)


def test_a_long_chain_of_reshapes_is_cut_into_kernels():
    rows, columns = H // 2 + 1, W + 1
    y = tensor("x", H, W, 2)
    y = ops.Slice(ops.pad(y, (0, 0, 0), (1, 1, 0)), 0, 0, rows) @ weights(2, 2)
    for sizes in [(columns, 2, rows), (2, rows, columns), (rows, 2, columns)] * 2:
        y = ops.Transpose(ops.Reshape(y, sizes), (1, 0, 2))
    graph = graph_of(y)
    assert_compiles(graph, random_inputs(graph, h=5, w=9))
