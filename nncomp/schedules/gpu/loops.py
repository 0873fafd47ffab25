"""The schedule of every op that has only a formula: neighbouring threads, neighbouring results."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, below, is_contiguous, lane, literal
from nncomp.ir.ops.kinds import COMBINERS, identity
from nncomp.ir.types import any_index, computed_as, unflatten
from nncomp.ir.value import Value
from nncomp.schedules.gpu.tiles import RESIDENT_THREADS, THREADS, WARP
from nncomp.schedules.order import Store, Terms, before_merging, memory_order, read_axes

_RUN = 64  # terms that are summed apart before they join a total, so that float32 keeps its digits
_BUSY_THREADS = 512  # for each multiprocessor
_LARGE_BLOCK = 512  # threads. A card starts small blocks too slowly to keep its memory busy.
_MANY_TERMS = 1 << 20  # of all results, which are worth such blocks
_STRIP = 16  # elements


@contextlib.contextmanager
def each_thread(kernel: KernelBuilder, count: Dim) -> Iterator[Dim]:
    """A thread for each number in `range(count)`."""
    many = dims.typical(count) > kernel.target.multiprocessors * RESIDENT_THREADS
    threads = _LARGE_BLOCK if many else THREADS
    with kernel.blocks([dims.ceildiv(count, threads)], threads) as ((block,), thread):
        number = block * threads + thread
        with kernel.when(below(number, count)):
            yield kernel.bind(number, count)


def _index(shape: Shape, order: Sequence[int], flat: Dim) -> Shape:
    positions = dict(zip(order, unflatten(flat, [shape[axis] for axis in order])))
    return tuple(positions.get(axis, 0) for axis in range(len(shape)))


def _lanes(
    kernel: KernelBuilder, shape: Shape, order: Sequence[int], row: Dim, body: Callable
) -> int:
    """Each thread takes a vector if it stores one within a `row`, or all memory is contiguous."""
    size, lanes = dims.product(shape), kernel.target.lanes
    if size % lanes != 0:
        return 1
    flat = dims.symbol("probe", 0, size // lanes - 1) * lanes + lane(lanes)
    accesses = kernel.accesses_of(lambda: body(_index(shape, order, flat)))
    whole = row % lanes == 0
    return lanes if all(is_contiguous(x.offset) for x in accesses[-1 * whole :]) else 1


def _emit_each(kernel: KernelBuilder, shape: Shape, body: Callable[[Shape], None]) -> None:
    order = memory_order(kernel, shape, body)
    for axis in read_axes(kernel, shape, body):
        inner = order[order.index(axis) + 1 :]
        if dims.typical(dims.product(shape[at] for at in inner)) > 2 * _STRIP:
            _emit_strips(kernel, shape, order, len(order) - len(inner), body)
            return
    lanes = _lanes(kernel, shape, order, shape[order[-1]] if order else 1, body)
    with each_thread(kernel, dims.product(shape) // lanes) as number:
        body(_index(shape, order, number * lanes + lane(lanes)))


def _emit_strips(
    kernel: KernelBuilder, shape: Shape, order: Sequence[int], cut: int, body: Callable
) -> None:
    """For a result whose rows are the axes from `cut` on, and whose operand lies across them.

    A warp takes a short strip of several rows, and so uses all of each sector on both sides."""
    *outer, rows = (shape[axis] for axis in order[:cut])
    length = dims.product(shape[axis] for axis in order[cut:])
    lanes = _lanes(kernel, shape, order, length, body) if length % kernel.target.lanes == 0 else 1
    vectors, wide = length // lanes, _STRIP // lanes
    extents = dims.product(outer), dims.ceildiv(vectors, wide), rows, wide
    with each_thread(kernel, dims.product(extents)) as number:
        plane, strip, row, within = map(kernel.bind, unflatten(number, extents), extents)
        with kernel.when(below(vector := strip * wide + within, vectors)):
            start = _index(shape, order[:cut], plane * rows + row)
            rest = _index(shape, order[cut:], kernel.bind(vector, vectors) * lanes + lane(lanes))
            body(tuple(a + b for a, b in zip(start, rest)))


def emit_formula(kernel: KernelBuilder, value: Value, store: Store | None = None) -> None:
    value, place = before_merging(kernel, value, store or kernel.store)
    _emit_each(kernel, value.shape, lambda index: place(index, kernel.load(value, index), None))


def emit_reduction(kernel: KernelBuilder, node: ops.Reduction) -> None:
    """A thread for each result; or several, if results are few or their terms lie side by side."""
    terms = Terms(kernel, node)

    def alone(index: Shape) -> None:
        kernel.store(index, _reduce(kernel, terms, index, 0, 1).cast(computed_as(node.dtype)))

    results, length = (dims.typical(dims.product(sizes)) for sizes in (node.shape, node.extents))
    side_by_side = length >= WARP and _are_contiguous(kernel, terms)
    wanted = kernel.target.multiprocessors * _BUSY_THREADS // max(results, 1)
    threads = _LARGE_BLOCK if results * length >= _MANY_TERMS else THREADS
    parts = min(max(wanted, WARP * side_by_side), threads, length // 8)
    if parts < 4:
        _emit_each(kernel, node.shape, alone)
        return
    parts = 1 << parts.bit_length() - 1
    order, count = memory_order(kernel, node.shape, alone), node.type.size
    along, per_block = next(read_axes(kernel, node.shape, alone), None), threads // parts
    order.sort(key=lambda axis: axis == along)  # loads far outnumber stores
    with kernel.blocks([dims.ceildiv(count, per_block)], threads) as ((block,), thread):
        result, part = (
            (thread // parts, thread % parts)
            if side_by_side
            else (thread % per_block, thread // per_block)
        )
        number = block * per_block + result
        index = _index(node.shape, order, kernel.bind(dims.minimum(number, count - 1), count))
        partial = _reduce(kernel, terms, index, part, parts)
        partials = kernel.allocate_shared(threads, partial.dtype)
        kernel.write(partials, part * per_block + result, partial)
        kernel.barrier()
        with kernel.when(below(part, 1)), kernel.when(below(number, count)):
            total = kernel.variable(partial)
            with kernel.loop(parts - 1) as other:
                element = kernel.let(kernel.read(partials, (other + 1) * per_block + result))
                kernel.assign(total, COMBINERS[node.combiner](total, element))
            kernel.store(index, total.cast(computed_as(node.dtype)))


def _are_contiguous(kernel: KernelBuilder, terms: Terms) -> bool:
    index = any_index(terms.node.shape)
    accesses = kernel.accesses_of(lambda: terms.load(index, unflatten(lane(2), terms.extents)))
    return all(is_contiguous(access.offset) for access in accesses)


def _reduce(kernel: KernelBuilder, terms: Terms, index: Shape, part: Dim, parts: int) -> Expr:
    """Every `parts`-th term, from `part` on."""
    node = terms.node
    dtype = "uint8" if node.dtype == "bool" else computed_as(node.dtype)
    start, combine = identity(node.combiner, computed_as(node.dtype)), COMBINERS[node.combiner]
    fresh = functools.partial(
        kernel.variable, literal(start, dtype), max(map(dims.lanes, (0, *index)))
    )
    count = dims.product(node.extents)
    mine, total = dims.ceildiv(count - part, parts), fresh()
    with kernel.loop(dims.ceildiv(mine, _RUN)) as run:
        subtotal = fresh()
        with kernel.loop(dims.minimum(_RUN, mine - run * _RUN)) as step:
            inner = unflatten(kernel.bind((run * _RUN + step) * parts + part, count), terms.extents)
            term = kernel.let(terms.load(index, inner).cast(dtype))
            kernel.assign(subtotal, combine(subtotal, term))
        kernel.assign(total, combine(total, subtotal))
    return total
