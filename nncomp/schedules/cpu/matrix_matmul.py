"""The matrix product and direct convolution, in matrix registers.

A register loads evenly spaced rows, which an image has only within one of its lines. So each line
is cut into strips of one height, and a tile is two strips. A strip that is a row short still loads
the full height, from inside its line, and stores only its own rows.
"""

import math

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer
from nncomp.ir.kernel.statements import Rows
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.target import Target
from nncomp.ir.types import flatten
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import conv, matmul, matrices, tiles
from nncomp.schedules.cpu.matrices import SIDE
from nncomp.schedules.cpu.tiles import Partition

_LEAST_WORDS = 32  # in a left register; with fewer, vectors are as fast
_TASK_STEPS = 16  # of the depth, over all the tiles of a task
_MOST_CACHED_STEPS = 512  # words of the depth for which a panel stays in the first-level cache


class MatrixMatMul(matmul.TiledMatMul):
    line: Dim  # the rows come in runs of this many
    words: int  # of the depth, in one step

    @property
    def _strips(self) -> Partition:
        return Partition(self.line, SIDE)

    @property
    def _height(self) -> Dim:
        return dims.maximum(dims.ceildiv(self.line, self._strips.count), 1)

    @property
    def _depth(self) -> Shape:
        *outer, last = self.left.shape[self.batch_rank + 1 :]
        return *outer, last // (self.words * tiles.packing(self.left.dtype))

    def emit(self, kernel: KernelBuilder) -> None:
        (*batch, rows, _), panels = self.shape, self.panels.shape[-3]
        strips, steps = rows // self.line * self._strips.count, dims.product(self._depth)
        blocks = Partition(dims.ceildiv(strips, 2), self.block_tiles)
        per_task = -(-_TASK_STEPS // max(dims.typical(steps), 1))
        parts = dims.ceildiv(dims.ceildiv(blocks.total, blocks.count), per_task)
        cycles = self.type.size * (steps + 2) // SIDE + self.panels.type.bytes // 32
        with kernel.parallel((*batch, blocks.count, panels, parts), cycles) as task:
            matrices.shape_registers(kernel, self._height, self.words)
            *outer, block, panel, part = task
            first_tile, tile_count = blocks.locate(block)
            tile_count = kernel.bind(tile_count, blocks.largest + 1)
            staged = kernel.allocate(2 * SIDE * self.width, self.dtype)
            with kernel.loop(dims.minimum(per_task, tile_count - part * per_task)) as turn:
                tile = part * per_task + turn
                first = kernel.bind(2 * (first_tile + tile), strips)
                count = 2 if strips % 2 == 0 else dims.minimum(2, strips - first)
                for case in kernel.cases(count, [count] if isinstance(count, int) else [2, 1]):
                    starts = [self._strip(kernel, first + number)[:2] for number in range(case)]
                    self._sum(kernel, (*outer, panel), starts, (tile, tile_count), staged)
                with kernel.loop(count) as number:
                    line, start, skipped, height = self._strip(kernel, first + number)
                    row = line * self.line + kernel.bind(start + skipped, self.line)
                    corner = *outer, row, panel
                    self._store(kernel, corner, height, staged, number * SIDE + skipped)

    def _strip(self, kernel: KernelBuilder, number: Dim) -> tuple[Dim, Dim, Dim, Dim]:
        """Its line, where in that line it loads, the rows that it skips, and those it stores."""
        per_line = self._strips.count
        line = kernel.bind(number // per_line, self.shape[-2] // self.line)
        first, height = self._strips.locate(kernel.bind(number - line * per_line, per_line))
        start = kernel.bind(dims.minimum(first, self.line - self._height), self.line)
        return line, start, first - start, height

    def _sum(
        self,
        kernel: KernelBuilder,
        place: Shape,
        starts: list[tuple[Dim, Dim]],
        turn: tuple[Dim, Dim],
        staged: Buffer,
    ) -> None:
        (*outer, panel), (tile, tile_count) = place, turn
        dtype, rank, depth = self.left.dtype, self.batch_rank, self._depth
        pack = tiles.packing(dtype)
        left_batch = broadcast_index(self.left.shape[:rank], outer)
        right_batch = broadcast_index(self.panels.shape[:rank], outer)

        # The tiles of a block each prefetch a share of the next panel, evenly over their steps.
        lines = self.words * self.width // SIDE
        share = kernel.bind(dims.ceildiv(lines, tile_count), lines + 1)

        def right(step: Shape, column: int) -> Rows:
            if not column:
                done = tile * dims.product(depth) + flatten(step, depth)
                with kernel.loop(share) as number:
                    ahead = (done * share + number) * SIDE * pack
                    kernel.prefetch(self.panels, (*right_batch, panel + 1, 0, ahead))

            def index(word: Dim, element: Dim) -> Shape:
                return *right_batch, panel, word, column * SIDE * pack + element

            extents, first = (self.panels.shape[-2], SIDE * pack), flatten(step, depth) * self.words
            return matrices.rows_of(kernel, self.panels, index, extents, first, self.words)

        def left(strip: int, step: Shape) -> Rows:
            (line, start), elements = starts[strip], self.words * pack

            def index(row: Dim, element: Dim) -> Shape:
                return (
                    *left_batch,
                    line * self.line + row,
                    *step[:-1],
                    step[-1] * elements + element,
                )

            extents = self.line, elements
            return matrices.rows_of(kernel, self.left, index, extents, start, self._height)

        def result(strip: int, column: int) -> Rows:
            return Rows(staged, (strip * self.width + column) * SIDE, self.width)

        cached = dims.typical(self.panels.shape[-2]) <= _MOST_CACHED_STEPS
        blocks, loads = (
            (len(starts), self.width // SIDE),
            ("stream", "load" if cached else "stream"),
        )
        matrices.multiply(kernel, dtype, blocks, depth, left, right, result, loads=loads)


def _step(depth: Dim, dtype: str) -> int:
    """The elements of the depth in one step. Filling the depth up costs a copy, so a few more
    steps are better if they divide it."""
    pack = tiles.packing(dtype)
    if not isinstance(depth, int):
        return SIDE * pack
    words = -(-depth // pack)
    fewest = -(-words // SIDE)
    steps = next((n for n in range(fewest, fewest * 3 // 2 + 1) if words % n == 0), fewest)
    return -(-words // steps) * pack


def _product(
    left: Value, right: Value, line: Dim, target: Target, choices: Choices
) -> Value | None:
    pack, columns, depth = tiles.packing(left.dtype), right.shape[-1], left.shape[-1]
    words = _step(depth, left.dtype) // pack
    if min(dims.typical(line), SIDE) * words < _LEAST_WORDS:
        return None
    registers = min(choices.vectors or 2, 2, -(-dims.typical(columns) // SIDE))
    panels = matmul.pack_panels(right, pack, max(registers, 1) * SIDE)
    block_rows = choices.block_rows or _block_rows(panels, target)
    block_tiles = max(block_rows // (2 * SIDE), 1)
    return MatrixMatMul(left, panels, columns, 2 * SIDE, block_tiles, left.dtype, line, words)


def _block_rows(panels: Value, target: Target) -> int:
    if dims.typical(dims.product(panels.shape[-3:])) * 2 <= target.level2_cache_bytes // 4:
        return 128
    rows = target.level2_cache_bytes // 2 // (4 * max(dims.typical(panels.shape[-2]), 1))
    return min(max(rows, 256), 512)


def matrix_matmul(node: ops.MatMul, target: Target, choices: Choices) -> Value | None:
    left, right = products.operands_for(node.left, node.right, target)
    if not target.matrix_extension(left.dtype):
        return None
    left, right = matmul.with_whole_depth(left, right, _step(left.shape[-1], left.dtype))
    product = _product(left, right, left.shape[-2], target, choices)
    return product and ops.reshape(product, node.shape)


def _with_neighbours(node: ops.Conv, x: Value, weights: Value) -> tuple[Value, Value]:
    """In a channels-last image, a line of taps is one contiguous run. Few channels fill no step."""
    padded, pack = ops.pad(x, node.before, node.after), tiles.packing(x.dtype)
    operands = products.with_whole_channels(padded, weights, 1, pack)
    patches, weights = products.conv_as_product(node, *operands)
    return ops.Reshape(patches, (*patches.shape[:-2], dims.product(patches.shape[-2:]))), weights


def _steps(patches: Value) -> float:
    *outer, depth = dims.static(patches.shape[2:])
    count, rest = divmod(depth, _step(depth, patches.dtype))
    return math.inf if rest else math.prod(outer) * count


def matrix_conv(node: ops.Conv, target: Target, choices: Choices) -> Value | None:
    x, weights = products.operands_for(node.x, node.weights, target)
    if not target.matrix_extension(x.dtype):
        return None
    forms = [conv.as_product(node, x, weights, lambda size: _step(size, x.dtype))]
    if node.groups == node.dilations[-1] == 1:
        forms.append(_with_neighbours(node, x, weights))
    patches, weights = min(forms, key=lambda form: _steps(form[0]))
    pointwise = {*node.window.taps, *node.strides} == {1}  # then all rows are evenly spaced
    last = next((size for size in reversed(node.shape[2:]) if size != 1), node.shape[0])
    product = _product(patches, weights, patches.shape[1] if pointwise else last, target, choices)
    return product and products.as_image(node, product)
