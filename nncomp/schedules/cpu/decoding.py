"""Decode attention, for the few queries of text generation: a tile would be mostly padding.

A task takes one query through the keys in blocks, with the depth in the lanes.
"""

import functools
import math

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import maths
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    Expr,
    across_lanes,
    below,
    fma,
    lane,
    literal,
    masked,
    select,
)
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.value import Value
from nncomp.schedules.attention import LOWEST, ScheduledAttention

_KEYS_PER_BLOCK = 128


def emit_query(kernel: KernelBuilder, node: ScheduledAttention, head: Shape, query: Dim) -> None:
    lanes, length = kernel.target.lanes, node.keys.shape[-2]

    def pieces(x: Value) -> list[Dim]:
        return [start + lane(lanes) for start in range(0, dims.static(x.shape[-1:])[0], lanes)]

    def row(x: Value, position: Dim) -> list[Expr]:
        masks = [below(column, x.shape[-1]) for column in pieces(x)]
        places = (broadcast_index(x.shape, (*head, position, column)) for column in pieces(x))
        return [masked(mask, kernel.load(x, at, mask), 0) for at, mask in zip(places, masks)]

    asked = [kernel.let(vector) for vector in row(node.queries, query)]
    scores, peak = kernel.allocate(_KEYS_PER_BLOCK), kernel.variable(literal(LOWEST))
    total, *sums = (kernel.variable(literal(0.0), lanes) for _ in range(1 + len(pieces(node))))
    with kernel.loop(dims.ceildiv(length, _KEYS_PER_BLOCK)) as block:
        first, earlier = block * _KEYS_PER_BLOCK, kernel.let(peak)
        count = kernel.bind(dims.minimum(_KEYS_PER_BLOCK, length - first), _KEYS_PER_BLOCK + 1)
        with kernel.loop(count) as key:
            terms = (
                kernel.spread(a * b, lanes) for a, b in zip(asked, row(node.keys, first + key))
            )
            product = across_lanes("sum", functools.reduce(lambda a, b: a + b, terms))
            score = node.masked_score(kernel, product, (*head, query, first + key), None)
            kernel.write(scores, key, score)
            kernel.assign(peak, select(score > peak, score, peak))  # a NaN shows in the total
        correction = kernel.let(maths.exp_of_nonpositive(earlier - peak))
        for running in (total, *sums):
            kernel.assign(running, running * correction)
        for key, mask in kernel.vectors(count, lanes):
            weight = kernel.let(
                maths.exp_of_nonpositive(masked(mask, kernel.read(scores, key), -math.inf) - peak)
            )
            kernel.write(scores, key, weight)
            kernel.assign(total, total + weight)
        with kernel.loop(count) as key:
            weight = kernel.let(kernel.read(scores, key))
            for running, value in zip(sums, row(node.values, first + key)):
                kernel.assign(running, fma(weight, value, running))
    divisor = kernel.let(across_lanes("sum", total))
    for column, weighted in zip(pieces(node), sums):
        element = node.normalized(kernel, weighted, divisor)
        kernel.store((*head, query, column), element, below(column, node.shape[-1]))
