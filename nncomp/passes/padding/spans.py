"""Which tokens a call must compute: in each sequence, the span from the first to the last of them.

A hole in a mask is computed like a token, so positions keep their distances and masks their form.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nncomp.ir import dims, ops
from nncomp.ir.ops.packed import in_spans
from nncomp.ir.value import Value
from nncomp.passes.padding.axes import Grid


@dataclass(frozen=True)
class Masks:
    """Of one attention, each a scalar or [batch, heads..., queries, keys]."""

    bias: Value
    visible: Value
    hidden_score: float
    is_packed: bool  # if not, its queries are no tokens of the grid, and all of them count


def anywhere(flags: Value) -> Value:
    """[batch, length, features...] as [batch, length]."""
    return ops.reshape(ops.reduce(flags, "max", range(2, flags.rank)), flags.shape[:2])


def _shown(masks: Masks, limit: float, axis: int) -> Value:
    """As [batch, position, heads...]."""
    found = ops.Visibility(masks.bias, masks.visible, masks.hidden_score, limit, axis)
    return ops.move_axis(found, found.rank - 1, 1)


def find_spans(
    grid: Grid, all_masks: Sequence[Masks], needs: Iterable[Value], limit: float
) -> tuple[Value, Value]:
    """Each sequence's first position and count. A key whose bias is below `limit` has no weight,
    so long as the query also sees one whose bias is far above that. A query that does not is
    blind: it weighs the hidden keys alike, and so its whole sequence counts."""
    seen = (anywhere(_shown(masks, limit, -2)) for masks in all_masks)
    wanted = ops.broadcast(functools.reduce(ops.Or, [*seen, *needs]), (grid.batch, grid.length))
    positions, length = ops.Iota(grid.length), ops.sizes([grid.length])
    lowest = ops.Minimum(ops.reduce(ops.Where(wanted, positions, length), "min", [1]), length)
    ends = ops.reduce(ops.Where(wanted, positions + 1, length.like(0)), "max", [1])
    firsts, counts = (
        ops.reshape(x, (grid.batch,)) for x in (lowest, ops.Maximum(ends, lowest) - lowest)
    )
    inside = in_spans(firsts, counts, grid.length)
    is_whole: Value = ops.constant(False)
    for masks in all_masks:
        blind = anywhere(ops.Not(_shown(masks, limit / 2, -1)))
        blind = ops.reduce(blind & inside if masks.is_packed else blind, "max", [1])
        is_whole = ops.Or(is_whole, ops.reshape(blind, blind.shape[:1]))
    return ops.Where(is_whole, firsts.like(0), firsts), ops.Where(is_whole, length, counts)


def picked(grid: Grid, numbers: Value) -> Value:
    """[batch, length]: whether each token's number, counted row by row, is among these."""
    rows = ops.reshape(numbers, (numbers.type.size,))
    none, ones = (
        ops.broadcast(ops.constant(flag), (size, 1))
        for flag, size in ((False, dims.product((grid.batch, grid.length))), (True, rows.shape[0]))
    )
    return ops.reshape(ops.ScatterRows(none, rows, ones), (grid.batch, grid.length))
