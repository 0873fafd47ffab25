"""Loop peeling: the part of a loop nest that meets no padding gets its own code, without masks.

No mask is removed here. They fold away, because the indices of that part have tighter bounds.
A nest's `steps` are a position on each axis of its result, and then the number of a vector.
"""

from collections.abc import Iterator

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import indices_in, lane
from nncomp.ir.ops.indexing import within
from nncomp.ir.types import probes_of
from nncomp.schedules.cpu.plans import Body, Plan, index_at

_WIDEST_MARGIN = 64
_LEAST_SHARE = 0.4  # of the nest, to repay a second copy of its code

Interior = dict[int, tuple[int, Dim]]  # for the steps that it narrows, the first and their number


def index_of(shape: Shape, plan: Plan, steps: Shape) -> Shape:
    return index_at(shape, dict(enumerate(steps)), plan, steps[-1] * plan.lanes + lane(plan.lanes))


def with_interior(
    kernel: KernelBuilder, shape: Shape, body: Body, plan: Plan
) -> tuple[Plan, Interior]:
    """A row has no interior if it is flattened with others, or if its vectors are too long."""
    lanes = plan.lanes
    while plan.inner and lanes >= kernel.target.lanes:
        by_row = Plan(plan.inner[-1:], 0, lanes)
        if len(plan.inner) == 1 or shape[plan.inner[-1]] % lanes == 0:
            if not (tests := _tests(kernel, shape, body, by_row, {})):
                break
            interior = _interior(_probes(shape, by_row), tests)
            if interior and not _tests(kernel, shape, body, by_row, interior):
                return by_row, interior
        lanes //= 2
    return plan, {}


def _probes(shape: Shape, plan: Plan) -> list[dims.Symbol]:
    return probes_of((*shape, shape[plan.inner[0]] // plan.lanes))


def _tests(
    kernel: KernelBuilder, shape: Shape, body: Body, plan: Plan, interior: Interior
) -> set[Dim]:
    """What the masks within `interior` need to be negative."""
    steps = list(map(dims.of, _probes(shape, plan)))
    for axis, (first, count) in interior.items():
        steps[axis] = first + dims.symbol(f"probe{axis}", 0, count - 1)
    accesses = kernel.accesses_of(lambda: body(index_of(shape, plan, tuple(steps)), None, plan))
    return {test for access in accesses for test in indices_in(access.mask)}


def _interior(probes: list[dims.Symbol], tests: set[Dim]) -> Interior:
    def margin(probe: dims.Symbol, end: Dim, direction: int, test: Dim) -> int:
        tried = (dims.substitute(test, {probe: end + direction * n}) for n in range(_WIDEST_MARGIN))
        return next((n for n, value in enumerate(tried) if dims.at_most(value, -1)), 0)

    interior, share = {}, 1.0
    for axis, probe in enumerate(probes):
        own, size = [test for test in tests if probe in dims.symbols(test)], probe.upper + 1
        before = max((margin(probe, 0, 1, test) for test in own), default=0)
        after = max((margin(probe, probe.upper, -1, test) for test in own), default=0)
        if before or after:
            interior[axis] = before, size - before - after
            share *= max(1 - (before + after) / max(dims.typical(size), 1), 0)
    return interior if share >= _LEAST_SHARE else {}


def inside_and_out(kernel: KernelBuilder, steps: Shape, interior: Interior) -> Iterator[Shape]:
    """The same steps, in a branch for the interior and then in one for the rest."""
    moved = {axis: steps[axis] - first for axis, (first, _) in interior.items()}
    if (inside := within(list(moved.values()), [count for _, count in interior.values()])) is None:
        yield steps
        return
    with kernel.when(inside := kernel.let(inside)):
        bound = {axis: first + kernel.bind(moved[axis], n) for axis, (first, n) in interior.items()}
        yield tuple(bound.get(*step) for step in enumerate(steps))
    with kernel.when(~inside):
        yield steps
