"""Sliding windows and Fourier transforms, against NumPy."""

import numpy as np
import pytest
from support import assert_close, assert_compiles, graph_of, random_array, random_inputs, tensor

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
