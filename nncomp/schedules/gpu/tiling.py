"""Chooses how a product is cut into blocks, by a model of the time that each way takes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from nncomp.ir import dims
from nncomp.ir.target import Target
from nncomp.ir.types import INT8S, bits
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.gpu.accumulators import (
    Accumulator,
    FloatAccumulator,
    Int8Accumulator,
    WarpAccumulator,
    WarpGroupAccumulator,
    accumulator_for,
)
from nncomp.schedules.gpu.tiles import PANEL, Tile


class Tiling(NamedTuple):
    tile: tuple[int, int, int]  # rows, columns and depth
    splits: int
    stages: int

    @property
    def choices(self) -> Choices:
        rows, columns, depth = self.tile
        return Choices(block_rows=rows, block_columns=columns, block_k=depth, splits=self.splits)


@dataclass(frozen=True)
class _Unit:
    tiles: dict[tuple[int, int, int], int]  # with their stages, when blocks share a multiprocessor
    multiply_adds: float
    shared_reads: float  # bytes of the tiles that its warps take into registers
    step_time: float  # what a step takes besides, unless other blocks fill it


# Times are in nanoseconds, and rates are of one multiprocessor in one of them. They are fitted to
# timings on an H100. Those of int8 are not, but follow the 16-bit ones.
_UNITS: dict[type[Accumulator], _Unit] = {
    FloatAccumulator: _Unit(
        {(128, 64, 16): 3, (128, 64, 32): 3, (64, 64, 32): 3, (32, 64, 32): 4,
         (32, 32, 32): 4, (16, 64, 32): 4},
        256, 53, 350,
    ),
    WarpAccumulator: _Unit(
        {(128, 128, 32): 3, (128, 64, 64): 3, (64, 64, 64): 3, (32, 64, 64): 4, (32, 32, 128): 3},
        4000, 53, 0,
    ),
    Int8Accumulator: _Unit(
        {(128, 128, 64): 3, (128, 64, 128): 3, (64, 64, 128): 3, (32, 64, 128): 4},
        8000, 53, 0,
    ),
    WarpGroupAccumulator: _Unit(
        {
            (64, 64, 64): 4, (64, 64, 128): 3, (64, 128, 64): 3, (64, 192, 64): 3,
            (128, 64, 64): 3, (128, 128, 64): 3, (128, 192, 64): 5, (128, 256, 64): 4,
            (192, 192, 64): 4,
        },
        4850, math.inf, 110,
    ),
}  # fmt: skip
_FETCHED, _DRAINED, _ADDED = 108, 54, 24  # bytes of operands, of sums, and of the splits' sums
_START, _LAUNCH, _SPLIT = 145, 1380, 23  # of a block, the kernel that adds splits, and each split
_EXPOSED = 0.43  # the share of the shorter of work and waits that the longer does not hide
_SPLITS = 1, 2, 3, 4, 6, 8, 12, 16
_MOST_RESIDENT = 4  # blocks on one multiprocessor
_REGISTERS, _SPARE_REGISTERS = 1 << 16, 32  # of it, and those of a thread that hold no sums
_MOST_STAGES = 12
_MOST_STAGE_BYTES = 200 << 10  # of all stages of one block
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


def ranked(left: Value, right: Value, target: Target, by_column: bool) -> list[Tiling]:
    """All that fit the card, the fastest first."""
    *_, rows, depth = (max(dims.typical(size), 1) for size in left.shape)
    columns, by_column = max(dims.typical(right.shape[-1]), 1), by_column or left.dtype in INT8S
    product = Product(_batch(left, right), rows, columns, depth, left.dtype, by_column, target)
    return product.ranked(is_fixed=not dims.symbols(*left.shape[:-1], *right.shape))


def choose(left: Value, right: Value, target: Target, by_column: bool, choices: Choices) -> Tiling:
    candidates = ranked(left, right, target, by_column)
    return next((x for x in candidates if x.choices == choices), candidates[0])


def _batch(left: Value, right: Value) -> int:
    return max(dims.typical(dims.product(x.shape[:-2])) for x in (left, right))


@dataclass(frozen=True)
class Product:
    batch: int
    rows: int
    columns: int
    depth: int
    dtype: str
    by_column: bool
    target: Target

    @property
    def kind(self) -> type[Accumulator]:
        return accumulator_for(self.target, self.dtype, [PANEL])

    def ranked(self, is_fixed: bool) -> list[Tiling]:
        candidates = [
            Tiling(tile, splits, self._stages(Tiling(tile, splits, stages), is_fixed))
            for tile, stages in _UNITS[self.kind].tiles.items()
            for splits in _SPLITS
            if Tile.results_bytes(*tile[:2]) <= self.target.block_shared_bytes
        ]
        return sorted(candidates, key=self.time)

    def _stages(self, tiling: Tiling, is_fixed: bool) -> int:
        """A block that is sure to be alone on its multiprocessor takes all the stages that fit."""
        if "cp.async" not in self.target.extensions:  # then nothing is on its way
            return 2
        if self._blocks_per_sm(tiling) > 1 or not is_fixed:
            return tiling.stages
        room = min(self.target.block_shared_bytes, _MOST_STAGE_BYTES)
        return min(room // self._stage_bytes(tiling), _MOST_STAGES)

    def time(self, tiling: Tiling) -> float:
        """Of the busiest multiprocessor: its blocks' work, and the waits that they cannot hide."""
        ((down, across, deep), splits, stages), unit = tiling, _UNITS[self.kind]
        blocks, steps = self._blocks_per_sm(tiling), math.ceil(self.depth / deep / splits)
        fetched, drained = self._stage_bytes(tiling), down * across * 4
        shared = max(min(stages, steps) * fetched, drained)
        registers = down * across + _SPARE_REGISTERS * self.kind.threads(down)
        resident = min(self.target.shared_bytes // shared, _REGISTERS // registers, _MOST_RESIDENT)
        arithmetic = down * across * deep / unit.multiply_adds + fetched / unit.shared_reads
        step, end = max(arithmetic, fetched / _FETCHED), drained / _DRAINED
        alone = _START + steps * max(step, arithmetic + unit.step_time) + end
        waves = math.ceil(blocks / resident)
        work, waits = _START + blocks * (steps * step + end), waves * alone
        parts = splits * self.batch * self.rows * self.columns * 4 / self.target.multiprocessors
        adding = (splits > 1) * (_LAUNCH + splits * _SPLIT + parts / _ADDED)
        return max(work, waits) + _EXPOSED * min(work, waits) + adding

    def _blocks_per_sm(self, tiling: Tiling) -> int:
        """Of the busiest multiprocessor."""
        (down, across, _), splits, _ = tiling
        tiles = self.batch * math.ceil(self.rows / down) * math.ceil(self.columns / across)
        return math.ceil(splits * tiles / self.target.multiprocessors)

    def _stage_bytes(self, tiling: Tiling) -> int:
        down, across, deep = tiling.tile
        sides = (across, deep) if self.by_column else (deep, across)
        size = sum(Tile.size(self.dtype, *x, self.kind.swizzled) for x in ((down, deep), sides))
        return size * bits(self.dtype) // 8
