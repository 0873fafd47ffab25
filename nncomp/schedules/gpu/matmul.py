"""The matrix product through a pipeline of shared-memory tiles, and convolution as one."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.graph import walk
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Mask, below, both
from nncomp.ir.ops.kinds import broadcast_index, broadcast_shapes
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType, bits
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.gpu.tiles import THREADS, Product, Tile, per_copy

_STAGES = 3  # tiles in shared memory: one being multiplied, and the others on their way
_SIDES = (128, 128), (128, 64), (64, 64), (32, 64), (32, 32)
# Rough costs, in cycles of one multiprocessor. They come from data sheets, not from timings.
_LEAST_STEP, _LAUNCH, _BYTES_PER_CYCLE = 200, 4000, 32
_MULTIPLY_ADDS_PER_CYCLE = {32: 80, 16: 800}


class BlockMatMul(ops.Scheduled):
    """[batch..., rows, depth...] times [batch..., depth, columns or more].

    The result is [splits, batch..., rows, columns]. Splitting the depth gives a small product
    enough blocks to fill the card; a reduction then adds the parts, and runs the epilogue.
    """

    left: Value
    right: Value
    columns: Dim
    tile: tuple[int, int, int]  # rows, columns and depth
    splits: int

    @property
    def matrix(self) -> Value:
        """`left`, with its depth as one axis."""
        return _flattened(self.left, self.right)

    @property
    def steps(self) -> Dim:
        """Of the pipeline, in one split."""
        return dims.ceildiv(self.right.shape[-2], self.tile[2] * self.splits)

    def infer(self) -> TensorType:
        *batch, rows, _ = self.matrix.shape
        shared = broadcast_shapes(self, tuple(batch), self.right.shape[:-2])
        return TensorType("float32", (self.splits, *shared, rows, self.columns))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (left, right), length = operands, self.steps * self.tile[2]
        left = left.reshape(dims.static(self.matrix.shape))
        parts = (slice(split * length, (split + 1) * length) for split in range(self.splits))
        return np.stack([left[..., part] @ right[..., part, : self.columns] for part in parts])

    def inlined_operands(self) -> Sequence[Value]:
        return (self.left,)

    def arithmetic(self) -> str:
        return self.left.dtype

    def flops(self) -> Dim:
        return 2 * dims.product(self.shape[1:]) * self.right.shape[-2]

    def emit(self, kernel: KernelBuilder) -> None:
        (*outer, rows, columns), (height, width, _) = self.shape, self.tile
        extents = (*outer, dims.ceildiv(rows, height), dims.ceildiv(columns, width))
        with kernel.blocks(extents, THREADS) as ((*index, down, across), thread):
            corner = (*index, down * height, across * width)
            product = self._multiply(kernel, thread, corner)
            # Through shared memory, so that stores are coalesced and the epilogue is there once.
            kernel.barrier()
            kernel.release_shared()
            product.write(staged := Tile.allocate(kernel, "float32", height, width))
            kernel.barrier()
            for row, column in staged.vectors(kernel, thread):
                element = kernel.read(staged.buffer, staged.offset(row, column))
                row, column = corner[-2] + row, corner[-1] + column
                with kernel.when(below(row, rows)):
                    kernel.store((*index, row, column), element, below(column, columns))

    def _multiply(self, kernel: KernelBuilder, thread: Dim, corner: Shape) -> Product:
        (split, *batch, top, left_edge), (height, width, depth) = corner, self.tile
        lefts = Tile.allocate(kernel, self.left.dtype, height, depth, _STAGES)
        rights = Tile.allocate(kernel, self.left.dtype, depth, width, _STAGES)
        product = Product(kernel, thread, self.left.dtype, height, width)

        def fetch(tile: Tile, x: Value, first_row: Dim, first_column: Dim) -> None:
            def locate(row: Dim, column: Dim) -> tuple[Shape, Mask]:
                index = first_row + row, first_column + column
                inside = both(*map(below, index, x.shape[-2:]))
                return (*broadcast_index(x.shape[:-2], batch), *index), inside

            tile.fetch(kernel, thread, x, locate)

        with kernel.loop(self.steps + _STAGES - 1) as step:
            kernel.await_copies(_STAGES - 2)
            kernel.barrier()  # one tile has arrived, and the one before it is free
            with kernel.when(below(step, self.steps)):
                start = (split * self.steps + step) * depth
                fetch(lefts.stage(step % _STAGES), self.matrix, top, start)
                fetch(rights.stage(step % _STAGES), self.right, start, left_edge)
            kernel.commit_copies()
            with kernel.when(below(_STAGES - 2, step)):
                arrived = (step + 1) % _STAGES
                product.accumulate(lefts.stage(arrived), rights.stage(arrived))
        return product


def _flattened(left: Value, right: Value) -> Value:
    return ops.reshape(left, (*left.shape[: right.rank - 1], right.shape[-2]))


def _choose(left: Value, right: Value, target: Target) -> tuple[tuple[int, int, int], int]:
    """The tile and the number of splits that take the fewest cycles."""
    *_, rows, depth = (max(dims.typical(size), 1) for size in left.shape)
    columns, width = max(dims.typical(right.shape[-1]), 1), bits(left.dtype)
    batch = max(dims.typical(dims.product(x.shape[:-2])) for x in (left, right))

    def cycles(choice: tuple[tuple[int, int, int], int]) -> float:
        (down, across, deep), splits = choice
        blocks = splits * batch * math.ceil(rows / down) * math.ceil(columns / across)
        busy = max(
            down * across * deep / _MULTIPLY_ADDS_PER_CYCLE[width],
            (down + across) * deep * width / 8 / _BYTES_PER_CYCLE,
        )
        waves, steps = math.ceil(blocks / target.multiprocessors), math.ceil(depth / deep / splits)
        stores = waves * down * across * 4 / _BYTES_PER_CYCLE
        return (
            (steps + _STAGES) * max(waves * busy, _LEAST_STEP)
            + stores
            + (_LAUNCH + stores) * (splits > 1)
        )

    # 128 x 128 would not leave float32 enough registers, nor a deep tile enough shared memory.
    sides = _SIDES[width == 32 :]
    deep = [(4 if down == 128 or depth < 256 else 8) * per_copy(left.dtype) for down, _ in sides]
    tiles = [(*side, steps) for side, steps in zip(sides, deep)]
    return min(itertools.product(tiles, (1, 2, 4, 8, 16)), key=cycles)


def _product(left: Value, right: Value, target: Target) -> Value:
    columns, vector = right.shape[-1], per_copy(right.dtype)
    if all(isinstance(x, ops.Constant) for x in walk([right]) if not x.operands):
        right = ops.Store(ops.pad(right, [0], [-columns % vector]))  # rows of whole copies
    parts = BlockMatMul(left, right, columns, *_choose(_flattened(left, right), right, target))
    return ops.reshape(
        ops.reduce(parts, "sum", [0]) if parts.splits > 1 else parts, parts.shape[1:]
    )


def _operands(node: Value, target: Target) -> tuple[Value, Value]:
    left, right = products.operands_for(node.operands[0], node.operands[1], target)
    return left, right if right.dtype == left.dtype else node.operands[1]


def block_matmul(node: ops.MatMul, target: Target, choices: Choices) -> Value | None:
    if node.dtype != "float32":
        return None
    return ops.reshape(
        _product(*products.with_equal_rank(*_operands(node, target)), target), node.shape
    )


def implicit_gemm_conv(node: ops.Conv, target: Target, choices: Choices) -> Value | None:
    """The rows are read through a view of the image, whose padding is never stored."""
    if node.dtype != "float32":
        return None
    given, weights = _operands(node, target)
    x, weights = products.with_whole_channels(given, weights, node.groups, per_copy(given.dtype))
    x = x if x is given else ops.Store(x)
    patches, weights = products.conv_as_product(node, ops.pad(x, node.before, node.after), weights)
    return products.as_image(node, _product(patches, weights, target))
