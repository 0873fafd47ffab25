"""The paired step: each element's error is held against the sum of its terms' magnitudes."""

import dataclasses
import json

import numpy as np
import pytest
from support import (
    RUNNABLE_TARGETS,
    assert_close,
    beside_a_wall,
    graph_of,
    lowered,
    op_names,
    random_inputs,
    scheduled,
    tensor,
    weights,
)

import nncomp
from nncomp import targets
from nncomp.codegen.llvm import kernels
from nncomp.ir import evaluate, ops, symbol
from nncomp.ir.text import format_graph, parse_graph
from nncomp.tools.profiling import profile
from nncomp.tools.tuning import Tuner

pytestmark = pytest.mark.skipif("cpu:x86-64-v3" not in RUNNABLE_TARGETS, reason="needs AVX2")
# In roundings. The plain step reaches 16 on sums of positive terms, and its bound is the depth.
LIMIT, LIMIT_IF_HIDDEN = 32, 128
DEPTH, COLUMNS = 256, 96


@pytest.fixture(scope="module", params=["cpu:znver3", "cpu:znver5"])
def target(request):
    """Without AVX-512, LLVM splits the 512-bit vectors, for which it has no fixed registers."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param == "cpu:znver5" and "cpu:x86-64-v4" not in RUNNABLE_TARGETS:
            narrow = targets.resolve_target("cpu:x86-64-v3")
            wide = dataclasses.replace(narrow, vector_bits=512, vector_registers=32)
            patch.setattr(targets, "_named_cpu", lambda _: wide)
            patch.setattr(kernels._Body, "_fence", lambda *_: None)
        yield request.param


def chosen(graph, target):
    """The ops of the schedules that the formulas choose."""
    steps = lowered(graph, target).main.steps
    return {op for step in steps for op in step.ops}


def spread(random, bits, *shape):
    return 2.0 ** random.uniform(-bits, bits, shape)


def in_blocks(x, outside, count):
    rows, columns = (np.arange(size) * count // size for size in x.shape)
    return np.where(rows[:, None] == columns, x, outside * x)


# Each makes a matrix from a normal one.
WEIGHTS = {
    "normal": lambda w, r: w,
    "positive": lambda w, r: abs(w),
    "constant": lambda w, r: 0 * w + 0.1,
    "features of every size": lambda w, r: w * spread(r, 20, len(w), 1),
    "columns of every size": lambda w, r: w * spread(r, 40, w.shape[1]),
    "elements of every size": lambda w, r: w * spread(r, 3, *w.shape),
    "heavy tails": lambda w, r: r.standard_t(2, w.shape),
    "outliers": lambda w, r: w * np.where(r.random(w.shape) < 1e-3, 1e4, 1),
    "tiny": lambda w, r: w * 2.0**-50,
    "subnormal": lambda w, r: w * 2.0**-135,
    "huge": lambda w, r: w * 2.0**40,
    "enormous": lambda w, r: w * 2.0**110,
    "zero columns": lambda w, r: w * (r.random(w.shape[1]) < 0.8),
    "zero features": lambda w, r: w * (np.arange(len(w)) % 16 > 0)[:, None],
    "subnormal columns": lambda w, r: w * np.where(np.arange(w.shape[1]) == 70, 1e-42, 1),
    "pruned": lambda w, r: w * (r.random(w.shape) < 0.9),
    "sparse": lambda w, r: w * (r.random(w.shape) < 0.1),
    "identity": lambda w, r: np.eye(*w.shape),
    "some of an identity": lambda w, r: np.where(np.arange(w.shape[1]) < 5, np.eye(*w.shape), w),
    "triangular": lambda w, r: np.tril(w),
    "blocks": lambda w, r: in_blocks(w, 0, 4),
    "strong blocks": lambda w, r: in_blocks(w, 0.02, 2),
    "empty blocks": lambda w, r: w - in_blocks(w, 0, 8),
    "faint blocks": lambda w, r: w - 0.9 * in_blocks(w, 0, 6),
    "infinite": lambda w, r: np.where(r.random(w.shape) < 1e-3, np.inf, w),
}


def hidden(x, w, random):
    """Each row lies where one column is smallest."""
    places = abs(w).argsort(0).argsort(0)[:, random.integers(0, w.shape[1], len(x))].T
    return np.sign(x) * (places < len(w) // random.choice([2, 4, 6, 8, 12]))


def sprinkled(x, random, *values):
    return np.where(random.random(x.shape) < 5e-4, random.choice(values, x.shape), x)


# Likewise, and these also see the weights.
ROWS = {
    "normal": lambda x, w, r: x,
    "positive": lambda x, w, r: np.maximum(x, 0),
    "offset": lambda x, w, r: x + 1000,
    "rows of every size": lambda x, w, r: x * spread(r, 35, len(x), 1),
    "features of every size": lambda x, w, r: x * spread(r, 20, len(w)),
    "against the weights": lambda x, w, r: x / abs(w).mean(1).clip(1e-30),
    "mild outliers": lambda x, w, r: x * np.where(r.random(x.shape) < 0.01, 30, 1),
    "massive features": lambda x, w, r: x * np.where(np.arange(len(w)) % 85 == 0, 300, 1),
    "many massive features": lambda x, w, r: x * np.where(np.arange(len(w)) % 31 == 7, 300, 1),
    "outliers": lambda x, w, r: sprinkled(x, r, 1e4, -1e9, 3e38),
    "no data": lambda x, w, r: np.where(w.any(1), 1e-30 * x, 3e38),
    "zero rows": lambda x, w, r: x * (r.random((len(x), 1)) < 0.7),
    "sparse": lambda x, w, r: x * (r.random(x.shape) < 0.15),
    "one hot": lambda x, w, r: x * (abs(x) == abs(x).max(1, keepdims=True)),
    "blocks": lambda x, w, r: in_blocks(x, 0, 6),
    "hidden": hidden,
    "small": lambda x, w, r: x * 2.0**-70,
    "subnormal": lambda x, w, r: x * 2.0**-140,
    "large": lambda x, w, r: x * 2.0**62,
    "enormous": lambda x, w, r: x * 2.0**120,
    "not finite": lambda x, w, r: sprinkled(x, r, np.inf, -np.inf, np.nan),
}


def made(kinds, name, shape, random, *more):
    with np.errstate(all="ignore"):
        return kinds[name](random.standard_normal(shape), *more, random).astype(np.float32)


def worst_error(y, x, w):
    """Where the terms' magnitudes overflow, the result depends on the order of the sum."""
    with np.errstate(all="ignore"):
        exact, size = x.astype(float) @ w.astype(float), abs(x.astype(float)) @ abs(w.astype(float))
        finite_size = np.nan_to_num(abs(x), posinf=0).astype(float) @ np.nan_to_num(
            abs(w), posinf=0
        )
        ordinary, special = size < 3e38, ~np.isfinite(size) & (finite_size < 3e38)
        np.testing.assert_array_equal(y[special], exact[special])
        assert not y[size == 0].view(np.int32).any()
        beyond_underflow = (abs(y - exact) - len(w) * 2.0**-150).clip(0)
        return np.max(beyond_underflow / size, where=ordinary & (size > 0), initial=0)


