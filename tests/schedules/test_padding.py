"""Pools and pads that are large enough to have an interior, which is read without masks."""

import itertools

import numpy as np
import pytest
import strategies
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import maybe_symbolic, targets
from support import (
    assert_close,
    assert_compiles,
    beside_a_wall,
    graph_of,
    program_of,
    random_array,
    tensor,
    weights,
)

import nncomp
from nncomp.ir import ops, symbol
from nncomp.ir.kernel.expressions import Load
from nncomp.ir.kernel.statements import When, flattened, memory_accesses
from nncomp.runtime.errors import InputError

WINDOW = ops.Window((3, 3), (2, 2), (1, 1), (1, 1), (1, 1))


def layer(x, kind, window, channels_last):
    x = ops.Transpose(x, (0, 3, 1, 2)) if channels_last else x
    padded = ops.Pad(x, x.like(7), (0, 0, *window.before), (0, 0, *window.after))
    y = padded if kind == "pad" else ops.Pool(x, kind, **vars(window))
    return ops.Transpose(y, (0, 2, 3, 1)) if channels_last else y


@settings(max_examples=settings().max_examples * 2)
@given(st.data(), st.sampled_from(["max", "sum", "pad"]), st.booleans(), targets)
def test_no_size_reads_past_an_edge(data, kind, channels_last, target):
    window, (height, width) = data.draw(strategies.windows(2))
    sizes = height + 12, width + data.draw(st.sampled_from([96, 61, 130, 700]))
    declared = [maybe_symbolic(data.draw, name, n) for name, n in zip("hw", sizes)]
    dtype = data.draw(st.sampled_from(["float32", "float32", "int8", "float64"]))

    def shape(*sizes):
        return (1, *sizes, 32) if channels_last else (2, 2, *sizes)

    graph = graph_of(
        layer(tensor("x", *shape(*declared), dtype=dtype), kind, window, channels_last)
    )
    least = [n if isinstance(n, int) else small for n, small in zip(declared, (height, width))]
    arrays = (random_array(shape(*each), dtype) for each in (sizes, least))
    feeds = ({"x": beside_a_wall(x, at_end)} for x in arrays for at_end in (False, True))
    assert_compiles(graph, *feeds, target=target)


@pytest.mark.parametrize("side", [112, symbol("side")])
@pytest.mark.parametrize(("kind", "channels_last"), [("max", False), ("sum", True), ("pad", False)])
def test_the_interior_has_no_masks(kind, channels_last, side):
    shape = (1, side, side, 32) if channels_last else (1, 3, side, side)
    graph = graph_of(layer(tensor("x", *shape), kind, WINDOW, channels_last))
    (step,) = program_of(graph, "cpu:x86-64-v3").steps
    branches = (x for x in flattened(step.kernel.phases[0].tasks.body) if isinstance(x, When))
    loads = [x for x in memory_accesses(next(branches).body) if isinstance(x, Load)]
    assert {x.mask for x in loads} == {None}


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_borders_of_any_size_stay_within_the_tensor(mode):
    x = tensor("x", 2, symbol("height"), symbol("width"))
    module = nncomp.compile(graph_of(ops.PadByBorder(x, mode, (0, 2, 11), (0, 1, 3)))).load()
    for shape, at_end in itertools.product([(1, 1), (2, 3), (3, 12), (5, 70)], (False, True)):
        data = beside_a_wall(random_array((2, *shape)), at_end)
        assert_close(module.run({"x": data})["y0"], np.pad(data, [(0, 0), (2, 1), (11, 3)], mode))
    with pytest.raises(InputError, match="width must be at least 1"):
        module.run({"x": random_array((2, 3, 0))})


@pytest.mark.parametrize("mode", ["reflect", "edge", "wrap"])
def test_borders_in_both_layouts(mode):
    y = tensor("x", 1, 3, 9, 21)
    for filters in (weights(16, 3, 3, 3), weights(5, 16, 1, 1)):
        y = ops.PadByBorder(ops.Tanh(y), mode, (0, 0, 2, 1), (0, 0, 0, 3))
        y = ops.Conv(y, filters, (1, 1), (1, 1), (0, 0), (0, 0))
    assert_compiles(graph_of(y, ops.PadByBorder(y, mode, (1, 7, 0, 0), (0, 0, 0, 30))))
