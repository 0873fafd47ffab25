"""Ops that several front ends need, written in terms of others."""

import collections
from collections.abc import Callable, Sequence

from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.errors import MisfitError
from nncomp.ir.ops.assigning import scatter_as_slices
from nncomp.ir.ops.elementwise import (
    Equal,
    Minimum,
    Mod,
    Not,
    Where,
    cast,
    clip,
)
from nncomp.ir.ops.indexing import Gather, GatherElements, Pad
from nncomp.ir.ops.kinds import identity
from nncomp.ir.ops.reductions import reduce
from nncomp.ir.ops.serial import Cumulate, ScatterRows
from nncomp.ir.ops.sorting import TopPositions
from nncomp.ir.ops.sources import Iota, sizes
from nncomp.ir.ops.stretching import stretchable, stretched
from nncomp.ir.ops.views import Reshape, Slice, Transpose, along, behind_views, broadcast, reshape
from nncomp.ir.ops.windows import Pool
from nncomp.ir.types import any_index, replaced
from nncomp.ir.value import Value


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    order.insert(destination % x.rank, order.pop(source))
    return Transpose(x, tuple(order))


def flip(x: Value, axis: int) -> Value:
    return Slice(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


def pick(x: Value, axis: int, position: Dim) -> Value:
    """One position of an axis, without that axis."""
    axis %= x.rank
    return Reshape(Slice(x, axis, position, 1), x.shape[:axis] + x.shape[axis + 1 :])


def positions(x: Value, axis: int) -> Value:
    """Each element's own position along an axis, shaped to broadcast to `x`."""
    return along(Iota(x.shape[axis]), axis % x.rank, x.rank)


def cumulate(
    x: Value, kind: str, axis: int, exclusive: bool = False, reverse: bool = False
) -> Value:
    y: Value = Cumulate(flip(x, axis) if reverse else x, kind, axis)
    if exclusive:
        nothing = (0,) * x.rank
        y = Pad(y, y.like(identity(kind, y.dtype)), replaced(nothing, axis, 1), nothing)
        y = Slice(y, axis, 0, x.shape[axis])
    return flip(y, axis) if reverse else y


def top(x: Value, count: Dim, axis: int, largest: bool) -> tuple[Value, Value]:
    """The best elements along an axis in order, and their positions."""
    found = move_axis(TopPositions(move_axis(x, axis, -1), count, largest), -1, axis)
    return GatherElements(x, found, axis), found


def place_among(rows: Value, x: Value, after_equals: bool) -> Value:
    """A binary search in one sorted row, or in one for each row of `x`. A NaN goes last."""
    length, found = sizes([rows.shape[-1]]), broadcast(sizes([0]), x.shape)
    look_up = Gather if rows.rank == 1 else GatherElements
    for power in reversed(range(dims.bounds(rows.shape[-1])[1].bit_length())):
        further = Minimum(found + (1 << power), length)
        last = look_up(rows, further - 1, rows.rank - 1)
        found = Where(last > x if after_equals else last >= x, found, further)
    return found


def adaptive_pool(x: Value, counts: Sequence[Dim], kind: str) -> Value:
    """The "mean" or "max" of that many bins along each of the last axes."""
    if all(count == 1 for count in counts):
        return reduce(x, kind, range(-len(counts), 0))
    for axis, count in enumerate(counts, x.rank - len(counts)):
        x = move_axis(_reduced_bins(move_axis(x, axis, -1), count, kind), -1, axis)
    return x


def _reduced_bins(x: Value, count: Dim, kind: str) -> Value:
    """Along the last axis. Bins may overlap, and differ in length."""
    if count != 0 and x.shape[-1] % count == 0:
        equal = Reshape(x, (*x.shape[:-1], count, x.shape[-1] // count))
        return pick(reduce(equal, kind, [-1]), -1, 0)
    size, parts = sizes([x.shape[-1]]), sizes([count])
    bins = along(Iota(count), 0, 2)
    first, end = bins * size / parts, ((bins + 1) * size - 1) / parts + 1
    positions = first + Iota(dims.ceildiv(x.shape[-1], count) + 1)
    seen = Gather(x, Minimum(positions, end - 1), x.rank - 1)
    if kind == "max":
        return pick(reduce(seen, "max", [-1]), -1, 0)
    totals = reduce(Where(positions < end, seen, x.like(0)), "sum", [-1])
    return pick(totals / cast(end - first, x.dtype), -1, 0)


def positions_of_maxima(pool: Pool) -> Value:
    """Where in its own image, counted row by row, each result of a max pool first lies."""
    seen, place, inside = pool.x, sizes([0]), sizes([1], (), "bool")
    for number, (size, count) in enumerate(zip(pool.x.shape[2:], pool.shape[2:])):
        starts = along(Iota(count), 0, 2) * pool.strides[number] - sizes([pool.before[number]])
        at = starts + Iota(pool.taps[number]) * pool.dilations[number]
        seen = Gather(seen, clip(at, 0, sizes([size - 1])), 2 + 2 * number)
        at = Reshape(at, (*at.shape, *(1, 1) * (pool.rank - 3 - number)))
        place, inside = place * sizes([size]) + at, inside & (at >= 0) & (at < sizes([size]))
    best = Reshape(pool, (*pool.shape[:2], *(n for count in pool.shape[2:] for n in (count, 1))))
    found = inside & (Equal(seen, best) | Not(Equal(seen, seen)))
    places = Where(found, place, place.like(dims.MAX_SYMBOLIC_SIZE**2))
    return Reshape(reduce(places, "min", range(3, seen.rank, 2)), pool.shape)


def checked_positions(indices: Value, size: Dim) -> Value:
    """Counted from the start. One that is out of range fails the run."""
    return Gather(Iota(size), indices, 0)


def scatter_points(
    x: Value, points: Sequence[Value], updates: Value, kind: str = "replace"
) -> Value:
    """`points` has a position on each of the leading axes, in tensors that broadcast together."""
    rows = sizes([0])
    for indices, size in zip(points, x.shape):
        rows = rows * sizes([size]) + checked_positions(indices, size)
    count, width = rows.type.size, dims.product(x.shape[len(points) :])
    updates = broadcast(updates, rows.shape + x.shape[len(points) :])
    if kind == "replace" and (assigned := scatter_as_slices(x, points, updates)):
        return assigned
    updates = reshape(updates, (count, width))
    matrix = reshape(x, (dims.product(x.shape[: len(points)]), width))
    return reshape(ScatterRows(matrix, reshape(rows, (count,)), updates, kind), x.shape)


def scatter_elements(
    x: Value, indices: Value, updates: Value, axis: int, kind: str = "replace"
) -> Value:
    """Along the axes over which `indices` was only expanded, elements move together as rows."""
    rows = [at for at in range(x.rank) if at != axis and _is_expanded(indices, at, x.shape[at])]
    if not dims.at_most(x.type.size, 4 * indices.type.size):  # too few to repay a transposition
        rows = [at for at in rows if {*range(at, x.rank)} <= {*rows}]
    others = [at for at in range(x.rank) if at not in rows]
    order = (*others, *rows)
    if rows:
        x, updates = (Transpose(y, order) for y in (x, broadcast(updates, indices.shape)))
        for at in reversed(rows):
            indices = pick(indices, at, 0)
    points = [indices if at == axis else positions(indices, n) for n, at in enumerate(others)]
    y = scatter_points(x, points, updates, kind)
    return Transpose(y, tuple(map(order.index, range(x.rank)))) if rows else y


def _is_expanded(x: Value, axis: int, length: Dim) -> bool:
    """Whether an axis has this length, and shows the same elements at each of its positions."""
    if x.shape[axis] != length or 0 in x.shape or not dims.at_most(2, length):
        return False
    index = any_index(x.shape)
    return dims.as_atom(index[axis]) not in dims.symbols(*behind_views(x, index)[1])


def true_positions(flags: Value) -> tuple[Value, Value]:
    """The positions of a vector's true elements, then zeros up to its length; and how many."""
    (length,), ones = flags.shape, cast(flags, "int64")
    places = Cumulate(ones, "sum", 0) * ones - 1  # a false element goes nowhere
    column = Reshape(Iota(length), (length, 1))
    found = ScatterRows(broadcast(ones.like(0), column.shape), places, column)
    return Reshape(found, (length,)), Reshape(reduce(ones, "sum", [0]), ())


def coordinates(flat: Value, shape: dims.Shape) -> list[Value]:
    """On each axis, from positions in the flattened tensor."""
    strides = (dims.maximum(dims.product(shape[axis + 1 :]), 1) for axis in range(len(shape)))
    return [
        Mod(flat / sizes([stride]), sizes([dims.maximum(size, 1)]))
        for stride, size in zip(strides, shape)
    ]


def einsum(
    equation: str, operands: Sequence[Value], meet: Callable[[Dim, Dim], Dim] | None = None
) -> Value:
    """From left to right, as one matrix product for each pair.

    With `meet`, which gives the size that two broadcast to, the axes of the result may stretch.
    """
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [term.replace("...", ".") for term in left.split(",")]
    hidden = max(
        (x.rank - len(t) + 1 for t, x in zip(terms, operands, strict=True) if "." in t), default=0
    )
    dots = "".join(chr(0x100 + number) for number in range(hidden))
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [
        t.replace(".", dots[hidden - (x.rank - len(t) + 1) :]) for t, x in zip(terms, operands)
    ]
    wanted = right.replace("...", dots)
    if any(len(t) != x.rank for t, x in zip(terms, operands)) or not set(wanted) <= set(
        "".join(terms)
    ):
        raise MisfitError(f"the equation {equation!r} does not fit its operands")
    extents: dict[str, Dim] = collections.defaultdict(lambda: 1)
    for term, x in zip(terms, operands):
        for label, size in zip(term, x.shape):
            if (
                meet
                and label in wanted
                and not dims.at_most(size, 1)
                and not dims.at_most(extents[label], 1)
            ):
                extents[label] = meet(extents[label], size)
            elif extents[label] == 1 or not dims.at_most(size, 1):
                extents[label] = size

    def arranged(x: Value, labels: str, *groups: str) -> Value:
        """With one axis for each group of labels, and summed over any other label."""
        shape = [extents[label] for label in labels]
        x = stretchable(x, shape)
        free = [n if meet and c in wanted else own for c, n, own in zip(labels, shape, x.shape)]
        x = broadcast(stretched(x, free), shape)
        while repeated := next((label for label in labels if labels.count(label) > 1), None):
            first, second, size = labels.index(repeated), labels.rindex(repeated), extents[repeated]
            x = move_axis(move_axis(x, second, -1), first, -1)
            x = Slice(
                Reshape(x, (*x.shape[:-2], size * size)),
                x.rank - 2,
                0,
                size,
                dims.static([size])[0] + 1,
            )
            labels = labels[:first] + labels[first + 1 : second] + labels[second + 1 :] + repeated
        kept = "".join(groups)
        summed = [axis for axis, label in enumerate(labels) if label not in kept]
        x = reduce(x, "sum", summed) if summed else x
        x = Transpose(x, (*map(labels.index, kept), *summed))
        return Reshape(
            x, tuple(dims.product(extents[label] for label in group) for group in groups)
        )

    result, labels = operands[0], terms[0]
    for number, (other, theirs) in enumerate(zip(operands[1:], terms[1:]), 2):
        later = set(wanted + "".join(terms[number:]))
        groups: dict[tuple[bool, ...], str] = collections.defaultdict(str)
        for label in dict.fromkeys(labels + theirs):
            groups[label in labels, label in theirs, label in later] += label
        batch, depth = groups[True, True, True], groups[True, True, False]
        rows, columns = groups[True, False, True], groups[False, True, True]
        result = arranged(result, labels, batch, rows, depth) @ arranged(
            other, theirs, batch, depth, columns
        )
        labels = batch + rows + columns
        result = Reshape(result, tuple(extents[label] for label in labels))
    return arranged(result, labels, *wanted)
