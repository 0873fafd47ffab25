"""GPU kernels against the evaluator. The sizes are small, because the simulator is slow."""

import math

import numpy as np
import pytest
import strategies
from elementwise_cases import assert_each_element, every_library_function, every_op_in
from gpu_checks import TOLERANCES, check
from hypothesis import given, settings
from sample_models import TRAPS, assert_passes_trap
from support import (
    assert_close,
    assert_compiles,
    graph_of,
    program_of,
    random_inputs,
    tensor,
    weights,
)

from nncomp.examples import small_cnn, small_transformer
from nncomp.ir import dims, evaluate, ops, symbol
from nncomp.ir.ops.views import RelativeShift
from nncomp.passes import Pipeline
from nncomp.passes.select import select_schedules
from nncomp.runtime.dtypes import DTYPE_NAMES
from nncomp.runtime.gpu import driver
from nncomp.schedules.gpu import depthwise, tiling
from nncomp.schedules.gpu.accumulators import accumulator_for
from nncomp.targets import resolve_target

UNITS = ["float32", "float16 mma", "bfloat16 mma", "float16 wgmma", "bfloat16 wgmma"]


def each_unit(simulated=UNITS[:2] + UNITS[3:4]):
    """All on a card. The simulator is slow, and its two 16-bit types share all their code."""
    cases = [("fake_driver", unit) for unit in simulated]
    return pytest.mark.parametrize(
        ("any_gpu", "unit"),
        cases + [pytest.param("real_gpu", unit, marks=pytest.mark.gpu) for unit in UNITS],
        indirect=True,
    )


@pytest.fixture
def unit(request, any_gpu):
    """The options that make products run on this kind of hardware."""
    precision, _, cores = request.param.partition(" ")
    if any_gpu and cores == "wgmma":
        any_gpu.capability = (9, 0)
    capability = driver.card(0).capability
    if cores == "wgmma" and capability != (9, 0):
        pytest.skip("needs a card with wgmma")
    target = "cuda:sm_90" if cores == "mma" and capability == (9, 0) else "cuda"
    return {"target": target, "precision": precision}


@pytest.mark.parametrize("dtype", DTYPE_NAMES)
def test_elementwise(any_gpu, dtype):
    assert_each_element(*every_op_in(dtype), "cuda")


def test_library_functions(any_gpu):
    assert_each_element(*every_library_function(), "cuda")


@pytest.mark.parametrize("text", TRAPS, ids=lambda text: text.parent.name)
def test_trap(any_gpu, text):
    assert_passes_trap(text, "cuda")


def test_borders_and_relative_shifts(any_gpu):
    x = tensor("x", 3, 4, 8)
    padded = (
        ops.PadByBorder(x, mode, (0, 5, 4), (1, 0, 8)) for mode in ("reflect", "edge", "wrap")
    )
    assert_compiles(graph_of(*padded, RelativeShift(x)), target="cuda")


@given(strategies.graphs(most_elements=600))
def test_any_small_graph(any_gpu, graph):
    assert_compiles(graph, target="cuda", tolerance=1e-4)


@each_unit()
@pytest.mark.parametrize(
    ("sides", "splits", "stages", "rows", "depth", "columns"),
    [
        ((32, 32), 1, 2, 33, 136, 24),
        ((32, 64), 2, 3, 5, 75, 19),
        ((64, 64), 1, 4, 40, 64, 72),
        ((128, 64), 1, 3, 70, 16, 33),
        ((32, 32), 1, 4, 9, 330, 40),
    ],
)
def test_matmul(unit, monkeypatch, sides, splits, stages, rows, depth, columns):
    tile = (*sides, 32 if unit["precision"] == "float32" else 64)
    if "wgmma" in resolve_target(unit["target"]).extensions and unit["precision"] != "float32":
        tile = (max(sides[0], 64), sides[1] * 2, 64)
    monkeypatch.setattr(tiling, "choose", lambda *_: (tile, splits, stages))
    x = tensor("x", symbol("n"), depth)
    graph = graph_of(ops.Maximum(x @ weights(depth, columns) + weights(columns), x.like(0)))
    check(graph, random_inputs(graph, n=rows), random_inputs(graph, n=0), **unit)
    assert unit["precision"] in {step.arithmetic for step in program_of(graph, **unit).steps}


