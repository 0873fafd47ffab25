"""What each pass does, and what it must leave alone."""

import collections
import math

import numpy as np
import pytest
from support import (
    assert_close,
    assert_compiles,
    assert_rewrites,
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
from nncomp.passes import default_pipeline, rewrite, rule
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


def simplify_and_recognize(graph):
    return recognize(merge_duplicates(simplify(graph)))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (X * 0.5 * (ops.Erf(X / math.sqrt(2)) + 1), ops.Gelu(X)),
        (X * (1 + ops.Erf(X * math.sqrt(0.5))) * 0.5, ops.Gelu(X)),
        (0.5 * X * (1 + ops.Tanh(0.7978845608 * (X + 0.044715 * X * X * X))), ops.GeluTanh(X)),
        (layer_norm(X), ops.Normalize(X, 2, 1.0)),
        (X * (1 / ops.Sqrt(ops.reduce(X * X, "mean", [2]) + 1)), ops.Normalize(X, 2, 1.0, False)),
    ],
)
def test_recognition(before, after):
    assert_rewrites(simplify_and_recognize, [before], [after])


@pytest.mark.parametrize(("scale", "before"), [(1, []), (weights(2, 1, 1), ["Mul"])])
def test_attention_is_recognized(scale, before):
    found = ops_after([simplify_and_recognize], attention(scale=scale))
    assert found == [*before, "Neg", "Attention"]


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
    assert kept in ops_after([simplify_and_recognize], value)


def test_a_scale_for_each_head_enlarges_no_query():
    graph = recognize(graph_of(attention(scale=ops.constant([[[-1e5]], [[5e4]]], "float32"))))
    fused = graph.outputs["y0"]
    assert (fused.scale, fused.queries.right.data.ravel().tolist()) == (1e5 / 8, [-1, 0.5])


def test_scales_fold_into_weights_only_along_columns():
    w, bias, scale = weights(6, 6), weights(6, seed=2), weights(6, seed=3)
    folded = X @ ops.Constant(w.data * scale.data) + ops.Constant(bias.data * scale.data + 1)
    assert_rewrites(fold_scales, [(X @ w + bias) * scale + 1], [folded])
    assert_rewrites(fold_scales, [X @ w * weights(6, 1)])
    assert_rewrites(fold_scales, [(product := X @ w) * scale, product])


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
    ("place", "after"),
    [
        ((1, 6, 6), [ops.Tanh(X)]),
        ((1, 2, 4), [ops.Slice(-X, 1, 2, 4)]),
        ((1, 5, 2), None),
        ((1, 2, 3, 2), None),
        ((2, 0, 2), None),
    ],
)
def test_a_slice_within_one_piece_needs_no_others(place, after):
    assert_rewrites(simplify, [ops.Slice(ops.Concat((-X, ops.Tanh(X)), 1), *place)], after)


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


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_an_outer_product_of_floats_is_elementwise(dtype):
    column, row = tensor("a", 2, 1, 5, 1, dtype=dtype), tensor("b", 3, 1, 4, dtype=dtype)
    assert_rewrites(simplify, [column @ row], [column * row] if dtype == "float32" else None)


def test_a_long_piece_is_read_from_a_concatenation_that_stays():
    joined = ops.Concat((-X, X), 0)
    assert_rewrites(simplify, [ops.Slice(joined, 0, 0, 1), joined])


def test_a_broadcast_mask_that_hides_nothing_is_dropped():
    shown = ops.broadcast(ops.constant([True] * 6, "bool"), X.shape)
    assert_rewrites(simplify, [-(X + ops.Where(shown, X.like(0), -math.inf))], [-X])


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
        ("version(2)", "version(3)", "upgrade"),
    ],
)
def test_an_error_in_the_text_form_has_its_place(old, new, cause):
    with pytest.raises(nncomp.NncompError, match=cause):
        parse_graph(format_graph(graph_of(-X)).replace(old, new))


@pytest.mark.parametrize("target", ["cuda:sm_80", "cpu:x86-64-v4+amx-bf16"])
def test_no_image_waits_in_float32_beside_a_matrix_unit(target):
    def conv(x, seed):
        w = weights(32, 32, 1, 1, seed=seed)
        return ops.Conv(x, w, (1, 1), (1, 1), (0, 0), (0, 0)) + weights(32, 1, 1, seed=seed)

    stem = ops.Maximum(y := conv(tensor("x", 1, 32, 32, 32), 1), y.like(0))
    pooled = ops.Pool(stem, "max", (2, 2), (2, 2), (1, 1), (0, 0), (0, 0))
    graph = graph_of(conv(conv(pooled, 2) + conv(pooled, 3), 4))
    fused = default_pipeline().run(graph, target, precision="bfloat16")
    images = [x for x in fused.values if x.op == "Store" and x.shape[:2] == (1, 32)]
    assert {x.dtype for x in images[:-1]} == {"bfloat16"}
    inputs = random_inputs(graph)
    assert_close(evaluate(fused, inputs)["y0"], evaluate(graph, inputs)["y0"], 3e-2)


def test_only_what_can_be_computed_now_follows_from_constants():
    w, start = weights(6, 6), symbol("n") % 5
    assert ops.Tanh(ops.swap_last_axes(w)).follows_from_constants
    for value in (w + X, ops.Slice(w, 0, start, 1), ops.broadcast(w, (symbol("n"), 6, 6))):
        assert not (-value).follows_from_constants
