"""DeBERTa's attention, whose scores by relative position become views."""

import numpy as np
import pytest
from support import assert_compiles, graph_of, random_inputs, tensor, weights

from nncomp.ir import ops, symbol
from nncomp.passes.cleanup import fold_constants
from nncomp.passes.recognize import recognize
from nncomp.runtime.errors import InputError

N = symbol("n")


def distances(length):
    return ops.along(ops.Iota(length), 0, 2) - ops.Iota(length)


def buckets(length):
    return ops.clip(ops.cast(ops.cast(distances(length), "float32") * 0.7, "int64") + 8, 0, 15)


def by_position(x, positions, from_end=True):
    chosen = ops.broadcast(positions, (*x.shape[:-1], x.shape[-2]))
    return ops.GatherElements(x @ weights(x.shape[0], 8, 70), chosen, 2, from_end)


def ops_left(graph):
    return {x.op for x in recognize(fold_constants(graph)).values}


@pytest.mark.parametrize("length", [19, N])
def test_disentangled_attention(length):
    q, k, v = (tensor(name, 6, length, 8) for name in "qkv")
    bias = by_position(q, buckets(length)) + ops.swap_last_axes(by_position(k, -buckets(length)))
    scores = ops.Reshape(q @ ops.swap_last_axes(k) + bias / 4, (2, 3, length, length))
    scores = ops.Where(tensor("mask", 2, 1, 1, length, dtype="bool"), scores, -1e9)
    graph = graph_of(ops.Reshape(ops.Softmax(scores, 3), bias.shape) @ v)
    assert {"RelativeShift", "Attention"} <= ops_left(graph)
    assert_compiles(graph, *(random_inputs(graph, n=n) for n in (0, 1, 2, 41)))


@pytest.mark.parametrize("length", [9, N])
def test_other_positions_are_still_gathered(length):
    x = tensor("x", 2, length, 8)
    for positions in (distances(length) + ops.Iota(length) * 2, ops.Iota(length)):
        assert "RelativeShift" not in ops_left(graph_of(by_position(x, positions)))
    by_head = buckets(length) + ops.constant(np.arange(2).reshape(2, 1, 1))
    assert "RelativeShift" not in ops_left(graph_of(by_position(x, by_head)))


def test_a_distance_beyond_the_table_still_fails():
    graph = graph_of(by_position(tensor("x", 2, N, 8), distances(N) + 4, from_end=False))
    assert "RelativeShift" in ops_left(graph)
    module = assert_compiles(graph, random_inputs(graph, n=5))
    with pytest.raises(InputError, match="index -1 is out of range"):
        module.run(random_inputs(graph, n=6))