@each_unit(simulated=[])
def test_every_tile_in_a_long_pipeline(unit, monkeypatch):
    kind = accumulator_for(resolve_target(unit["target"]), unit["precision"], [64])
    graph = graph_of(tensor("x", 300, 1000) @ weights(1000, 520) + tensor("y", 300, 520))
    for tile, stages in tiling._UNITS[kind].tiles.items():
        monkeypatch.setattr(tiling, "choose", lambda *_, chosen=(tile, 1, stages): chosen)
        check(graph, **unit)


def test_a_norm_adds_the_splits_if_it_reads_each_row_once(any_gpu, monkeypatch):
    def layer(width):
        y = tensor("x", 3, 70) @ weights(70, width) + tensor("shortcut", 3, width)
        return graph_of(ops.Normalize(y, 1, 1e-5))

    monkeypatch.setattr(tiling, "choose", lambda *_: ((32, 32, 32), 3, 2))
    check(layer(24))
    assert [len(program_of(layer(n), "cuda").steps) for n in (24, 16384, 16388)] == [2, 2, 3]


def test_arithmetic_on_one_number_takes_no_launch(any_gpu):
    x, scale = tensor("x", 3, 8), 1 / ops.Sqrt(ops.Abs(tensor("count")))
    module = check(graph_of(x * scale, x @ weights(8, 5) * (scale + 1)))
    assert len(module._variant["steps"]) == 2


@pytest.mark.parametrize(("axis", "width", "count"), [(0, 6, 12), (1, 6, 33), (1, 1, 12)])
def test_many_pieces_that_share_a_fill(any_gpu, axis, width, count):
    x, fill = tensor("x", 2, width), tensor("fill")
    pieces = tuple(ops.Pad(x * (n + 2), fill, (0, 1), (0, 1)) for n in range(count))
    check(graph_of(ops.Concat(pieces, axis) + fill))


def test_products_of_one_element(any_gpu):
    check(graph_of(ops.Reshape(tensor("a", 2, 1, 3) @ tensor("b", 2, 3, 1), (2,))))


@pytest.mark.parametrize(
    ("left", "right", "tiled"),
    [
        ((900, 3, 3), (900, 3, 3), False),
        ((30_000, 3), (3, 3), False),
        ((9, 3, 3), (9, 3, 3), True),
        ((30_000, 3), (3, 64), True),
        ((900, 1, 25), (900, 25, 64), True),
        ((900, 3, symbol("n")), (900, symbol("n"), 3), True),
    ],
)
def test_many_tiny_products_take_no_tiles(left, right, tiled):
    graph = graph_of(tensor("a", *left) @ tensor("b", *right))
    steps = program_of(graph, "cuda:sm_90").steps
    assert any("BlockMatMul" in step.ops for step in steps) == tiled


@each_unit(simulated=["float32", "bfloat16 mma", "bfloat16 wgmma"])
def test_matmul_of_views(unit):
    left, right = (
        ops.Slice(tensor("a", 2, 9, 25), 2, 1, 24),
        ops.swap_last_axes(tensor("b", 1, 7, 24)),
    )
    check(graph_of(left @ ops.broadcast(right, (2, 24, 7))), **unit)


