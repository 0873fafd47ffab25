"""Every elementwise op in every type that it takes, at the extremes of that type."""

import math
from fractions import Fraction

import numpy as np
import pytest
from elementwise_cases import assert_each_element, every_library_function, every_op_in
from strategies import awkward_values
from support import RUNNABLE_TARGETS, graph_of, tensor

import nncomp
from nncomp.ir import evaluate, ops, symbol
from nncomp.runtime.dtypes import DTYPE_NAMES


def test_library_functions_match_numpy():
    assert_each_element(*every_library_function())


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_ops_match_numpy(dtype):
    assert_each_element(*every_op_in(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_casts_saturate_at_the_very_bounds_of_each_integer_type(dtype):
    powers = np.array([0, *2.0 ** np.array([7, 8, 15, 16, 31, 32, 63, 64])], dtype)
    near = [powers + step for step in (-1, -0.5, 0, 0.5, 1)]
    near += [np.nextafter(powers, 2 * powers), np.nextafter(powers, 0 * powers)]
    values = np.concatenate([*near, [np.inf, np.nan]], dtype=dtype)
    values = np.concatenate([values, -values])
    x, kinds = tensor("x", len(values), dtype=dtype), [n for n in DTYPE_NAMES if "int" in n]
    results = nncomp.compile(graph_of(*(ops.Cast(x, kind) for kind in kinds))).load()(values)
    for kind, result in zip(kinds, results):
        limits = np.iinfo(kind)
        exact = [int(min(max(n, limits.min), limits.max)) if n == n else 0 for n in values.tolist()]
        assert result.numpy().tolist() == exact


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_vector_maths_over_the_whole_range(target):
    every_exponent = np.arange(0, 1 << 32, 65521, dtype=np.int64).astype(np.uint32)
    values = np.concatenate(
        [every_exponent.view(np.float32), np.linspace(-12, 12, 20001, dtype="f")]
    )
    x = tensor("x", len(values))
    functions = {
        ops.Exp: np.exp,
        lambda x: ops.LibraryFunction(x, "expm1"): np.expm1,
        lambda x: ops.LibraryFunction(x, "asin"): np.arcsin,
        lambda x: ops.LibraryFunction(x, "acos"): np.arccos,
        ops.Log: np.log,
        ops.Log1p: np.log1p,
        lambda x: ops.LibraryFunction(x, "log2"): np.log2,
        lambda x: ops.LibraryFunction(x, "log10"): np.log10,
        ops.Tanh: np.tanh,
        ops.Erf: np.vectorize(math.erf),
        ops.Sigmoid: lambda x: 1 / (1 + np.exp(-x)),
    }
    results = nncomp.compile(graph_of(*(op(x) for op in functions)), target).load()(values)
    for result, (op, reference) in zip(results, functions.items()):
        with np.errstate(all="ignore"):
            expected = reference(values.astype(float)).astype(np.float32)
        relative = 1e-5 if op is ops.Sigmoid else 5e-7
        np.testing.assert_allclose(result.numpy(), expected, relative, 2e-38, err_msg=op.__name__)


def pairs_of_floats():
    """Special values, any bits, and pairs whose power is finite or whose quotient is near whole."""
    random, count = np.random.default_rng(0), 100_000
    special = np.array([0, 1e-45, 0.5, 1, 1 + 2**-23, 2, 2.5, 3, 2**24 - 1, 3e38, np.inf, np.nan])
    special = np.meshgrid(*[np.append(special, -special)] * 2)
    x, y = random.integers(0, 1 << 32, (2, count)).astype(np.uint32).view("f")
    near_one = (1 + random.normal(size=count) * 10.0 ** random.uniform(-7, 0, count)).astype("f")
    reach, whole = random.uniform(-150, 128, count), np.rint(2 ** random.uniform(0, 31, count))
    with np.errstate(all="ignore"):
        pairs = [special, (x, y), (y * whole, y), (-near_one, whole)]
        pairs += [(base, reach / np.log2(base)) for base in (abs(x), near_one)]
        return [np.concatenate([z.ravel() for z in side]).astype("f") for side in zip(*pairs)]


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_powers_and_remainders_keep_every_digit(target):
    a, b = (tensor(name, symbol("n")) for name in "ab")
    module, (x, y) = (
        nncomp.compile(graph_of(a**b, ops.Fmod(a, b)), target).load(),
        pairs_of_floats(),
    )
    with np.errstate(all="ignore"):
        expected = [f(x.astype(float), y.astype(float)).astype("f") for f in (np.power, np.fmod)]
    for actual, wanted, most in zip(module(x, y), expected, (1, 0)):
        actual, numbers = actual.numpy(), ~np.isnan(wanted)
        np.testing.assert_array_equal(~np.isnan(actual), numbers)
        units = abs(actual.view("int32").astype(int) - wanted.view("int32"))[numbers]
        assert units.max() <= most
        assert units.mean() < 1e-3
    exact = [(n, k) for n in range(-40, 41) for k in range(25) if abs(n**k) <= 1 << 24]
    exact += [(2, k) for k in range(-149, 128)]
    assert module(*np.array(exact, "f").T)[0].numpy().tolist() == [n**k for n, k in exact]


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_angles_keep_their_digits_near_each_zero_and_beside_huge_ones(target):
    every_exponent = np.arange(0, 1 << 32, 65521, dtype=np.int64).astype(np.uint32).view("f")
    quarter_turns = (np.arange(-70_000, 70_000) * math.pi / 2).astype("f")
    values = np.concatenate([every_exponent, quarter_turns, [np.inf, -np.inf, -0.0]], dtype="f")
    x, names = tensor("x", symbol("n")), ("sin", "cos", "tan", "atan")
    module = nncomp.compile(graph_of(*(ops.LibraryFunction(x, f) for f in names)), target).load()
    order = np.random.default_rng(0).permutation(len(values))
    for name, result, shuffled in zip(names, module(values), module(values[order])):
        with np.errstate(all="ignore"):
            expected = getattr(np, name)(values.astype(float))
        np.testing.assert_allclose(
            result.numpy(), expected, 1e-6 if name == "tan" else 5e-7, err_msg=name
        )
        np.testing.assert_array_equal(shuffled.numpy(), result.numpy()[order])
        assert np.signbit(result.numpy()[-1]) == np.signbit(expected[-1])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("target", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_logarithms_are_exact_at_the_powers_of_their_base(request, target, dtype):
    if target == "cuda":
        request.getfixturevalue("real_gpu")
    twos, tens = np.arange(-149, 128), np.arange(-37, 39)
    a, b = tensor("a", len(twos), dtype=dtype), tensor("b", len(tens), dtype=dtype)
    graph = graph_of(ops.LibraryFunction(a, "log2"), ops.LibraryFunction(b, "log10"))
    module = nncomp.compile(graph, target).load()
    results = module((2.0**twos).astype(dtype), (10.0**tens).astype(dtype))
    assert [y.numpy().tolist() for y in results] == [twos.tolist(), tens.tolist()]


def test_a_long_sum_keeps_its_digits():
    module = nncomp.compile(graph_of(ops.reduce(tensor("x", 1 << 22), "mean", [0]))).load()
    assert module(np.full(1 << 22, 0.1, np.float32)).numpy() == pytest.approx([0.1], rel=1e-6)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_a_mean_of_integers_is_exact(dtype):
    limits = np.iinfo(dtype)
    rows = [[100] + [0] * 299, [limits.max] * 300, [limits.min] * 299 + [limits.max]]
    rows += [np.resize(awkward_values(dtype, seed)[seed:], 300).tolist() for seed in range(9)]
    rows += [[600 * sign // 5] * 5 + [-sign] + [0] * 294 for sign in (1, -1) if limits.min]
    expected = [int(Fraction(sum(row), 300)) for row in rows]
    graph = graph_of(ops.reduce(tensor("x", len(rows), symbol("n"), dtype=dtype), "mean", [1]))
    inputs = {"x": np.array(rows, dtype)}
    assert evaluate(graph, inputs)["y0"].ravel().tolist() == expected
    assert nncomp.compile(graph).load()(**inputs).numpy().ravel().tolist() == expected
