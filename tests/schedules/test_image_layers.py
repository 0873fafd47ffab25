"""The schedules that put a convolution or a norm of images into another form."""

import numpy as np
import onnx
import pytest
import strategies
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from strategies import maybe_symbolic, targets
from support import (
    RUNNABLE_TARGETS,
    assert_close,
    assert_compiles,
    graph_of,
    onnx_model,
    onnxruntime_outputs,
    op_names,
    program_of,
    random_array,
    random_inputs,
    scheduled,
    tensor,
    weights,
)

import nncomp
from nncomp.ir import evaluate, format_graph, ops, parse_graph, symbol
from nncomp.ir.kernel.expressions import is_contiguous, short_stride
from nncomp.ir.kernel.statements import memory_accesses
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import bands
from nncomp.targets import resolve_target

fewer = settings(max_examples=settings().max_examples // 2)


def image(data, channels, sizes):
    axes = (maybe_symbolic(data.draw, f"s{axis}", size) for axis, size in enumerate(sizes))
    return tensor("x", maybe_symbolic(data.draw, "batch", 2), channels, *axes)


def feeds_for(graph, sizes):
    return [
        random_inputs(graph, batch=batch, **{f"s{axis}": n + more for axis, n in enumerate(sizes)})
        for batch, more in ((1, 0), (3, 5), (0, 1))
    ]


def assert_same(graph, other, sizes, target):
    """`other` gives what `graph` does, both in the evaluator and compiled from its text."""
    module = nncomp.compile(parse_graph(format_graph(other)), target).load()
    for inputs in feeds_for(graph, sizes):
        expected = evaluate(graph, inputs)["y0"]
        assert_close(evaluate(other, inputs)["y0"], expected)
        assert_close(module.run(inputs)["y0"], expected)


@fewer
@given(st.data(), st.sampled_from([2, 1, 3]), st.integers(1, 4), st.sampled_from([70, 48]), targets)
def test_few_filters(data, rank, filters, channels, target):
    window, sizes = data.draw(strategies.windows(rank))
    taps, strides = (*window.taps[:-1], max(window.taps[-1], 2)), (*window.strides[:-1], 1)
    sizes, w = (*sizes[:-1], sizes[-1] + window.dilations[-1]), weights(filters, channels, *taps)
    x = image(data, channels, sizes)
    graph = graph_of(ops.Conv(x, w, strides, window.dilations, window.before, window.after) + 1)
    other = scheduled(graph, target)
    assume(op_names(other).count("Add") > 1)
    assert_same(graph, other, sizes, target)


def test_few_filters_do_the_same_work_in_fuller_vectors_and_spread_no_nan():
    x = tensor("x", 1, 128, 9, 9)
    graph = graph_of(ops.Conv(x, weights(3, 128, 3, 3), (1, 1), (1, 1), (1, 1), (1, 1)))
    (product,) = (x for x in scheduled(graph, "cpu:x86-64-v4").values if x.op == "TiledMatMul")
    assert (product.columns, product.flops()) == (27, 2 * 81 * 128 * 27)
    data = random_array(x.shape)
    data[0, 5, 4, 8] = np.nan
    assert np.isnan(assert_compiles(graph, {"x": data})(data)).sum() == 3 * 3 * 2


@fewer
@given(st.data(), st.sampled_from([(14, 17), (9,), (5, 4, 6)]), st.sampled_from([1, 2]), targets)
def test_bands_of_a_wide_dilation(data, sizes, groups, target):
    dilations = tuple(data.draw(st.integers(size * 3 // 4, size + 2)) for size in sizes)
    strides = tuple(data.draw(st.integers(1, 2)) for _ in sizes)
    before = tuple(n - data.draw(st.integers(0, 1)) for n in dilations)
    x = tensor("x", maybe_symbolic(data.draw, "batch", 2), 6, *sizes)
    w = weights(10, 6 // groups, *[3] * len(sizes))
    conv = ops.Conv(x, w, strides, dilations, before, dilations, groups)
    assume(bands.in_bands(conv, resolve_target(target), Choices(schedule="in_bands")))
    graph = graph_of(conv + 1)
    assert_same(graph, scheduled(graph, target, schedule="in_bands"), sizes, target)


@pytest.mark.parametrize(("dilation", "taps"), [(36, 33), (24, 9 * 2 + 15 + 9 * 2)])
def test_a_wide_dilation_multiplies_no_padding(dilation, taps):
    amounts = (dilation, dilation)
    conv = ops.Conv(tensor("x", 1, 64, 33, 33), weights(32, 64, 3, 3), (1, 1), *[amounts] * 3)
    program = program_of(graph_of(conv), "cpu:x86-64-v3")
    assert sum(step.flops for step in program.steps) == 2 * 64 * 32 * taps**2


@fewer
@given(st.data(), st.sampled_from([(7, 9), (3, 5, 6)]), st.sampled_from(["max", "sum"]), targets)
def test_a_large_window_is_pooled_by_axis(data, taps, kind, target):
    before, after = ([data.draw(st.integers(0, n // 2)) for n in taps] for _ in range(2))
    strides = data.draw(st.integers(1, 2)), *[1] * (len(taps) - 1)
    dilations = *[1] * (len(taps) - 1), data.draw(st.integers(1, 2))
    sizes = tuple(n * dilation + 4 for n, dilation in zip(taps, dilations))
    x = image(data, 5, sizes)
    graph = graph_of(ops.Pool(x, kind, taps, strides, dilations, tuple(before), tuple(after)))
    other = scheduled(graph, target)
    assume(op_names(other).count("Pool") > 1)
    assert_same(graph, other, sizes, target)


@pytest.mark.parametrize("target", RUNNABLE_TARGETS)
def test_a_padded_stride_of_two_along_rows(target):
    dtypes, window = ("float32", "float64", "float16", "int8"), [(3, 3), (2, 2), *[(1, 1)] * 3]
    inputs = (tensor(dtype, 1, 2, 5, symbol("width"), dtype=dtype) for dtype in dtypes)
    graph = graph_of(*(ops.Pool(x, "max", *window) for x in inputs))
    (phase,) = program_of(graph, target).steps[0].kernel.phases
    assert any(short_stride(access.offset) == 2 for access in memory_accesses(phase.tasks.body))
    assert_compiles(graph, *(random_inputs(graph, width=n) for n in (1, 32, 75)), target=target)


@pytest.mark.parametrize(("channels", "filters"), [(21, 2), (7, 3), (3, 8)])
def test_several_filters_for_each_channel_are_depthwise(channels, filters):
    x, w = tensor("x", 2, channels, 5, symbol("w")), weights(channels * filters, 1, 2, 3)
    graph = graph_of(ops.Conv(x, w, (1, 2), (1, 1), (1, 1), (0, 2), channels) + 1)
    assert "DepthwiseConv" in op_names(scheduled(graph, "cpu"))
    inputs = random_inputs(graph, w=40)
    inputs["x"][:, 1] = np.nan  # it must stay in its group
    assert_compiles(graph, inputs, random_inputs(graph, w=1))


@pytest.mark.parametrize(("width", "taps", "stride"), [(16, 7, 1), (53, 15, 1), (561, 8, 2)])
def test_wide_depthwise_filters(width, taps, stride):
    x, w = tensor("x", 1, 19, 3, width), weights(19, 1, 2, taps)
    assert_compiles(graph_of(ops.Conv(x, w, (1, stride), (1, 1), (1, 3), (0, 3), 19) + 1))


@pytest.mark.parametrize(
    ("stride", "dilation", "pads", "positions"),
    [(1, 3, [6, 6], 9), (1, 1, [7, 0], 9), (2, 1, [2, 1], 9), (3, 2, [10, 4], 8)],
)
def test_a_transposed_convolution_computes_little_that_it_crops(stride, dilation, pads, positions):
    model = onnx_model(f"""g (float[2, 3, 9] x, float[3, 4, 5] w) => (float[2, 4, n] y) {{
        y = ConvTranspose<strides = [{stride}], dilations = [{dilation}], pads = {pads}>(x, w)
    }}""")
    graph = nncomp.load(model)
    convs = [x for x in graph.values if isinstance(x, ops.Conv)]
    assert sum(x.weights.type.size for x in convs) == 3 * 4 * 5
    assert {x.shape[2] for x in convs} == {positions}
    inputs = random_inputs(graph)
    assert_close(evaluate(graph, inputs)["y"], onnxruntime_outputs(model, inputs)["y"])


@fewer
@given(st.data(), st.sampled_from([2, 1, 3]), st.sampled_from([4, 2, 8]), targets)
def test_narrow_groups(data, rank, members, target):
    assume(members <= resolve_target(target).lanes)
    (window, sizes), groups = data.draw(strategies.windows(rank)), data.draw(st.integers(9, 13))
    w = weights(groups * members, members, *window.taps)
    w = ops.cast(ops.cast(w, data.draw(st.sampled_from(["bfloat16", "float32"]))), "float32")
    geometry = window.strides, window.dilations, window.before, window.after
    graph = graph_of(ops.Conv(image(data, groups * members, sizes), w, *geometry, groups) + 1)
    assert "DepthwiseConv" in op_names(scheduled(graph, target))
    feeds = feeds_for(graph, sizes)
    feeds[0]["x"][:, members] = np.nan  # it must stay in its group
    assert_compiles(graph, *feeds, target=target)


@fewer
@given(st.data(), st.sampled_from([4, 2]), st.sampled_from([1, 3]), targets)
def test_winograd_in_blocks(data, side, groups, target):
    channels, filters = (data.draw(st.sampled_from([17, 5, 32, 70])) for _ in range(2))
    before, after = (data.draw(st.tuples(*[st.integers(0, 2)] * 2)) for _ in range(2))
    sizes = data.draw(st.tuples(*[st.sampled_from([13, 3, 4, 22])] * 2))
    x, w = image(data, groups * channels, sizes), weights(groups * filters, channels, 3, 3)
    graph = graph_of(ops.Conv(x, w, (1, 1), (1, 1), before, after, groups) + 1)
    other = scheduled(graph, target, winograd=side, schedule="in_blocks")
    assert "WinogradBlocks" in op_names(other)
    assert_same(graph, other, sizes, target)


@pytest.mark.parametrize(
    ("batch", "channels", "size", "fused"),
    [(1, 32, 64, True), (1, 32, 16, False), (1, 512, 256, False), (symbol("n"), 32, 16, False)],
)
def test_blocks_need_many_tiles_and_few_weights(batch, channels, size, fused):
    x = tensor("x", batch, channels, size, size)
    y = ops.Conv(x, weights(channels, channels, 3, 3), (1, 1), (1, 1), (1, 1), (1, 1))
    names = op_names(scheduled(graph_of(y), "cpu:x86-64-v3"))
    assert ("WinogradBlocks" in names, "WinogradInput" in names) == (fused, not fused)


@pytest.mark.parametrize("rank", [2, 3])
@settings(max_examples=settings().max_examples // 4)
@given(data=st.data(), side=st.sampled_from([4, 2]), target=targets)
def test_winograd_on_volumes_and_with_dilation(data, rank, side, target):
    def per_axis(*values):
        return data.draw(st.tuples(*[st.sampled_from(values)] * rank))

    taps, strides = (*per_axis(3, 1, 2)[2:], 3, 3), (*per_axis(1, 2)[2:], 1, 1)
    geometry = strides, per_axis(2, 1, 3), per_axis(1, 0, 4), per_axis(1, 0, 4)
    sizes = per_axis(7, 8, 12)
    graph = graph_of(ops.Conv(image(data, 5, sizes), weights(6, 5, *taps), *geometry) + 1)
    other = scheduled(graph, target, winograd=side)
    assert {"WinogradInput", "WinogradBlocks"} & set(op_names(other))
    assert_same(graph, other, sizes, target)


def test_a_dilation_near_the_size_of_the_image_stays_direct():
    def names(step):
        y = ops.Conv(x, weights(64, 64, 3, 3), (1, 1), *[(step, step)] * 3)
        return op_names(scheduled(graph_of(y), "cpu:x86-64-v4"))

    x = tensor("x", 1, 64, 32, 32)
    assert "WinogradInput" in names(2)
    assert "WinogradInput" not in names(24)


# As PyTorch exports it.
GROUP_NORM = """g (float[n, 12, h, w] x, float[3] ones, float[3] zeros) => (float[n, 12, h, w] y) {
    split = Constant<value_ints = [0, 3, -1]>()
    rows = Reshape(x, split)
    normal = InstanceNormalization(rows, ones, zeros)
    shape = Shape(x)
    y = Reshape(normal, shape)
}"""


def assert_group_norm(target):
    model = onnx_model(GROUP_NORM)
    affine = {"ones": np.ones(3, "float32"), "zeros": np.zeros(3, "float32")}
    module = nncomp.compile(model, target, constants=affine).load()
    assert not any("Normalize" in op for step in module._variant["steps"] for op in step["ops"])
    for shape in ((2, 12, 5, 7), (1, 12, 1, 1)):
        x = random_array(shape) + np.arange(12, dtype="float32")[:, None, None]
        assert_close(module(x).numpy(), onnxruntime_outputs(model, affine | {"x": x})["y"])
    return module


def test_group_norm():
    module = assert_group_norm("cpu")
    assert not module(np.full((1, 12, 37, 129), 1000.1, "float32")).numpy().any()
    x = random_array((1, 12, 37, 129)) + np.float32(1000)
    rows = x.astype(float).reshape(3, -1)
    expected = (rows - rows.mean(1, keepdims=True)) / np.sqrt(rows.var(1, keepdims=True) + 1e-5)
    assert_close(module(x), expected.reshape(x.shape).astype("float32"), 2e-5)


def test_group_norm_on_a_gpu(any_gpu):
    assert_group_norm("cuda")


@fewer
@given(st.data(), st.sampled_from([(5, 7), (9,), (2, 3, 4)]), st.sampled_from([4, 1, 20]), targets)
def test_group_norms_of_any_rank(data, sizes, groups, target):
    x = image(data, 20, sizes)
    y = ops.Normalize(ops.Reshape(x, (x.shape[0], groups, 20 // groups, *x.shape[2:])), 2, 1e-3)
    graph = graph_of(ops.Reshape(y, x.shape))
    assert_same(graph, scheduled(graph, target), sizes, target)


def image_accesses(program, size):
    """Those of the kernels that move at least `size` bytes."""
    steps = (step for step in program.steps if step.bytes >= size)
    return [x for step in steps for x in memory_accesses(step.kernel.phases[0].tasks.body)]


def test_a_group_norm_between_convolutions_transposes_nothing():
    def conv(x):
        return ops.Conv(x, weights(32, 32, 1, 1), (1, 1), (1, 1), (0, 0), (0, 0))

    x = conv(ops.Transpose(tensor("x", 1, 24, 24, 32), (0, 3, 1, 2)))
    y = ops.Reshape(ops.Normalize(ops.Reshape(x, (1, 8, 4 * 24 * 24)), 2, 1e-5), x.shape)
    program = program_of(graph_of(ops.Transpose(conv(y), (0, 2, 3, 1))), "cpu:x86-64-v3")
    assert {is_contiguous(x.offset) for x in image_accesses(program, y.type.bytes)} == {True}


def test_an_enlarged_output_is_written_from_whole_rows():
    model = onnx_model("""g (float[1, 16, 8, 8] x, float[16, 16, 1, 1] w) => (float[] y) {
        small = Conv(x, w)
        scales = Constant<value_floats = [1.0, 1.0, 8.0, 8.0]>()
        y = Resize<mode = "linear">(small, , scales)
    }""")
    program = program_of(nncomp.load(model), "cpu:x86-64-v3")
    assert {is_contiguous(x.offset) for x in image_accesses(program, 4 * 16 * 64 * 64)} == {True}


def assert_enlarges(data, size, channels, target):
    """A nearest resize has no kernel of its own, and what reads it gives ONNX Runtime's result."""
    down, across = data.draw(st.sampled_from([1, 2, 3])), data.draw(st.sampled_from([2, 4]))
    reader = data.draw(
        st.sampled_from(
            [
                "Conv<pads = [1, 1, 1, 1]>(large, wide)",
                "Conv<strides = [1, 3]>(large, wide)",
                "Conv(large, point)",
                "MaxPool<kernel_shape = [2, 3], pads = [0, 1, 0, 1]>(large)",
                "Concat<axis = 1>(large, large)",
                "Neg(large)",
            ]
        )
    )
    source = data.draw(st.sampled_from(["Identity(x)", "Conv(x, point)"]))
    model = onnx_model(f"""g (float[1, {channels}, 3, {size}] x) => (float[] y) {{
        small = {source}
        scales = Constant<value_floats = [1.0, 1.0, {down}.0, {across}.0]>()
        large = Resize(small, , scales)
        y = {reader}
    }}""")
    for name, taps in ("wide", 3), ("point", 1):
        filters = random_array((channels, channels, taps, taps))
        model.graph.initializer.append(onnx.numpy_helper.from_array(filters, name))
    graph, x = nncomp.load(model), random_array((1, channels, 3, size))
    assert not any("Gather" in step.ops for step in program_of(graph, "cpu").steps)
    expected = onnxruntime_outputs(model, {"x": x})["y"]
    assert_close(nncomp.compile(graph, target).load()(x).numpy(), expected)


@given(st.data(), st.sampled_from([5, 16, 37]), st.sampled_from([3, 32]), targets)
def test_a_nearest_resize_is_a_view(data, size, channels, target):
    assert_enlarges(data, size, channels, target)


@settings(max_examples=settings().max_examples // 4)
@given(st.data())
def test_a_nearest_resize_on_a_gpu(any_gpu, data):
    assert_enlarges(data, 3, 4, "cuda")