@each_unit()
@pytest.mark.parametrize(
    ("channels", "groups", "stride"), [(3, 1, 2), (8, 1, 1), (16, 2, 2), (8, 8, 1), (5, 5, 2)]
)
def test_convolution(unit, channels, groups, stride):
    x, filters = tensor("x", 1, channels, 5, symbol("w")), channels if groups == channels else 12
    w = weights(filters, channels // groups, 3, 3)
    graph = graph_of(ops.Conv(x, w, (stride, 1), (1, stride), (1, 2), (1, 0), groups) + 1)
    module = check(graph, random_inputs(graph, w=6), **unit)
    assert ["Pad"] not in [step["ops"] for step in module._variant["steps"]][1:]  # no im2col


@pytest.mark.parametrize(
    ("channels", "width", "stride", "dilation"), [(16, 13, 1, 1), (6, 21, 2, 1), (8, None, 1, 2)]
)
def test_a_depthwise_thread_takes_a_run(any_gpu, monkeypatch, channels, width, stride, dilation):
    x, w = tensor("x", 3, channels, 7, width or symbol("w", 3)), weights(channels, 1, 2, 3)
    y = ops.Conv(x, w, (1, stride), (1, dilation), (1, 2), (0, 1), channels)
    graph = graph_of(ops.Transpose(y + weights(channels, 1, 1), (0, 2, 3, 1)))

    def blocks():
        return dims.typical(program_of(graph, "cuda").steps[-1].kernel.phases[0].tasks.extent)

    without_runs = blocks()
    monkeypatch.setattr(depthwise, "_BUSY_THREADS", 1)
    assert blocks() <= without_runs / 2
    check(graph, random_inputs(graph, w=10))


def test_several_filters_for_each_channel(any_gpu):
    x, geometry = tensor("x", 1, 6, 3, 4), ((1, 2), (1, 1), (1, 1), (0, 1), 6)
    module = check(graph_of(*(ops.Conv(x, weights(6 * n, 1, 2, 3), *geometry) for n in (2, 3))))
    assert sum("ThreadDepthwiseConv" in step["ops"] for step in module._variant["steps"]) == 2


@each_unit(simulated=["float16 mma"])
@pytest.mark.parametrize(
    ("sizes", "taps", "strides", "dilations", "depth"),
    [
        ((3, 6, symbol("w", 4)), (2, 7), (1, 2), (2, 1), 2 * 24),
        ((1, 40), (19,), (5,), (2,), 24),
        ((2, 3, 4, 8), (2, 2, 4), (1, 2, 4), (1, 1, 1), 4 * 8),
    ],
)
def test_a_convolution_of_few_channels(unit, sizes, taps, strides, dilations, depth):
    x, ones = tensor("x", 2, *sizes), (1,) * len(taps)
    y = ops.Conv(x, weights(5, sizes[0], *taps), strides, dilations, ones, (2,) * len(taps))
    feeds = random_inputs(graph := graph_of(y), w=13)
    feeds["x"].flat[6] = np.nan  # it spoils only the results whose taps see it
    check(graph, feeds, **unit)
    if unit["precision"] != "float32":
        _, product, *_ = program_of(graph, **unit).steps
        assert product.flops == 2 * y.type.size * depth


@pytest.mark.parametrize("pool", ["max", "sum"])
def test_images_between_convolutions_are_stored_narrow(any_gpu, pool):
    def conv(x, seed):
        filters = weights(16, 16, 1, 1, seed=seed, scale=0.25)
        return ops.Conv(x, filters, (1, 1), (1, 1), (0, 0), (0, 0)) + weights(16, 1, 1, seed=seed)

    x = ops.Pool(conv(tensor("x", 1, 16, 4, 5), 1), pool, (2, 2), (2, 2), (1, 1), (0, 1), (0, 0))
    graph = graph_of(conv(ops.Maximum(conv(x, 2) + conv(x, 3), 0), 4))
    check(graph, precision="float16")
    steps = program_of(graph, "cuda", "float16").steps
    wide = [number for number, x in enumerate(steps) if x.kernel.buffers[-1].dtype == "float32"]
    assert wide == ([5] if pool == "max" else [1, 5])


@each_unit()
@pytest.mark.parametrize(("queries", "keys", "depth", "width"), [(35, 70, 16, 8), (3, 5, 70, 67)])
def test_attention(unit, queries, keys, depth, width):
    length = symbol("n")
    scores = tensor("q", 1, queries, depth) @ ops.swap_last_axes(tensor("k", 1, length, depth))
    shown = ops.along(ops.Iota(queries), 0, 2) * 2 >= ops.Iota(length)
    scores = ops.Where(
        shown, scores / math.sqrt(depth) + tensor("b", length), scores.like(-math.inf)
    )
    graph = graph_of(ops.Softmax(scores, 2) @ tensor("v", 1, length, width))
    module = check(graph, random_inputs(graph, n=keys), random_inputs(graph, n=0), **unit)
    assert "BlockAttention" in module._variant["steps"][-1]["ops"]


@each_unit(simulated=["float16 wgmma"])
@pytest.mark.parametrize("hidden", [-math.inf, -3e38])
def test_attention_leaves_out_hidden_keys_unless_a_query_sees_none(unit, hidden):
    q, k, v = (tensor(name, 1, count, 16) for name, count in zip("qkv", (3, 270, 270)))
    shown = ops.Iota(270) < tensor("limits", 3, 1, dtype="int64")
    bias = ops.Where(shown, q.like(0), q.like(hidden))
    graph = graph_of(ops.Softmax(q @ ops.swap_last_axes(k) + bias, 2) @ v)
    limits = [[1, 65, 9], [0, 70, 2], [0, 0, 0]]
    feeds = [random_inputs(graph) | {"limits": np.array(x)[:, None]} for x in limits]
    module = check(graph, *feeds, **unit)
    expected = module.run(feeds[0])["y0"].numpy()
    feeds[0]["v"][:, 128:] = np.nan  # it would spread, even with a weight of zero
    assert_close(module.run(feeds[0])["y0"], expected)


@each_unit(simulated=["float16 wgmma"])
def test_queries_keys_and_values_are_one_product(unit):
    x, biases = tensor("x", 5, 32), (weights(16, seed=5), 0, weights(16, seed=6))
    q, k, v = (
        ops.Transpose(ops.Reshape(x @ weights(32, 16, seed=n, scale=0.2) + b, (5, 2, 8)), (1, 0, 2))
        for n, b in enumerate(biases)
    )
    apart = ops.Gelu(x @ weights(32, 8))  # it would lose its epilogue
    module = check(graph_of(ops.Softmax(q @ ops.swap_last_axes(k), 2) @ v, apart), **unit)
    steps = [step["ops"][0] for step in module._variant["steps"] if step["flops"]]
    assert sorted(steps) == ["BlockAttention", "BlockMatMul", "BlockMatMul"]
    assert len(module._variant["steps"]) == 3 + (unit["precision"] != "float32")  # rounding x


def test_keys_that_heads_share_are_rounded_once(any_gpu):
    shared = ops.reshape(ops.broadcast(-tensor("k", 2, 1, 5, 16), (2, 2, 5, 16)), (4, 5, 16))
    graph = graph_of(
        ops.Softmax(tensor("q", 4, 3, 16) @ ops.swap_last_axes(shared) / 4, 2) @ shared
    )
    steps = check(graph, precision="float16")._variant["steps"]
    assert sorted(step["ops"][0] for step in steps) == ["BlockAttention", "Cast", "Neg"]


@pytest.mark.parametrize("length", [5, 132, 301])
def test_softmax_and_norms(any_gpu, length):
    x = tensor("x", 5, length)
    softmaxes = ops.Softmax(x, 1), ops.LogSoftmax(x, 1), ops.Softmax(x, 0)
    check(graph_of(*softmaxes, ops.Normalize(x, 1, 1e-5) * weights(length)))


@pytest.mark.parametrize(("length", "threads"), [(1028, 64), (515, 128)])
def test_warps_share_a_long_row(any_gpu, length, threads):
    x = tensor("x", 2, length) + 100
    graph = graph_of(ops.Softmax(x, 1), ops.LogSoftmax(x, 1), ops.Normalize(x, 1, 1e-5))
    check(graph)
    assert program_of(graph, "cuda").steps[-1].kernel.phases[0].threads == threads


@pytest.mark.parametrize(("rows", "length", "blocks"), [(72, 32, 2), (34, 96, 3), (5, 32, 5)])
def test_many_short_rows_share_a_warp(any_gpu, monkeypatch, rows, length, blocks):
    monkeypatch.setattr("nncomp.schedules.gpu.rows.RESIDENT_THREADS", 0)
    x = tensor("x", rows, length)
    graph = graph_of(ops.Softmax(x, 1), ops.Normalize(x, 1, 1e-5))
    assert check(graph)._variant["launches"][-1]["blocks"] == blocks


def test_a_softmax_of_huge_products(any_gpu):
    """The peak must cancel exactly, so the product must not fuse into the subtraction."""
    graph = graph_of(ops.Softmax(tensor("x", 2, 128) * 0.3, 1))
    check(graph, {"x": random_inputs(graph)["x"] * np.float32(1e20)})


@pytest.mark.parametrize("dtype", ["float32", "int64", "bool"])
def test_reductions_that_threads_share(any_gpu, dtype):
    x, kind = tensor("x", 70, 67, dtype=dtype), "max" if dtype == "bool" else "sum"
    small = ops.Slice(x, 0, 0, 5)
    check(
        graph_of(
            ops.reduce(small, kind, [1]), ops.reduce(x, kind, [0]), ops.reduce(x, "min", [0, 1])
        )
    )


@pytest.mark.parametrize(
    ("shape", "axis", "kind", "dtype"),
    [
        ((2, symbol("n")), 1, "sum", "int64"),
        ((3, 41, 5), 1, "sum", "float32"),
        ((5, 29), 0, "product", "int8"),
        ((1100,), 0, "max", "float16"),
    ],
)
def test_running_totals(any_gpu, shape, axis, kind, dtype):
    graph = graph_of(ops.Cumulate(-tensor("x", *shape, dtype=dtype), kind, axis))
    check(graph, *(random_inputs(graph, n=n) for n in (37, 0) if graph.symbols))


def long_lines(kind, dtype):
    """Of a static length that no part divides, and of a symbolic one."""
    first, second = (
        tensor(name, *shape, dtype=dtype)
        for name, shape in (("x", (2, 9001, 2)), ("y", (symbol("n"), 700)))
    )
    flat = ops.Reshape(second, (second.type.size,))
    graph = graph_of(ops.Cumulate(first, kind, 1), ops.Cumulate(flat, kind, 0))
    feeds = [random_inputs(graph, n=n) for n in (20, 1, 0)]
    odd = [{name: x | 1 for name, x in feed.items()} for feed in feeds if kind == "product"]
    return graph, *(odd or feeds)  # products of odd numbers wrap, and never reach zero


LONG_LINES = [("sum", "float32"), ("product", "int32"), ("max", "float16"), ("min", "uint8")]


@pytest.mark.parametrize(("kind", "dtype"), LONG_LINES)
def test_a_few_long_lines_are_cut_into_parts(kind, dtype):
    graph, *feeds = long_lines(kind, dtype)
    parts = Pipeline([select_schedules]).run(graph, "cuda:sm_90")
    assert sum(isinstance(x, ops.Cumulate) for x in parts.values) == 4
    for feed in feeds:
        for name, expected in evaluate(graph, feed).items():
            assert_close(evaluate(parts, feed)[name], expected)


@pytest.mark.parametrize(("dtype", "largest"), [("float32", True), ("int8", False)])
def test_top_positions(any_gpu, dtype, largest):
    x = tensor("x", 2, length := symbol("n", 3, 40), dtype=dtype)
    graph = graph_of(*(ops.TopPositions(x, count, largest) for count in (3, length)))
    ties = np.resize(strategies.awkward_values(dtype, 1)[:25], (2, 37))
    check(graph, {"x": ties}, random_inputs(graph, n=3))
    merges = Pipeline([select_schedules]).run(graph, "cuda")
    for name, expected in evaluate(graph, {"x": ties}).items():
        assert_close(evaluate(merges, {"x": ties})[name], expected)


@pytest.mark.parametrize(("kind", "dtype"), [("replace", "bool"), ("sum", "float32")])
def test_scatter_with_repeated_and_missing_rows(any_gpu, kind, dtype):
    count = symbol("n", 0, 32)
    x, updates = tensor("x", 7, 5, dtype=dtype), tensor("updates", count, 5, dtype=dtype)
    graph = graph_of(ops.ScatterRows(x, tensor("rows", count, dtype="int64"), updates, kind))
    check(graph, random_inputs(graph, n=32), random_inputs(graph, n=0))


@pytest.mark.parametrize("ascending", [False, True])
def test_rows_whose_order_is_known_are_not_sorted_in_each_run(any_gpu, ascending):
    rows = ops.Iota(5) * 2 / 3 if ascending else ops.constant([3, 0, 9, 3, -1], "int64")
    graph = graph_of(
        ops.ScatterRows(tensor("x", 4, 3), rows, tensor("y", 5, 3), "replace", ascending)
    )
    check(graph)
    assert not any("MergeRuns" in step.ops for step in program_of(graph, "cuda").steps)


@pytest.mark.parametrize("rows", [36, 37, symbol("n")], ids=str)
def test_a_transposing_copy_whose_last_strip_is_short(any_gpu, rows):
    x = tensor("x", 2, rows, 5)
    graph = graph_of(ops.swap_last_axes(x) + tensor("y", 2, 5, rows))
    check(graph, random_inputs(graph, n=19))


def pooled(*shape):
    return graph_of(ops.Pool(tensor("x", *shape), "max", (13, 13), (1, 1), (1, 1), (6, 6), (6, 6)))


@pytest.mark.parametrize(("channels", "launches"), [(4, 1), (256, 2)])
def test_a_pool_goes_by_axis_if_that_is_worth_a_launch(channels, launches):
    assert len(program_of(pooled(1, channels, 20, 20), "cuda:sm_90").steps) == launches


# The rest are too large for the simulator.


@each_unit(simulated=[])
@pytest.mark.parametrize(
    ("queries", "keys", "head"), [(197, 197, 64), (1, 1000, 128), (300, 256, 80)]
)
def test_large_attention(unit, queries, keys, head):
    scores = tensor("q", 2, 3, queries, head) @ ops.swap_last_axes(tensor("k", 2, 1, keys, head))
    scores = scores / math.sqrt(head) + tensor("b", 2, 1, 1, keys)
    check(graph_of(ops.Softmax(scores, 3) @ tensor("v", 2, 1, keys, head)), **unit)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "length", [1024, 4100, 16384, 50257, symbol("n"), symbol("m", 700)], ids=str
)
def test_long_rows(real_gpu, length):
    graph = graph_of(ops.Softmax(x := tensor("x", 9, length), 1), ops.Normalize(x, 1, 1e-5))
    check(graph, random_inputs(graph, n=777, m=2777), random_inputs(graph, n=1, m=700))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", TOLERANCES)
