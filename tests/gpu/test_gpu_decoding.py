"""Products of a few rows, and weights that stay narrow."""

import numpy as np
import pytest
from gpu_checks import check, each_unit
from support import graph_of, program_of, random_array, random_inputs, tensor, weights

from nncomp.ir import ops, symbol
from nncomp.passes import weight_only_quantization
from nncomp.schedules.gpu import gemv


@pytest.fixture(autouse=True)
def small_matrices_count(monkeypatch):
    monkeypatch.setattr(gemv, "_LEAST_WEIGHTS", 0)
    monkeypatch.setattr(weight_only_quantization, "FEWEST_WEIGHTS", 0)


def matrix(depth, columns, bits, block=32, has_zeros=True):
    if bits == 16:
        return weights(depth, columns)
    random, blocks = np.random.default_rng(bits), (depth // block, 1, columns)
    integers = random.integers(0, 2**bits, (depth // block, block, columns), np.uint8)
    zeros = random.integers(0, 2**bits, blocks if has_zeros else (), np.uint8)
    parts = integers, random_array(blocks), np.asarray(zeros)
    return ops.Reshape(ops.Dequantize(*map(ops.Constant, parts)), (depth, columns))


def anchors(graph, **options):
    return {op for step in program_of(graph, **options).steps for op in step.ops}


@each_unit(simulated=["float16 mma"])
@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"), [(16, 0, False), (8, 32, True), (4, 32, False), (4, 16, True)]
)
def test_few_rows(unit, bits, block, has_zeros):
    x = tensor("x", symbol("n", 0, 16), 160)
    graph = graph_of(x @ matrix(160, 21, bits, block, has_zeros) + weights(21))
    check(graph, *(random_inputs(graph, n=n) for n in (11, 0)), **unit)
    assert ("Gemv" in anchors(graph, **unit)) == (bits < 16 and unit["precision"] != "float32")


@each_unit()
@pytest.mark.parametrize("bits", [4, 8])
def test_many_rows_unpack_a_tile_at_a_time(unit, bits):
    graph = graph_of(tensor("x", 20, 96) @ matrix(96, 24, bits))
    check(graph, **unit)
    (step,) = (x for x in program_of(graph, **unit).steps if "UnpackWeights" in x.ops)
    assert "BlockMatMul" in step.ops


@pytest.mark.parametrize("capability", [(7, 5), (9, 0)])
def test_as_ptx(emulated_gpu, capability):
    emulated_gpu.capability, x = capability, tensor("x", 1, 256)
    products = (x @ matrix(256, 40, bits) for bits in (4, 8, 16))
    check(graph_of(*products, tensor("y", 70, 256) @ matrix(256, 72, 4)), precision="float16")


@each_unit(simulated=[])
@pytest.mark.parametrize("bits", [4, 16])
def test_large_matrices(unit, bits):
    x, y = tensor("x", 1, 4160), tensor("y", 300, 1024)
    check(graph_of(x @ matrix(4160, 3001, bits), y @ matrix(1024, 520, bits)), **unit)


@each_unit(simulated=["float16 mma"])
@pytest.mark.parametrize("rows", [2, 20])
def test_weights_that_are_inputs_are_read_where_they_lie(unit, rows):
    dtype = unit["precision"]
    x, w = tensor("x", rows, 72, dtype=dtype), tensor("w", 24, 72, dtype=dtype)
    steps = check(graph_of(x @ ops.swap_last_axes(w)), **unit)._variant["steps"]
    assert len(steps) == 1 or dtype == "float32"
