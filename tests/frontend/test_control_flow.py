"""Loops, branches and sizes that depend on data: one artifact, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from sample_models import BRANCH
from strategies import awkward_values, targets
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
from nncomp.ir import Graph, dims, evaluate, format_graph, ops, parse_graph, symbol
from nncomp.ir.control import Loop, body_graph, body_inputs
from nncomp.ir.ops.kinds import COMBINERS
from nncomp.ir.types import NUMBERS
from nncomp.passes.loops import settle_loops

# It halves until the sum is small, and stacks each step. `floor` comes from outside the body.
WHILE = """g (float[n] x, float floor) => (float[n] last, float[steps, n] trail) <bool yes = {1}> {
    last, trail = Loop("", yes, x) <body = b
        (int64 i, bool c, float[n] v) => (bool more, float[n] w, float[n] row) {
        half = Constant <value_float = 0.5> ()
        w = Mul(v, half)
        row = Identity(w)
        total = ReduceL1 <keepdims = 0> (w)
        more = Greater(total, floor)
    }>
}"""
# The lookup would be out of range in the branch that is not taken.
# As a detector skips its suppression if there are no boxes. `pair` has 2 or 3 elements.
FILTERED = """g (float[n] x, float floor) => (float[k] y, int64[one, k] where, float[j] pair) {
    peak = ReduceMax <keepdims = 0> (x)
    any = Greater(peak, floor)
    y, where, pair = If(any) <
        then_branch = a () => (float[k] kept, int64[one, k] found, float[2] two) {
            high = Greater(x, floor) found = NonZero(high) kept = Compress(x, high)
            two = Constant <value_floats = [1.0, 2.0]> ()
        },
        else_branch = b () => (float[0] nothing, int64[1, 0] nowhere, float[3] three) {
            nothing = Constant <value = float[0] {}> ()
            nowhere = Constant <value = int64[1, 0] {}> ()
            three = Constant <value_floats = [3.0, 4.0, 5.0]> ()
        }>
}"""
# As TorchScript exports lists that a loop appends to. A second loop extends the first one's.
APPENDING = """g (float[2, n] x, int64 count) => (joined, stacked, final, w)
    <bool yes = {1}, int64 end = {-1}> {
    none = SequenceEmpty()
    one = SequenceConstruct(x)
    sums, w, rows, trail = Loop(count, yes, none, x, one) <body = b
        (int64 i, bool c, seq(float[1, n]) s, float[2, n] v, seq(float[2, n]) r)
        => (bool more, seq(float[1, n]) s2, next, seq(float[2, n]) r2, old) {
        more = Identity(c)
        old = Neg(v)
        next = Cos(v)
        axis = Constant <value_ints = [0]> ()
        sum = ReduceSum(next, axis)
        s2 = SequenceInsert(s, sum)
        r2 = SequenceInsert(r, next)
    }>
    longer = Loop(count, yes, rows) <body = d
        (int64 j, bool e, seq(float[2, n]) t) => (bool again, seq(float[2, n]) t2) {
        again = Identity(e)
        row = Gather(trail, j)
        t2 = SequenceInsert(t, row)
    }>
    joined = ConcatFromSequence <axis = -1> (longer)
    stacked = ConcatFromSequence <axis = 2, new_axis = 1> (sums)
    final = SequenceAt(longer, end)
}"""
MASKED = """g (float[a, b] x) => (float[k] picked, int64[k] order, float[one, k] row)
    <float zero = {0}, int64 start = {0}, int64 step = {1}> {
    positive = Greater(x, zero)
    found = NonZero(positive)
    points = Transpose(found)
    picked = GatherND(x, points)
    count = Size(picked)
    order = Range(start, count, step)
    axis = Constant <value_ints = [0]> ()
    row = Unsqueeze(picked, axis)
}"""


@pytest.mark.parametrize(
    ("text", "feeds"),
    [
        (
            WHILE,
            [{"x": random_array(n), "floor": np.array(f, "f")} for n, f in ((3, 9), (70, 0.01))],
        ),
        (APPENDING, [{"x": random_array((2, n)), "count": np.array(n)} for n in (1, 5)]),
        (BRANCH, [{"x": random_array(5), "at": np.array(at)} for at in (2, 99)]),
        (FILTERED, [{"x": random_array(40), "floor": np.array(f, "f")} for f in (0, 9, -9)]),
        (
            MASKED,
            [
                {"x": x}
                for x in (random_array((5, 7)), -np.ones((2, 2), "f"), random_array((40, 33)))
            ],
        ),
    ],
)
def test_against_onnxruntime(text, feeds):
    graph = parse_graph(format_graph(nncomp.load(model := onnx_model(text))))
    module = nncomp.compile(graph).load()
    for inputs in feeds:
        for name, expected in onnxruntime_outputs(model, inputs).items():
            assert_close(module.run(inputs)[name], expected)
            assert_close(evaluate(graph, inputs)[name], expected)


tensor_types = st.tuples(
    st.sampled_from(["float32", "float16", "int64", "int16", "uint8"]),
    st.sampled_from([(), (1, 1), (3,), (2, 16), (symbol("n"),)]),
)


@settings(max_examples=max(settings().max_examples // 4, 1))
@given(
    st.lists(tensor_types, min_size=1, max_size=4),
    st.lists(tensor_types, max_size=4),
    st.sampled_from(["llvm", "llvm", "numba"]),
)
@example([("float16", ())], [("float32", ())] * 2, "llvm")
@example([("float32", ())] * 3, [], "llvm")
@example([("float32", (2, 16)), ("int16", (2, 16))], [], "llvm")
@example([("float32", (symbol("n"),))] * 3, [("float32", (symbol("n"),))] * 2, "llvm")
def test_a_loop_keeps_tensors_of_any_types_apart(states, captured, backend):
    outer = [tensor(f"x{n}", *shape, dtype=t) for n, (t, shape) in enumerate(states + captured)]
    count, carried = tensor("count", dtype="int64"), (ops.constant(True), *outer[: len(states)])
    _, going, *tensors = inputs = body_inputs([count, carried[0], *outer])
    body = body_graph(inputs, [going, *(x + 1 for x in tensors[: len(states)]), *tensors])
    loop = Loop(count, carried, tuple(outer[len(states) :]), body, 3)
    _, finals, stacks = loop.results()
    rows = [ops.pick(stack, 0, 1) for stack in stacks]
    alike = (x for x in (*rows, *finals) if x.shape in ((), rows[0].shape))
    mixed = sum(ops.cast(x, "float32") for x in alike)
    graph = graph_of(*finals[1:], *rows, mixed)
    feeds = (random_inputs(graph, n=n) | {"count": np.array(2)} for n in (1, 40))
    assert_compiles(graph, *feeds, backend=backend)


def test_a_loop_writes_its_results_where_they_stay():
    x, count, going = tensor("x", 4096), ops.sizes([3]), ops.constant(True)
    inputs = body_inputs([count, going, x, x])
    body = body_graph(inputs, [inputs[1], inputs[2] + inputs[3], inputs[2]])
    loop = Loop(count, (going, x), (x,), body, 3)
    graph = graph_of(loop.results()[1][1], loop.results()[2][0], loop.results()[1][1])
    assert_compiles(graph)
    assert_compiles(graph, passes=[])
    assert sum(max(sizes) for sizes in program_of(graph).slots) < x.type.bytes


def test_a_body_reads_captured_tensors_of_any_origin():
    x = tensor("x", 1, 16, 5, 6)
    image = ops.Conv(x, weights(16, 16, 1, 1), (1, 1), (1, 1), (0, 0), (0, 0))  # channels last
    views = ops.swap_last_axes(x), ops.Slice(x, 3, 1, 2, 2), ops.Slice(x, 1, 0, 0)
    captured = x, x, image, *views, x * 2, ops.broadcast(x.like(3), (4,)), x.like(7)
    count, going = ops.sizes([2]), ops.constant(True)
    inputs = body_inputs([count, going, *captured])
    body = body_graph(inputs, [inputs[1], *(y + 1 for y in inputs[2:])])
    graph = graph_of(*Loop(count, (going,), captured, body, 2).results()[2])
    assert_compiles(graph)


def test_weights_that_loops_pass_on_are_packed_once():
    model = onnx_model("""g (float[2, 8] x, float[8, 8] w, float[8] b, int64 count)
        => (float[2, 8] y, float[8, 8] same, float[steps, 8] rows) {
        same, y, bias, rows = Loop(count, "", w, x, b) <body = outer
            (int64 i, bool c, float[8, 8] w0, float[2, 8] x0, float[8] b0)
            => (bool c1, float[8, 8] w1, float[2, 8] x1, float[8] b1, float[8] row) {
            c1 = Identity(c) w1 = Identity(w0) b1 = Identity(b0) row = Neg(b0)
            x1 = Loop(i, "", x0) <body = inner
                (int64 j, bool d, float[2, 8] u) => (bool e, float[2, 8] v) {
                e = Identity(d) product = MatMul(u, w0) sum = Add(product, b0) v = Tanh(sum)
            }>
        }>
    }""")
    inputs = {"x": random_array((2, 8)), "b": random_array(8, seed=1), "count": np.array(3)}
    graph = nncomp.load(model, constants=(constants := {"w": random_array((8, 8), seed=2) / 3}))
    results = nncomp.compile(graph).load().run(inputs)
    for name, expected in onnxruntime_outputs(model, inputs | constants).items():
        assert_close(results[name], expected)
    for _ in range(2):
        (loop,) = (x for x in settle_loops(graph).values if isinstance(x, Loop))
        assert [x.shape for x in (*loop.states, *loop.captured)] == [(), (2, 8), (8,)]
        graph = loop.body


def test_a_branch_that_cannot_compile_says_how_to_leave_it_out():
    model = onnx_model(BRANCH.replace("keepdims = 0", "keepdims = 1"))
    with pytest.raises(nncomp.NncompError, match=r"must agree\. To compile one branch alone"):
        nncomp.load(model)
    assert nncomp.load(model, shapes={"x": (3,)}, constants={"at": np.array(5)}).outputs["y"].rank


def test_an_error_inside_a_body_stops_the_run():
    module = nncomp.compile(onnx_model(BRANCH)).load()
    with pytest.raises(nncomp.NncompError, match="index -9 is out of range"):
        module([1, 2], -9)
    assert module([1, 2], -1).numpy() == 2


@pytest.mark.parametrize(
    "nodes",
    [
        "t2 = SequenceInsert(t, row, j)",
        "t2 = SequenceErase(t)",
        "t1 = SequenceInsert(t, row) t2 = SequenceInsert(t1, row)",
        "last = SequenceAt(t, end) t2 = SequenceInsert(t, last)",
    ],
)
def test_a_loop_may_only_append_to_a_sequence(nodes):
    with pytest.raises(nncomp.NncompError, match="may append one tensor"):
        nncomp.load(onnx_model(APPENDING.replace("t2 = SequenceInsert(t, row)", nodes)))


def test_a_state_that_grows_is_refused():
    with pytest.raises(nncomp.NncompError, match="must keep its type"):
        nncomp.load(
            onnx_model(WHILE.replace("Mul(v, half)", "Concat <axis = 0> (v, v)")),
            shapes={"x": (3,)},
        )


@pytest.mark.parametrize(
    ("text", "cause"),
    [(MASKED, "on a GPU, no size may depend on data"), (WHILE, "a GPU cannot run")],
)
def test_a_gpu_refuses_them(text, cause):
    pytest.importorskip("numba_cuda")
    with pytest.raises(nncomp.NncompError, match=cause):
        nncomp.compile(onnx_model(text), "cuda:sm_80")


@given(st.sampled_from(["float32", "int64", "uint8"]), st.integers(0, 70), st.booleans())
def test_top_positions_with_ties_and_extremes(dtype, count, largest):
    graph = graph_of(ops.TopPositions(tensor("x", symbol("n"), dtype=dtype), count, largest))
    assert_compiles(graph, {"x": awkward_values(dtype, count)})


@pytest.mark.parametrize("dtype", NUMBERS)
def test_a_symbolic_count_of_top_positions_in_every_type(dtype):
    x = tensor("x", 40, symbol("n"), dtype=dtype)
    count = dims.minimum(symbol("k"), x.shape[1])
    tops = (ops.TopPositions(x, count, largest) for largest in (True, False))
    graph = Graph([x, tensor("k", symbol("k"))], graph_of(*tops).outputs)
    rows = np.random.default_rng(0).choice(awkward_values(dtype, 0), (40, 150))
    sizes = (150, 1), (150, 5), (150, 70), (150, 150), (7, 3), (1, 1), (9, 0), (0, 0)
    assert_compiles(graph, *({"x": rows[:, :n], "k": np.zeros(k, "f")} for n, k in sizes))


@given(
    st.sampled_from(list(COMBINERS)),
    st.integers(0, 2),
    st.sampled_from([37, 8, 3, symbol("n")]),
    targets,
)
def test_running_totals_along_any_axis(kind, axis, width, target):
    graph = graph_of(ops.Cumulate(tensor("x", 3, 5, width), kind, axis))
    assert_compiles(graph, *(random_inputs(graph, n=n) for n in (0, 1, 50)), target=target)