@pytest.fixture(scope="module")
def products(target):
    """Each kind of weights in one module, where they share their kernels."""
    random, x = np.random.default_rng(0), tensor("x", symbol("rows"), DEPTH)
    matrices = {name: made(WEIGHTS, name, (DEPTH, COLUMNS), random) for name in WEIGHTS}
    graph = scheduled(graph_of(*(x @ ops.constant(w) for w in matrices.values())), target, paired=1)
    paired = {name for name, y in zip(WEIGHTS, graph.outputs.values()) if y.op == "PairedMatMul"}
    return nncomp.compile(graph, target).load(), matrices, paired


def test_only_dense_weights_are_paired(products):
    dense = {
        "normal",
        "positive",
        "features of every size",
        "columns of every size",
        "huge",
        "tiny",
    }
    assert dense | {"zero columns", "some of an identity"} <= products[2]
    assert not products[2] & {"identity", "sparse", "blocks", "strong blocks", "infinite"}


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("rows", [3, 47])
def test_each_error_is_small_beside_its_terms(products, kind, rows):
    (module, matrices, _), random = products, np.random.default_rng(rows)
    for number, (name, w) in enumerate(matrices.items()):
        x = made(ROWS, kind, (rows, DEPTH), random, w)
        error = worst_error(np.asarray(module.run({"x": x})[f"y{number}"]), x, w)
        assert error * 2**24 < (LIMIT_IF_HIDDEN if kind == "hidden" else LIMIT), name


@pytest.mark.parametrize("kind", ["normal", "massive features"])
def test_dense_rows_are_paired_and_as_accurate(products, kind):
    """Scaling is exact, so only the paired step gives other bits than a plain product."""
    (module, matrices, _), random = products, np.random.default_rng(0)
    x, w = made(ROWS, kind, (200, DEPTH), random, matrices["normal"]), matrices["normal"]
    graph = graph_of(tensor("x", *x.shape) @ ops.constant(w))
    plain = np.asarray(nncomp.compile(graph, "cpu:x86-64-v3").load()(x))
    paired, exact = np.asarray(module.run({"x": x})["y0"]), x.astype(float) @ w
    assert (paired != plain).mean() > 0.3
    assert np.linalg.norm(paired - exact) < 1.5 * np.linalg.norm(plain - exact)
    x[::4] = 0  # in every tile
    kept = np.asarray(module.run({"x": x})["y0"])
    assert (kept != paired)[x.any(1)].mean() > 0.03
    assert kind != "normal" or np.array_equal(kept[x.any(1)], plain[x.any(1)])


