"""A reduction down the columns of a wide matrix.

Totals in registers would cover one narrow strip at a time, and wait for memory in every row. So
these totals are in local memory, and long pieces of a few rows stream past them.
"""

from collections.abc import Sequence

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder, part_length
from nncomp.ir.kernel.expressions import Expr
from nncomp.ir.ops.kinds import COMBINERS
from nncomp.ir.types import computed_as
from nncomp.schedules.cpu import plans
from nncomp.schedules.order import Terms

FEWEST_COLUMNS, _FEWEST_ROWS = 256, 16
_WIDTHS, _TASKS = (128, 256, 512, 1024), 8  # a wider task is faster, but leaves fewer to share out
_ROWS_AT_ONCE = 4  # with more, those of a round length evict each other


def is_large(node: ops.Reduction) -> bool:
    results, rows = dims.typical(node.type.size), dims.typical(dims.product(node.extents))
    return results >= _TASKS * _WIDTHS[0] and rows >= _FEWEST_ROWS


def find_axes(
    kernel: KernelBuilder, terms: Terms, compute: plans.Compute
) -> tuple[Sequence[int], tuple[int, ...]] | None:
    """The axes of the result that number the matrices, and those that make their columns."""
    node = terms.node
    if node.rereads or not kernel.target.uses_schedules or not is_large(node):
        return None
    body, order = plans.body_and_order(kernel, node.shape, compute, kernel.store)
    runs = (order[first:] for first in range(len(order)))
    inner = plans.longest_run(kernel, node.shape, FEWEST_COLUMNS, runs, body)
    return (order[: -len(inner)], inner) if inner else None


def emit_columns(
    kernel: KernelBuilder, terms: Terms, start: Expr, outer: Sequence[int], inner: tuple[int, ...]
) -> None:
    """Each total begins as `start`."""
    node, plan = terms.node, plans.Plan(inner, 0, kernel.target.lanes)
    matrices, combine = [node.shape[axis] for axis in outer], COMBINERS[node.combiner]
    columns = dims.product(node.shape[axis] for axis in inner)
    width = min(_WIDTHS, key=lambda n: abs(n * _TASKS - dims.typical(node.type.size)))
    cycles = node.type.size * dims.product(terms.extents) // 4
    with kernel.parallel([*matrices, dims.ceildiv(columns, width)], cycles) as (*matrix, piece):
        totals = kernel.allocate(width, start.dtype)
        count = part_length(columns, width, piece, plan.lanes)

        def index(column: Dim) -> Shape:
            return plans.index_at(
                node.shape, dict(zip(outer, matrix)), plan, piece * width + column
            )

        def add(rows: Sequence[Shape]) -> None:
            for column, mask in kernel.vectors(count, plan.lanes):
                parts = [terms.load(index(column), row, mask) for row in rows]
                if (parts[0].dtype, start.dtype) == ("float32", "float64"):  # widen a sum once
                    parts = [sum(parts[1:], parts[0])]
                total = kernel.let(kernel.read(totals, column))
                for part in parts:
                    total = kernel.let(combine(total, kernel.let(part.cast(start.dtype))))
                kernel.write(totals, column, total)

        for column, _ in kernel.vectors(count, plan.lanes):
            kernel.write(totals, column, start)
        with kernel.loops(terms.extents[:-1]) as leading:
            passes, rest = terms.extents[-1] // _ROWS_AT_ONCE, terms.extents[-1] % _ROWS_AT_ONCE
            with kernel.loop(passes) as step:
                add([(*leading, step * _ROWS_AT_ONCE + n) for n in range(_ROWS_AT_ONCE)])
            if rest != 0:
                with kernel.loop(rest) as step:
                    add([(*leading, passes * _ROWS_AT_ONCE + step)])
        for column, mask in kernel.vectors(count, plan.lanes):
            total = kernel.read(totals, column)
            kernel.store(index(column), total.cast(computed_as(node.dtype)), mask)
