"""Any list of passes gives right results, and one that breaks the IR is named."""

import gc
import weakref

import numpy as np
import pytest
import strategies
from hypothesis import given
from hypothesis import strategies as st
from support import (
    assert_close,
    assert_compiles,
    graph_of,
    onnx_model,
    random_inputs,
    run_python,
    tensor,
    weights,
)

import nncomp
from nncomp import NncompError
from nncomp.examples import small_cnn, small_transformer
from nncomp.ir import Graph, evaluate, format_graph, ops, parse_graph, symbol
from nncomp.ir.value import Value
from nncomp.passes import (
    current_target,
    default_pipeline,
    fusion_rule,
    layout_rule,
    rule,
)
from nncomp.passes.legalize import legalize

NAMES = default_pipeline().names


def mixed_graph():
    """Something for every pass: symbols to unify, a tied table, attention, int8 and a scale."""
    ids, extra = tensor("ids", symbol("a"), dtype="uint8"), tensor("extra", symbol("b"), 16)
    table = weights(20, 16)
    x = ops.Gather(table, ops.cast(ids, "int64"), 0) + extra * (ops.constant(2.0, "float32") / 2)
    x = ops.Softmax(x @ ops.swap_last_axes(x) * 0.25, 1) @ x + ops.Tanh(x) * ops.Tanh(x)
    scale, zero = ops.constant(0.5, "float32"), ops.constant(3, "int8")
    whole = ops.Dequantize(ops.cast(ops.along(ids, 0, 2), "int8"), scale, zero)
    product = whole @ ops.Dequantize(ops.constant([[1, -2, 3]], "int8"), scale, zero)
    batched = ops.Reshape(x, (1, *x.shape)) @ weights(16, 5)  # its schedule drops that axis again
    return graph_of(x @ ops.swap_last_axes(table), batched * weights(5), product)


def assert_keeps_results(graph, passes, inputs):
    expected = evaluate(graph, inputs)
    for name, actual in evaluate(passes.run(graph), inputs).items():
        assert_close(actual, expected[name], 1e-4)


@given(strategies.graphs())
def test_each_pass_alone_keeps_results(graph):
    for at in range(len(NAMES)):
        assert_keeps_results(graph, default_pipeline()[at : at + 1], random_inputs(graph))


@given(strategies.graphs(), st.sets(st.sampled_from(NAMES), min_size=1))
def test_any_subset_of_the_passes_compiles(graph, dropped):
    assert_compiles(graph, passes=default_pipeline().without(*dropped), tolerance=1e-4)


@given(
    st.just(mixed_graph()) | strategies.graphs(),
    st.permutations(default_pipeline()),
    st.integers(0, len(NAMES)),
)
def test_any_order_of_the_passes_compiles(graph, passes, dropped):
    inputs = random_inputs(graph, a=7, b=7)
    assert_compiles(graph, inputs, passes=passes[dropped:], tolerance=1e-4)


@given(strategies.graphs(), st.randoms(use_true_random=False))
def test_any_fusion_and_layout_compiles(graph, random):
    @fusion_rule
    def at_random(value):
        return random.choice([None, True, False])

    @layout_rule
    def shuffled(value):
        return random.sample(range(value.rank), value.rank)

    assert_compiles(graph, passes=default_pipeline().extended(at_random, shuffled), tolerance=1e-4)


def layered_graph():
    """Something for the other passes: a loop, assignments, projections, signs, an image, a row."""
    graph = nncomp.load(
        onnx_model("""g (float[8, 16] x, float[16, 16] w) => (float[8, 16] y) {
            n = Constant<value = int64 {2}>()
            y, same = Loop(n, , x, w) <body = b (int64 i, bool c, float[8, 16] a, float[16, 16] v)
                => (bool d, float[8, 16] z, float[16, 16] u) {
                    d = Identity(c) z = MatMul(a, v) u = Identity(v) }>
        }"""),
        constants={"w": weights(16, 16, scale=0.2).data},
    )
    filled = x = graph.outputs["y"]
    for row in range(8):
        filled = ops.UpdateSlice(filled, ops.Slice(x, 0, 7 - row, 1), (row, 0))
    heads = [ops.reshape(filled @ weights(16, 16, seed=seed), (1, 8, 4, 4)) for seed in (1, 2)]
    image = heads[0] + heads[1]
    for seed in (3, 4):
        image = ops.Conv(image, weights(8, 8, 2, 2, seed=seed), (1, 1), (1, 1), (0, 0), (0, 0))
    sums = tensor("bytes", 2, 8, dtype="int8") @ ops.constant([[1]] * 8, "int8")
    return graph_of(image, ops.pick(sums, 0, 1))


