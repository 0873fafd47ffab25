"""Finds the keys that each query sees, so that attention skips hidden tiles and masks few others.

It works on any mask, whether causal, padded, a sliding window or packed sequences. Heads and layers
that share a mask share this work.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    Expr,
    across_lanes,
    below,
    index,
    lane,
    literal,
    maximum,
    pick,
    select,
    uniform,
)
from nncomp.ir.ops.kinds import broadcast_index, broadcast_shapes
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value
from nncomp.schedules.attention import HIDDEN
from nncomp.schedules.gpu.rows import across_block, across_threads
from nncomp.schedules.gpu.tiles import WARP

_LANES = 4  # keys that a thread tests at once
_KEYS_PER_WARP, _MOST_WARPS = 512, 16  # of one query, if there are too few to fill the card


class Spans(NamedTuple):
    """Two ranges of keys. The mask hides all but the shown, and leaves the plain as they are."""

    first_shown: Dim
    end_shown: Dim
    first_plain: Dim
    end_plain: Dim


# With these signs, the spans of several queries are the maximum of their own.
_SIGNS = -1, 1, 1, -1


class KeySpans(ops.Scheduled):
    """[batch..., queries, 4]: each query's `Spans`, signed.

    If a finite score hides all keys from a query, it weighs them all alike. So all count as shown.
    """

    bias: Value
    visible: Value
    keys: Dim
    hidden_score: float

    def infer(self) -> TensorType:
        *rows, _ = broadcast_shapes(self, (1, self.keys), self.bias.shape, self.visible.shape)
        return TensorType("int32", (*rows, len(_SIGNS)))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (bias, visible), (*rows, _, count) = operands, dims.static((*self.shape, self.keys))
        scores = np.broadcast_to(np.where(visible, bias, self.hidden_score), (*rows, count))
        key = np.broadcast_to(np.arange(count), scores.shape)
        shown, plain = ~(scores <= HIDDEN), visible & (scores == 0)
        shown |= (scores > -np.inf).any(-1, keepdims=True) & ~shown.any(-1, keepdims=True)
        ends = [
            end
            for flags in (shown, plain)
            for end in (
                key.min(-1, where=flags, initial=count),
                key.max(-1, where=flags, initial=-1) + 1,
            )
        ]
        ends[3] = np.where(ends[3] - ends[2] == plain.sum(-1), ends[3], 0)
        return np.stack(ends, -1) * _SIGNS

    def contiguous_axes(self) -> Sequence[int | None]:
        return None, None

    def inlined_operands(self) -> Sequence[Value]:
        return self.operands

    def emit(self, kernel: KernelBuilder) -> None:
        rows, keys = self.shape[:-1], self.keys
        few = dims.typical(dims.product(rows)) < kernel.target.multiprocessors
        warps = min(dims.bounds(keys)[1] // _KEYS_PER_WARP + 1, _MOST_WARPS) if few else 1
        threads = WARP << warps.bit_length() - 1
        count = _int32(keys)
        with kernel.blocks(rows, threads) as (row, thread):
            # Maxima: of the two signed ends of the shown keys and of the plain ones, and of a flag.
            starts = -count, literal(0, "int32")
            found = [kernel.variable(x) for x in (*starts, *starts, starts[1])]
            plain_keys = kernel.variable(starts[1])
            with kernel.loop(dims.ceildiv(keys, threads * _LANES)) as step:
                key = (step * threads + thread) * _LANES + lane(_LANES)
                shown, plain, finite = self._tests(kernel, (*row, key))
                ends = kernel.let(-_int32(key)), kernel.let(_int32(key + 1))
                terms = [select(x, *pair) for x in (shown, plain) for pair in zip(ends, starts)]
                for total, term in zip(found, [*terms, finite.cast("int32")]):
                    kernel.assign(total, maximum(total, across_lanes("max", term)))
                kernel.assign(plain_keys, plain_keys + across_lanes("sum", plain.cast("int32")))
            first, end, first_plain, end_plain, any_finite = (
                across_block(kernel, maximum, x, thread) for x in found
            )
            total_plain = across_block(kernel, Expr.__add__, plain_keys, thread)
            blind = kernel.let(end.equals(0) & (any_finite > 0))
            spans = (
                select(blind, 0, first),
                select(blind, count, end),
                -first_plain,
                select(total_plain.equals(end_plain + first_plain), -end_plain, 0),
            )
            with kernel.when(below(thread, 1)):
                kernel.store((*row, lane(len(spans))), pick([(x, 0) for x in spans]))

    def _tests(self, kernel: KernelBuilder, at: Shape) -> list[Expr]:
        """Whether each key is shown, is plain, and has a score above -inf."""
        exists = below(at[-1], self.keys, _LANES)
        bias, visible = (
            kernel.load(x, broadcast_index(x.shape, at), exists) for x in self.operands
        )
        score = kernel.spread(kernel.let(select(visible, bias, self.hidden_score)), _LANES)
        tests = ~(score <= HIDDEN), visible & score.equals(0.0), score > -np.inf
        return [kernel.let(test if exists is None else test & exists) for test in tests]


def _int32(dim: Dim) -> Expr:
    return index(dim).cast("int32")


def spans_of_tile(
    kernel: KernelBuilder, spans: Value, corner: Shape, rows: int, keys: Dim, thread: Dim
) -> Spans:
    """What some of `rows` queries from `corner` on see, and what all see plainly. Each warp finds
    it for itself, which needs no barrier."""
    (*head, top), queries = corner, spans.shape[-2]
    loaded = []
    for start in range(0, 1 if queries == 1 else rows, WARP):
        query = dims.minimum(top + start + thread % WARP, queries - 1)
        at = broadcast_index(spans.shape, (*head, query, lane(len(_SIGNS))))
        loaded.append(kernel.load(spans, at))
    own = kernel.let(functools.reduce(maximum, loaded))
    ends = (
        across_threads(kernel, maximum, kernel.let(pick([(own, n)])), 1 if queries == 1 else WARP)
        for n in range(len(_SIGNS))
    )
    signed = (uniform(x * sign).cast("int64") for x, sign in zip(ends, _SIGNS))
    return Spans(*(kernel.bind(x, keys + 1) for x in signed))
