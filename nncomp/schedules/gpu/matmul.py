"""The matrix product through a pipeline of shared-memory tiles."""

from collections.abc import Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Mask, below, both
from nncomp.ir.ops.kinds import broadcast_index, broadcast_shapes, multiply_arrays
from nncomp.ir.ops.quantized import QuantizedMatMul
from nncomp.ir.target import Target
from nncomp.ir.types import HALVES, INT8S, TensorType
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.gpu import gemv, quantized, tiling
from nncomp.schedules.gpu.accumulators import Accumulator, accumulator_for
from nncomp.schedules.gpu.tiles import Tile, per_copy

_ALTERNATIVES = 7


class BlockMatMul(ops.Scheduled):
    """[batch..., rows, depth...] times [batch..., depth, columns or more].

    The result is [splits, batch..., rows, columns]. Splitting the depth gives a small product
    enough blocks to fill the card; a later kernel then adds the parts, and runs the epilogue.
    """

    left: Value
    right: Value
    columns: Dim
    tile: tuple[int, int, int]  # rows, columns and depth
    splits: int
    stages: int = 3  # tiles in shared memory: one being multiplied, and the others on their way
    by_column: bool = False  # whether `right` lies along K in memory

    @property
    def matrix(self) -> Value:
        """`left`, with its depth as one axis."""
        return _flattened(self.left, self.right)

    @property
    def steps(self) -> Dim:
        """Of the pipeline, in one split."""
        return dims.ceildiv(self.right.shape[-2], self.tile[2] * self.splits)

    @property
    def transposed(self) -> bool:
        """Whether the rows of the right tiles run along the depth."""
        return self.by_column or self.right.dtype in INT8S

    def infer(self) -> TensorType:
        *batch, rows, _ = self.matrix.shape
        shared = broadcast_shapes(self, tuple(batch), self.right.shape[:-2])
        return TensorType(
            products.sum_type(self.left.dtype), (self.splits, *shared, rows, self.columns)
        )

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (left, right), length = operands, self.steps * self.tile[2]
        left = left.reshape(dims.static(self.matrix.shape))
        parts = (slice(split * length, (split + 1) * length) for split in range(self.splits))
        return np.stack(
            [multiply_arrays(left[..., x], right[..., x, : self.columns]) for x in parts]
        )

    def contiguous_axes(self) -> Sequence[int | None]:
        return self.left.rank - 1, self.right.rank - 1 - self.transposed

    def inlined_operands(self) -> Sequence[Value]:
        return self.operands if _is_packed(self.right) else (self.left,)

    def arithmetic(self) -> str:
        return self.left.dtype

    def flops(self) -> Dim:
        return 2 * dims.product(self.shape[1:]) * self.right.shape[-2]

    def alternatives(self, target: Target) -> list[Choices]:
        """What tuning might choose instead: those that the model ranks next."""
        ranked = tiling.ranked(self.matrix, self.right, target, self.by_column)
        return [candidate.choices for candidate in ranked[1 : 1 + _ALTERNATIVES]]

    def emit(self, kernel: KernelBuilder) -> None:
        (*outer, rows, columns), (height, width, _) = self.shape, self.tile
        # Neighbouring blocks share a tile of the larger operand, which may not fit in the cache.
        order = -1 if dims.typical(columns) > dims.typical(rows) else 1
        extents = (*outer, *[dims.ceildiv(rows, height), dims.ceildiv(columns, width)][::order])
        kind = accumulator_for(kernel.target, self.left.dtype, self.tile)
        with kernel.blocks(extents, kind.threads(height)) as (index, thread):
            down, across = index[-2:][::order]
            corner = (*index[:-2], down * height, across * width)
            sums = kind(kernel, thread, (height, width), self.transposed)
            self._multiply(kernel, thread, corner, sums)
            sums.store(corner[:-1], self.shape, sums.by_row(), corner[-1])

    def _multiply(
        self, kernel: KernelBuilder, thread: Dim, corner: Shape, sums: Accumulator
    ) -> None:
        (split, *batch, top, left_edge), (height, width, depth) = corner, self.tile
        stages = min(self.stages, max(dims.bounds(self.steps)[1], 1))
        lefts = Tile.allocate(kernel, self.left.dtype, height, depth, stages, sums.swizzled)
        right = ops.swap_last_axes(self.right) if self.transposed else self.right
        sides = (width, depth) if self.transposed else (depth, width)
        rights = Tile.allocate(kernel, right.dtype, *sides, stages, sums.swizzled)
        # With stages to spare, `wgmma` is given the next product before it has finished this one.
        lag = int(sums.swizzled and stages > 3)
        ahead = stages if dims.at_most(self.steps, stages) else stages - 1 - lag

        def fetch(tile: Tile, x: Value, first_row: Dim, first_column: Dim) -> None:
            def locate(row: Dim, column: Dim) -> tuple[Shape, Mask]:
                index = first_row + row, first_column + column
                inside = both(*map(below, index, x.shape[-2:]))
                return (*broadcast_index(x.shape[:-2], batch), *index), inside

            tile.fetch(thread, x, locate)

        def fetch_step(step: Dim, *operands: Tile) -> None:
            if dims.at_most(self.steps, step):
                return
            with kernel.when(below(step, self.steps)):
                step = kernel.bind(step, self.steps)
                start = (split * self.steps + step) * depth
                if lefts in operands:
                    fetch(lefts.stage(step % stages), self.matrix, top, start)
                if rights in operands:
                    first = (left_edge, start) if self.transposed else (start, left_edge)
                    fetch(rights.stage(step % stages), right, *first)

        if early := self._starts_early(kernel):
            with kernel.loop(ahead) as step:
                fetch_step(step, rights)
        with kernel.loop(ahead) as step:
            fetch_step(step, *([lefts] if early else [lefts, rights]))
            kernel.commit_copies()
        with kernel.loop(self.steps) as step:
            kernel.await_copies(ahead - 1)
            sums.barrier()  # one tile has arrived, and the one `lag + 1` before it is free
            with sums.adding(lefts.stage(step % stages), rights.stage(step % stages), lag):
                fetch_step(step + ahead, lefts, rights)
                kernel.commit_copies()  # even of none, so that the count of groups is steady
        if lag:
            sums.finish()

    def _starts_early(self, kernel: KernelBuilder) -> bool:
        """Whether all blocks can fetch their weights while the kernel before this one runs."""
        blocks, target = dims.typical(kernel.phases[-1].tasks.extent), kernel.target
        at_once = target.has_dependent_launch and blocks <= target.multiprocessors
        return at_once and self.right.follows_from_constants


