"""The product of rows in int8 blocks and weights of 2, 4 or 8 bits, on the dot instructions.

The register tile adds up one block of the depth in integers, which is exact. Then it scales those
sums and adds them to floats in the first-level cache. Weights of few bits are unpacked in
registers, and all the tiles of a block of rows take one panel in turn, so memory is read once.

Without VNNI, x86 keeps a block's sums in 16 bits, which takes two instructions for 32 products
rather than three. `LONGEST_WEIGHTS` tells why those sums fit.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import ml_dtypes
import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, dot, fma, lane, literal
from nncomp.ir.ops.quantized import LONGEST_WEIGHTS, QuantizedMatMul, half_norms
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType, flatten
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import matmul
from nncomp.schedules.cpu.int8_rows import Int8Rows
from nncomp.schedules.cpu.microkernels import MicroKernel, saturates
from nncomp.schedules.cpu.tiles import LINE_BITS, Partition
from nncomp.schedules.products import Patches

_LINE = LINE_BITS // 8
_TASK_STEPS = 512  # of the depth, over all the tiles of a task
_BYTES_AHEAD = 8192
_FEW_ROWS = 4  # so short a tile has its panel nearly to itself, and waits for memory
_TILES_IF_SYMBOLIC = 4  # that share the prefetches of the next panel
_UNROLL = 8
_EACH_BYTE = 0x01010101


@dataclass(frozen=True)
class _WeightsFirst(MicroKernel):
    """The weights are the instruction's first operand, which is the unsigned one."""

    def multiply_add(self, left: Expr, right: Expr, total: Expr) -> Expr:
        return super().multiply_add(right, left, total)


_MICRO_KERNELS = {
    "uint8": _WeightsFirst("uint8", "uint8", "uint8"),
    "int8": _WeightsFirst("int8", "int8", "int8"),
    "pairs": _WeightsFirst("pairs", "uint8", "pairs", temporaries=1),
}


