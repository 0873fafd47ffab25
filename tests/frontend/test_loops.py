"""Loops whose sizes change from one iteration to the next, against ONNX Runtime."""

import numpy as np
import pytest
from frontend.test_control_flow import WHILE
from support import (
    assert_close,
    assert_like_onnxruntime,
    onnx_model,
    onnxruntime_outputs,
    random_array,
)

import nncomp
from nncomp import NncompError
from nncomp.ir import evaluate
from nncomp.ir.control import Loop
from nncomp.passes import default_pipeline

CONSTANTS = """<bool yes = {1}, float zero = {0}, int64[1] first = {0}, int64[1] one = {1},
    int64[1] far = {99999}, int64 end = {-1}, int64 start = {0}>"""
# `echo` changes its size only in the second iteration, once `so_far` has.
GROWING = f"""g (float[n, 1] x, int64 count) => (tokens, echo, sums) {CONSTANTS} {{
    tokens, echo, sums = Loop(count, "", x, x) <body = b
        (int64 i, bool c, so_far, previous) => (bool more, longer, copy, sum) {{
        more = Identity(c)
        sum = ReduceSum(so_far, one)
        next = Cos(sum)
        longer = Concat <axis = 1> (so_far, next)
        copy = Neg(so_far)
    }}>
}}"""
# As a suppression does, it takes the largest and drops what is near, until nothing is left.
SHRINKING = f"""g (float[n] x) => (rest, peaks) {CONSTANTS} {{
    rest, peaks = Loop("", yes, x) <body = b (int64 i, bool c, left) => (bool more, kept, peak) {{
        peak = ReduceMax <keepdims = 0> (left)
        gap = Constant <value_float = 0.01> ()
        limit = Sub(peak, gap)
        low = Less(left, limit)
        kept = Compress(left, low)
        size = Size(kept)
        more = Greater(size, start)
    }}>
}}"""
# Each step appends a prefix that is one longer, and a tensor whose size stays.
PIECES = f"""g (float[2, n, 3] x, int64 count) => (joined, last, same, length) {CONSTANTS} {{
    begun = SequenceConstruct(x)
    none = SequenceEmpty()
    prefixes, total, wholes = Loop(count, yes, begun, x, none) <body = b
        (int64 i, bool c, seq(float) s, v, seq(float) r)
        => (bool more, seq(float) s2, w, seq(float) r2) {{
        more = Identity(c)
        stop = Unsqueeze(i, first)
        piece = Slice(v, first, stop, one)
        w = Cos(v)
        s2 = SequenceInsert(s, piece)
        r2 = SequenceInsert(r, w)
    }}>
    all = SequenceInsert(prefixes, total)
    joined = ConcatFromSequence <axis = 1> (all)
    last = SequenceAt(prefixes, end)
    same = ConcatFromSequence <axis = 0> (wholes)
    length = SequenceLength(all)
}}""".replace("seq(float)", "seq(float[])")
# As TorchScript exports `[f(part) for part in x.split(...)]`.
MAPPING = f"""g (float[n, 2] x) => (y) {CONSTANTS} {{
    SPLIT
    count = SequenceLength(parts)
    none = SequenceEmpty()
    mapped = Loop(count, yes, none) <body = b
        (int64 i, bool c, seq(float[]) s) => (bool more, seq(float[]) s2) {{
        more = Identity(c)
        part = SequenceAt(parts, i)
        normed = Softmax <axis = 0> (part)
        s2 = SequenceInsert(s, normed)
    }}>
    y = ConcatFromSequence <axis = 0> (mapped)
}}"""
FOUND = f"""g (float[rows, n] x) => (found) {CONSTANTS} {{
    found = Scan(x) <num_scan_inputs = 1, body = b (row) => (kept) {{
        high = Greater(row, zero)
        kept = Compress(row, high)
    }}>
}}"""
# An If in the body decides whether the state grows, and an inner loop makes what it grows by.
NESTED = f"""g (float[n] x, int64 count) => (y) {CONSTANTS} {{
    nothing = Constant <value = float[0] {{}}> ()
    y = Loop(count, "", nothing) <body = b (int64 i, bool c, so_far) => (bool more, next) {{
        more = Identity(c)
        item = Gather(x, i)
        high = Greater(item, zero)
        next = If(high) <
            then_branch = t () => (grown) {{
                grown = Loop(i, "", so_far) <body = d (int64 j, bool e, u) => (bool f, v) {{
                    f = Identity(e)
                    new = Unsqueeze(item, first)
                    v = Concat <axis = 0> (u, new)
                }}>
            }},
            else_branch = o () => (rest) {{ rest = Slice(so_far, one, far) }}>
    }}>
}}"""


