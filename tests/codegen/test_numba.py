"""The numba back end against the LLVM one, and users' own ops."""

import math

import numba
import numpy as np
import pytest
import strategies
from hypothesis import given
from support import (
    assert_close,
    assert_compiles,
    graph_of,
    onnx_model,
    random_array,
    random_inputs,
    run_python,
    tensor,
    weights,
)

import nncomp
from nncomp import NncompError
from nncomp.ir import TensorType, format_graph, ops, parse_graph, symbol
from nncomp.passes import default_pipeline, layout_rule
from nncomp.runtime.dtypes import numpy_dtype


def both_back_ends(graph, inputs):
    runs = (nncomp.compile(graph, backend=name).load().run(inputs) for name in ("numba", "llvm"))
    return zip(*(map(np.asarray, results.values()) for results in runs))


@given(strategies.graphs())
def test_the_back_ends_agree(graph):
    for actual, expected in both_back_ends(graph, random_inputs(graph)):
        assert_close(actual, expected, 1e-4)


def test_long_chains_that_no_loop_changes_compile():
    """In a process of its own, which has a time limit."""
    script = """
        import numpy as np, nncomp
        from nncomp.ir import Graph, ops
        x, n = ops.Input("x", "float32", (1, 40)), ops.Input("n", "int64", (1,))
        peaks = (ops.reduce(ops.broadcast(x, (rows, 40)), "max", [1]) for rows in (1, 500))
        graph = Graph([x, n], dict(zip("abc", [*peaks, ops.Pow(n, n)])))
        module = nncomp.compile(graph, backend="numba").load()
        results = module(np.arange(40, dtype="f")[None], np.array([3]))
        print(*(y.numpy().sum() for y in results))
    """
    assert run_python(script) == "39.0 19500.0 27"


@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_every_half_converts_alike(half):
    every = np.arange(1 << 16, dtype=np.uint16).view(numpy_dtype(half))
    with np.errstate(all="ignore"):
        wide = every.astype(np.float32)
        between = np.concatenate(
            [(wide[1:] + wide[:-1]) / 2, wide * 1.0003, [65519, 65520]], dtype="f4"
        )
    graph = graph_of(
        ops.cast(tensor("a", len(every), dtype=half), "float32"),
        ops.cast(tensor("b", len(between)), half),
    )
    for actual, expected in both_back_ends(graph, {"a": every, "b": between}):
        np.testing.assert_array_equal(actual.astype(np.float32), expected.astype(np.float32))


@pytest.mark.parametrize("dtype", ["int8", "uint64", "int64"])
def test_extreme_integers_agree(dtype):
    a, b = (strategies.awkward_values(dtype, seed) for seed in (0, 1))
    x, y = (tensor(name, len(a), dtype=dtype) for name in "ab")
    divisor = ops.Where(ops.Equal(y, 0), 1, y)
    mixed = ops.Xor(x * y - ops.Abs(x), ops.ShiftRight(x, y)) + ops.ShiftLeft(-x, y)
    through_floats = ops.cast(ops.cast(x, "float32") * 3, dtype)
    graph = graph_of(mixed + x / divisor + ops.Mod(x, divisor), ops.Maximum(through_floats, y))
    for actual, expected in both_back_ends(graph, {"a": a, "b": b}):
        np.testing.assert_array_equal(actual, expected)


def test_a_failed_check_has_its_message(tmp_path):
    graph = graph_of(ops.Gather(weights(3), tensor("i", 2, dtype="int64"), 0, name="lookup"))
    with pytest.raises(
        NncompError, match=r"'lookup'.*index 7 is out of range for an axis of size 3"
    ):
        nncomp.compile(graph, backend="numba", dump=tmp_path).load()([0, 7])
    assert "_phase0(errors, " in (tmp_path / "kernels.py").read_text()


def test_vectors_are_refused():
    scheduled = default_pipeline().run(graph_of(tensor("x", 4, 8) @ weights(8, 16)))
    with pytest.raises(NncompError, match="has no vectors"):
        nncomp.compile(scheduled, passes=[], backend="numba")


@numba.njit
def _signed_root(x):
    return math.copysign(math.sqrt(abs(x)), x)


def _roots_rule(x, scale, *, offsets=(0.0, 0.0)):
    return [TensorType(x.dtype, x.shape), TensorType("int64", ()), TensorType("bool", x.shape[:1])]


