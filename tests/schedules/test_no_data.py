"""A NaN, an infinity or a huge pixel reaches the results that depend on it, and no others."""

import functools
import math

import numpy as np
import pytest
from support import RUNNABLE_TARGETS, graph_of, op_names, random_array, scheduled, tensor

import nncomp
from nncomp.ir import evaluate, format_graph, ops, parse_graph, symbol
from nncomp.passes import default_pipeline
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.schedules.cpu.winograd import direct, guard

torch = pytest.importorskip("torch")
NO_DATA = np.nan, np.inf, -3.4e38, 1e20, -9999


def spoiled_images(shape, values=NO_DATA):
    """Each value fills a pixel, a few elements, a region, the corners, and a pixel among zeros."""
    random, images = np.random.default_rng(0), []
    for value in values:
        for kind in ("pixel", "elements", "region", "edges", "zeros"):
            image, place = random.standard_normal(shape), tuple(random.integers(shape[1:]))
            if kind == "elements":
                image[tuple(random.integers(size, size=3) for size in shape)] = value
            elif kind == "region":
                image[:, *(slice(at, None) for at in place)] = value
            elif kind == "edges":
                image[0, *[0] * len(place)] = image[-1, *[-1] * len(place)] = value
            else:
                image *= kind != "zeros"
                image[:, *place] = value
            images.append(image)
    return np.float32(images)


def filters(*shape):
    """A fifth of the taps are zero. They are so small that no sum of finite pixels overflows."""
    taps = random_array(shape, seed=1) * (random_array(shape, seed=2) < 0.85)
    return taps / np.float32(2 * math.prod(shape[1:]))


def assert_local(actual, layer, x, w, tolerance=1e-4):
    """Each error is small beside the pixels that the result depends on. `layer` is PyTorch's."""
    x, w = torch.tensor(x, dtype=torch.float64), torch.tensor(w, dtype=torch.float64)
    expected, size = layer(x, w).numpy(), layer(x.abs(), torch.ones_like(w) * w.std()).numpy()
    actual, finite = np.asarray(actual), np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert (abs(actual[finite] - expected[finite]) <= tolerance * (size[finite] + 1e-2)).all()


def conv_pair(x, w, stride=1, padding=1, dilation=1, groups=1, dtype="float32"):
    """A convolution, and the same by PyTorch."""
    geometry = [(n,) * (x.rank - 2) for n in (stride, dilation, padding, padding)]
    y = ops.Conv(x, ops.cast(ops.constant(w, dtype), "float32"), *geometry, groups)
    layer = getattr(torch.nn.functional, f"conv{x.rank - 2}d")
    return y, lambda x, w: layer(x, w, None, stride, padding, dilation, groups)


