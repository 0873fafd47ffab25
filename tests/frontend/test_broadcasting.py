"""Sizes that broadcast at run time, and names that are only hints, against ONNX Runtime."""

import itertools
import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors
from support import (
    assert_close,
    beside_a_wall,
    lowered,
    onnx_model,
    onnxruntime_outputs,
    random_array,
)

import nncomp
from nncomp.ir import evaluate, format_graph, ops, parse_graph
from nncomp.passes import default_pipeline

# Each capital is an axis. The model names it by its first letter, and the runs vary it alone.
MODELS = {
    "rows and columns": "(float[A1, B1] x, float[A2, B2] z) => (y) { t = Tanh(x) y = Sub(t, z) }",
    "three operands": """(float[A] x, float[B] z, float[C] w) => (y, v) {
        v = Mul(x, z) c = Less(z, w) y = Where(c, v, x) }""",
    "a fixed size": """(float[A1, 1] x, float[A2] z) => (y) <float[3] w = {1, 2, 3}> {
        v = Add(z, w) y = Max(x, v) }""",
    "a batch of products": """(float[A1, 2, B1] x, float[A2, B2, 5] z, float[C] b) => (y) {
        p = MatMul(x, z) y = Add(p, b) }""",
    "a bias": "(float[A1, 4] x, float[4, 3] w, float[A2, B] b) => (y) { y = Gemm(x, w, b) }",
    "an expansion": "(float[A, 2] x, float[B, C] z) => (y) { s = Shape(z) y = Expand(x, s) }",
    "a sum over labels": """(float[A1, 2, 3] x, float[A2, 3] z) => (y) {
        y = Einsum <equation = "bij,bj->bi"> (x, z) }""",
    "joined afterwards": """(float[A1, 2] x, float[A2, 2] z, float[B, 3] past) => (y, v) {
        v = Add(x, z) j = Concat <axis = 1> (past, v) m = ReduceSum(j) y = Mul(m, z) }""",
    "a part and the whole": """(float[A] x, float[B] past) => (y) {
        j = Concat <axis = 0> (past, x) y = Add(j, x) }""",
    "two of three that met": """(float[A, 1] x, float[B, 1] z, float[C, 1] w) => (v, y) {
        a = Sum(x, z, w) v = Concat <axis = 1> (x, a) y = Add(z, w) }""",
    "a count from data": """(float[A] x, float[B] z) => (y) <float low = {-9}> {
        kept = Greater(x, low) v = Compress(x, kept) y = Add(v, z) }""",
    "in a loop": """(float[A1, 2] x, float[A2, 2] z) => (y) <int64 n = {2}, bool go = {1}> {
        y = Loop(n, go) <body = b (int64 i, bool c) => (bool d, v) {
            d = Identity(c) v = Add(x, z) }> }""",
    "a layer before they meet": """(float[A1, 2, 3] x, float[A2, 2, 3] z, float[A3, 1, 1] m,
        float[3, 3] w) => (y) { a = Add(x, z) p = MatMul(a, w) s = Softmax(p) y = Mul(s, m) }""",
    "a sum over the batch before they meet": """(float[A1, 3] x, float[A2, 3] z, float[3, 3] w)
        => (y) { p = MatMul(x, w) s = Softmax <axis = 0> (p) y = Mul(s, z) }""",
    "attention over a memory": """(float[A1, B1, 4] q, float[A2, B2, 4] k, float[A3, 1, B3] m)
        => (y) { t = Transpose <perm = [0, 2, 1]> (k) s = MatMul(q, t) h = Add(s, m)
        p = Softmax(h) y = MatMul(p, k) }""",
}


def model_of(text):
    return onnx_model("g " + re.sub(r"\b([A-C])\d", r"\1", text))


def runs_of(text, count=60):
    declared = re.findall(r"float\[(.*?)\] (\w+)[,)]", text.partition("=>")[0])
    axes = sorted(set(re.findall(r"\b[A-C]\d?\b", text)))
    every = list(itertools.product([1, 2, 3, 37] if len(axes) < 5 else [1, 19], repeat=len(axes)))
    for sizes in (every[n] for n in np.random.default_rng(0).permutation(len(every))[: 4 * count]):
        known = dict(zip(axes, sizes))
        shapes = {name: [known.get(x) or int(x) for x in y.split(", ")] for y, name in declared}
        yield {name: random_array(shapes[name], seed=n) for n, name in enumerate(shapes)}


