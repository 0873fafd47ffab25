"""What LLVM makes of the hottest loops. These faults give right results, but slowly."""

import re

import numpy as np
import pytest
from support import graph_of, tensor, weights

import nncomp
from nncomp.ir import ops
from nncomp.targets import resolve_target

WIDE_TARGETS = ["cpu:x86-64-v3", "cpu:x86-64-v4"]


def assert_tiles_stay_in_registers(folder, multiplication):
    loops = re.findall(r"(?s)(\.LBB\w+):((?:(?!\.LBB).)*)\1\b", (folder / "model.s").read_text())
    tiles = [body for _, body in loops if body.count(multiplication) >= 40]
    assert tiles
    assert not re.findall(r"%[yz]mm\d+, -?\d*\(%r[sb]p\)", "".join(tiles))


@pytest.mark.parametrize("target", WIDE_TARGETS)
def test_a_tile_of_three_vectors_loads_its_bias_whole(tmp_path, target):
    columns = 3 * resolve_target(target).lanes
    graph = graph_of(tensor("x", 64, 16) @ weights(16, columns) + weights(columns))
    nncomp.compile(graph, target, dump=tmp_path)
    assert f"[1, 16, {columns}]" in next(tmp_path.glob("*legalize.nnir")).read_text()  # one panel
    assert "vinsertps" not in (tmp_path / "model.s").read_text()


@pytest.mark.parametrize("target", WIDE_TARGETS)
def test_the_constants_of_an_activation_leave_winograd_its_registers(tmp_path, target):
    y = ops.Conv(tensor("x", 1, 32, 64, 64), weights(64, 32, 3, 3), *[(1, 1)] * 4)
    y += weights(64, 1, 1)
    nncomp.compile(graph_of(y * ops.Sigmoid(y)), target, dump=tmp_path)
    assert "WinogradBlocks" in next(tmp_path.glob("*legalize.nnir")).read_text()
    assert_tiles_stay_in_registers(tmp_path, "vfmadd")


def test_a_tile_of_bytes_stays_in_sixteen_registers(tmp_path):
    right = ops.constant(np.full((64, 64), 127), "int8")
    graph = graph_of(tensor("x", 96, 64, dtype="uint8") @ right)
    nncomp.compile(graph, "cpu:x86-64-v3", dump=tmp_path)
    assert_tiles_stay_in_registers(tmp_path, "vpmaddwd")
