"""The steps of a loop that an exporter wrote out, each of which reads its own slice."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_compiles, graph_of, program_of, random_inputs, tensor, weights

import nncomp
from nncomp.ir import ops, symbol

BODIES = {
    "formula": lambda part: ops.Tanh(part),
    "sum": lambda part: ops.reduce(part, "sum", [1]),
    "softmax": lambda part: ops.Softmax(part, 2),
    "left": lambda part: part @ weights(part.shape[2], 16),
    "attention": lambda part: ops.Softmax(part @ ops.swap_last_axes(part), 2) @ part,
}


def steps_over(x, axis, starts, length, body="formula", step=1):
    return graph_of(*(BODIES[body](ops.Slice(x, axis, at, length, step)) for at in starts))


def kernels_of(graph, target="cpu"):
    return {step.kernel for step in program_of(graph, target).steps}


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
@pytest.mark.parametrize("body", BODIES)
def test_more_steps_need_no_more_kernels(body, target):
    x = tensor("x", symbol("n"), 200, 16)
    one, many = (steps_over(x, 1, range(0, 8 * n, 8), 8, body) for n in (1, 25))
    assert len(kernels_of(many, target)) == len(kernels_of(one, target))


def test_a_few_steps_read_no_counter():
    kernels = kernels_of(steps_over(tensor("x", 2, 3, 16), 1, range(3), 1))
    assert [len(kernel.buffers) for kernel in kernels] == [2, 2, 2]


@given(
    axis=st.integers(0, 2),
    starts=st.lists(st.integers(0, 9), min_size=5, max_size=7, unique=True),
    stride=st.sampled_from([1, 2, 8]),
    length=st.sampled_from([1, 3, 8]),
    step=st.sampled_from([1, 1, 2, -1]),
    body=st.sampled_from(list(BODIES)),
)
def test_each_step_reads_its_own_slice(axis, starts, stride, length, step, body):
    x = tensor("x", *(100 if at == axis else size for at, size in enumerate([symbol("n"), 5, 12])))
    graph = steps_over(x, axis, [7 + stride * at for at in starts], length, body, step)
    assert_compiles(graph, random_inputs(graph, n=3), tolerance=1e-4)


@pytest.mark.parametrize("backend", ["llvm", "numba"])
def test_slices_that_move_in_different_ways(backend):
    x = tensor("x", 12, 40)
    rows = (ops.Slice(x, 0, at, 1) * ops.Slice(x, 0, 11 - 2 * at, 1) for at in range(6))
    graph = graph_of(*(ops.Slice(row, 1, at * at, 9) + at + 2 for at, row in enumerate(rows)))
    assert_compiles(graph, backend=backend)


def test_a_start_that_would_scatter_a_vector_stays_a_literal():
    flat = ops.reshape(ops.Transpose(tensor("x", 4, 6, 16), (1, 0, 2)), (1, 1, 384))
    graph = steps_over(flat, 2, [0, 24, 32, 56, 64, 88], 8)
    assert len(kernels_of(graph)) == 6
    assert_compiles(graph)


@pytest.mark.parametrize("stride", [8, 3])
def test_steps_on_a_gpu(any_gpu, stride):
    graph = steps_over(tensor("x", 1, 4, 48), 2, range(0, 5 * stride, stride), 8, "left")
    assert_compiles(graph, target="cuda")


def test_lookups_share_a_kernel_unless_one_needs_a_check():
    x = tensor("x", 9, 16)
    inside = [ops.Gather(x, ops.constant([at, 1, 2 * at]), 0) for at in range(5)]
    assert len(kernels_of(graph_of(*inside))) == 1
    assert_compiles(graph_of(*inside, ops.Gather(x, ops.constant([-1, 1, 2]), 0)))
    graph = graph_of(*inside, ops.Gather(x, ops.constant([9, 1, 2]), 0))
    module = nncomp.compile(graph).load()
    with pytest.raises(nncomp.NncompError, match="index 9 is out of range"):
        module.run(random_inputs(graph))