def test_many_tiny_products(real_gpu, precision):
    pairs = tensor("a", 900, 3, 4) @ tensor("b", 900, 4, 2)
    exact = tensor("u", 900, 2, 5, dtype="uint8") @ tensor("s", 900, 5, 3, dtype="int8")
    check(
        graph_of(pairs, exact, ops.Tanh(tensor("x", 30_000, 3) @ weights(3, 3))),
        precision=precision,
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "dtype"), LONG_LINES)
def test_running_totals_of_long_lines(real_gpu, kind, dtype):
    check(*long_lines(kind, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", TOLERANCES)
def test_a_large_depthwise_convolution(real_gpu, precision):
    x, ones = ops.Transpose(tensor("x", 4, 57, 59, 96), (0, 3, 1, 2)), (1, 1)
    y = ops.Conv(x, weights(96, 1, 7, 7, scale=0.1), ones, ones, (3, 3), (3, 3), 96)
    check(graph_of(ops.Transpose(y, (0, 2, 3, 1)) @ weights(96, 8)), precision=precision)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 3001, 131), (300, 4099, 1)])
def test_large_reductions_and_formulas(real_gpu, shape):
    x = tensor("x", *shape)
    check(graph_of(ops.reduce(x, "sum", [1]), ops.reduce(x, "max", [1]), ops.Sigmoid(x)))


