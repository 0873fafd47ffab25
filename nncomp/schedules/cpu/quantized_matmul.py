"""The product of floats and weights of 2, 4 or 8 bits, which stay that small in memory.

A word holds neighbours along the depth of one column. A few rows, as when generating text,
multiply the weights as they are unpacked. More rows share a stretch that is unpacked first.
"""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer, Expr, below, fma, index, lane, literal
from nncomp.ir.kernel.statements import Rows
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.ops.quantized import QuantizedMatMul
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu.matmul import TiledMatMul, pack_panels
from nncomp.schedules.cpu.microkernels import FLOAT32
from nncomp.schedules.cpu.tiles import Partition, Product

_FEW_ROWS = 4
_CHAINS = 4  # independent sums, which hide the latency of one
_BLOCK_ROWS = 128
_STRETCH = 4096  # floats, which leave half of the first-level cache to the rows
_BYTES_AHEAD = 2048


class UnpackingMatMul(TiledMatMul):
    """`panels` is [panels, words, width]; the scales and zeros are [panels, blocks, width]."""

    scales: Value
    zeros: Value  # or a scalar
    bits: int

    @property
    def block(self) -> int:
        return dims.static([self.left.shape[1] // self.scales.shape[1]])[0]

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        left, panels, scales, zeros = operands
        shifts = np.arange(0, 32, self.bits, dtype=np.uint32)[:, None]
        numbers = panels[:, :, None] >> shifts & (1 << self.bits) - 1
        numbers = numbers.reshape(*scales.shape[:2], -1, self.width).astype(np.float32)
        real = (numbers - (zeros[:, :, None] if zeros.ndim else zeros)) * scales[:, :, None]
        return super().evaluate(left, real.reshape(len(panels), -1, self.width))

    def flops(self) -> Dim:
        return 2 * self.type.size * self.left.shape[1]

    def contiguous_axes(self) -> Sequence[int | None]:
        return [x.rank - 1 if x.rank else None for x in self.operands]

    def emit(self, kernel: KernelBuilder) -> None:
        (rows, depth), most_rows = self.left.shape, self.block_tiles * self.tile_rows
        groups = Partition(rows, most_rows)
        cycles = (rows + 3) * depth * self.columns // (2 * kernel.target.lanes)
        with kernel.parallel((groups.count, self.panels.shape[0]), cycles) as (group, panel):
            first, height = groups.locate(group)
            corner = kernel.bind(first, rows), panel
            staged = kernel.allocate(most_rows * self.width)
            for place, _ in kernel.vectors(height * self.width, kernel.target.lanes):
                kernel.write(staged, place, literal(0.0))
            least, most = dims.bounds(rows)
            for few in range(max(least, 1), min(most, _FEW_ROWS) + 1):
                with kernel.when(index(rows).equals(few)):
                    self._multiply_few(kernel, few, panel, staged)
            if most > _FEW_ROWS:
                with kernel.when(below(_FEW_ROWS, rows)):
                    self._multiply_many(kernel, corner, height, staged)
            self._store(kernel, corner, height, staged)

    def _columns(self, kernel: KernelBuilder) -> list[Dim]:
        return [at + lane(kernel.target.lanes) for at in range(0, self.width, kernel.target.lanes)]

    def _parameters(self, kernel: KernelBuilder, x: Value, panel: Dim, block: Dim) -> list[Expr]:
        places = (broadcast_index(x.shape, (panel, block, at)) for at in self._columns(kernel))
        return [kernel.let(kernel.load(x, at).cast("float32")) for at in places]

    def _centered(self, words: Expr, place: int, zero: Expr) -> Expr:
        """A weight less its zero point. Under the exponent that makes its lowest bit worth 1, its
        bits need neither a shift of their own nor a conversion."""
        half, shift = divmod(place * self.bits, 16)
        field, power = (words >> 16 * half) & ((1 << self.bits) - 1 << shift), 23 - shift
        return (field | (127 + power << 23)).bitcast("float32") - (zero + 2.0**power)

    def _unpack(
        self, kernel: KernelBuilder, panel: Dim, block: Dim
    ) -> Iterator[tuple[Dim, int, list[Expr]]]:
        """Each step of a block, its place in the word, and its weights before they are scaled."""
        zeros, per_word = self._parameters(kernel, self.zeros, panel, block), 32 // self.bits
        with kernel.loop(self.block // per_word) as word:
            row = block * (self.block // per_word) + word
            for column in range(0, self.width, 16):
                kernel.prefetch(self.panels, (panel, row, column + _BYTES_AHEAD // 4))
            words = [kernel.load(self.panels, (panel, row, at)) for at in self._columns(kernel)]
            for place in range(per_word):
                weights = (self._centered(x, place, zero) for x, zero in zip(words, zeros))
                yield word * per_word + place, place, list(map(kernel.let, weights))

    def _multiply_few(self, kernel: KernelBuilder, rows: int, panel: Dim, staged: Buffer) -> None:
        columns, lanes = self._columns(kernel), kernel.target.lanes
        places = list(itertools.product(range(rows), range(len(columns))))
        with kernel.loop(self.scales.shape[1]) as block:
            chains = [
                [kernel.variable(literal(0.0), lanes) for _ in places]
                for _ in range(dims.ceildiv(_CHAINS, len(places)))
            ]
            for step, in_word, weights in self._unpack(kernel, panel, block):
                left = [kernel.load(self.left, (n, block * self.block + step)) for n in range(rows)]
                for (row, vector), part in zip(places, chains[in_word % len(chains)]):
                    kernel.assign(part, fma(left[row], weights[vector], part))
            scales = self._parameters(kernel, self.scales, panel, block)
            for (row, vector), first, *others in zip(places, *chains):
                at = row * self.width + columns[vector]
                total = fma(sum(others, first), scales[vector], kernel.read(staged, at))
                kernel.write(staged, at, total)

    def _multiply_many(
        self, kernel: KernelBuilder, corner: Shape, height: Dim, staged: Buffer
    ) -> None:
        (first_row, panel), columns, width = corner, self._columns(kernel), self.width
        stretches = Partition(self.scales.shape[1], max(_STRETCH // (self.block * width), 1))
        unpacked = kernel.allocate(stretches.largest * self.block * width)
        with kernel.loop(stretches.count) as stretch:
            first_block, blocks = stretches.locate(stretch)
            first_block = kernel.bind(first_block, stretches.total)
            blocks = kernel.bind(blocks, stretches.largest + 1)
            with kernel.loop(blocks) as block:
                scales = self._parameters(kernel, self.scales, panel, first_block + block)
                for step, _, weights in self._unpack(kernel, panel, first_block + block):
                    for column, weight, scale in zip(columns, weights, scales):
                        at = (block * self.block + step) * width + column
                        kernel.write(unpacked, at, weight * scale)

            def left(row: Dim, step: Shape) -> Expr:
                return kernel.load(self.left, (first_row + row, first_block * self.block + step[0]))

            def right(step: Shape, vector: int) -> Expr:
                return kernel.read(unpacked, step[0] * width + columns[vector])

            def earlier(row: Dim, vector: int) -> Expr:
                return kernel.read(staged, row * width + columns[vector])

            sums, depth = Rows(staged, 0, width), (blocks * self.block,)
            product = Product(sums, len(columns), depth, left, right, initial=earlier)
            product.emit_rows(kernel, height, self.tile_rows)


def unpacking_matmul(node: QuantizedMatMul, target: Target, choices: Choices) -> Value | None:
    if not isinstance(node.weights, ops.Constant):
        return None
    numbers, columns, bits = node.weights.data, node.shape[1], node.bits
    tile_rows, vectors = FLOAT32.tile(target, _BLOCK_ROWS // 2, columns, Choices())
    width = vectors * target.lanes
    places = numbers.reshape(-1, 32 // bits, numbers.shape[2]).swapaxes(0, 1)
    words = sum(x.astype(np.uint32) << place * bits for place, x in enumerate(places))
    scales, zeros = (
        pack_panels(ops.Reshape(x, (x.shape[0], columns)), 1, width) if x.rank else x
        for x in (node.scales, node.zeros)
    )
    panels = pack_panels(ops.constant(words, "uint32"), 1, width)
    block_tiles = dims.ceildiv(_BLOCK_ROWS, tile_rows)
    return UnpackingMatMul(
        node.left, panels, columns, tile_rows, block_tiles, "float32", scales, zeros, bits
    )