def padded_graph():
    x, mask = tensor("x", 2, 5, 8), tensor("mask", 2, 5, 1, dtype="bool")
    tokens, keys = ops.Normalize(x, 2, 1e-5), ops.swap_last_axes(mask)
    y = ops.Attention(tokens, tokens, tokens, x.like(0), keys, 0.3, -1e9)
    return graph_of(ops.Where(mask, y, 0))


BROADCASTING = """g (float[a, 4] x, float[b, 4] z) => (y) {
    t = Transpose(x) p = MatMul(t, x) q = MatMul(x, p) y = Add(q, z) }"""


def test_weights_die_with_their_last_graph_and_wait_for_no_collection():
    gc.disable()
    try:
        graph = graph_of(tensor("x", 8, 64) @ (matrix := weights(64, 64)) * 2)
        alive = weakref.ref(matrix)
        del matrix
        graph = default_pipeline().run(graph)
        assert alive() is None
    finally:
        gc.enable()


def grouped_attention():
    keys = ops.broadcast(tensor("keys", 2, 1, 6, 16), (2, 3, 6, 16))
    keys = ops.reshape(keys, (6, 6, 16))
    return graph_of(ops.Softmax(tensor("queries", 6, 1, 16) @ ops.swap_last_axes(keys), 2) @ keys)


def test_each_pass_matters_alone_and_text_reads_back_after_it():
    changed, passes = set(), default_pipeline().after(NAMES[-1], legalize)
    for graph, target, precision in [
        (mixed_graph(), "cpu", "float32"),
        (padded_graph(), "cpu", "float32"),
        (layered_graph(), "cpu:x86-64-v3", "bfloat16"),
        (layered_graph(), "cuda:sm_80", "float32"),
        (nncomp.load(onnx_model(BROADCASTING)), "cpu", "float32"),
        (grouped_attention(), "cpu", "float32"),
    ]:
        runs, inputs = [], random_inputs(graph, a=3, b=3)
        passes.run(graph, target, precision=precision, hooks=[runs.append])
        changed |= {run.name for run in runs if run.changed}
        for at, run in enumerate(runs):
            assert format_graph(parse_graph(text := format_graph(run.after))) == text
            assert_keeps_results(graph, default_pipeline()[at : at + 1], inputs)
    runs, uneven = [], weights(64, 64).data * np.logspace(0, 4, 64, dtype=np.float32)[:, None]
    passes.run(
        graph_of(tensor("x", 2, 64) @ ops.Constant(uneven)), quantize="int8", hooks=[runs.append]
    )
    for run in runs:
        assert format_graph(parse_graph(text := format_graph(run.after))) == text
    assert changed | {run.name for run in runs if run.changed} >= set(NAMES)


def test_no_two_ops_share_a_name():
    """The text form knows an op only by that."""
    found, pending = set(), [Value]
    while pending:
        found.add(op := pending.pop())
        pending += (x for x in op.__subclasses__() if x.__module__.startswith("nncomp."))
    names = sorted(op.__name__ for op in found)
    assert "BlockMatMul" in names
    assert names == sorted(set(names))


def test_a_pipeline_is_a_list_with_names():
    def mine(graph):
        seen.append(current_target().name)
        return graph

    seen, whole = [], default_pipeline()
    assert whole["simplify":"merge_duplicates"].names == ["simplify", "join_assignments"]
    assert ([mine] + whole[-1:] + [mine]).names == ["mine", "assign_layouts", "mine"]  # noqa: RUF005
    assert whole.after("fuse", mine).names[-3:] == ["fuse", "mine", "assign_layouts"]
    assert whole.before("fuse", mine).without("fuse").names[-2:] == ["mine", "assign_layouts"]
    (whole[:0] + [mine]).run(small_cnn(), "cpu:aarch64")  # noqa: RUF005
    assert (seen, whole.names) == (["cpu:aarch64"], NAMES)
    with pytest.raises(NncompError, match="did you mean 'fuse'"):
        whole.without("fuze")
    with pytest.raises(NncompError, match="a pass is a rule or a function"):
        nncomp.compile(small_cnn(), passes=["fuse"])


