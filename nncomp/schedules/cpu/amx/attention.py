"""Tiled attention with both products in matrix registers.

The weights come out of the softmax as a right operand, so the output is transposed as well:

    output[:, query] = output[:, query] * correction[query] + values^T . weights[:, query]

Every operand is a copy on the stack, filled up with zeros to whole registers.
"""

from collections.abc import Callable

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer, Expr, below, lane, literal, masked
from nncomp.ir.kernel.statements import Rows
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import attention
from nncomp.schedules.cpu.amx import registers
from nncomp.schedules.cpu.amx.registers import SIDE, square
from nncomp.schedules.cpu.transposing import transposed
from nncomp.schedules.order import Store


def _transpose(kernel: KernelBuilder, source: Callable[[int], Expr], result: Rows) -> None:
    rows = [kernel.spread(source(n), SIDE) for n in range(SIDE)]
    for number, row in enumerate(transposed(kernel, rows)):
        kernel.write(result.buffer, result.offset + number * result.pitch + lane(SIDE), row)


class _MatrixTask(attention.Task):
    keys_per_block, step_unit = 128, SIDE
    keys: Buffer

    def emit(self, store: Store) -> None:
        registers.set_shapes(self.kernel)
        self.keys = self.kernel.allocate(self.keys_per_block * self.steps, "int32")
        super().emit(store)

    def _words(self, x: Value, row: Dim, part: Dim) -> Expr:
        real = below(column := 2 * SIDE * part + lane(2 * SIDE), x.shape[-1])
        elements = self.kernel.spread(masked(real, self._load(x, row, column, real), 0), 2 * SIDE)
        return self.micro.as_words(elements)

    def _copy_queries(self, panel: Dim) -> None:
        with self.kernel.loops((self.width // SIDE, self.steps // SIDE)) as (group, part):
            _transpose(
                self.kernel,
                lambda n: self._words(
                    self.node.queries, self._query(panel, group * SIDE + n), part
                ),
                square(self._queries(panel), part, group),
            )

    def _copy_block(self, first_key: Dim, keys: Dim) -> None:
        kernel = self.kernel
        with kernel.loops((keys, self.steps // SIDE)) as (key, part):
            words = self._words(self.node.keys, first_key + key, part)
            kernel.write(self.keys, key * self.steps + part * SIDE + lane(SIDE), words)
        with kernel.loops((dims.ceildiv(keys, 2 * SIDE), self.pitch // SIDE)) as (step, part):
            column = part * SIDE + lane(SIDE)
            _transpose(
                kernel,
                lambda n: self._value_words(first_key, keys, step * SIDE + n, column),
                square(self._values, part, step),
            )

    def _score(self, panel: Dim, first_key: Dim, keys: Dim) -> None:
        """Rows past the last key hold anything, and nothing reads their scores."""
        operands = Rows(self.keys, 0, self.steps), self._queries(panel), self._scores
        self._multiply(dims.ceildiv(keys, SIDE), self.steps // SIDE, *operands, adds=False)

    def _accumulate(self, panel: Dim, steps: Dim) -> None:
        kernel, outputs = self.kernel, self._outputs(panel)
        with kernel.loop(-steps % SIDE) as extra:
            for query in self._vectors():
                kernel.write(self.scores, (steps + extra) * self.width + query, literal(0.0))
        corrections = [kernel.let(kernel.read(self.corrections, q)) for q in self._vectors()]
        for column in kernel.unrolled(self.pitch, 4):
            for query, correction in zip(self._vectors(), corrections):
                place = outputs.offset + column * self.width + query
                kernel.write(self.outputs, place, kernel.read(self.outputs, place) * correction)
        operands = self._values, self._scores, outputs
        self._multiply(self.pitch // SIDE, dims.ceildiv(steps, SIDE), *operands, adds=True)

    def _multiply(self, height: Dim, depth: Dim, *matrix: Rows, adds: bool) -> None:
        """Left, right and result, the last two `width` wide. The sizes count registers."""
        kernel, (left, right, result) = self.kernel, matrix

        def some_rows(first: Dim, count: int) -> None:
            registers.multiply(
                kernel,
                self.dtype,
                (count, self.width // SIDE),
                (depth,),
                lambda row, step: square(left, first + row, *step),
                lambda step, column: square(right, step[0], column),
                lambda row, column: square(result, first + row, column),
                adds=adds,
            )

        with kernel.loop(height // 2) as pair:
            some_rows(2 * pair, 2)
        with kernel.loop(height % 2):
            some_rows(height - 1, 1)

    def _weighted_sums(self, panel: Dim) -> Rows:
        kernel = self.kernel
        by_query = Rows(kernel.allocate(self.width * self.pitch), 0, self.pitch)
        with kernel.loops((self.width // SIDE, self.pitch // SIDE)) as (group, part):
            start = square(self._outputs(panel), part, group).offset + lane(SIDE)
            _transpose(
                kernel,
                lambda n: kernel.read(self.outputs, start + n * self.width),
                square(by_query, group, part),
            )
        return by_query

    def _queries(self, panel: Dim) -> Rows:
        return Rows(self.transposed, panel * self.steps * self.width, self.width)

    def _outputs(self, panel: Dim) -> Rows:
        return Rows(self.outputs, panel * self.pitch * self.width, self.width)

    @property
    def _scores(self) -> Rows:
        return Rows(self.scores, 0, self.width)

    @property
    def _values(self) -> Rows:
        return Rows(self.values, 0, self.keys_per_block // 2)


class MatrixAttention(attention.TiledAttention):
    task = _MatrixTask

    def panel_width(self, target: Target) -> int:
        return SIDE if dims.typical(self.shape[-2]) <= SIDE else 2 * SIDE


def matrix_attention(node: ops.Attention, target: Target, choices: Choices) -> Value | None:
    tiled = attention.tiled_attention(node, target, choices)
    usable = isinstance(tiled, ops.Scheduled) and target.matrix_extension(tiled.arithmetic())
    return MatrixAttention(**tiled.arguments()) if tiled and usable else None
