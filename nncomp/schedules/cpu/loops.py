"""The schedule of every op that has only a formula: parallel loops around one vector loop."""

from collections.abc import Iterator, Sequence
from functools import partial

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder, part_length
from nncomp.ir.kernel.expressions import (
    Expr,
    Mask,
    across_lanes,
    literal,
    masked,
)
from nncomp.ir.ops.kinds import COMBINERS, identity
from nncomp.ir.target import Target
from nncomp.ir.types import computed_as, replaced, unflatten
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import columns, plans
from nncomp.schedules.cpu.interior import index_of, inside_and_out, with_interior
from nncomp.schedules.cpu.plans import Compute, Plan
from nncomp.schedules.cpu.transposing import emit_transposing
from nncomp.schedules.order import Store, Terms, before_merging

_TASK_CYCLES = 2048
_STRIP = 32
_FEW_TERMS = 32  # with more, scattered stores cost little, and small tasks matter more
_LONG_SUM = 4096  # terms beyond which float32 loses digits that users would miss


def emit_formula(kernel: KernelBuilder, value: Value, store: Store | None = None) -> None:
    value, store = before_merging(kernel, value, store or kernel.store)

    def compute(index: Shape, mask: Mask, _: Plan) -> Expr:
        return kernel.load(value, index, mask)

    _emit_loops(kernel, value, (), compute, store)


def emit_reduction(kernel: KernelBuilder, node: ops.Reduction) -> None:
    terms = Terms(kernel, node)
    compute = partial(_reduce, kernel, terms)
    if axes := columns.find_axes(kernel, terms, compute):
        columns.emit_columns(kernel, terms, _start(node), *axes)
    else:
        _emit_loops(kernel, node, terms.extents, compute, kernel.store)


class ConcatByPiece(ops.Scheduled, ops.Concat):
    """One loop nest for each piece, so that no element tests which piece it is in."""

    rereads = False

    def contiguous_axes(self) -> Sequence[int | None]:
        return [None] * len(self.pieces)

    def vector_axis(self) -> None:
        return None

    def emit(self, kernel: KernelBuilder) -> None:
        start: Dim = 0
        for piece in self.pieces:

            def store(index: Shape, element: Expr, mask: Mask, at: Dim = start) -> None:
                kernel.store(replaced(index, self.axis, at + index[self.axis]), element, mask)

            emit_formula(kernel, piece, store)
            start += piece.shape[self.axis]


def concat_by_piece(node: ops.Concat, target: Target, choices: Choices) -> Value:
    return ConcatByPiece(node.pieces, node.axis)


def _emit_loops(
    kernel: KernelBuilder, value: Value, reduced: Shape, compute: Compute, store: Store
) -> None:
    if 0 in (shape := value.shape):
        return
    body, order = plans.body_and_order(kernel, shape, compute, store)
    plan = plans.choose(kernel, shape, reduced, body, order)
    plan, interior = with_interior(kernel, shape, body, plan)
    cost, lanes = plans.cycles_per_term(kernel, shape, reduced, body, plan), plan.lanes
    outer = [axis for axis in order if axis not in plan.inner]
    row = dims.product(shape[axis] for axis in plan.inner)
    per_task = max(1, int(_TASK_CYCLES / max(cost * dims.typical(dims.product(reduced)), 1 / 16)))
    cycles = dims.product(shape) * (dims.product(reduced) * max(1, round(16 * cost)) + 1) // 16
    strided = bool(plan.inner) and not plans.is_streaming(kernel, shape, body, plan)
    short = dims.typical(dims.product(reduced)) <= _FEW_TERMS
    if strided and short and (axes := plans.transposed_axes(kernel, value, compute, store, order)):
        along = Plan(axes.read, 0, kernel.target.lanes)
        emit_transposing(
            kernel, value, axes, lambda at, mask: compute(at, mask, along), store, cycles
        )
        return
    # Any other such kernel goes down a narrow strip, so that it reuses each line that it fetched.
    transposes = strided and bool(outer)
    per_task = min(per_task, _STRIP) if transposes and dims.typical(row) > 4 * _STRIP else per_task
    # A task is a piece of a long row, or several short rows.
    whole_rows = not plan.inner or (bool(outer) and dims.typical(row) <= per_task)
    if whole_rows:
        outer, last = outer[:-1], outer[-1:]
        split = dims.product(shape[axis] for axis in last)
        block = max(1, per_task // max(dims.typical(row), 1))
    else:
        split, block = row, dims.ceildiv(per_task, lanes) * lanes
    extents = [shape[axis] for axis in outer]
    piece_at = len(outer) - (transposes and not whole_rows)
    extents.insert(piece_at, dims.ceildiv(split, block))
    with kernel.parallel(extents, cycles) as task:
        positions = dict(zip(outer, task[:piece_at] + task[piece_at + 1 :]))
        first = task[piece_at] * block
        count = part_length(split, block, task[piece_at], 1 if whole_rows else lanes)
        with kernel.loop(count if whole_rows else 1) as step:
            if whole_rows:
                positions |= dict.fromkeys(last, first + step)
                first, count = 0, row
            for position, mask in kernel.vectors(count, lanes) if plan.inner else [(0, None)]:
                vector = (first + position) // lanes
                if len(plan.inner) > 1 and not whole_rows:  # divisions then cancel as in the trial
                    vector = kernel.bind(vector, dims.ceildiv(row, lanes))
                steps = (*(positions.get(axis, 0) for axis in range(len(shape))), vector)
                for case in inside_and_out(kernel, steps, interior if mask is None else {}):
                    body(index_of(shape, plan, case), mask, plan)


def _start(node: ops.Reduction) -> Expr:
    """What a total begins as, in the type that it is kept in."""
    dtype = wide = computed_as(node.dtype)
    count = dims.product(node.extents)
    if (dtype, node.combiner) == ("float32", "sum") and not dims.at_most(count, _LONG_SUM):
        wide = "float64"
    return literal(identity(node.combiner, dtype), "uint8" if dtype == "bool" else wide)


def _reduce(kernel: KernelBuilder, terms: Terms, index: Shape, mask: Mask, plan: Plan) -> Expr:
    node, start = terms.node, _start(terms.node)
    total = kernel.variable(start, plan.lanes)
    for inner, tail in _positions(kernel, terms.extents, plan.across, plan.lanes):
        term = terms.load(index, inner, expressions.both(mask, tail)).cast(start.dtype)
        kernel.assign(total, COMBINERS[node.combiner](total, kernel.let(masked(tail, term, start))))
    result = across_lanes(node.combiner, total) if plan.across else total
    return result.cast(computed_as(node.dtype))


def _positions(
    kernel: KernelBuilder, extents: Shape, across: int, lanes: int
) -> Iterator[tuple[Shape, Mask]]:
    if not extents:
        yield (), None
        return
    with kernel.loops(extents[: -max(across, 1)]) as outer:
        if across:
            flattened = extents[-across:]
            for position, tail in kernel.vectors(dims.product(flattened), lanes):
                yield (*outer, *unflatten(position, flattened)), tail
        else:
            short = isinstance(extents[-1], int) and extents[-1] < 8
            for position in kernel.unrolled(extents[-1], 8 if short else 1):
                yield (*outer, position), None