@nncomp.custom_op(_roots_rule, onnx="local.Roots")
def roots(x, scale, y, count, flags, offsets):
    for row in range(len(x)):
        line = x[row]
        flags[row] = line.sum() > 0
        for column in range(len(line)):
            y[row, column] += _signed_root(line[column]) * scale[()] + offsets[column % 2]
            count[()] += 1


@nncomp.custom_op(lambda x: x.type)
def running_maximum(x, y):
    best = -np.inf
    for at in np.ndindex(x.shape):
        y[at] = best = max(best, x[at])


@pytest.mark.parametrize("backend", ["llvm", "numba"])
def test_an_op_with_several_outputs_on_a_view(backend):
    x = tensor("x", 3, symbol("n"))
    y, count, flags = roots(ops.swap_last_axes(x), x.like(2), offsets=[1.0, -1.0])
    graph = parse_graph(format_graph(graph_of(y + 1, count, flags)))
    module = assert_compiles(
        graph, random_inputs(graph, n=0), random_inputs(graph, n=2), backend=backend
    )
    y, count, flags = module(data := random_array((3, 5)))
    assert_close(y, np.sign(data.T) * np.sqrt(abs(data.T)) * 2 + np.float32([2, 0, 2]))
    assert (count.numpy(), flags.numpy().tolist()) == (15, (data.sum(0) > 0).tolist())


def test_an_op_sees_row_major_arrays_whatever_the_layouts():
    reverse = layout_rule(lambda value: range(value.rank)[::-1])
    x = tensor("x", 3, 4, 5)
    graph = graph_of(running_maximum(ops.Tanh(x)) * 2, running_maximum(x))
    module = assert_compiles(graph, passes=default_pipeline().extended(reverse))
    data = random_array((3, 4, 5))
    assert_close(module(data)[1], np.maximum.accumulate(data.ravel()).reshape(data.shape))


def test_an_onnx_node_of_a_custom_domain():
    text = "g (float[1, 2] x, float s) => (float[1, 2] y) { y, n, f = local.Roots <%s> (x, s) }"
    module = nncomp.compile(onnx_model(text % "offsets = [0.5, 1.5]")).load()
    assert module([[4, -9]], 1).numpy().tolist() == [[2.5, -1.5]]
    for attribute, message in (("other = 1", "unexpected keyword"), ('offsets = "a"', "a number")):
        with pytest.raises(NncompError, match=f"Roots.*{message}"):
            nncomp.load(onnx_model(text % attribute))


def allocates(x, y):
    for at, element in enumerate(np.sort(x)):
        y[at] = element


def raises(x, y):
    if x[0] < 0:
        raise ValueError("negative")


def writes_its_input(x, y):
    x[0] = 1


@pytest.mark.parametrize(
    "function, message",
    [
        (allocates, "allocates cannot go into an artifact"),
        (writes_its_input, "(?s)numba cannot compile writes_its_input.*readonly"),
    ],
)
def test_what_cannot_be_compiled_ahead_of_time_is_refused(function, message):
    with pytest.raises(NncompError, match=message):
        nncomp.compile(graph_of(nncomp.custom_op(lambda x: x.type)(function)(tensor("x", 3))))


@nncomp.custom_op(lambda x, places: x.type)
def scatter(x, places, y):
    for at, place in enumerate(places):
        y[place] = x[at]


@pytest.mark.parametrize("backend", ["llvm", "numba"])
def test_an_index_out_of_bounds_is_an_error(backend):
    y = scatter(tensor("x", 3), tensor("places", symbol("n"), dtype="int64"))
    module = nncomp.compile(graph_of(y), backend=backend).load()
    for places in ([0, 3], [-4], [1 << 40], [0, 1, 2, 2]):
        with pytest.raises(NncompError, match=r"CustomScatter.*out of bounds"):
            module([1, 2, 3], places)
    assert module([1, 2, 3], [-1, 0]).numpy().tolist() == [2, 0, 1]


def test_an_exception_is_an_error():
    y = nncomp.custom_op(lambda x: x.type)(raises)(tensor("x", 1))
    with pytest.raises(NncompError, match=r"CustomRaises.*raised"):
        nncomp.compile(graph_of(y)).load()([-1])


def test_bad_types_are_refused():
    with pytest.raises(NncompError, match="no 16-bit floats"):
        running_maximum(tensor("x", 3, dtype="float16"))
    with pytest.raises(NncompError, match="must give TensorTypes"):
        nncomp.custom_op(lambda x: x.shape)(raises)(tensor("x", 3))
