"""What each pass does, and what it must leave alone."""

import collections
import math

import numpy as np
import pytest
from support import (
    assert_close,
    assert_compiles,
    graph_of,
    lowered,
    program_of,
    random_inputs,
    tensor,
    weights,
)

import nncomp
from nncomp.examples import small_transformer
from nncomp.ir import evaluate, format_graph, ops, parse_graph, symbol, verify
from nncomp.ir.kernel.statements import flattened
from nncomp.passes import rewrite, rule
from nncomp.passes.cleanup import fold_constants, merge_duplicates, unify_symbols
from nncomp.passes.recognize import recognize
from nncomp.passes.simplify import simplify
from nncomp.passes.weights import fold_scales

X = tensor("x", 2, 6, 6)


def ops_after(passes, *outputs):
    """The ops left by the passes, each of which must keep the graph's results."""
    graph = graph_of(*outputs)
    expected = evaluate(graph, inputs := random_inputs(graph))
    for run in passes:
        verify(graph := run(graph))
        for name, actual in evaluate(graph, inputs).items():
            assert_close(actual, expected[name])
    return [x.op for x in graph.values if x.operands and not isinstance(x, ops.View)]


def layer_norm(x, mean_axis=-1, variance_axis=-1):
    centered = x - ops.reduce(x, "mean", [mean_axis])
    return centered / ops.Sqrt(
        ops.reduce(ops.Pow(centered, x.like(2)), "mean", [variance_axis]) + 1
    )


def attention(axis=2, scale=1):
    return ops.Softmax(X @ ops.swap_last_axes(-X) / 8 * scale + tensor("mask", 6), axis) @ X


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (X * 0.5 * (ops.Erf(X / math.sqrt(2)) + 1), ["Gelu"]),
        (X * (1 + ops.Erf(X * math.sqrt(0.5))) * 0.5, ["Gelu"]),
        (0.5 * X * (1 + ops.Tanh(0.7978845608 * (X + 0.044715 * X * X * X))), ["GeluTanh"]),
        (layer_norm(X), ["Normalize"]),
        (X * (1 / ops.Sqrt(ops.reduce(X * X, "mean", [2]) + 1e-6)), ["Normalize"]),
        (attention(), ["Neg", "Attention"]),
        (attention(scale=weights(2, 1, 1)), ["Mul", "Neg", "Attention"]),
    ],
)
def test_recognition(value, expected):
    assert ops_after([simplify, merge_duplicates, recognize], value) == expected


@pytest.mark.parametrize(
    ("value", "kept"),
    [
        (X * 0.5 * (ops.Erf(X / 1.4) + 1), "Erf"),
        (X * 0.5 * (ops.Erf(-X / math.sqrt(2)) + 1), "Erf"),
        (layer_norm(X, mean_axis=1), "Sub"),
        (layer_norm(X, 1, 1), "Sqrt"),
        (attention(axis=1), "Softmax"),
        (attention(scale=weights(2, 1, 6)), "Softmax"),
        (attention(scale=weights(3, 1, 1, 1)), "Softmax"),
    ],
)
def test_near_misses_are_left_alone(value, kept):
    assert kept in ops_after([simplify, merge_duplicates, recognize], value)


def test_a_scale_for_each_head_enlarges_no_query():
    graph = recognize(graph_of(attention(scale=ops.constant([[[-1e5]], [[5e4]]], "float32"))))
    fused = graph.outputs["y0"]
    assert (fused.scale, fused.queries.right.data.ravel().tolist()) == (1e5 / 8, [-1, 0.5])


def test_scales_fold_into_weights_only_along_columns():
    product = X @ weights(6, 6)
    assert ops_after([fold_scales], (product + weights(6)) * weights(6) + 1) == ["MatMul", "Add"]
    assert ops_after([fold_scales], product * weights(6, 1)) == ["MatMul", "Mul"]
    assert ops_after([fold_scales], product * weights(6), product) == ["MatMul", "Mul"]


def test_constants_fold_and_duplicates_merge():
    value = ops.Tanh(X) * ops.Exp(weights(6) + 1) + ops.Tanh(X)
    assert ops_after([fold_constants, merge_duplicates], value) == ["Tanh", "Mul", "Add"]


@pytest.mark.parametrize(("rows", "left"), [(400, 2), (700, 1), (1400, 0)])
def test_lookups_of_constants_grow_by_at_most_half_of_the_weights(rows, left):
    positions = ops.constant([1, 0, 3] * 100, "int64")
    biases = [ops.Gather(weights(4, 300, seed=seed), positions, 0) for seed in range(2)]
    y = (tensor("x", 300, rows) @ weights(rows, 300) + biases[0]) * biases[1]
    assert ops_after([fold_constants], y).count("Gather") == left


