"""Branches that differ in size and rank, and optional inputs, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from support import (
    assert_close,
    assert_like_onnxruntime,
    lowered,
    onnx_model,
    onnxruntime_outputs,
    random_array,
)

import nncomp
from nncomp import NncompError, runtime
from nncomp.ir import evaluate, ops
from nncomp.ir.control import Control

YES, NO = np.array(True), np.array(False)
# As Optimum merges a decoder. `mask` need fit only the branch that has a past.
MERGED = """g (float[b, new, 64] x, float[b, old, 64] past, float[seen] mask, bool cached)
    => (float[b, total, 64] present, float[b, 64] summary) <int64[1] one = {1}> {
    present = If(cached) <
        then_branch = t () => (longer) {
            k1 = MatMul(x, w)
            joined = Concat <axis = 1> (past, k1)
            column = Unsqueeze(mask, one)
            longer = Mul(joined, column)
        },
        else_branch = e () => (first) { first = MatMul(x, w) }>
    summary = ReduceSum <keepdims = 0> (present, one)
}"""
NESTED = """g (float[n] x, bool a, bool b) => (float[k] y, int64[1] shape) <float zero = {0}> {
    y = If(a) <
        then_branch = t () => (inner) {
            inner = If(b) <
                then_branch = tt () => (kept) { high = Greater(x, zero) kept = Compress(x, high) },
                else_branch = te () => (twice) { twice = Concat <axis = 0> (x, x) }>
        },
        else_branch = e () => (same) { same = Identity(x) }>
    shape = Shape(y)
}"""
RATES = """g (float[1, n] x, bool wide) => (float[1, 2] y) {
    y = If(wide) <
        then_branch = t () => (a) { a = MatMul(x, w8) },
        else_branch = e () => (b) { b = MatMul(x, w4) }>
}"""
# As PyTorch exports `squeeze(-1)`.
SQUEEZE = """{to}_shape = Shape({x}) {to}_size = Gather({to}_shape, last)
    {to}_single = Equal({to}_size, one)
    {to} = If({to}_single) <
        then_branch = t () => ({to}_a) {{ {to}_a = Squeeze({x}, last) }},
        else_branch = e () => ({to}_b) {{ {to}_b = Identity({x}) }}>"""
OPTIONAL = """g (float[n, 2] x, optional(float[n, 2]) bias, optional(float) gain) => (y) {
    has_bias = OptionalHasElement(bias)
    y = If(has_bias) <
        then_branch = t () => (scaled) {
            b = OptionalGetElement(bias)
            sum = Add(x, b)
            has_gain = OptionalHasElement(gain)
            scaled = If(has_gain) <
                then_branch = tt () => (p) { g = OptionalGetElement(gain) p = Mul(sum, g) },
                else_branch = te () => (q) { q = Identity(sum) }>
        },
        else_branch = e () => (c) { c = Neg(x) }>
}"""


def weighted(text, **shapes):
    model = onnx_model(text)
    for seed, (name, shape) in enumerate(shapes.items()):
        data = random_array(shape, seed=seed) / 8
        model.graph.initializer.append(onnx.numpy_helper.from_array(data, name))
    return model


def squeezing(rest, result="y"):
    return onnx_model(f"""g (float[n, 3, t] x) => ({result})
        <int64[1] last = {{-1}}, int64[1] one = {{1}}, int64[2] rows = {{0, -1}}> {{
        {SQUEEZE.format(x="x", to="s")} {rest}
    }}""")


def step(new, old, seen, cached):
    x, past = random_array((2, new, 64)), random_array((2, old, 64), seed=1)
    return {"x": x, "past": past, "mask": random_array(seen), "cached": np.array(cached)}


def test_sizes_differ_and_guards_hold_only_if_taken():
    feeds = step(3, 0, 7, False), step(1, 3, 4, True), step(2, 9, 5, False)
    module = assert_like_onnxruntime(weighted(MERGED, w=(64, 64)), *feeds)
    with pytest.raises(NncompError, match=r"node 'present/longer'.*got"):
        module.run(step(1, 3, 7, True))


def test_axes_of_one_name_need_agree_only_in_the_branch_that_joins_them():
    model = onnx_model("""g (float[n, 2] x, float[n, 3] past, bool flag) => (y, z) {
        y = If(flag) <
            then_branch = t () => (a) { a = Concat <axis = 1> (x, past) },
            else_branch = e () => (b) { b = Neg(x) }>
        z = Abs(past)
    }""")
    cases = ((4, YES), (0, NO), (7, NO), (7, YES))
    *feeds, wrong = (
        {"x": random_array((4, 2)), "past": random_array((n, 3)), "flag": flag} for n, flag in cases
    )
    with pytest.raises(NncompError, match="node 'y/a'"):
        assert_like_onnxruntime(model, *feeds).run(wrong)


def test_a_branch_writes_into_the_callers_output():
    model, inputs = weighted(MERGED, w=(64, 64)), step(1, 3, 4, True)
    module, expected = nncomp.compile(model).load(), onnxruntime_outputs(model, inputs)
    outputs = {name: runtime.empty(x.shape) for name, x in expected.items()}
    module.dispatch(inputs, outputs)
    for name, result in outputs.items():
        assert_close(result, expected[name])
    with pytest.raises(NncompError, match="axis 1 of output 'present' must be"):
        module.dispatch(inputs, outputs | {"present": runtime.empty((2, 3, 64))})


def test_a_result_of_either_size_may_be_a_state():
    model = weighted(MERGED, w=(64, 64))
    session = nncomp.compile(model, state={"past": "present"}).load().session()
    past = random_array((2, 0, 64))
    for inputs in (step(3, 0, 1, False), step(1, 3, 4, True), step(2, 4, 6, True)):
        del inputs["past"]
        past, summary = onnxruntime_outputs(model, inputs | {"past": past}).values()
        assert_close(session.run(inputs)["summary"], summary)


def test_shared_weights_are_stored_once():
    program = lowered(nncomp.load(weighted(MERGED, w=(64, 64))))
    assert sum(x.nbytes for x in program.weights) < 1.1 * 64 * 64 * 4


def test_nested_branches_find_their_sizes_in_one_run():
    feeds = [
        {"x": random_array(n), "a": a, "b": b}
        for n in (0, 9, 700)
        for a, b in ((YES, YES), (YES, NO), (NO, YES))
    ]
    assert_like_onnxruntime(model := onnx_model(NESTED), *feeds)
    assert sum(isinstance(x, Control) for x in nncomp.load(model).values) == 1


@pytest.mark.parametrize("pinned", ["never", "in the model", "in the graph"])
def test_a_branch_that_does_not_fit_fails_only_if_taken(pinned):
    model, inputs = weighted(RATES, w8=(8, 2), w4=(4, 2)), {"x": random_array((1, 8)), "wide": YES}
    source = nncomp.load(model) if pinned == "in the graph" else model
    graph = nncomp.load(source, shapes={} if pinned == "never" else {"x": (1, 8)})
    for run in (nncomp.compile(graph).load().run, lambda feeds: evaluate(graph, feeds)):
        assert_close(run(inputs)["y"], onnxruntime_outputs(model, inputs)["y"])
        with pytest.raises(NncompError, match="node 'y/b'"):
            run(inputs | {"wide": NO})


def test_it_is_an_error_if_neither_branch_fits():
    with pytest.raises(NncompError, match=r"'y/a'.*other branch.*'y/b'"):
        nncomp.load(weighted(RATES, w8=(8, 2), w4=(4, 2)), shapes={"x": (1, 5)})


def test_what_is_not_supported_is_refused_even_in_a_branch():
    text = """g (float[2, n] x, bool flag, int64[k] shape) => (y) {
        y = If(flag) <
            then_branch = t () => (a) { a = Reshape(x, shape) },
            else_branch = e () => (b) { b = Neg(x) }>
    }"""
    with pytest.raises(NncompError, match=r"'y/a'.*pin it with shapes"):
        nncomp.load(onnx_model(text))
    inputs = {"x": random_array((2, 3)), "flag": YES, "shape": np.array([3, 2])}
    assert_like_onnxruntime(onnx_model(text), inputs, shapes={"shape": (2,)})


@pytest.mark.parametrize(
    "rest",
    [
        "y = Reshape(s, rows)",
        "a = Tanh(s) other = Neg(x) b = Mul(a, s) c = Flatten(b) d = Flatten(other) y = Add(c, d)",
        SQUEEZE.format(x="s", to="u") + " v = Softmax(u) y = Reshape(v, rows)",
        "rank = Shape(s) count = Size(rank) y = Cast <to = 1> (count)",
    ],
    ids=["at once", "later", "twice", "by rank"],
)
def test_ranks_differ_until_a_reader_makes_them_agree(rest):
    feeds = ({"x": random_array((2, 3, t))} for t in (1, 4))
    assert_like_onnxruntime(squeezing(rest), *feeds)


@pytest.mark.parametrize(("result", "right", "wrong"), [("[n, 3]", 1, 4), ("[n, 3, t]", 4, 1)])
def test_an_output_has_its_declared_rank(result, right, wrong):
    model = squeezing("y = Tanh(s)", f"float{result} y")
    module = assert_like_onnxruntime(model, {"x": random_array((2, 3, right))})
    with pytest.raises(NncompError, match=r"node 's'.*output 'y' would be|'x' must be 1"):
        module(random_array((2, 3, wrong)))


def test_ranks_that_never_agree_are_refused_with_advice():
    model = squeezing("y = Tanh(s)")
    with pytest.raises(NncompError, match=r"node 's'.*needs one rank.*`shapes`"):
        nncomp.load(model)
    assert nncomp.load(model, shapes={"x": ("n", 3, 1)}).outputs["y"].rank == 2


def test_a_shape_that_sizes_choose_stays_known():
    model = onnx_model("""g (float[n] x) => (y) <int64 four = {4}> {
        size = Size(x)
        long = Greater(size, four)
        shape = If(long) <
            then_branch = t () => (a) { a = Shape(x) },
            else_branch = e () => (b) { b = Constant <value_ints = [4]> () }>
        y = ConstantOfShape(shape)
    }""")
    assert_like_onnxruntime(model, {"x": random_array(2)}, {"x": random_array(7)})
    assert not any(isinstance(x, ops.Bind | Control) for x in nncomp.load(model).values)


def test_each_branch_draws_new_numbers_in_each_call():
    module = nncomp.compile(
        onnx_model("""g (float[9] x, bool flag) => (float[9] y) {
        y = If(flag) <
            then_branch = t () => (a) { a = RandomUniformLike(x) },
            else_branch = e () => (b) { b = Neg(x) }>
    }""")
    ).load()
    x = random_array(9)
    assert len({*module(x, YES).tolist(), *module(x, YES).tolist()}) == 18
    assert_close(module(x, NO), -x)


def test_an_optional_input_may_be_left_out():
    model, x, bias = onnx_model(OPTIONAL), random_array((3, 2)), random_array((3, 2), seed=1)
    module, gain = nncomp.compile(model).load(), np.array(3, "f")
    for given in ({}, {"bias": bias}, {"gain": gain}, {"bias": bias, "gain": gain}):
        expected = onnxruntime_outputs(model, {"x": x} | given)["y"]
        assert_close(module(x, **given), expected)
        assert_close(module.run({"x": x, "bias": None, "gain": None} | given)["y"], expected)
    without = nncomp.compile(model, constants={"bias": None, "gain": None}).load()
    assert [spec.name for spec in without.inputs] == ["x"]
    assert_close(without(x), -x)


def test_an_optional_input_that_is_read_must_be_given():
    text = "g (optional(float[2]) x) => (float[2] y) { z = OptionalGetElement(x) y = Neg(z) }"
    module = nncomp.compile(onnx_model(text)).load()
    assert module([1, 2]).tolist() == [-1, -2]
    with pytest.raises(NncompError, match=r"node 'z'.*left out"):
        module.run({})


def test_on_a_gpu_sizes_that_could_differ_must_agree(any_gpu):
    model = onnx_model("""g (float[n] x, float[m] z, bool flag) => (y) {
        picked = If(flag) <
            then_branch = t () => (a) { a = Neg(x) }, else_branch = e () => (b) { b = Abs(z) }>
        y = Concat <axis = 0> (picked, x)
    }""")
    module = nncomp.compile(model, "cuda").load()
    inputs = {"x": random_array(3), "z": random_array(3, seed=1), "flag": NO}
    assert_close(module.run(inputs)["y"], onnxruntime_outputs(model, inputs)["y"])
    with pytest.raises(NncompError, match=r"node 'picked'.*on a GPU"):
        module.run(inputs | {"z": random_array(4)})