def conv(shape, filters, taps, stride=1, groups=1):
    rank = len(shape) - 2
    w = weights(filters, shape[1] // groups, *[taps] * rank, scale=0.1)
    padding = (taps // 2,) * rank
    return ops.Conv(tensor("x", *shape), w, (stride,) * rank, (1,) * rank, padding, padding, groups)


# The op that it takes, and the choice of Winograd.
CASES = {
    "odd sizes": (lambda: tensor("x", 23, 131) @ weights(131, 37), "PairedMatMul", None),
    "many rows": (lambda: tensor("x", 701, 70) @ weights(70, 50), "BalancingMatMul", None),
    "batches": (lambda: tensor("x", 2, 1, 9, 96) @ weights(3, 96, 20), "PairedMatMul", None),
    "pointwise": (lambda: conv((symbol("n"), 67, 5, 3), 40, 1), "PairedMatMul", 0),
    "strided groups": (lambda: conv((1, 40, 39, 41), 36, 3, 2, 2), "BalancingMatMul", 0),
    "stem": (lambda: conv((1, 3, symbol("n"), 9), 16, 7), "PairedMatMul", 0),
    "Winograd": (lambda: conv((1, 144, 9, 10), 40, 3, groups=2), "PairedMatMul", 4),
}


@pytest.mark.parametrize("case", CASES)
def test_a_product_with_an_epilogue(target, case):
    build, op, side = CASES[case]
    y = build()
    graph = graph_of(ops.Maximum(y + weights(y.shape[-1]), y.like(-1)))
    paired = scheduled(graph, target, paired=1, winograd=side)
    assert op in op_names(paired)
    module = nncomp.compile(parse_graph(format_graph(paired)), target).load()
    for poisoned in False, True:
        inputs = random_inputs(graph, n=7)
        if poisoned:
            inputs["x"].flat[[5, -1]] = np.nan, 1e4
        expected = evaluate(graph, inputs)["y0"]
        assert_close(module(beside_a_wall(inputs["x"])), expected)
        assert_close(evaluate(paired, inputs)["y0"], expected)


def test_the_target_and_the_sizes_decide():
    def product(rows, size):
        return graph_of(tensor("x", rows, size) @ weights(size, size))

    for name in "cpu:znver3", "cpu:znver4", "cpu:znver5":
        assert "PairedMatMul" in chosen(product(120, 768), name)
        assert chosen(product(4, 768), name) == chosen(product(120, 32), name) == {"TiledMatMul"}
    assert chosen(product(120, 768), "cpu:x86-64-v4") == {"TiledMatMul"}


def test_shared_and_tied_weights_are_stored_once(target):
    table, ids = weights(1030, 256), tensor("ids", 40, dtype="int64")
    matrix, x = ops.Constant(table.data.T), ops.Gather(table, ids, 0)
    graph = graph_of(x, x @ matrix, -x @ matrix)
    assert "PairedMatMul" in chosen(graph, target)
    stored = sum(x.nbytes for x in lowered(graph, target).weights)
    assert stored < 1.1 * table.data.nbytes
    inputs = {"ids": np.arange(-20, 20) * 51}
    actual, expected = nncomp.compile(graph, target).load().run(inputs), evaluate(graph, inputs)
    np.testing.assert_array_equal(actual["y0"], expected["y0"])
    assert_close(actual["y2"], expected["y2"])


def test_functions_of_many_rows_and_of_one_share_a_tied_table(target, tmp_path):
    table = weights(4000, 512)
    matrix, sizes = ops.Constant(table.data.T), {"prompt": 50, "step": 1}
    graphs = {
        name: graph_of(ops.Gather(table, tensor("ids", size, dtype="int64"), 0) @ matrix)
        for name, size in sizes.items()
    }
    (artifact := nncomp.compile(graphs, target)).save(path := tmp_path / "model.nnc")
    assert path.stat().st_size < 1.1 * table.data.nbytes
    for name, graph in graphs.items():
        ids = np.arange(sizes[name]) * 79 + 3
        assert_close(artifact.load()[name](ids), evaluate(graph, {"ids": ids})["y0"])


def test_tuning_tries_both_steps_and_a_profile_knows_their_peaks(tmp_path, monkeypatch):
    tried = []

    def time(self, node, batch):
        tried.extend(batch)
        return np.array([1.0 if choices.paired else 2.0 for choices in batch])

    monkeypatch.setattr(Tuner, "_time", time)
    graph, cache = graph_of(tensor("x", 80, 96) @ weights(96, 96)), tmp_path / "tuning.json"
    module = nncomp.compile(graph, "cpu:znver3", tune=cache).load()
    assert {choices.paired for choices in tried} == {None, 0, 1}
    (entries,) = json.loads(cache.read_text())["cpus"].values()
    assert [entry["paired"] for entry in entries.values()] == [1]
    rows, product = profile(module, random_inputs(graph), seconds=0).steps
    assert product.ops == ("PairedMatMul",)
    assert product.peak_flops_per_second != rows.peak_flops_per_second
