"""Chooses the axes of a loop nest's vectors.

That depends on everything that was fused, so each choice is built once as a trial, and the one
whose memory accesses are cheapest wins.
"""

import functools
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    Expr,
    Load,
    Mask,
    Variable,
    indices_in,
    is_contiguous,
    lane,
    short_stride,
)
from nncomp.ir.kernel.statements import Write
from nncomp.ir.types import any_index, computed_as, unflatten
from nncomp.ir.value import Value
from nncomp.schedules.cpu.transposing import Axes
from nncomp.schedules.order import Store, memory_order

_FAR = 256  # elements
# In cycles, where a contiguous vector costs 1.
_GATHER_COST, _DIVISION_COST = 1.5, 4  # for each lane
_VECTOR_LOOP_COST = 8  # to start one, and for its tail
_EVICTION_FACTOR = 1.5


@dataclass(frozen=True)
class Plan:
    """The `inner` axes are flattened into one vector loop. With none, the result is scalar, and
    a reduction instead flattens its last `across` axes into a vector loop."""

    inner: tuple[int, ...]
    across: int = 0
    lanes: int = 1


Body = Callable[[Shape, Mask, Plan], object]
Compute = Callable[[Shape, Mask, Plan], Expr]


def body_and_order(
    kernel: KernelBuilder, shape: Shape, compute: Compute, store: Store
) -> tuple[Body, list[int]]:
    """What stores one computed vector, and the axes in the order of the memory that it writes."""

    def body(index: Shape, mask: Mask, plan: Plan) -> None:
        store(index, compute(index, mask, plan), mask)

    return body, memory_order(kernel, shape, lambda index: body(index, None, Plan(())))


def choose(
    kernel: KernelBuilder, shape: Shape, reduced: Shape, body: Body, order: list[int]
) -> Plan:
    if (lanes := kernel.target.lanes) == 1:  # with no vectors to fill, plain nested loops
        return Plan(tuple(order[-1:]))
    plans = [Plan(tuple(order[start:]), 0, lanes) for start in range(len(order))]
    plans += [Plan((axis,), 0, lanes) for axis in order[:-1]]
    plans += [Plan((), across, lanes if across else 1) for across in range(len(reduced) + 1)]
    plan = min(plans, key=lambda plan: cycles_per_term(kernel, shape, reduced, body, plan))
    # A long vector is several independent ones, which hides the latency of a sum or an activation.
    length = _vector_extent(shape, reduced, plan)
    for longer in (replace(plan, lanes=factor * lanes) for factor in (4, 2)):
        fits = length % longer.lanes == 0 or dims.typical(length) >= 8 * longer.lanes
        if fits and plan.lanes > 1 and _is_plain(kernel, shape, body, longer):
            return longer
    return plan


def longest_run(
    kernel: KernelBuilder, shape: Shape, least: int, runs: Iterable[list[int]], body: Body
) -> tuple[int, ...]:
    """Of the runs of axes along which `body` streams through at least `least` elements."""
    for run in sorted(map(tuple, runs), key=len, reverse=True):
        filled = dims.typical(dims.product(shape[axis] for axis in run)) >= least
        if filled and _is_plain(kernel, shape, body, Plan(run, 0, kernel.target.lanes)):
            return run
    return ()


def transposed_axes(
    kernel: KernelBuilder, value: Value, compute: Compute, store: Store, order: list[int]
) -> Axes | None:
    """For `emit_transposing`, if each side has a run of axes along which it streams."""
    shape, lanes = value.shape, kernel.target.lanes
    longest = functools.partial(longest_run, kernel, shape, lanes)

    def store_alone(index: Shape, mask: Mask, _: Plan) -> None:
        store(index, Variable(computed_as(value.dtype), lanes, "unused"), mask)

    ends = itertools.combinations(range(len(order)), 2)
    if not (read := longest((order[start:end] for start, end in ends), compute)):
        return None
    starts = range(order.index(read[-1]) + 1, len(order))
    written = longest((order[start:] for start in starts), store_alone)
    outer = tuple(axis for axis in order if axis not in read + written)
    return Axes(outer, read, written) if written else None


def index_at(shape: Shape, positions: dict[int, Dim], plan: Plan, flat: Dim) -> Shape:
    inner = dict(zip(plan.inner, unflatten(flat, [shape[axis] for axis in plan.inner])))
    return tuple((positions | inner).get(axis, 0) for axis in range(len(shape)))


def _trial(kernel: KernelBuilder, shape: Shape, body: Body, plan: Plan) -> list[Load | Write]:
    row, lanes = dims.product(shape[axis] for axis in plan.inner), plan.lanes
    probes = dict(enumerate(any_index(shape)))
    position = dims.symbol("probe", 0, dims.ceildiv(row, lanes) - 1) * lanes + lane(lanes)
    return kernel.accesses_of(lambda: body(index_at(shape, probes, plan, position), None, plan))


def is_streaming(kernel: KernelBuilder, shape: Shape, body: Body, plan: Plan) -> bool:
    return all(is_contiguous(access.offset) for access in _trial(kernel, shape, body, plan))


def _is_plain(kernel: KernelBuilder, shape: Shape, body: Body, plan: Plan) -> bool:
    accesses = _trial(kernel, shape, body, plan)
    return all(is_contiguous(x.offset) and not _vector_divisions(x) for x in accesses)


def _is_far_flung(offset: Dim) -> bool:
    """Whether neighbouring lanes lie far apart."""
    (number,) = dims.symbols(lane(dims.lanes(offset)))
    step = dims.substitute(offset, {number: 1}) - dims.substitute(offset, {number: 0})
    return abs(dims.typical(step)) > _FAR


def _vector_divisions(access: Load | Write) -> int:
    """In its offset or its mask, as when a vector may straddle two pixels of a padded image.
    One of the lane number alone is a constant."""
    atoms = {x for dim in (access.offset, *indices_in(access.mask)) for x in dims.atoms(dim)}
    calls = (dims.of(x) for x in atoms if isinstance(x, dims.Call))
    return sum(
        dims.lanes(x) > 1 and dims.symbols(x) != dims.symbols(lane(dims.lanes(x))) for x in calls
    )


def _vector_extent(shape: Shape, reduced: Shape, plan: Plan) -> Dim:
    return dims.product(reduced[-plan.across :] if plan.across else (shape[a] for a in plan.inner))


def cycles_per_term(
    kernel: KernelBuilder, shape: Shape, reduced: Shape, body: Body, plan: Plan
) -> float:
    terms, lanes, per_vector = max(dims.typical(dims.product(reduced)), 1), plan.lanes, 1.0
    for access in (accesses := _trial(kernel, shape, body, plan)):
        cost = (
            dims.ceildiv(lanes, kernel.target.lanes)
            if is_contiguous(access.offset)
            else _GATHER_COST * lanes
        )
        if isinstance(access, Load) and (stride := short_stride(access.offset)):
            cost = 1 + abs(stride)
        cost += _DIVISION_COST * lanes * _vector_divisions(access)
        per_vector += cost / (terms if isinstance(access, Write) else 1)
    length = max(dims.typical(extent := _vector_extent(shape, reduced, plan)), 1)
    vectors = [x.offset for x in accesses if dims.lanes(x.offset) > 1]
    if plan.inner and vectors and all(map(_is_far_flung, vectors)):
        # The lanes evict each other from the cache. If symbolic, they are often a batch of one.
        per_vector *= _EVICTION_FACTOR
        length = length if isinstance(extent, int) else 1
    overhead = _VECTOR_LOOP_COST if lanes > 1 else 1
    return (per_vector * dims.ceildiv(length, lanes) + overhead) / length
