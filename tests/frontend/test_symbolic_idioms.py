"""What exporters write for axes of any size, against ONNX Runtime."""

import numpy as np
import pytest
from support import assert_close, onnx_model, onnxruntime_outputs, random_array

import nncomp
from nncomp.ir import evaluate

HEAD = """g (float[b, n, 6] x) => (y)
<int64[1] zero = {0}, int64[1] one = {1}, int64[1] last = {-1}, int64[1] end = {99},
 int64 first = {0}, int64 second = {1}, int64 final = {-1}, int64 three = {3}> {
    head = Slice(x, zero, one, one)
    tail = Slice(x, last, end, one)
    top = Slice(x, zero, one, zero)
    shape = Shape(x)
    n = Gather(shape, second)
"""
STRETCHED = [
    "y = Sub(x, head)",
    "y = Mul(tail, top)",
    "y = Mean(head, x, top)",
    "base = Abs(tail) y = Pow(base, x)",
    "y = Mod <fmod = 1> (x, tail)",
    "mask = Less(head, tail) y = Where(mask, top, x)",
    "y = Expand(tail, shape)",
    "small = Shape(tail) y = Expand(top, small)",
    "y = CastLike(head, x)",
    "t = Transpose <perm = [0, 2, 1]> (x) y = MatMul(top, t)",
]
OTHERS = [
    'y = Einsum <equation = "bnc,bmc->bnm"> (x, top)',
    "a = Gather(x, first) c = Gather(tail, first) p = Gemm <transA = 1> (a, a) y = Gemm(a, p, c)",
    """size = Shape <start = 1, end = 2> (head) single = Equal(size, one)
    y = If(single) <then_branch = a () => (p) { p = Squeeze(head, one) },
                    else_branch = b () => (q) { q = Identity(head) }>""",
    """real = Cast <to = 1> (shape) root = Sqrt(real) up = Ceil(root) sizes = Cast <to = 7> (up)
    y = Resize(x, "", "", sizes)""",
    *(
        f"""row = Gather <axis = 1> (x, first) form = Constant <value_ints = [-1, 2, 3]> ()
        matrices = Reshape(row, form) batch = Shape <end = 1> (x) rest = Shape <start = 1> (x)
        size = Concat <axis = 0> (batch, one, rest)
        y = AffineGrid <align_corners = {corners}> (matrices, size)"""
        for corners in (0, 1)
    ),
    *(
        f"""start = Constant <value_float = 0.5> () step = Constant <value_float = {step}> ()
        limit = Cast <to = 1> (n) y = Range(start, limit, step)"""
        for step in (1.0, 0.7, -1.0)
    ),
    "s = SplitToSequence <axis = 1> (x, three) y = SequenceAt(s, final)",
    "s = SplitToSequence <axis = 1> (x, three) y = SequenceLength(s)",
    "s = SplitToSequence <axis = -2, keepdims = 0> (x) y = SequenceAt(s, second)",
    """rest = Sub(n, one) sizes = Concat <axis = 0> (rest, one)
    s = SplitToSequence <axis = 1> (x, sizes) t = SequenceInsert(s, head, final)
    u = SequenceErase(t, first) y = ConcatFromSequence <axis = 1> (u)""",
    """s = SequenceConstruct(head, x, tail) t = SequenceErase(s, second) u = SequenceInsert(t, head)
    y = ConcatFromSequence <axis = -1, new_axis = 1> (u)""",
]


def model_of(nodes):
    return onnx_model(f"{HEAD}{nodes}}}", 20)


@pytest.mark.parametrize("nodes", STRETCHED + OTHERS)
def test_idioms_match_onnxruntime(nodes):
    graph = nncomp.load(model := model_of(nodes))
    for sizes in [(1, 2), (3, 7), *[(2, 1), (2, 0)] * (nodes in STRETCHED[:3])]:
        inputs = {"x": random_array((*sizes, 6))}
        assert_close(evaluate(graph, inputs)["y"], onnxruntime_outputs(model, inputs)["y"])


def test_a_remainder_of_sizes_is_a_formula():
    model = model_of("""offset = Sub(n, three) rest = Mod <fmod = 1> (offset, three)
        start = Reshape(rest, one) y = Slice(x, start, end, one)""")
    graph = nncomp.load(model)
    assert not graph.binds
    for length in range(1, 7):
        inputs = {"x": random_array((1, length, 6))}
        assert_close(evaluate(graph, inputs)["y"], onnxruntime_outputs(model, inputs)["y"])


