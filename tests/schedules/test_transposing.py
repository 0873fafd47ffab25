"""Kernels that read a tensor in one order and write it in another."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from strategies import maybe_symbolic, targets
from support import (
    RUNNABLE_TARGETS,
    assert_compiles,
    beside_a_wall,
    graph_of,
    program_of,
    random_array,
    random_inputs,
    tensor,
    weights,
)

import nncomp
from nncomp.ir import dims, ops, symbol
from nncomp.ir.kernel.expressions import is_contiguous, short_stride
from nncomp.ir.kernel.statements import memory_accesses
from nncomp.runtime.dtypes import DTYPE_NAMES

ORDERS = [(0, 2, 3, 1), (0, 3, 1, 2), (0, 1, 3, 2), (3, 2, 1, 0)]
sizes = st.sampled_from([17, 16, 33, 40])


def streams(graph, target):
    phases = (phase for step in program_of(graph, target).steps for phase in step.kernel.phases)
    return all(is_contiguous(x.offset) for p in phases for x in memory_accesses(p.tasks.body))


@given(st.data(), st.sampled_from(ORDERS), st.sampled_from(DTYPE_NAMES), targets)
def test_any_order_in_any_type(data, order, dtype, target):
    shape = (maybe_symbolic(data.draw, name, data.draw(sizes)) for name in "abcd")
    graph = graph_of(ops.Transpose(tensor("x", *shape, dtype=dtype), order))
    module = nncomp.compile(graph, target).load()
    for given_sizes in ((2, 35, 3, 19), (1, 1, 1, 1), (33, 2, 32, 9), (3, 0, 5, 8)):
        (x,) = random_inputs(graph, **dict(zip("abcd", given_sizes))).values()
        np.testing.assert_array_equal(module(x).numpy(), x.transpose(order))


@pytest.mark.parametrize("rows", [37, symbol("n")])
def test_formulas_reductions_and_pieces_read_and_write_whole_vectors(rows):
    x = ops.Transpose(tensor("x", 2, rows, 6, 21), (0, 3, 1, 2))
    pooled = ops.Pool(x, "max", (3, 1), (1, 1), (1, 1), (1, 0), (1, 0))
    graph = graph_of(ops.Tanh(x) + 1, pooled * 2, ops.Concat((x, x), 1))
    assert streams(graph, "cpu:x86-64-v3")
    assert_compiles(graph, random_inputs(graph, n=1), random_inputs(graph, n=70))


def test_an_output_that_a_convolution_reads_gets_a_copy():
    window = (1, 1), (1, 1), (0, 0), (0, 0)
    x = ops.Transpose(tensor("x", 2, symbol("n"), 24, 16), (0, 3, 1, 2))
    features = ops.Conv(x, weights(19, 16, 1, 1), *window)
    graph = graph_of(features, ops.Conv(features, weights(2, 19, 1, 1), *window), features)
    assert len(program_of(graph, "cpu:x86-64-v3").steps) == 4
    assert_compiles(graph, *(random_inputs(graph, n=n) for n in (1, 9)))


def test_lanes_past_the_end_fail_no_check():
    a, b = (tensor(name, 19, 21, dtype="int32") for name in "ab")
    graph = graph_of(ops.Transpose(a / b, (1, 0)))
    assert streams(graph, "cpu:x86-64-v3")
    inputs = random_inputs(graph) | {"b": np.full((19, 21), 3, np.int32)}
    module = assert_compiles(graph, inputs)
    inputs["b"][18, 20] = 0
    with pytest.raises(nncomp.NncompError, match="division by zero"):
        module.run(inputs)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
@pytest.mark.parametrize(
    ("step", "dtype"), [(-1, "float64"), (2, "float16"), (3, "uint8"), (4, "float32")]
)
def test_a_short_stride_reads_nothing_beyond_its_tensor(target, step, dtype):
    x = tensor("x", symbol("n"), dtype=dtype)
    start = 0 if step > 0 else x.shape[0] - 1
    picked = ops.Slice(x, 0, start, dims.ceildiv(x.shape[0], abs(step)), step)
    graph = graph_of(picked, ops.pad(picked, [5], [2]))
    phases = [phase for each in program_of(graph, target).steps for phase in each.kernel.phases]
    assert step in {short_stride(at.offset) for p in phases for at in memory_accesses(p.tasks.body)}
    arrays = (random_array([abs(step) * (count - 1) + 1], dtype) for count in (1, 7, 16, 64, 83))
    feeds = ({"x": beside_a_wall(x, at_end)} for x in arrays for at_end in (False, True))
    assert_compiles(graph, *feeds, target=target, tolerance=0)


@pytest.mark.parametrize(("batch", "channels"), [(symbol("batch"), 1), (1, 32)])
def test_vectors_do_not_span_whole_planes(batch, channels):
    """As a pixel shuffle by three would, whose rows need a division in every lane."""
    x = tensor("x", batch, channels, 3, 3, 16, 16)
    graph = graph_of(ops.Reshape(ops.Transpose(x, (0, 1, 4, 2, 5, 3)), (batch, channels, 48, 48)))
    (step,) = program_of(graph, "cpu:x86-64-v3").steps
    *_, write = memory_accesses(step.kernel.phases[0].tasks.body)
    assert is_contiguous(write.offset) or short_stride(write.offset)
    assert_compiles(graph, random_inputs(graph, batch=2))