@pytest.mark.gpu
def test_a_large_pool(real_gpu):
    check(pooled(1, 256, 20, 20))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 16, 100])
def test_the_best_few_of_many(real_gpu, count):
    check(graph_of(ops.TopPositions(tensor("x", 3, 3001, dtype="int32"), count, True)))


@pytest.mark.gpu
@settings(max_examples=3 * settings().max_examples)
@given(strategies.graphs())
def test_any_graph(real_gpu, graph):
    assert_compiles(graph, target="cuda", tolerance=1e-4)


@each_unit(simulated=[])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"), [(4099, 768, 4099), (129, 4099, 768), (1, 768, 129), (768, 24, 1)]
)
def test_large_matmul(unit, rows, depth, columns):
    check(graph_of(tensor("x", rows, depth) @ weights(depth, columns)), **unit)


@each_unit(simulated=[])
@pytest.mark.parametrize("make", [small_cnn, small_transformer])
def test_whole_models(unit, make, pytestconfig):
    graph = make()
    feeds = [random_inputs(graph, batch=batch, length=n) for batch, n in ((1, 7), (9, 200))]
    module = check(graph, *feeds, **unit)
    # A race would move the result. The emulator's threads always run in one order.
    if not pytestconfig.getoption("emulate"):
        first, *others = (next(iter(module.run(feeds[1]).values())).numpy() for _ in range(20))
        assert all(np.array_equal(first, other) for other in others)