@pytest.mark.parametrize(
    ("nodes", "is_formula"),
    [
        ("q = Div(f, c7) up = Ceil(q) size = Mul(up, c3)", True),
        ("q = Div(f, c7) size = Div(q, c3)", True),
        ("d = Sub(f, c7) q = Div(d, c3) r = Add(q, c7) size = Floor(r)", True),
        ("d = Neg(f) size = Div(d, c3)", True),
        ("p = Mul(f, half) q = Add(p, half) r = Floor(q) size = Max(r, c3)", True),
        ("p = Mul(f, c7) q = Div(p, c7) r = Mul(p, c3) size = Div(r, q)", True),
        ("all = Cast <to = 1> (shape) p = Mul(all, half) size = Gather(p, one)", True),
        ("q = Div(f, c41) size = Mul(q, c41)", False),  # float32 does not give f back
        ("size = Mul(f, most)", False),
    ],
)
def test_a_size_that_is_worked_out_in_floats(nodes, is_formula):
    numbers = {"c3": 3, "c7": 7, "c41": 41, "half": 0.5, "most": 0.7}
    constants = (f"{name} = Constant <value_float = {n:.1f}> ()" for name, n in numbers.items())
    model = model_of(f"""{" ".join(constants)} length = Reshape(n, one) f = Cast <to = 1> (length)
        {nodes} whole = Cast <to = 7> (size) y = Slice(x, zero, whole, one)""")
    graph = nncomp.load(model)
    assert is_formula != bool(graph.binds)
    for length in (1, 2, 5, 10, 20, 21, 43):
        inputs = {"x": random_array((1, length, 6))}
        assert_close(evaluate(graph, inputs)["y"], onnxruntime_outputs(model, inputs)["y"])


def test_known_amounts_stay_known_among_computed_ones():
    """This is how PyTorch's older exporter reorders the amounts of a pad."""
    model = model_of("""flat = Reshape(x, last) amount = ArgMax(flat)
        all = Concat <axis = 0> (zero, zero, one, amount, zero, zero)
        form = Constant <value_ints = [-1, 2]> () pairs = Reshape(all, form)
        back = Neg(end) flipped = Slice(pairs, last, back, zero, last) sides = Transpose(flipped)
        amounts = Reshape(sides, last) y = Pad(x, amounts)""")
    graph, inputs = nncomp.load(model), {"x": random_array((2, 3, 6))}
    assert [str(size) for size in graph.outputs["y"].shape[::2]] == ["b", "6"]
    assert_close(evaluate(graph, inputs)["y"], onnxruntime_outputs(model, inputs)["y"])


def test_many_pads_by_computed_amounts():
    layer = """s@ = Shape <start = 1, end = 2> (x@) f@ = Cast <to = 1> (s@) r@ = Sqrt(f@)
        k@ = Cast <to = 7> (r@) d@ = Sub(k@, one) a@ = Concat <axis = 0> (last, d@)
        p@ = Pad <mode = "edge"> (x@, a@, "", one) e@ = Shape <start = 1, end = 2> (p@)
        x@@ = Slice(p@, zero, e@, one) """
    layers = (layer.replace("@@", str(n + 1)).replace("@", str(n)) for n in range(6))
    model = model_of(f"x0 = Identity(x) {''.join(layers)} y = Identity(x6)")
    inputs = {"x": random_array((2, 10, 6))}
    assert_close(evaluate(nncomp.load(model), inputs)["y"], onnxruntime_outputs(model, inputs)["y"])


def test_a_slice_stretches_in_compiled_code_unless_it_is_empty():
    model = model_of("two = Add(one, one) row = Slice(x, one, two, one) y = Sub(x, row)")
    module = nncomp.compile(model).load()
    for length in (0, 2, 19):
        x = random_array((2, length, 6))
        assert_close(module(x), x - x[:, 1:2])
    with pytest.raises(nncomp.NncompError, match="an empty axis does not broadcast"):
        module(np.zeros((2, 1, 6), np.float32))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (OTHERS[2], "n must be at least 1"),
        (
            "s = SplitToSequence <axis = 1> (x, three) y = SequenceAt(s, first)",
            "n must be at least 1",
        ),
    ],
)
def test_an_empty_axis_is_refused_where_it_matters(nodes, message):
    with pytest.raises(nncomp.NncompError, match=message):
        nncomp.compile(model_of(nodes)).load()(np.zeros((2, 0, 6), np.float32))


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("y = SequenceConstruct(x)", "'y' is a sequence"),
        ("s = SequenceConstruct(x) y = Relu(s)", "'s' is a sequence"),
        ("y = SequenceAt(x, first)", "'x' is not a sequence"),
        ("s = SequenceConstruct(x) y = SequenceAt(s, second)", "out of range"),
        ("s = SplitToSequence(x) y = ConcatFromSequence <axis = 0> (s)", "b must be static"),
        (
            "z = NonZero(x) s = SplitToSequence <axis=1> (z) y = ConcatFromSequence <axis=0> (s)",
            "depends on data must be static here; .* constants=",
        ),
    ],
)
def test_sequences_that_cannot_be_resolved_are_refused(nodes, message):
    with pytest.raises(nncomp.NncompError, match=message):
        nncomp.load(model_of(nodes))
