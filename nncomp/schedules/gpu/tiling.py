"""Chooses the tile of a product, by a model of its time."""

import itertools
import math

from nncomp.ir import dims
from nncomp.ir.target import Target
from nncomp.ir.types import bits
from nncomp.ir.value import Value
from nncomp.schedules.gpu.accumulators import accumulator_for
from nncomp.schedules.gpu.tiles import per_copy

Tiling = tuple[tuple[int, int, int], int, int]
_MULTIPLY_ADDS_PER_CYCLE = {
    "FloatAccumulator": 80,
    "WarpAccumulator": 1000,
    "WarpGroupAccumulator": 1600,
}


def choose(left: Value, right: Value, target: Target) -> Tiling:
    *_, rows, depth = (max(dims.typical(size), 1) for size in left.shape)
    columns, width = max(dims.typical(right.shape[-1]), 1), bits(left.dtype)
    batch = max(dims.typical(dims.product(x.shape[:-2])) for x in (left, right))

    def cycles(choice) -> float:
        (down, across, deep), splits = choice
        kind = accumulator_for(target, left.dtype, choice[0])
        blocks = splits * batch * math.ceil(rows / down) * math.ceil(columns / across)
        busy = max(
            down * across * deep / _MULTIPLY_ADDS_PER_CYCLE[kind.__name__],
            (down + across) * deep * width / 8 / 45,
        )
        waves, steps = math.ceil(blocks / target.multiprocessors), math.ceil(depth / deep / splits)
        stores = waves * down * across * 4 / 48
        return steps * max(waves * busy, 200) + stores + (2500 + stores) * (splits > 1)

    sides = ((128, 128), (128, 64), (64, 64), (32, 64), (32, 32))[width == 32 :]
    big = "wgmma" in target.extensions and width == 16
    tiles = [(*s, (4 if s[0] == 128 and not big else 8) * per_copy(left.dtype)) for s in sides]
    tile, splits = min(itertools.product(tiles, (1, 2, 4, 8, 16)), key=cycles)
    return tile, splits, min(3 if tile[0] == 128 else 5, math.ceil(depth / tile[2] / splits) + 1)
