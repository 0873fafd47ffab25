"""Attention over packed sequences: each task is one of plain attention's, on one sequence."""

from collections.abc import Sequence
from typing import Any

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, below
from nncomp.ir.target import Target
from nncomp.ir.types import replaced
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import amx
from nncomp.schedules.cpu.attention import QUERIES_PER_TASK, TiledAttention, tiled_attention
from nncomp.schedules.cpu.tiles import Partition


def _scheduled(node: ops.Attention, target: Target) -> TiledAttention | None:
    found = amx.matrix_attention(node, target, Choices()) or tiled_attention(
        node, target, Choices()
    )
    return found if isinstance(found, TiledAttention) else None


class TiledPackedAttention(ops.Scheduled, ops.PackedAttention):
    def inlined_operands(self) -> Sequence[Value]:
        return self.bias, self.visible

    def contiguous_axes(self) -> Sequence[int | None]:
        masks = [mask.rank - 2 if mask.rank else None for mask in (self.bias, self.visible)]
        return [*(x.rank - 1 for x in self.operands[:3]), *masks, None, None, None]

    def arithmetic(self) -> str:
        return self.queries.dtype

    def flops(self) -> Dim:
        """If the sequences were equally long."""
        pairs = dims.product(self.shape[:-1]) * (self.shape[-2] // self.firsts.shape[0])
        return 2 * pairs * (self.keys.shape[-1] + self.shape[-1])

    def _sequence(self, number: Dim, start: Dim, first: Dim, count: Dim) -> ops.Attention:
        def own(mask: Value) -> Value:
            if not mask.rank:
                return mask
            for axis, part in ((0, (number, 1)), (-2, (first, count)), (-1, (first, count))):
                if mask.shape[axis] != 1:
                    mask = ops.Slice(mask, axis % mask.rank, *part)
            return ops.Reshape(mask, mask.shape[1:])

        parts = (ops.widened(ops.Slice(x, x.rank - 2, start, count)) for x in self.operands[:3])
        return self.plain(*parts, own(self.bias), own(self.visible))

    def emit(self, kernel: KernelBuilder) -> None:
        *heads, tokens, _ = self.shape
        anywhere = _scheduled(self._sequence(0, 0, 0, dims.symbol("count")), kernel.target)
        assert anywhere
        width = anywhere.panel_width(kernel.target)
        per_task = max(QUERIES_PER_TASK // width, 1)
        extents = (*self.firsts.shape, *heads, dims.ceildiv(self.length, width * per_task))
        cycles = self.flops() // (2 * kernel.target.lanes) + self.values.type.size // 4
        with kernel.parallel(extents, cycles) as (number, *head, group):

            def entry(x: Value, most: Dim) -> Dim:
                """Clamped, so that no operand can send the kernel outside a tensor."""
                given = expressions.maximum(kernel.load(x, (number,)), 0)
                return kernel.bind(expressions.minimum(given, expressions.index(most)), most + 1)

            end, first = entry(self.ends, tokens), entry(self.firsts, self.length)
            count = entry(self.counts, dims.minimum(end, self.length - first))
            node = _scheduled(self._sequence(number, end - count, first, count), kernel.target)
            assert node

            def store(index: Shape, element: Expr, mask: Mask) -> None:
                kernel.store(replaced(index, -2, end - count + index[-2]), element, mask)

            groups = Partition(dims.ceildiv(count, width), per_task)
            with kernel.when(below(group, groups.count)):
                panel, panels = groups.locate(group)
                place = kernel.bind(panel * width, count), panels, per_task, width
                node.task(node, kernel, tuple(head), *place).emit(store)


def tiled_packed_attention(node: ops.PackedAttention, target: Target, _: Choices) -> Value | None:
    unmasked = node.plain(*node.operands[:3], node.like(0), ops.constant(True))
    if not (tiled := _scheduled(unmasked, target)):
        return None
    narrow: dict[str, Any] = dict(zip(("queries", "keys", "values"), tiled.operands))
    return TiledPackedAttention(**node.arguments() | narrow)
