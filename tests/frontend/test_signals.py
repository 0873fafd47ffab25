"""Sliding windows and Fourier transforms, against NumPy."""

import functools

import numpy as np
import onnx
import pytest
from support import (
    assert_close,
    assert_compiles,
    graph_of,
    lowered,
    onnx_model,
    random_array,
    random_inputs,
    tensor,
)

import nncomp
from nncomp.ir import evaluate, format_graph, ops, parse_graph, symbol
from nncomp.passes import Pipeline
from nncomp.passes.select import select_schedules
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


def fourier(shape, length=None, inverse=0, onesided=0, dtype="float"):
    sizes, given = ", ".join(map(str, shape)), ", length" if length else ""
    model = onnx_model(
        f"""dft ({dtype}[{sizes}] x) => (y) <int64 length = {{{length or 0}}}> {{
            y = DFT <axis = 1, inverse = {inverse}, onesided = {onesided}> (x{given}) }}"""
    )
    return nncomp.load(model)


def assert_transforms(run, name, x, length=None, tolerance=3e-6):
    y = np.asarray(run({"x": x})["y"])
    signal = x[..., 0].astype(float) if x.shape[-1] == 1 else x @ [1, 1j]
    expected = getattr(np.fft, name)(signal, length)
    actual = y[..., 0] if name == "irfft" else y @ [1, 1j]
    np.testing.assert_allclose(actual, expected, 0, tolerance * abs(expected).max())
    if name == "rfft":  # the phase of a real term is 0 or pi, and never -pi
        real_terms = y[:, [0] if (length or x.shape[1]) % 2 else [0, -1], 1]
        assert real_terms.tobytes() == bytes(real_terms.nbytes)


@pytest.mark.parametrize(
    ("name", "shape", "length"),
    [
        ("rfft", (11, 400, 1), 400),
        ("rfft", (5, 2, 1), 2),
        ("rfft", (9, 225, 1), 225),
        ("rfft", (2, 9, 1), 1 << 16),
        ("fft", (3, 1, 2), 1),
        ("fft", (9, 90, 1), 420),
        ("fft", (2, 211, 2), 211),
        ("ifft", (17, 999, 2), 2 * 3 * 11 * 13),
        ("ifft", (1, 2 * 223, 2), 2 * 223),
        ("irfft", (4, 201, 2), 400),
        ("irfft", (4, 30, 2), 17),
    ],
)
def test_transforms_match_numpy(name, shape, length):
    graph, x = fourier(shape, length, int(name[0] == "i"), int("r" in name)), random_array(shape)
    assert_transforms(functools.partial(evaluate, graph), name, x, length)
    assert_transforms(nncomp.compile(graph).load().run, name, x, length)


@pytest.mark.parametrize(
    ("name", "dtype"), [("rfft", "float32"), ("ifft", "float64"), ("irfft", "float32")]
)
def test_one_artifact_takes_any_length(name, dtype):
    parts, declared = 1 if name == "rfft" else 2, "double" if dtype == "float64" else "float"
    graph = fourier(("batch", "n", parts), None, int(name[0] == "i"), int("r" in name), declared)
    scheduled, run = Pipeline([select_schedules]).run(graph), nncomp.compile(graph).load().run
    for length in (2, 3, 8, 9, 16, 17, 18, 33, 100, 257, 4096, 100_003)[::-1]:
        x = random_array((3, length, parts), dtype)
        assert_transforms(run, name, x, tolerance=1e-13 if dtype == "float64" else 3e-6)
    assert_transforms(
        functools.partial(evaluate, scheduled), name, random_array((2, 70, parts), dtype)
    )


@pytest.mark.parametrize("length", [48_000, 48_017])
@pytest.mark.parametrize("target", ["cpu", "cuda:sm_80"])
def test_a_long_transform_needs_no_square_matrix(length, target):
    program = lowered(fourier((1, length, 1), onesided=1), target)
    slots = sum(map(max, program.main.slots))
    assert slots + sum(x.nbytes for x in program.weights) < 200 * length


def test_transforms_without_a_schedule():
    for length in (12, 211, 240):
        run = nncomp.compile(fourier((2, length, 2)), backend="numba").load().run
        assert_transforms(run, "fft", random_array((2, length, 2)))


def test_a_loud_signal_does_not_overflow_between_the_stages(any_gpu):
    graph, x = fourier((1, 256, 1), 256, onesided=1), np.full((1, 256, 1), 32_000, "float32")
    assert_compiles(graph, {"x": x}, target="cuda", precision="float16", tolerance=2e-3)


def test_no_term_of_a_short_frame_cancels_to_zero():
    """Kokoro's source signal stands still where speech is unvoiced."""
    model = onnx_model("g (float[1, n, 1] x) => (y) <int64 hop = {5}> { y = STFT(x, hop, w) }")
    window = np.float32(np.sin(np.pi * np.arange(20) / 20) ** 2)
    model.graph.initializer.append(onnx.numpy_helper.from_array(window, "w"))
    x = np.repeat(random_array((1, 300, 1)), 20, 1)
    frames = np.lib.stride_tricks.sliding_window_view(x[..., 0].astype(float), 20, 1)[:, ::5]
    expected, y = np.fft.rfft(frames * window), nncomp.compile(model).load()(x).numpy() @ [1, 1j]
    np.testing.assert_allclose(y, expected, 1e-6, 1e-14)
    assert y[abs(expected) > 1e-14].all()
