"""Attention over packed sequences, and what finds the tokens that a mask shows."""

import math

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, masked, select
from nncomp.ir.ops.compositions import move_axis, true_positions
from nncomp.ir.ops.elementwise import Not, Where, cast
from nncomp.ir.ops.indexing import Gather, pad
from nncomp.ir.ops.kinds import Serial, broadcast_index, broadcast_shapes
from nncomp.ir.ops.layers import Attention
from nncomp.ir.ops.serial import Cumulate
from nncomp.ir.ops.sources import Iota, sizes
from nncomp.ir.ops.views import Slice, reshape
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value


def in_spans(firsts: Value, counts: Value, length: Dim) -> Value:
    """[batch, length]: whether each position is in its sequence's span."""
    offset = Iota(length) - reshape(firsts, (*firsts.shape, 1))
    return (offset >= 0) & (offset < reshape(counts, (*counts.shape, 1)))


def packed(grid: Value, inside: Value, tokens: Dim) -> Value:
    """[batch, length, ...] as [tokens, ...], with only the positions that are `inside`."""
    rows = Slice(true_positions(reshape(inside, (inside.type.size,)))[0], 0, 0, tokens)
    return Gather(reshape(grid, (inside.type.size, *grid.shape[2:])), rows, 0)


def unpacked(data: Value, inside: Value) -> Value:
    """The reverse, with zeros at the other positions."""
    flags = reshape(inside, (inside.type.size,))
    rows = Where(flags, Cumulate(cast(flags, "int64"), "sum", 0) - 1, sizes([data.shape[0]]))
    widened = pad(data, [0] * data.rank, [1] + [0] * (data.rank - 1))
    return Gather(widened, reshape(rows, inside.shape), 0)


class PackedAttention(Attention):
    """Self-attention within each of several sequences, whose tokens lie one after another.

    Queries, keys and values are [heads..., tokens, depth]. The masks are still those of the padded
    batch, [batch, heads..., length, length], of which a sequence has `counts` positions from
    `firsts` on. `ends` is the running sum of `counts`, and ends at the number of tokens.
    """

    firsts: Value = None  # type: ignore[assignment]
    counts: Value = None  # type: ignore[assignment]
    ends: Value = None  # type: ignore[assignment]
    length: Dim = 0

    def infer(self) -> TensorType:
        (batch,), spans = self.firsts.shape, (self.firsts, self.counts, self.ends)
        self.require(all(x.type == TensorType("int64", (batch,)) for x in spans), "a span is wrong")
        self.require_equal(self.queries.shape[-2], self.keys.shape[-2], "each token needs a key")
        heads = broadcast_shapes(self, *(x.shape[:-2] for x in self.operands[:3]))
        for mask in (self.bias, self.visible):
            self.require(mask.rank in (0, len(heads) + 3), "a mask has the wrong rank")
            broadcast_shapes(self, (batch, *heads, self.length, self.length), mask.shape)
        return TensorType(self.bias.dtype, (*heads, self.queries.shape[-2], self.values.shape[-1]))

    def plain(self, *operands: Value) -> Attention:
        """With its attributes, on other queries, keys, values and masks."""
        queries, keys, values, bias, visible = operands
        flags = self.hidden_score, self.zero_nan, self.zero_hidden
        return Attention(queries, keys, values, bias, visible, self.scale, *flags)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        result = np.empty(dims.static(self.shape), operands[0].dtype)
        grid = dims.static((*self.firsts.shape, *self.shape[:-2], self.length, self.length))
        masks = [np.broadcast_to(mask, grid) for mask in operands[3:5]]
        for number, (first, count, end) in enumerate(zip(*operands[5:])):
            own, span = slice(end - count, end), slice(first, first + count)
            parts = [x[..., own, :] for x in operands[:3]] + [
                x[number, ..., span, span] for x in masks
            ]
            result[..., own, :] = super().evaluate(*parts)
        return result

    def decompose(self) -> Value:
        inside = in_spans(self.firsts, self.counts, self.length)
        grids = (unpacked(move_axis(x, x.rank - 2, 0), inside) for x in self.operands[:3])
        queries, keys, values = (move_axis(x, 1, x.rank - 2) for x in grids)
        is_key = reshape(inside, (inside.shape[0], *[1] * (self.rank - 1), self.length))
        bias, visible = Where(is_key, self.bias, self.like(-math.inf)), self.visible | Not(is_key)
        plain = self.plain(queries, keys, values, bias, visible)
        result = packed(move_axis(plain, plain.rank - 2, 1), inside, self.shape[-2])
        return move_axis(result, 0, self.rank - 2)


class Visibility(Serial):
    """Along `axis` of attention's masks, which is one of the last two: whether any score is raised
    by more than `limit`. As attention does, it computes a simple mask in place."""

    bias: Value
    visible: Value
    hidden_score: float
    limit: float
    axis: int

    @property
    def _grid(self) -> dims.Shape:
        return broadcast_shapes(self, self.bias.shape, self.visible.shape)

    def infer(self) -> TensorType:
        *outer, queries, keys = self._grid
        self.require(self.axis in (-1, -2), "the axis is not valid")
        return TensorType("bool", (*outer, queries if self.axis == -1 else keys))

    def inlined_operands(self) -> tuple[Value, ...]:
        return self.operands

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        scores = np.where(operands[1], operands[0], self.hidden_score)
        return np.asarray(~(scores <= self.limit).all(self.axis))

    def emit(self, kernel: KernelBuilder) -> None:
        others, lanes = self._grid[self.axis], kernel.target.lanes
        with kernel.parallel(self.shape, self.type.size * (8 + others // lanes)) as (*outer, own):

            def is_shown(other: Dim, mask: Mask) -> Expr:
                index = (*outer, own, other) if self.axis == -1 else (*outer, other, own)
                bias, visible = (
                    kernel.load(x, broadcast_index(x.shape, index), mask) for x in self.operands
                )
                return masked(
                    mask, ~(select(visible, bias, self.hidden_score) <= self.limit), False
                )

            # A token that is no padding mostly sees itself.
            found = kernel.variable(is_shown(own, expressions.below(own, others)))
            with kernel.when(~found):
                hits = kernel.variable(expressions.literal(0.0), lanes)
                for other, mask in kernel.vectors(others, lanes):
                    kernel.assign(hits, select(is_shown(other, mask), 1.0, hits))
                kernel.assign(found, expressions.across_lanes("sum", hits) > 0.0)
            kernel.store((*outer, own), found)
