"""Sliding windows and Fourier transforms, against NumPy."""

import numpy as np
import pytest
from support import (
    assert_close,
    assert_compiles,
    graph_of,
    onnx_model,
    random_array,
    random_inputs,
    tensor,
)

import nncomp
from nncomp.ir import evaluate, format_graph, ops, parse_graph, symbol
from nncomp.passes.simplify import simplify


def looks_up(graph):
    return any(isinstance(x, ops.Gather) for x in simplify(graph).values)


def windows(x, count, step, taps, dilation=1, start=0):
    starts = ops.along(ops.Iota(count), 0, 2) * step + start
    return ops.Gather(x, starts + ops.Iota(taps) * dilation, 1)


def test_evenly_spaced_windows_are_a_view():
    random, x = np.random.default_rng(0), random_array((2, 70, 3))
    for _ in range(50):
        lengths, steps = random.integers(2, 6, (2, random.integers(2, 4)))
        positions = np.tensordot(steps - 1, np.indices(lengths), 1) + random.integers(9)
        graph = graph_of(ops.Gather(tensor("x", *x.shape), ops.constant(positions[:, None]), 1))
        assert not looks_up(graph)
        viewed = parse_graph(format_graph(simplify(graph)))
        assert_close(evaluate(viewed, {"x": x})["y0"], x[:, positions[:, None]])


@pytest.mark.parametrize(
    ("step", "start"), [(2, -1), (-1, 5), (2, 2)], ids=["wrapping", "falling", "too far"]
)
def test_other_windows_keep_their_lookup(step, start):
    assert looks_up(graph_of(windows(tensor("x", 2, 10), 4, step, 3, start=start)))


def frames_of_any_signal():
    x = ops.Tanh(tensor("x", 2, length := symbol("n", 11)))
    frames = windows(x, (length - 11) // 3 + 1, 3, 6, 2)
    graph = graph_of(frames, frames @ tensor("w", 6, 5), ops.reduce(frames, "max", [2]))
    assert not looks_up(graph)
    return graph, *(random_inputs(graph, n=n) for n in (11, 13, 71))


def test_frames_of_a_signal_of_any_length():
    assert_compiles(*frames_of_any_signal())


def test_frames_on_a_gpu(any_gpu):
    assert_compiles(*frames_of_any_signal()[:3], target="cuda")


def fourier(shape, length, inverse=0, onesided=0):
    model = onnx_model(
        f"""dft (float{list(shape)} x) => (y) <int64 length = {{{length}}}> {{
            y = DFT <axis = 1, inverse = {inverse}, onesided = {onesided}> (x, length) }}"""
    )
    return nncomp.load(model)


@pytest.mark.parametrize(
    ("points", "length"),
    [
        (256, 256),
        (400, 400),
        (225, 225),
        (211, 211),
        (330, 330),
        (90, 420),
        (999, 512),
        (9, 1 << 16),
    ],
)
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
def test_long_transforms_match_numpy(name, points, length):
    x = random_array((2, points, 1 if name == "rfft" else 2))
    graph = fourier(x.shape, length, int(name[0] == "i"), int("r" in name))
    (y,) = evaluate(graph, {"x": x}).values()
    expected = getattr(np.fft, name)(x[..., 0] if name == "rfft" else x @ [1, 1j], length)
    actual = y[..., 0] if name == "irfft" else y @ [1, 1j]
    np.testing.assert_allclose(actual, expected, 0, 3e-6 * abs(expected).max())
    if name == "rfft":  # the phase of a real term is 0 or pi, and never -pi
        real_terms = y[:, [0] if length % 2 else [0, -1], 1]
        assert real_terms.tobytes() == bytes(real_terms.nbytes)


def test_a_long_transform_needs_no_square_matrix():
    graph = fourier((1, 48_000, 1), 48_000, onesided=1)
    assert max(x.type.size for x in graph.values) < 4 * 48_000
    assert_compiles(graph)


def test_a_loud_signal_does_not_overflow_between_the_stages(any_gpu):
    graph, x = fourier((1, 256, 1), 256, onesided=1), np.full((1, 256, 1), 32_000, "float32")
    assert_compiles(graph, {"x": x}, target="cuda", precision="float16", tolerance=2e-3)