@pytest.mark.parametrize("text", MODELS.values(), ids=MODELS)
def test_each_size_is_taken_or_refused_as_in_onnxruntime(text):
    model, taken = model_of(text), 0
    graph = parse_graph(format_graph(nncomp.load(model)))
    module = nncomp.compile(graph).load()
    for feeds in runs_of(text):
        try:
            expected = onnxruntime_outputs(model, feeds)
        except (ort_errors.Fail, ort_errors.InvalidArgument, ort_errors.RuntimeException):
            with pytest.raises(nncomp.NncompError):
                module.run(feeds)
            continue
        walled = {name: beside_a_wall(x) for name, x in feeds.items()}
        for results in (module.run(walled), *([evaluate(graph, feeds)] if taken < 8 else [])):
            for name, wanted in expected.items():
                assert_close(results[name], wanted)
        taken += 1
    assert taken >= 4


PAIR = "(float[A1] x, float[A2] z) => (y) { y = Add(x, z) }"


def test_one_stretches_to_none_and_a_misfit_names_the_node():
    module = nncomp.compile(model_of(PAIR)).load()
    assert [x.shape for x in (*module.inputs, *module.outputs)] == [("A",)] * 3
    for sizes in ((0, 1), (1, 0), (0, 0)):
        assert module(*(random_array([n]) for n in sizes)).shape == (0,)
    with pytest.raises(nncomp.NncompError, match=r"node 'y'.* must be 1 or equal .* got 2 and 3"):
        module(random_array([2]), random_array([3]))


@pytest.mark.parametrize("shapes", [{"x": [5]}, {"x": ["n"]}, {"x": ["A"]}])
def test_a_size_that_the_user_gives_holds_for_its_name(shapes):
    for model in (model_of(PAIR), nncomp.load(model_of(PAIR))):
        graph = default_pipeline().run(nncomp.load(model, shapes=shapes))
        assert graph.inputs[0].shape == graph.inputs[1].shape and not graph.binds


def test_a_reshape_by_another_inputs_shape_ties_only_what_it_needs():
    graph = nncomp.load(
        model_of(
            """(float[A1, B1, 8] x, float[A2, B2, 8] z) => (y) <int64[3] rest = {-1, 2, 4}> {
            n = Shape <end = 1> (x) s = Concat <axis = 0> (n, rest) y = Reshape(z, s) }"""
        )
    )
    x, z = (each.shape for each in graph.inputs)
    assert x[0] == z[0] and x[1] != z[1] and graph.outputs["y"].shape == (*z[:2], 2, 4)


def test_a_mask_leaves_attention_whole():
    graph = default_pipeline().run(nncomp.load(model_of(MODELS["attention over a memory"])))
    assert any(isinstance(x, ops.Attention) for x in graph.values)


def test_a_gpu_requires_equal_sizes():
    program = lowered(nncomp.load(model_of(PAIR)), "cuda:sm_80").main
    assert len(program.symbols) == len(program.steps) == 1


def test_a_state_takes_its_size_from_an_input_that_it_meets():
    session = nncomp.compile(model_of(PAIR), state={"z": "y"}).load().session()
    for _ in range(2):
        session.run({"x": np.ones(3, "float32")})
    assert_close(session.state["z"], np.full(3, 2, "float32"))


def test_padding_is_still_skipped():
    model = onnx_model(
        """g (int64[b, n] ids, int64[b, n] types, float[b, n] mask) => (y) <int64[1] one = {1},
            int64[1] two = {2}, float far = {1e30}, float unit = {1}> {
        e = Gather(table, ids) t = Gather(table, types) x = Add(e, t) q = MatMul(x, w)
        k = Transpose <perm = [0, 2, 1]> (x) s = MatMul(q, k) m = Unsqueeze(mask, one)
        d = Sub(m, unit) bias = Mul(d, far) h = Add(s, bias) p = Softmax(h) a = MatMul(p, x)
        c = Unsqueeze(mask, two) kept = Mul(a, c) y = ReduceSum(kept, one) }"""
    )
    for name, shape in (("table", (5, 16)), ("w", (16, 16))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(random_array(shape) / 4, name))
    runs = []
    module = nncomp.compile(model, hooks=[runs.append]).load()
    assert any(isinstance(x, ops.PackedAttention) for x in runs[-1].after.values)
    ids, mask = np.arange(18).reshape(3, 6) % 5, np.float32(np.arange(6) < [[2], [6], [4]])
    for given in ((ids, ids, mask), (ids, ids[:1, :1], mask[:1]), (ids[:1], ids[1:2], mask)):
        feeds = dict(zip(("ids", "types", "mask"), given))
        assert_close(module.run(feeds)["y"], *ReferenceEvaluator(model).run(None, feeds))
