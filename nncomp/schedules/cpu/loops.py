"""The schedule of every op that has only a formula: parallel loops around one vector loop.

Which axis to vectorise depends on everything that was fused, so each choice is built once as a
trial, and the one whose memory accesses are cheapest wins.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder, part_length
from nncomp.ir.kernel.expressions import (
    Expr,
    Load,
    Mask,
    Variable,
    across_lanes,
    is_contiguous,
    is_every_other,
    lane,
    literal,
    masked,
)
from nncomp.ir.kernel.statements import Write
from nncomp.ir.ops.kinds import COMBINERS, identity
from nncomp.ir.target import Target
from nncomp.ir.types import computed_as, replaced, unflatten
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu.transposing import Axes, emit_transposing
from nncomp.schedules.order import Terms, memory_order

_TASK_CYCLES = 2048
_STRIP = 32
_FEW_TERMS = 32  # with more, scattered stores cost little, and small tasks matter more
_LONG_SUM = 4096  # terms beyond which float32 loses digits that users would miss


@dataclass(frozen=True)
class _Plan:
    """The `inner` axes are flattened into one vector loop. With none, the result is scalar, and
    a reduction instead flattens its last `across` axes into a vector loop."""

    inner: tuple[int, ...]
    across: int = 0
    lanes: int = 1


Body = Callable[[Shape, Mask, _Plan], object]
Compute = Callable[[Shape, Mask, _Plan], Expr]
Store = Callable[[Shape, Expr, Mask], None]


def emit_formula(kernel: KernelBuilder, value: Value, store: Store | None = None) -> None:
    def compute(index: Shape, mask: Mask, _: _Plan) -> Expr:
        return kernel.load(value, index, mask)

    _emit_loops(kernel, value, (), compute, store or kernel.store)


def emit_reduction(kernel: KernelBuilder, node: ops.Reduction) -> None:
    terms = Terms(kernel, node)
    _emit_loops(kernel, node, terms.extents, partial(_reduce, kernel, terms), kernel.store)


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


def _choose_plan(
    kernel: KernelBuilder, shape: Shape, reduced: Shape, body: Body, order: list[int]
) -> _Plan:
    if (lanes := kernel.target.lanes) == 1:  # with no vectors to fill, plain nested loops
        return _Plan(tuple(order[-1:]))
    plans = [_Plan(tuple(order[start:]), 0, lanes) for start in range(len(order))]
    plans += [_Plan((axis,), 0, lanes) for axis in order[:-1]]
    plans += [_Plan((), across, lanes if across else 1) for across in range(len(reduced) + 1)]
    plan = min(plans, key=lambda plan: _cycles_per_term(kernel, shape, reduced, body, plan))
    # A long vector is several independent ones, which hides the latency of a sum or an activation.
    length = _vector_extent(shape, reduced, plan)
    for longer in (replace(plan, lanes=factor * lanes) for factor in (4, 2)):
        fits = length % longer.lanes == 0 or dims.typical(length) >= 8 * longer.lanes
        if fits and plan.lanes > 1 and _is_plain(kernel, shape, body, longer):
            return longer
    return plan


def _transposed_axes(
    kernel: KernelBuilder, value: Value, compute: Compute, store: Store, order: list[int]
) -> Axes | None:
    """For `emit_transposing`, if each side has a run of axes along which it streams."""
    shape, lanes = value.shape, kernel.target.lanes

    def longest(runs: Iterable[list[int]], body: Body) -> tuple[int, ...]:
        for run in sorted(map(tuple, runs), key=len, reverse=True):
            filled = dims.typical(dims.product(shape[axis] for axis in run)) >= lanes
            if filled and _is_plain(kernel, shape, body, _Plan(run, 0, lanes)):
                return run
        return ()

    def store_alone(index: Shape, mask: Mask, _: _Plan) -> None:
        store(index, Variable(computed_as(value.dtype), lanes, "unused"), mask)

    ends = itertools.combinations(range(len(order)), 2)
    if not (read := longest((order[start:end] for start, end in ends), compute)):
        return None
    starts = range(order.index(read[-1]) + 1, len(order))
    written = longest((order[start:] for start in starts), store_alone)
    outer = tuple(axis for axis in order if axis not in read + written)
    return Axes(outer, read, written) if written else None


def _emit_loops(
    kernel: KernelBuilder, value: Value, reduced: Shape, compute: Compute, store: Store
) -> None:
    def body(index: Shape, mask: Mask, plan: _Plan) -> None:
        store(index, compute(index, mask, plan), mask)

    if 0 in (shape := value.shape):
        return
    order = memory_order(kernel, shape, lambda index: body(index, None, _Plan(())))
    plan = _choose_plan(kernel, shape, reduced, body, order)
    cost, lanes = _cycles_per_term(kernel, shape, reduced, body, plan), plan.lanes
    outer = [axis for axis in order if axis not in plan.inner]
    row = dims.product(shape[axis] for axis in plan.inner)
    per_task = max(1, int(_TASK_CYCLES / max(cost * dims.typical(dims.product(reduced)), 1 / 16)))
    cycles = dims.product(shape) * (dims.product(reduced) * max(1, round(16 * cost)) + 1) // 16
    strided = bool(plan.inner) and not _is_streaming(kernel, shape, body, plan)
    short = dims.typical(dims.product(reduced)) <= _FEW_TERMS
    if strided and short and (axes := _transposed_axes(kernel, value, compute, store, order)):
        along = _Plan(axes.read, 0, kernel.target.lanes)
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
        split, block = row, -(-per_task // lanes) * lanes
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
                body(_index(shape, positions, plan, first + position), mask, plan)


def _index(shape: Shape, positions: dict[int, Dim], plan: _Plan, flat: Dim) -> Shape:
    inner = dict(zip(plan.inner, unflatten(flat, [shape[axis] for axis in plan.inner])))
    return tuple((positions | inner).get(axis, 0) for axis in range(len(shape)))


def _trial(kernel: KernelBuilder, shape: Shape, body: Body, plan: _Plan) -> list[Load | Write]:
    row, lanes = dims.product(shape[axis] for axis in plan.inner), plan.lanes
    probes = {axis: dims.symbol(f"probe{axis}", 0, size - 1) for axis, size in enumerate(shape)}
    position = dims.symbol("probe", 0, dims.ceildiv(row, lanes) - 1) * lanes + lane(lanes)
    return kernel.accesses_of(lambda: body(_index(shape, probes, plan, position), None, plan))


def _is_streaming(kernel: KernelBuilder, shape: Shape, body: Body, plan: _Plan) -> bool:
    return all(is_contiguous(access.offset) for access in _trial(kernel, shape, body, plan))


def _is_plain(kernel: KernelBuilder, shape: Shape, body: Body, plan: _Plan) -> bool:
    accesses = _trial(kernel, shape, body, plan)
    return all(is_contiguous(x.offset) and not _vector_divisions(x) for x in accesses)


def _vector_divisions(access: Load | Write) -> int:
    """In its offset or its mask, as when a vector may straddle two pixels of a padded image."""

    def indices(x: Mask) -> list[Dim]:
        if isinstance(x, expressions.Apply):
            return [dim for argument in x.arguments for dim in indices(argument)]
        return [x.dim] if isinstance(x, expressions.Index) else []

    atoms = {x for dim in (access.offset, *indices(access.mask)) for x in dims.atoms(dim)}
    return sum(isinstance(x, dims.Call) and dims.lanes(dims.of(x)) > 1 for x in atoms)


def _vector_extent(shape: Shape, reduced: Shape, plan: _Plan) -> Dim:
    return dims.product(reduced[-plan.across :] if plan.across else (shape[a] for a in plan.inner))


def _cycles_per_term(
    kernel: KernelBuilder, shape: Shape, reduced: Shape, body: Body, plan: _Plan
) -> float:
    terms, lanes, per_vector = max(dims.typical(dims.product(reduced)), 1), plan.lanes, 1.0
    for access in _trial(kernel, shape, body, plan):
        cost = -(-lanes // kernel.target.lanes) if is_contiguous(access.offset) else 1.5 * lanes
        cost = 3 if isinstance(access, Load) and is_every_other(access.offset) else cost
        cost += 4 * lanes * _vector_divisions(access)
        per_vector += cost / (terms if isinstance(access, Write) else 1)
    length = max(dims.typical(_vector_extent(shape, reduced, plan)), 1)
    return (per_vector * -(-length // lanes) + (8 if lanes > 1 else 1)) / length


def _reduce(kernel: KernelBuilder, terms: Terms, index: Shape, mask: Mask, plan: _Plan) -> Expr:
    node = terms.node
    dtype = wide = computed_as(node.dtype)
    count = dims.product(node.extents)
    if (dtype, node.combiner) == ("float32", "sum") and not dims.at_most(count, _LONG_SUM):
        wide = "float64"
    wide = "uint8" if dtype == "bool" else wide
    start = identity(node.combiner, dtype)
    total = kernel.variable(literal(start, wide), plan.lanes)
    for inner, tail in _positions(kernel, terms.extents, plan.across, plan.lanes):
        term = terms.load(index, inner, expressions.both(mask, tail)).cast(wide)
        kernel.assign(total, COMBINERS[node.combiner](total, kernel.let(masked(tail, term, start))))
    return (across_lanes(node.combiner, total) if plan.across else total).cast(dtype)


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
