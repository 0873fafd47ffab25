"""Group norm and instance norm, on the image as it lies.

A group is one row only if the channels are outermost, and convolutions put them innermost. Sums
along the image's lines, and arithmetic with one number for each channel, suit either order.
"""

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices


def _image(node: ops.Normalize) -> Value | None:
    """[batch, channels, ...], if each norm is over whole channels of such a tensor."""
    if node.axis != 2 or not node.centered:
        return None
    match node.x:
        case ops.Reshape(x, (batch, int(groups), *_)) if x.rank > 2 and x.shape[0] == batch:
            if isinstance(x.shape[1], int) and x.shape[1] % groups == 0:
                return x
    return node.x if node.rank > 3 else None


def _group_means(terms: Value, groups: Dim) -> Value:
    """[batch, groups, 1]."""
    (batch, _, *sizes), members = terms.shape, terms.shape[1] // groups
    lines = ops.Store(ops.Reduce(terms, "sum", (terms.rank - 1,)))
    grouped = ops.Reshape(lines, (batch, groups, members, *sizes[:-1]))
    total = ops.Reshape(ops.reduce(grouped, "sum", range(2, grouped.rank)), (batch, groups, 1))
    return total / ops.sizes([members * dims.product(sizes)], dtype=total.dtype)


def _per_channel(per_group: Value, x: Value) -> Value:
    """Stored, so that no kernel divides a vector of channels into groups."""
    (batch, channels, *sizes), groups = x.shape, per_group.shape[1]
    spread = ops.broadcast(per_group, (batch, groups, channels // groups))
    return ops.Store(ops.Reshape(spread, (batch, channels, *[1] * len(sizes))))


def by_channel(node: ops.Normalize, target: Target, choices: Choices) -> Value | None:
    if (x := _image(node)) is None:
        return None
    groups, wide = node.shape[1], "float64" if target.has_fast_float64 else "float32"
    mean = _per_channel(ops.cast(_group_means(ops.cast(x, wide), groups), x.dtype), x)
    # Spelt differently, the two subtractions each fuse with their reader and are never stored.
    variance = _group_means((distance := mean - x) * distance, groups)
    scale = _per_channel(1 / ops.Sqrt(variance + node.epsilon), x)
    return ops.reshape((x - mean) * scale, node.shape)