def test_fusion_and_layout_rules_decide():
    x = ops.Tanh(tensor("x", 4, 8) @ weights(8, 16), name="middle")
    store_it = fusion_rule(lambda value: value.name == "middle" or None)
    transpose_it = layout_rule(lambda value: (1, 0) if value.name == "middle" else None)
    result = default_pipeline().extended(store_it, transpose_it).run(graph_of(x + 1))
    assert [y.layout for y in result.values if isinstance(y, ops.Store)] == [(1, 0), ()]


def test_a_users_rule_reaches_into_loops():
    @rule(ops.Neg)
    def negation_is_absolute(node):
        return ops.Abs(node.x)

    model = onnx_model("""g (int64 n, float[2] x) => (float[2] y) {
        y = Loop(n, "", x) <body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t) {
            d = Identity(c)  t = Neg(s) }> }""")
    module = nncomp.compile(model, passes=default_pipeline().extended(negation_is_absolute)).load()
    assert module(1, [1, -2]).numpy().tolist() == [1, 2]


def _changing(change):
    def broken(graph):
        return graph.map(lambda _, value: change(value) if value.name == "middle" else value)

    return broken


@pytest.mark.parametrize(
    "broken, message",
    [
        (lambda graph: None, "gave None, not a Graph"),
        (lambda graph: graph.with_outputs({"z": graph.values[-1]}), "changed the outputs"),
        (
            _changing(lambda x: ops.cast(x, "int32")),
            r"at <node 'last' \(Exp\).*int32 is not allowed",
        ),
        (_changing(lambda x: ops.Reshape(x, (6,))), r"'y0' was float32\[2, 3\].*node 'last'"),
        (_changing(lambda x: tensor("other", 2, 3)), "'other' is used by <node 'last'"),
        (_changing(lambda x: ops.broadcast(x, (symbol("n"), 2, 3))), "node 'middle'.*size 'n'"),
        (_changing(lambda x: None), "node 'middle'.*replaced with None"),
        (_changing(lambda x: ops.Softmax(3, 0)), "node 'middle'.*x must be a Value"),
        (
            rule(ops.Tanh)(lambda x: x.nothing),
            "rule <lambda>, at <node 'middle'.*AttributeError.*line",
        ),
        (rule(ops.Tanh)(lambda x: 1), "at <node 'middle'.*another type: 1"),
    ],
)
def test_a_pass_that_breaks_the_graph_is_named_with_the_node(broken, message):
    graph = graph_of(ops.Exp(ops.Tanh(tensor("x", 2, 3), name="middle"), name="last"))
    with pytest.raises(NncompError, match=f"^pass (broken|<lambda>).*{message}"):
        nncomp.compile(graph, passes=[broken])


@pytest.mark.parametrize("passes", [None, []])
@pytest.mark.parametrize("step", [ops.Neg, lambda x: ops.flip(x, 0)])
def test_a_graph_ten_thousand_deep(passes, step):
    y = x = tensor("x", 3)
    for _ in range(10_001 if passes is None else 1_501):
        y = step(y)
    graph = parse_graph(format_graph(Graph([x], {"y": y})))
    assert_compiles(graph, passes=passes)


def test_compiling_is_reproducible(tmp_path):
    script = """
        import sys, nncomp
        from nncomp.examples import small_transformer
        from nncomp.ir import Graph, ops
        x = ops.Input("x", "float16", (3,))
        for _ in range(int(sys.argv[2])):  # numba counts the functions that it has seen
            nncomp.compile(Graph([x], {"y": x * x}), backend="numba")
        nncomp.compile(Graph([x], {"y": ops.Exp(x)}), backend="numba").save(sys.argv[1] + ".numba")
        nncomp.compile(small_transformer()).save(sys.argv[1] + ".llvm")"""
    for seed in "01":
        run_python(script, tmp_path / seed, seed, PYTHONHASHSEED=seed)
    for kind in ("numba", "llvm"):
        assert (tmp_path / f"0.{kind}").read_bytes() == (tmp_path / f"1.{kind}").read_bytes()
    nncomp.compile(small_transformer()).save(tmp_path / "here")
    assert (tmp_path / "here").read_bytes() == (tmp_path / "0.llvm").read_bytes()


def test_numbers_become_constants():
    x = tensor("x", 2, dtype="int32")
    results = evaluate(graph_of(ops.Where(x > 0, 2**x, -1), ops.Maximum(1, x)), {"x": [3, 0]})
    np.testing.assert_array_equal(list(results.values()), [[8, -1], [3, 1]])