@pytest.mark.parametrize(
    ("axis", "start", "length", "step", "left"),
    [
        (1, 6, 6, 1, ["Tanh"]),
        (1, 2, 4, 1, ["Neg"]),
        (1, 5, 2, 1, ["Neg", "Tanh", "Concat"]),
        (1, 2, 3, 2, ["Neg", "Tanh", "Concat"]),
        (2, 0, 2, 1, ["Neg", "Tanh", "Concat"]),
    ],
)
def test_a_slice_within_one_piece_needs_no_others(axis, start, length, step, left):
    joined = ops.Concat((-X, ops.Tanh(X)), 1)
    assert ops_after([simplify], ops.Slice(joined, axis, start, length, step)) == left


@pytest.mark.parametrize(
    ("indices", "axis", "left"),
    [
        (np.arange(6).repeat(3), 1, []),
        (np.arange(6).repeat(4), 2, []),
        (np.arange(6).reshape(2, 3).repeat(3, 0).repeat(2, 1), 2, []),
        (np.arange(6).reshape(1, 6).repeat(5, 0), 1, []),
        (np.arange(6).repeat(3), 2, ["Gather"]),
        (np.arange(6).reshape(6, *[1] * 7), 1, ["Gather"]),  # a view would have too many axes
        (np.arange(5).repeat(2), 1, ["Gather"]),
        (np.arange(13) // 2 % 6, 1, ["Gather"]),
        (np.arange(12) % 6, 1, ["Gather"]),
        (np.arange(6).reshape(3, 2).T.repeat(2, 1), 1, ["Gather"]),
        (np.array([0, 0, 1, 1, 2, 2, 3, 3, 4, 5, 5, 5]), 1, ["Gather"]),
    ],
)
def test_repeated_elements_are_a_view(indices, axis, left):
    assert ops_after([simplify], ops.Gather(X, ops.constant(indices, "int64"), axis)) == left


@pytest.mark.parametrize(("dtype", "left"), [("float32", "Mul"), ("int8", "MatMul")])
def test_an_outer_product_of_floats_is_elementwise(dtype, left):
    column, row = tensor("a", 2, 1, 5, 1, dtype=dtype), tensor("b", 3, 1, 4, dtype=dtype)
    assert ops_after([simplify], column @ row) == [left]


@pytest.mark.parametrize(("dtype", "source"), [("float32", "Concat"), ("int64", "Neg")])
def test_only_coordinates_are_taken_from_a_concatenation_that_stays(dtype, source):
    joined = ops.Concat((-(x := tensor("x", 6, dtype=dtype)), x), 0)
    assert simplify(graph_of(ops.Slice(joined, 0, 0, 3), joined)).outputs["y0"].x.op == source


def test_a_broadcast_mask_that_hides_nothing_is_dropped():
    shown = ops.broadcast(ops.constant([True] * 6, "bool"), X.shape)
    assert ops_after([simplify], -(X + ops.Where(shown, X.like(0), -math.inf))) == ["Neg"]


def test_two_names_for_one_size_become_one():
    graph = unify_symbols(graph_of(tensor("a", symbol("first")) + tensor("b", symbol("second"))))
    assert [str(x.type) for x in graph.inputs] == ["float32[first]"] * 2


def test_a_rule_that_changes_a_type_is_named():
    @rule(ops.Neg)
    def forget_an_axis(node):
        return ops.reduce(node.x, "sum", [0])

    with pytest.raises(nncomp.NncompError, match="forget_an_axis"):
        rewrite(graph_of(-X), [forget_an_axis])


def test_views_and_epilogues_fuse_into_a_matmul():
    product = ops.Slice(X, 0, 1, 1) @ weights(6, 8)
    y = ops.Gelu(ops.reshape(product + weights(8), (6, 2, 4))) + tensor("residual", 6, 2, 4)
    assert len(program_of(graph_of(y)).steps) == 1


def test_a_result_that_a_loop_extends_is_copied_once():
    joined = X
    for scale in range(2, 12):
        joined = ops.Concat((joined, X * scale), 1)
    assert len(program_of(graph_of(joined)).steps) == 1
    assert_compiles(graph_of(joined))


def test_a_loop_that_reads_the_end_of_its_result_needs_no_kernel_for_each_length():
    def extended(steps):
        joined = X
        for _ in range(steps):
            joined = ops.Concat((joined, ops.Tanh(ops.Slice(joined, 1, joined.shape[1] - 6, 6))), 1)
        return graph_of(joined)

    short, long = ({step.kernel for step in program_of(extended(n)).steps} for n in (10, 20))
    assert len(short) == len(long)
    assert_compiles(extended(10))


def test_a_result_that_a_loop_doubles_keeps_its_two_pieces():
    joined = X
    for _ in range(10):
        joined = ops.Concat((joined, joined), 1)
    assert len(simplify(graph_of(joined)).outputs["y0"].pieces) == 2


def test_two_pieces_compute_what_they_share():
    angles = X * 3
    joined = ops.Concat((ops.Tanh(angles), ops.Exp(angles)), 2)
    assert len(program_of(graph_of(joined)).steps) == 1


@pytest.mark.parametrize(
    ("target", "shape"), [("cpu", (1, 64)), ("cuda:sm_80", (1, 64)), ("cuda:sm_80", ())]
)
def test_the_pieces_of_a_recurrence_do_not_each_start_it_again(target, shape):
    def statements(length):
        states = [tensor("x", *shape)]
        for _ in range(length):
            states.append(ops.Tanh(states[-1]))
        rows = tuple(ops.reshape(x, shape or (1,)) for x in states)
        steps = program_of(graph_of(ops.Concat(rows, 0)), target).steps
        return sum(len(list(flattened(x.tasks.body))) for y in steps for x in y.kernel.phases)

    assert statements(30) < 2.6 * statements(15)


@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_hundreds_of_pieces_share_a_few_small_kernels(target):
    graph = graph_of(ops.Concat(tuple(X * scale for scale in range(2, 579)), 1))
    kernels = {step.kernel for step in program_of(graph, target).steps}
    assert len(kernels) <= 6
    assert max(len(kernel.buffers) for kernel in kernels) < 40
    if target == "cpu":
        assert_compiles(graph)


@pytest.mark.parametrize("width", [16, 5])
@pytest.mark.parametrize(("target", "products"), [("cpu", 3), ("cuda:sm_80", 1)])
def test_heads_reach_attention_without_a_copy(target, products, width):
    def heads(seed):
        split = ops.reshape(X @ weights(6, 3 * width, seed=seed), (2, 6, 3, width))
        return ops.Transpose(split, (0, 2, 1, 3))

    keys = ops.swap_last_axes(ops.reshape(heads(2), (6, 6, width)))  # as PyTorch's exporter has it
    scores = heads(1) @ ops.reshape(keys, (2, 3, width, 6))
    graph = graph_of(ops.Softmax(scores, 3) @ heads(3))
    assert len(program_of(graph, target).steps) == products + 1


@pytest.mark.parametrize("transposed", [True, False])
def test_a_tied_table_is_stored_once(transposed):
    table = weights(130, 130)
    rows = ops.Gather(table, tensor("tokens", 5, dtype="int64"), 0)
    graph = graph_of(rows @ (ops.swap_last_axes(table) if transposed else table))
    assert len(lowered(graph).weights) == 2 - transposed
    assert_compiles(graph)


@pytest.mark.parametrize(("length", "read"), [(2, 4), (5, 6)])
def test_the_bytes_of_slices_add_up_to_at_most_the_whole(length, read):
    (step,) = program_of(
        graph_of(ops.Slice(X, 2, 0, length) + ops.Slice(X, 2, 6 - length, length))
    ).steps
    assert step.bytes == 2 * 6 * (read + length) * 4


def test_more_layers_need_no_more_kernels_or_slots():
    short, long = (program_of(small_transformer(layers)) for layers in (3, 9))
    assert len(long.steps) > 2 * len(short.steps)
    assert len({step.kernel for step in long.steps}) == len({step.kernel for step in short.steps})
    assert len(long.slots) == len(short.slots)
    assert collections.Counter(x for step in long.steps for x in step.ops)["TiledAttention"] == 9


def test_a_deep_graph_needs_no_recursion():
    x = y = tensor("x", 3)
    for _ in range(3000):
        y = ops.Maximum(y, x) + 1
    assert nncomp.compile(graph_of(y)).load()([0, 1, 2]).numpy().tolist() == [3000, 3001, 3002]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("Neg(v0)", "Neg(v9)", "line 3, column 28: there is no value or symbol named v9"),
        ("Neg(v0)", "Neg(v0", "line 3, column 27"),
        ("Neg(v0)", "print(v0)", "there is no op named print"),
        ("version(1)", "version(2)", "upgrade"),
    ],
)
def test_an_error_in_the_text_form_has_its_place(old, new, cause):
    with pytest.raises(nncomp.NncompError, match=cause):
        parse_graph(format_graph(graph_of(-X)).replace(old, new))