WINOGRAD = {
    "plain": ((32, 11, 14), 24, {}),
    "groups": ((38, 9, 6), 42, {"groups": 2, "padding": 3}),
    "many channels": ((134, 6, 7), 70, {"padding": 0}),
    "dilation": ((8, 13, 12), 8, {"dilation": 2, "dtype": "bfloat16"}),
    "volume": ((6, 4, 7, 9), 8, {}),
}


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", WINOGRAD)
def test_winograd(name, fused):
    (shape, count, options), number = WINOGRAD[name], list(WINOGRAD).index(name)
    side = 2 if (number + fused) % 3 == 2 else 4
    target = RUNNABLE_TARGETS[(number + fused) % len(RUNNABLE_TARGETS)]
    w = filters(count, shape[0] // options.get("groups", 1), *[3] * (len(shape) - 1))
    w = w.astype(numpy_dtype(options.get("dtype", "float32"))).astype(np.float32)
    x = tensor("x", symbol("n"), *shape[:-1], symbol("w") if number < 2 else shape[-1])
    y, layer = conv_pair(-x, w, **options)
    schedule = "in_blocks" if fused else "winograd_conv"
    graph = scheduled(graph_of(-y), target, winograd=side, schedule=schedule)
    assert ("WinogradBlocks" if fused else "WinogradOutput") in op_names(graph)
    graph, images = parse_graph(format_graph(graph)), spoiled_images(shape)
    assert_local(nncomp.compile(graph, target).load()(images), layer, images, w)
    assert_local(evaluate(graph, {"x": images})["y0"], layer, images, w)


def test_ordinary_images_are_not_convolved_directly(monkeypatch):
    """Without that path, a wide tile stays NaN."""
    monkeypatch.setattr(direct, "convolve_tile", lambda *_: None)
    y, _ = conv_pair(tensor("x", 5, 16, 22, 22), filters(16, 16, 3, 3))
    module = nncomp.compile(scheduled(graph_of(y), "cpu", winograd=4)).load()
    images = random_array((5, 16, 22, 22))
    images[0] *= 1e12
    images[1] = np.maximum(images[1], 0) * 1e-9
    images[2, :, :7] = images[2, :, :, 13:] = 0
    images[3, :, random_array((22, 22)) < 1] = 0
    images[4, 3, 9, 9] = -9999
    assert np.isnan(module(images).numpy()).any((1, 2, 3)).tolist() == [False] * 4 + [True]
    assert guard.are_wide(images[..., 5:11, 5:11]).tolist() == [False] * 4 + [True]


def test_infinite_weights_take_no_winograd():
    w = filters(16, 16, 3, 3)
    w[0, 0, 0, 0] = np.inf
    y, _ = conv_pair(tensor("x", 1, 16, 8, 8), w)
    assert "WinogradInput" not in op_names(scheduled(graph_of(y), "cpu", winograd=4))


def transposed_pair(random, name, rank):
    taps, strides, dilations, groups = (random.integers(1, n, rank).tolist() for n in (6, 4, 4, 3))
    dilations = dilations if random.random() < 0.4 else [1] * rank
    padding = [int(random.integers(n)) for n in taps]
    extra, groups = [int(random.integers(n)) for n in strides], groups[0]
    after = tuple(amount - more for amount, more in zip(padding, extra))
    window = ops.Window(*map(tuple, (taps, strides, dilations, padding)), after)
    w, layer = filters(4, 3, *taps) / 4, getattr(torch.nn.functional, f"conv_transpose{rank}d")
    x = tensor(name, symbol("n"), 4, *[6] * (rank - 1), symbol("w") if rank == 1 else 5)
    y = ops.conv_transpose(x, ops.constant(w, "float32"), window, groups)
    options = {"padding": padding, "output_padding": extra, "dilation": dilations}
    return y, functools.partial(layer, stride=strides, groups=groups, **options), w


@pytest.mark.parametrize(("rank", "count"), [(1, 60), (2, 20), (3, 5)])
def test_transposed_convolutions(rank, count):
    random, images = np.random.default_rng(rank), spoiled_images((4, *[6] * (rank - 1), 5))
    for number in range(count):
        y, layer, w = transposed_pair(random, "x", rank)
        assert_local(evaluate(graph_of(y), {"x": images})["y0"], layer, images, w)
        if number < 4 - rank:
            assert_local(nncomp.compile(graph_of(y)).load()(images), layer, images, w)


def other_layers(x):
    """A layer for each schedule that pads, regroups or moves taps, PyTorch's, and its weights."""
    channels = x.shape[1]
    forms = [
        ((20, channels, 3, 3), {"stride": 2}),
        ((20, channels, 2, 5), {}),
        ((2, channels, 3, 3), {}),
        ((channels, 1, 3, 3), {"groups": channels}),
        ((6, channels // 3, 3, 3), {"groups": 3}),
        ((8, channels, 3, 3), {"dilation": 6, "padding": 6}),
    ]
    for shape, options in forms:
        w = filters(*shape).astype(numpy_dtype("bfloat16")).astype(np.float32)
        yield *conv_pair(x, w, **options), w
    w, window = filters(channels, 5, 3, 3), ops.Window((3, 3), (2, 2), (1, 1), (1, 1), (1, 1))
    y = ops.conv_transpose(x, ops.constant(w, "float32"), window)
    yield y, functools.partial(torch.nn.functional.conv_transpose2d, stride=2, padding=1), w


def assert_layers_are_local(images, run):
    layers = list(other_layers(tensor("x", *images.shape)))
    results = run(graph_of(*(y for y, _, _ in layers)), {"x": images})
    for actual, (_, layer, w) in zip(results.values(), layers, strict=True):
        assert_local(actual, layer, images, w, 2e-2)


@pytest.mark.parametrize("channels", [3, 21])
@pytest.mark.parametrize(
    "target", ["cpu:x86-64-v4+avx512bf16", "cpu:x86-64-v4+amx-bf16", "cuda:sm_90"]
)
def test_other_schedules_in_sixteen_bits(target, channels):
    def run(graph, inputs):
        return evaluate(default_pipeline().run(graph, target, precision="bfloat16"), inputs)

    assert_layers_are_local(spoiled_images((channels, 7, 9), (np.nan, np.inf, 1e20)), run)


def test_other_schedules_compiled():
    images = spoiled_images((21, 7, 9))
    assert_layers_are_local(images, lambda graph, x: nncomp.compile(graph).load().run(x))


def test_other_schedules_on_a_gpu(any_gpu):
    images = spoiled_images((3, 7, 9), [np.inf])[:2]
    assert_layers_are_local(images, lambda graph, x: nncomp.compile(graph, "cuda").load().run(x))
