"""Decides whether a product is faster by the paired step, and who balances its rows."""

import math
from collections.abc import Sequence

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu.matmul import cached_rows
from nncomp.schedules.cpu.microkernels import FLOAT32, PAIRED, paired_kernel
from nncomp.schedules.cpu.paired.matmul import BalancingMatMul, PairedMatMul
from nncomp.schedules.cpu.paired.rows import DEEPEST, BalancedRows, cycles_per_row
from nncomp.schedules.cpu.paired.weights import balanced_weights
from nncomp.schedules.cpu.tiles import LINE

_FEWEST_ROWS = 16  # with fewer, a product waits for its weights
_STEPS_PER_TILE = 6  # that its terms, its scales and its test cost
_LEAST_GAIN = 1.04  # since some tiles will take the plain step
# For each line of balanced rows that one kernel passes to the next, in the shared cache or beyond.
_CACHED_CYCLES, _UNCACHED_CYCLES, _CACHED_BYTES = 14, 28, 8 << 20
_LAUNCH_CYCLES = 10_000  # of that kernel, on all its threads
# Symbolic rows may be far fewer than their guess, and a short input must not become slower.
_MOST_SHRINKING, _SHORT_INPUT = 128, 32

# For tasks that balance their own rows.
_FEWEST_TASKS, _FEWEST_BLOCK_ROWS, _MOST_BLOCK_ROWS = 16, 40, 64
_MOST_BLOCK_BYTES = 512 << 10
_THREADS = 8  # among which such tasks should divide evenly
_MANY_COLUMNS = 1024  # for these, a kernel for the rows costs less than rereading the weights


def _fewest(rows: Dim) -> int:
    usual = dims.typical(rows)
    return max(dims.bounds(rows)[0], usual // _MOST_SHRINKING, min(usual, _SHORT_INPUT))


def _pays(
    rows: Dim, depth: Sequence[int], columns: int, batch: int, own: bool, target: Target
) -> bool:
    def cycles(rows: float, steps: float, vectors: int) -> float:
        return rows * steps * dims.ceildiv(columns, vectors * target.lanes) * vectors / 2

    micro, steps, count = PAIRED[target.vector_registers], math.prod(depth), _fewest(rows)
    tile_rows, vectors = micro.tile(target, count, columns, Choices())
    plain = cycles(count, steps, FLOAT32.choose_vectors(target, rows, columns))
    unused = -rows % tile_rows if isinstance(rows, int) else tile_rows / 2
    paired = cycles(count + unused, steps / micro.gain + _STEPS_PER_TILE, vectors)
    paired += count * cycles_per_row(depth, target.lanes)
    if not own:
        cached = 4 * dims.typical(rows) * steps <= _CACHED_BYTES
        paired += count * steps / LINE * (_CACHED_CYCLES if cached else _UNCACHED_CYCLES)
        paired += _LAUNCH_CYCLES / batch
    return count >= _FEWEST_ROWS and plain >= _LEAST_GAIN * paired


def _own_block(batch: Dim, rows: Dim, tile_rows: int, steps: int, target: Target) -> int | None:
    """The tiles of a task that balances its own rows, if there will be enough such tasks."""
    count = dims.ceildiv(dims.typical(rows), tile_rows)

    def cycles(tiles: int) -> float:
        """On the busiest thread. Fetching the panels costs a task about one more tile."""
        blocks = dims.ceildiv(count, tiles)
        return dims.ceildiv(dims.typical(batch) * blocks, _THREADS) * (count / blocks + 1)

    room = min(target.level2_cache_bytes // 2, _MOST_BLOCK_BYTES) // (4 * steps)
    most = min(room, _fewest(batch * rows) // _FEWEST_TASKS, count * tile_rows, _MOST_BLOCK_ROWS)
    sizes = range(dims.ceildiv(_FEWEST_BLOCK_ROWS, tile_rows), most // tile_rows + 1)
    return min(sizes, key=cycles, default=None)


def paired_product(
    left: Value, right: Value, target: Target, choices: Choices
) -> PairedMatMul | None:
    """As `packed_product`, where the target, the sizes and the weights all suit it."""
    micro, rank = paired_kernel(target), right.rank - 2
    if not micro or choices.paired == 0 or {left.dtype, right.dtype} != {"float32"}:
        return None
    rows, *axes = left.shape[rank:]
    if dims.symbols(*right.shape, *axes) or dims.typical(right.shape[-2]) > DEEPEST:
        return None
    (steps, columns), depth = dims.static(right.shape[-2:]), dims.static(axes)
    choices = choices if choices.paired else Choices()  # any others were for the plain step
    tile_rows, vectors = micro.tile(target, _fewest(rows), columns, choices)
    own = _own_block(batch := dims.product(left.shape[:rank]), rows, tile_rows, steps, target)
    has_taps = math.prod(depth[:-1]) > 1  # then stored rows would repeat each pixel
    if choices.block_rows or (columns >= _MANY_COLUMNS and not has_taps):
        own = None
    if not (choices.paired or _pays(rows, depth, columns, dims.typical(batch), bool(own), target)):
        return None
    if not (weights := balanced_weights(right, micro.span, vectors * target.lanes)):
        return None
    panels, depth_scales, by_column = weights
    fields = micro.name, by_column, rows
    if own:
        return BalancingMatMul(left, panels, columns, tile_rows, own, *fields, depth_scales)
    block_rows = choices.block_rows or cached_rows(panels, target)
    block_tiles = dims.ceildiv(min(block_rows, dims.bounds(rows)[1]), tile_rows)
    balanced = BalancedRows(left, depth_scales, micro.name, tile_rows)
    return PairedMatMul(balanced, panels, columns, tile_rows, block_tiles, *fields)


def paired_matmul(node: ops.MatMul, target: Target, choices: Choices) -> Value | None:
    left, right = products.with_equal_rank(*products.operands_for(node.left, node.right, target))
    product = paired_product(left, right, target, choices)
    return product and ops.reshape(product, node.shape)