def _flattened(left: Value, right: Value) -> Value:
    return ops.reshape(left, (*left.shape[: right.rank - 1], right.shape[-2]))


def _is_packed(right: Value) -> bool:
    return isinstance(ops.swap_last_axes(right), quantized.UnpackWeights)


def _laid_out(weights: Value) -> Value:
    """In lines of whole copies. A 16-bit matrix lies along K, for any number of rows."""
    vector = per_copy(weights.dtype)
    if weights.rank == 2 and weights.dtype in HALVES and weights.shape[0] % vector == 0:
        return ops.swap_last_axes(ops.Store(ops.swap_last_axes(weights)))
    return ops.Store(ops.pad(weights, [0], [-weights.shape[-1] % vector]))


def product(left: Value, right: Value, target: Target, choices: Choices) -> Value:
    columns = right.shape[-1]
    if right.follows_from_constants and not _is_packed(right):
        right = _laid_out(right)
    by_column = _is_packed(right) or (right.dtype in HALVES and products.is_by_column(right))
    if _is_packed(right) and gemv.suits(left, right):  # 16-bit weights are faster in tiles
        return gemv.product(left, ops.swap_last_axes(right), target)
    chosen = tiling.choose(_flattened(left, right), right, target, by_column, choices)
    parts = BlockMatMul(left, right, columns, *chosen, by_column)
    return ops.reshape(_total(parts, 0, parts.splits), parts.shape[1:])


def _total(parts: Value, first: int, count: int) -> Value:
    """A formula and not a reduction, so that it can fuse into the kernel that reads it."""
    if count == 1:
        return ops.Slice(parts, 0, first, 1)
    half = count // 2
    return _total(parts, first, half) + _total(parts, first + half, count - half)


def operands_of(node: Value, target: Target) -> tuple[Value, Value]:
    left, right = products.operands_for(node.operands[0], node.operands[1], target)
    return left, right if right.dtype == left.dtype else node.operands[1]


def block_matmul(node: ops.MatMul, target: Target, choices: Choices) -> Value | None:
    left, right = products.with_equal_rank(*operands_of(node, target))
    if tiling.wastes_tiles(left, right, target):
        return None
    return ops.reshape(product(left, right, target, choices), node.shape)


def quantized_matmul(node: QuantizedMatMul, target: Target, choices: Choices) -> Value | None:
    left = products.narrowest(node.left)
    left = left if target.dot_extension(left.dtype) else node.left
    if not (right := quantized.packed_weights(node, left.dtype, gemv.LONGEST_STEP)):
        return None
    left = ops.pad(left, [0], [right.shape[0] - left.shape[1]])
    return product(left, right, target, choices)