class DotMatMul(matmul.TiledMatMul):
    """`left` is [rows, taps..., words] of Int8Rows, and `panels` is [panels, words, 4 * width].

    A byte of a panel holds `8 // bits` weights, which lie four apart along the depth.
    """

    scales: Value  # [panels, blocks, width], or a scalar if the epilogue scales the columns
    lifts: Value  # likewise: what to add to each weight, so that all have the rows' offset
    bits: int
    block: int  # of the rows, which divides that of the scales
    offset: int

    @property
    def micro(self) -> MicroKernel:
        return _MICRO_KERNELS[self.dot_kind]

    @property
    def pack(self) -> int:
        return 4

    @property
    def depth(self) -> int:
        return dims.static([self.steps])[0] * 32 // self.bits

    @property
    def blocks(self) -> tuple[int, ...]:
        """The extents of the loops over the blocks."""
        taps = dims.static(self.left.shape[1:-1])
        return *taps, self.depth // self.block // math.prod(taps)

    def infer(self) -> TensorType:
        return TensorType("float32", (self.left.shape[0], self.columns))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        left, panels, scales, lifts = operands
        count, words = self.blocks[-1], self.blocks[-1] * self.block // 4
        integers = np.ascontiguousarray(left[..., :words]).view(np.int8)
        row_scales = np.ascontiguousarray(left[..., words : words + count]).view(np.float32)
        rows = (integers * row_scales.repeat(self.block, -1)).reshape(-1, self.depth)
        shifts = np.arange(0, 8, self.bits, dtype=np.uint8)[:, None, None]
        fields = panels.reshape(*panels.shape[:2], 1, -1, 4) >> shifts & (1 << self.bits) - 1
        numbers = fields.swapaxes(-1, -2).reshape(len(panels), self.depth, self.width)
        scales, lifts = (
            x.repeat(self.depth // x.shape[1], 1) if x.ndim else x for x in (scales, lifts)
        )
        centered = (numbers + lifts - np.uint8(self.offset)).view(np.int8)
        return rows @ np.hstack(list(centered * scales.astype(np.float32)))[:, : self.columns]

    def arithmetic(self) -> str:
        return self.micro.dtype

    def flops(self) -> Dim:
        return 2 * self.type.size * self.depth

    def contiguous_axes(self) -> Sequence[int | None]:
        return [x.rank - 1 if x.rank else None for x in self.operands]

    def emit(self, kernel: KernelBuilder) -> None:
        rows, steps, lanes = self.shape[0], self.depth // 4, kernel.target.lanes
        row_tiles = Partition(rows, self.tile_rows)
        cycles = self.type.size * (steps + 4) // (2 * lanes)
        per_task = dims.ceildiv(_TASK_STEPS, steps)
        with self._each_tile(kernel, row_tiles.count, per_task, cycles) as tile:
            first_row, height = row_tiles.locate(tile.number)
            corner = kernel.bind(first_row, rows), tile.panel
            self._prefetch_results(kernel, corner, height)
            tile = replace(tile, staged=kernel.allocate(2 * self._zeros))
            self._add_blocks(kernel, tile, corner[0], height)
            self._store(kernel, corner, height, tile.staged)

    def _add_blocks(self, kernel: KernelBuilder, tile: matmul.Tile, first: Dim, rows: Dim) -> None:
        for case in kernel.cases(rows, Partition(self.shape[0], self.tile_rows).sizes):
            self._multiply_tile(kernel, tile, first, 0, case)

    def _multiply_tile(
        self, kernel: KernelBuilder, tile: matmul.Tile, first: Dim, start: Dim, rows: int
    ) -> None:
        """Rows from `first + start` of the result go to those from `start` of `tile.staged`."""
        lanes, steps = kernel.target.lanes, self.block // 4
        vectors, unroll = range(self.width // lanes), min(_UNROLL, steps)
        for row in range(rows):
            self._clear(kernel, tile, start + row)
        prefetch = self._prefetcher(kernel, tile, rows, unroll)
        with kernel.loops(self.blocks) as at:
            block, rows_at = flatten(at, self.blocks), [first + start + n for n in range(rows)]

            def left(row: int, step: Dim) -> Expr:
                return kernel.load(self.left, (rows_at[row], *at[:-1], at[-1] * steps + step))

            def right(step: Dim, vector: int) -> Expr:
                if not vector:
                    prefetch(block * steps + step)
                return self._weights(kernel, tile.panel, block, step, vector)

            firsts = (self._first_sum(kernel, row, at) for row in rows_at)
            sums = [[kernel.variable(x, lanes) for _ in vectors] for x in firsts]
            for step in kernel.unrolled(steps, unroll):
                self.micro.step(kernel, sums, left, right, step)
            scales = self._scales(kernel, tile.panel, block)
            for row, totals in enumerate(sums):
                self._add_scaled(kernel, tile, first, start + row, at, totals, scales)

    @property
    def _zeros(self) -> int:
        """Where a tile of zeros lies, to which the first block is added. If every block read one
        place, LLVM would move the floats to registers, and then spill them."""
        return self.tile_rows * self.width

    def _places(self, kernel: KernelBuilder, row: Dim) -> list[Dim]:
        lanes = kernel.target.lanes
        return [row * self.width + at + lane(lanes) for at in range(0, self.width, lanes)]

    def _clear(self, kernel: KernelBuilder, tile: matmul.Tile, row: Dim) -> None:
        for place in self._places(kernel, row):
            kernel.write(tile.staged, self._zeros + place, literal(0.0))

    def _add_scaled(
        self,
        kernel: KernelBuilder,
        tile: matmul.Tile,
        first: Dim,
        row: Dim,
        at: Shape,
        totals: Sequence[Expr],
        scales: Sequence[Expr | None],
    ) -> None:
        """Add one block's sums to a row of the tile."""
        row_scale = self._row_scale(kernel, first + row, at)
        later = dims.minimum(flatten(at, self.blocks), 1)
        for total, place, scale in zip(totals, self._places(kernel, row), scales):
            factor = row_scale if scale is None else row_scale * scale
            earlier = kernel.read(tile.staged, place + (1 - later) * self._zeros)
            kernel.write(tile.staged, place, fma(self._as_float(total), factor, earlier))

    def _as_float(self, total: Expr) -> Expr:
        if self.dot_kind == "pairs":
            zero = total & 0
            total = dot("int16", total, literal(0x00010001, "int32"), zero)
        return total.cast("float32")

    def _row_scale(self, kernel: KernelBuilder, row: Dim, at: Shape) -> Expr:
        word = self.blocks[-1] * (self.block // 4) + at[-1]
        return kernel.let(kernel.load(self.left, (row, *at[:-1], word)).bitcast("float32"))

    def _first_sum(self, kernel: KernelBuilder, row: Dim, at: Shape) -> Expr:
        word = self.blocks[-1] * (self.block // 4 + 1) + at[-1]
        return kernel.load(self.left, (row, *at[:-1], word)) if self.offset else literal(0, "int32")

    def _parameter(self, kernel: KernelBuilder, x: Value, panel: Dim, block: Dim, n: int) -> Expr:
        lanes, own = kernel.target.lanes, block // (self.depth // self.block // x.shape[1])
        return kernel.load(x, (panel, own, n * lanes + lane(lanes)))

    def _scales(self, kernel: KernelBuilder, panel: Dim, block: Dim) -> Sequence[Expr | None]:
        vectors = range(self.width // kernel.target.lanes)
        if not self.scales.rank:
            return [None for _ in vectors]
        for column in range(0, self.width, _LINE // 4):
            own = block // (self.depth // self.block // self.scales.shape[1])
            kernel.prefetch(self.scales, (panel, own, column + _BYTES_AHEAD // 8))
        loaded = (self._parameter(kernel, self.scales, panel, block, n) for n in vectors)
        return [kernel.let(x.cast("float32")) for x in loaded]

    def _weights(self, kernel: KernelBuilder, panel: Dim, block: Dim, step: Dim, n: int) -> Expr:
        """A vector of words, each with one column's four bytes for a step of the block."""
        count, per_byte = 4 * kernel.target.lanes, 8 // self.bits
        word, (field,) = (
            (block * (self.block // 4) + step) // per_byte,
            dims.static([step % per_byte]),
        )
        words = kernel.load(self.panels, (panel, word, n * count + lane(count))).bitcast("int32")
        if self.bits < 8:
            words = words >> field * self.bits & ((1 << self.bits) - 1) * _EACH_BYTE
        if self.lifts.rank:
            words += self._parameter(kernel, self.lifts, panel, block, n).cast("int32") * _EACH_BYTE
        return words

    def _prefetcher(
        self, kernel: KernelBuilder, tile: matmul.Tile, rows: int, unroll: int
    ) -> Callable[[Dim], None]:
        """What to prefetch at each step. A short tile asks for its own panel a little ahead, and
        tall ones each ask for a share of the next panel."""
        per_pass = unroll * self.width * self.bits // 2  # bytes
        lines, panel = dims.ceildiv(per_pass, _LINE), tile.panel
        start: Dim = _BYTES_AHEAD
        share: Dim = per_pass
        if rows > _FEW_ROWS:
            count = dims.ceildiv(self.shape[0], self.tile_rows)
            tiles = min(count, self.block_tiles) if isinstance(count, int) else _TILES_IF_SYMBOLIC
            lines = dims.ceildiv(lines, max(tiles, 1))
            share = dims.minimum(dims.ceildiv(per_pass, tile.block_size), lines * _LINE)
            share = kernel.bind(share, lines * _LINE + 1)
            panel, start = panel + 1, tile.in_block * (self.depth // 4 // unroll) * share

        def prefetch(step: Dim) -> None:
            for line in range(dims.static([step % unroll])[0], lines, unroll):
                kernel.prefetch(
                    self.panels, (panel, 0, start + step // unroll * share + line * _LINE)
                )

        return prefetch


def _narrowest_floats(scales: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        copies = (scales.astype(dtype) for dtype in (ml_dtypes.bfloat16, np.float16))
        return next((x for x in copies if np.array_equal(x.astype(scales.dtype), scales)), scales)


def _dot_kind(target: Target) -> str:
    if saturates("uint8", target):
        return "pairs"
    return "int8" if target.dot_extension("int8") else "uint8"


def _rounded_rows(left: Value, block: int, rounded: Callable[[Value], Value]) -> Value:
    """Where the rows are a convolution's patches, each pixel is rounded once for all its taps."""
    match left:
        case ops.Reshape(Patches(image, groups=1) as patches) if (
            patches.shape[-1] % block == 0 and patches.shape[1] == left.shape[0]
        ):
            pixels = ops.Transpose(image, (0, *range(2, image.rank), 1))
            words = rounded(ops.Reshape(pixels, (dims.product(pixels.shape[:-1]), image.shape[1])))
            words = ops.Reshape(words, (*pixels.shape[:-1], words.shape[1]))
            image = ops.Transpose(words, (0, image.rank - 1, *range(1, image.rank - 1)))
            return ops.Reshape(taps := patches.rebuilt([image]), taps.shape[1:])
    return rounded(left)


def _with_one_offset(
    numbers: np.ndarray, zeros: np.ndarray, bits: int, kind: str
) -> tuple[np.ndarray, np.ndarray, int] | None:
    """Numbers to store, lifts and an offset, such that number + lift - offset is each weight."""
    middle = 1 << bits - 1
    if not zeros.ndim and int(numbers.max()) - middle < int(zeros) <= int(numbers.min()) + middle:
        offset = 0 if (kind, bits) == ("int8", 8) else middle
        return numbers - zeros + np.uint8(offset), np.zeros((), np.uint8), offset
    if bits < 8 and zeros.max() <= (offset := 2 * middle - 1):
        return numbers, np.atleast_3d(offset - zeros), offset
    return None


def _panels(numbers: np.ndarray, bits: int, width: int) -> Value:
    fields = numbers.reshape(-1, 8 // bits, 4, numbers.shape[-1]).swapaxes(0, 1)
    packed = np.bitwise_or.reduce([x << place * bits for place, x in enumerate(fields)])
    return matmul.pack_panels(ops.Constant(packed.reshape(-1, numbers.shape[-1])), 4, width)


def dot_matmul(
    node: QuantizedMatMul,
    target: Target,
    choices: Choices,
    make: Callable[[DotMatMul], Value] = lambda product: product,
) -> Value | None:
    """The panels do not depend on the number of rows, so functions share them."""
    constants = [x.data for x in node.operands[1:] if isinstance(x, ops.Constant)]
    if not node.rounding or len(constants) < 3:
        return None
    (numbers, scales, zeros), (columns,), bits = constants, dims.static(node.shape[1:]), node.bits
    kind, block, norm = _dot_kind(target), node.rounding, 0
    if not (found := _with_one_offset(numbers.reshape(-1, columns), zeros, bits, kind)):
        return None
    numbers, lifts, offset = found
    if (halved := kind == "pairs") and bits < 8:
        block = min(block, 32)  # 16 products of 15 and 127 fit in 16 bits
    elif halved:
        block, norm = min(block, 64), (1 << 15) // LONGEST_WEIGHTS
        if half_norms((numbers ^ 128).view(np.int8), block).max() > LONGEST_WEIGHTS:
            return None

    vectors = min(target.vector_registers // 8, dims.ceildiv(columns, target.lanes))
    vectors = min(vectors, 2) if halved else vectors  # its products pass through a register
    tile_rows, width = _MICRO_KERNELS[kind].tallest(target, vectors), vectors * target.lanes
    panels = _panels(numbers, bits, width)

    def by_panel(x: np.ndarray) -> Value:
        if not x.ndim:
            return ops.Constant(x)
        return matmul.pack_panels(ops.Constant(np.broadcast_to(x, scales.shape)[:, 0]), 1, width)

    by_column = (scales == scales[:1]).all()
    product = DotMatMul(
        _rounded_rows(node.left, block, lambda x: Int8Rows(x, block, offset, halved, norm)),
        panels,
        columns,
        tile_rows,
        max((choices.block_rows or matmul.cached_rows(panels, target)) // tile_rows, 1),
        kind,
        by_panel(np.ones((), np.float32) if by_column else _narrowest_floats(scales)),
        by_panel(lifts),
        bits,
        block,
        offset,
    )
    return make(product) * ops.constant(scales[0, 0], "float32") if by_column else make(product)
