"""Axes that a model gives at run time. Only their number is known, so sizes depend on data."""

import functools
from collections.abc import Sequence

from nncomp.frontend.onnx.node import Node
from nncomp.ir import dims, ops
from nncomp.ir.value import Value


def are_computed(node: Node, axes: Value | None) -> bool:
    return bool(axes and axes.type.size != 0 and not isinstance(node.fold(axes), ops.Constant))


def by_axis(axes: Value, entries: Value, default: Value, rank: int) -> Value:
    """Gives a vector of `rank` that has `entries` at `axes`, and elsewhere the default."""
    return ops.scatter_points(ops.broadcast(default, (rank,)), [ops.flat(axes)], entries)


def chosen(axes: Value, rank: int) -> Value:
    return by_axis(axes, ops.constant(True), ops.constant(False), rank)


def _shape(x: Value) -> Value:
    return ops.sizes(x.shape, (x.rank,))


def _reshaped(node: Node, x: Value, sizes: Value) -> Value:
    return ops.Reshape(x, tuple(node.computed(sizes, "shape")))


def squeezed(node: Node, x: Value, axes: Value) -> Value:
    kept, _ = ops.true_positions(ops.Not(chosen(axes, x.rank)))
    return _reshaped(
        node, x, ops.Gather(_shape(x), ops.Slice(kept, 0, 0, x.rank - axes.type.size), 0)
    )


def unsqueezed(node: Node, x: Value, axes: Value) -> Value:
    (rank,) = dims.static([x.rank + axes.type.size])
    kept, _ = ops.true_positions(ops.Not(chosen(axes, rank)))
    sizes = ops.sizes([1] * rank, (rank,))
    return _reshaped(node, x, by_axis(ops.Slice(kept, 0, 0, x.rank), _shape(x), sizes, rank))


def split_for_reducing(node: Node, x: Value, axes: Value) -> tuple[Value, Sequence[int]]:
    """Each axis becomes one that is kept and one that is reduced, of which one has size 1."""
    flags, one = chosen(axes, x.rank), ops.sizes([1])
    halves = ops.Where(flags, one, _shape(x)), ops.Where(flags, _shape(x), one)
    pairs = zip(*(node.computed(half, "shape") for half in halves))
    return ops.Reshape(x, tuple(size for pair in pairs for size in pair)), range(1, 2 * x.rank, 2)


def around(node: Node, x: Value, axis: Value, rank: int) -> Value:
    """Gives [before, the axis, after, ...] in place of the first `rank` axes."""
    place = ops.checked_positions(ops.reshape(axis, ()), x.rank)
    numbers, sizes = ops.Iota(rank), ops.sizes(x.shape[:rank], (rank,))
    parts = numbers < place, ops.Equal(numbers, place), numbers > place
    product = functools.partial(ops.reduce, kind="product", axes=[0])
    merged = (node.size(product(ops.Where(part, sizes, sizes.like(1)))) for part in parts)
    return ops.Reshape(x, (*merged, *x.shape[rank:]))
