"""Chooses how a product is cut into blocks, by a model of the cycles that each way takes."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from nncomp.ir import dims
from nncomp.ir.target import Target
from nncomp.ir.types import bits
from nncomp.ir.value import Value
from nncomp.schedules.gpu.accumulators import (
    Accumulator,
    ByteAccumulator,
    FloatAccumulator,
    WarpAccumulator,
    WarpGroupAccumulator,
    accumulator_for,
)
from nncomp.schedules.gpu.tiles import Tile


class Tiling(NamedTuple):
    tile: tuple[int, int, int]  # rows, columns and depth
    splits: int
    stages: int


@dataclass(frozen=True)
class _Unit:
    tiles: dict[tuple[int, int, int], int]  # with their stages
    multiply_adds: int  # in a cycle of one multiprocessor


# Each tile's stages fit in the 99 kB of shared memory that every supported card gives a block.
_UNITS: dict[type[Accumulator], _Unit] = {
    FloatAccumulator: _Unit(
        {(128, 64, 16): 3, (64, 64, 32): 3, (32, 64, 32): 3, (32, 32, 32): 3}, 80
    ),
    WarpAccumulator: _Unit(
        {(128, 128, 32): 4, (128, 64, 64): 3, (64, 64, 64): 4, (32, 64, 64): 5, (32, 32, 128): 4},
        1000,
    ),
    ByteAccumulator: _Unit(
        {(128, 128, 64): 4, (128, 64, 128): 3, (64, 64, 128): 4, (32, 64, 128): 5}, 2000
    ),
    WarpGroupAccumulator: _Unit(
        {(128, 128, 64): 3, (128, 64, 64): 4, (64, 64, 64): 4, (64, 64, 128): 3}, 1700
    ),
}
_MOST_RESIDENT = 4  # blocks on one multiprocessor
_BYTES_PER_CYCLE = 45  # between it and the cache
_LATENCY, _STEP, _LAUNCH = 800, 120, 3000  # of a copy, a barrier, and the kernel that adds splits
_LEAST_SIDE = 32  # of a tile
_FEW_RESULTS, _FEW_TERMS = 128, 8  # in it, and in each of their sums


def wastes_tiles(left: Value, right: Value, target: Target) -> bool:
    """Whether there are many tiles with next to nothing in each, as for a batch of 3 x 3 matrices.
    A thread for each result then runs far fewer instructions."""
    sides = left.shape[-2], right.shape[-1]
    depth, *used = (dims.bounds(size)[1] for size in (left.shape[-1], *sides))
    results = math.prod(min(side, _LEAST_SIDE) for side in used)
    batch = _batch(left, right)
    tiles = batch * math.prod(math.ceil(dims.typical(side) / _LEAST_SIDE) for side in sides)
    many = tiles > target.multiprocessors * _MOST_RESIDENT
    return many and depth <= _FEW_TERMS and results <= _FEW_RESULTS


def choose(left: Value, right: Value, target: Target) -> Tiling:
    *_, rows, depth = (max(dims.typical(size), 1) for size in left.shape)
    columns = max(dims.typical(right.shape[-1]), 1)
    batch = _batch(left, right)
    time = functools.partial(_cycles, (batch, rows, columns, depth), left.dtype, target)
    return min(_candidates(left.dtype, target), key=time)


def _batch(left: Value, right: Value) -> int:
    return max(dims.typical(dims.product(x.shape[:-2])) for x in (left, right))


def _candidates(dtype: str, target: Target) -> Iterator[Tiling]:
    for kind, unit in _UNITS.items():
        for (tile, stages), splits in itertools.product(unit.tiles.items(), (1, 2, 4, 8, 16)):
            if accumulator_for(target, dtype, tile) is kind:
                yield Tiling(tile, splits, stages)


def _cycles(sizes: tuple[int, int, int, int], dtype: str, target: Target, tiling: Tiling) -> float:
    """Of the busiest multiprocessor: its blocks' work, or the waits that they cannot hide."""
    (batch, rows, columns, depth), ((down, across, deep), splits, stages) = sizes, tiling
    kind = accumulator_for(target, dtype, tiling.tile)
    blocks = splits * batch * math.ceil(rows / down) * math.ceil(columns / across)
    mine, steps = math.ceil(blocks / target.multiprocessors), math.ceil(depth / deep / splits)
    size = sum(Tile.size(dtype, *x, kind.swizzled) for x in ((down, deep), (deep, across)))
    fetched, stored = size * bits(dtype) / 8, down * across * 4
    resident = min(target.shared_bytes // max(min(stages, steps) * fetched, stored), _MOST_RESIDENT)
    math_step = down * across * deep / _UNITS[kind].multiply_adds
    step, end = max(math_step, fetched / _BYTES_PER_CYCLE), stored / _BYTES_PER_CYCLE
    alone = steps * max(step, math_step + _STEP, _LATENCY / (stages - 1)) + end + _LATENCY
    time = max(mine * (steps * step + end) + _LATENCY, math.ceil(mine / resident) * alone)
    return time + (splits > 1) * (_LAUNCH + 3 * blocks / target.multiprocessors * end)