def counts(shape, *numbers):
    return [{"x": random_array(shape, seed=n), "count": np.array(n)} for n in numbers]


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (GROWING, counts((3, 1), 1, 2, 7)),
        (SHRINKING, [{"x": random_array(n)} for n in (1, 12)]),
        (PIECES, counts((2, 4, 3), 1, 6)),
        (FOUND, [{"x": np.float32([[1, -1, 2], [-3, 4, 5]])}, {"x": -np.ones((2, 3), "f")}]),
        (NESTED, counts(7, 0, 1, 7)),
    ],
    ids=["growing", "shrinking", "pieces", "found", "nested"],
)
def test_against_onnxruntime(text, feeds):
    assert_like_onnxruntime(onnx_model(text), *feeds)


@pytest.mark.parametrize(
    ("split", "lengths"),
    [
        ("parts = SplitToSequence(x)", (1, 3)),
        ("three = Constant <value_int = 3> () parts = SplitToSequence(x, three)", (2, 7)),
        ("sizes = Constant <value_ints = [1, 4, 2]> () parts = SplitToSequence(x, sizes)", (7,)),
    ],
)
def test_a_body_reads_a_sequence_around_it(split, lengths):
    model = onnx_model(MAPPING.replace("SPLIT", split))
    assert_like_onnxruntime(model, *({"x": random_array((n, 2))} for n in lengths))


def test_a_scan_of_opset_8_takes_a_batch():
    text = """g (float[b, 2] first, float[b, t, 2] x, float[2] k) => (last, rows) {
        last, rows = Scan("", first, x) <num_scan_inputs = 1, directions = [1], body = step
            (float[2] s, float[2] row) => (float[2] next, float[2] out) {
            scaled = Mul(s, k) next = Add(scaled, row) out = Neg(next)
        }>
    }"""
    inputs = {"first": random_array((3, 2)), "x": random_array((3, 4, 2)), "k": random_array(2)}
    assert_like_onnxruntime(onnx_model(text, opset=8), inputs)


def test_a_loop_that_never_runs_gives_its_first_states():
    tokens, echo, sums = nncomp.compile(onnx_model(GROWING)).load()(x := random_array((3, 1)), 0)
    assert (tokens.tolist(), echo.tolist(), sums.shape) == (x.tolist(), x.tolist(), (0, 3, 1))


def test_a_loop_of_unknown_length_runs_once_and_keeps_every_row():
    """Its stack outgrows its memory many times, in the heap and in whole pages."""
    model = onnx_model(WHILE.replace("0.5", "0.99"))
    assert sum(isinstance(x, Loop) for x in nncomp.load(model).values) == 1
    module = nncomp.compile(model).load()
    for floor in (900, 1e-3, 900):
        inputs = {"x": random_array(1500), "floor": np.array(floor, "f")}
        assert_close(module.run(inputs)["trail"], onnxruntime_outputs(model, inputs)["trail"])


def test_rows_that_are_stacked_must_agree_in_size():
    module = nncomp.compile(onnx_model(FOUND)).load()
    with pytest.raises(NncompError, match=r"node 'found'.*pieces differ"):
        module([[1, -1, 2], [-3, -4, 5]])


def test_a_state_must_keep_its_rank():
    text = WHILE.replace("w = Mul(v, half)", "h = Mul(v, half) w = Flatten(h)")
    with pytest.raises(NncompError, match=r"node 'last'.*must keep its rank"):
        nncomp.load(onnx_model(text))


def test_a_gpu_writes_out_a_state_that_grows():
    model, (inputs,) = onnx_model(GROWING), counts((3, 1), 4)
    graph = nncomp.load(model, constants={"count": inputs["count"]})
    graph = default_pipeline()[:"simplify"].run(graph, "cuda:sm_80")
    assert not graph.binds
    for name, expected in onnxruntime_outputs(model, inputs).items():
        assert_close(evaluate(graph, {"x": inputs["x"]})[name], expected)
