"""Rules that remove work, or give one spelling to what has several."""

import math
from dataclasses import replace

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.folding import ConstantFolder
from nncomp.ir.graph import Graph
from nncomp.ir.limits import MAX_RANK
from nncomp.ir.ops import Add, Broadcast, Constant, Div, Mul, Reshape, Sub, Transpose, scalar
from nncomp.ir.ops.formulas import element_formula, is_within
from nncomp.ir.ops.stretching import stretched
from nncomp.ir.ops.views import SlidingWindows
from nncomp.ir.types import FLOATS, HALVES, probes_of
from nncomp.ir.value import Value
from nncomp.passes.engine import has_one_user, rewrite, rule

_MOST_MERGED = 512  # pieces, since each step of a loop lists them all again


@rule(Reshape, Broadcast, Transpose, ops.Slice, ops.Pad, ops.PadByBorder, ops.Cast, ops.Concat)
def drop_identity(node: Value) -> Value | None:
    match node:
        case Transpose(x, permutation) if list(permutation) == sorted(permutation):
            return x
        case ops.Slice(x, _, 0, _, 1) | Reshape(x) | Broadcast(x) | ops.Pad(x) | ops.Cast(x):
            return x if (x.dtype, x.shape) == (node.dtype, node.shape) else None
        case ops.PadByBorder(x) if x.shape == node.shape:
            return x
        case ops.Concat(pieces, axis):
            kept = tuple(piece for piece in pieces if piece.shape[axis] != 0) or pieces[:1]
            if len(kept) == 1:
                return kept[0]
            return ops.Concat(kept, axis) if len(kept) < len(pieces) else None
    return None


@rule(Reshape, Transpose)
def merge_views(node: Value) -> Value | None:
    match node:
        case Reshape(Reshape(x), sizes):
            return ops.reshape(x, sizes)
        case Transpose(Transpose(x, inner), outer):
            return Transpose(x, tuple(inner[axis] for axis in outer))
    return None


@rule(ops.Concat)
def merge_concats(node: ops.Concat) -> Value | None:
    """A result that a loop extends in each step is then copied once."""
    if type(node) is not ops.Concat:  # a scheduled one keeps its pieces
        return None
    pieces: list[Value] = []
    for x in node.pieces:
        if type(x) is ops.Concat and x.axis == node.axis and has_one_user(x):
            pieces += x.pieces if node.pieces.count(x) == 1 else [x]
        else:
            pieces.append(x)
    merged = len(node.pieces) < len(pieces) <= _MOST_MERGED
    return ops.Concat(tuple(pieces), node.axis) if merged else None


@rule(ops.Slice)
def slice_one_piece(node: ops.Slice) -> Value | None:
    """If the whole has other readers, the piece would be stored as well. That pays only for the
    short end of what a loop extends, whose earlier lengths then have no readers."""
    match node:
        case ops.Slice(ops.Concat() as whole, axis, start, length, 1) if axis == whole.axis:
            if place := whole.locate(start, length):
                piece, start = place
                is_short = dims.at_most(4 * piece.shape[axis], whole.shape[axis])
                if has_one_user(whole) or (is_short and len(whole.pieces) == 2):
                    return ops.Slice(piece, axis, start, length)
    return None


@rule(ops.Cast)
def drop_widening(node: ops.Cast) -> Value | None:
    match node:
        case ops.Cast(ops.Cast(x, "float32"), to) if x.dtype == to and to in HALVES:
            return x
    return None


@rule(ops.Elementwise)
def delay_broadcast(node: Value) -> Value | None:
    """Compute on the small tensors, so that a mask stays as small as what it was made from."""
    if not any(isinstance(x, Broadcast) for x in node.operands):
        return None
    small = [x.x if isinstance(x, Broadcast) else x for x in node.operands]
    return ops.broadcast(ConstantFolder(()).fold(node.rebuilt(small)), node.shape)


@rule(ops.Stretch)
def stretch_early(node: ops.Stretch) -> Value | None:
    """An axis that a Broadcast makes, or that is a literal 1, needs no step at run time."""
    x = node.x.x if isinstance(node.x, Broadcast) else node.x
    small = stretched(x, node.shape)
    is_same = isinstance(small, ops.Stretch) and (small.x, small.shape) == (node.x, node.shape)
    return None if is_same else ops.broadcast(small, node.shape)


@rule(ops.Stretch)
def stretch_indices(node: ops.Stretch) -> Value | None:
    """An embedding's lookup then has the shape of the tokens that follow it."""
    match node.x:
        case ops.Gather(Constant() as table, indices, 0) if has_one_user(node.x):
            wider = stretched(indices, node.shape[: indices.rank])
            return ops.broadcast(ops.Gather(table, wider, 0), node.shape)
    return None


@rule(Add, Mul)
def constant_to_the_right(node: Add | Mul) -> Value | None:
    if isinstance(node.left, Constant) and not isinstance(node.right, Constant):
        return node.rebuilt([node.right, node.left])
    return None


@rule(Add, Sub, Mul, Div, ops.And)
def drop_neutral_operand(node: ops.Binary) -> Value | None:
    neutral = 0 if isinstance(node, Add | Sub) else 1
    if isinstance(node, ops.And) and node.dtype != "bool":
        return None
    for x, other in [node.operands, node.operands[::-1]][: 1 + isinstance(node, ops.And)]:
        if (
            isinstance(other, Constant)
            and other.data.size <= 1 << 16
            and (other.data == neutral).all()
        ):
            return ops.broadcast(x, node.shape)
    return None


@rule(ops.LessEqual)
def positions_are_not_negative(node: ops.LessEqual) -> Value | None:
    """transformers writes "every query" so, which would make a mask of keys seem to be of pairs."""
    positions = node.right.x if isinstance(node.right, Reshape) else node.right
    if isinstance(positions, ops.Iota) and ops.scalar(node.left) == 0:
        return ops.broadcast(ops.constant(True), node.shape)
    return None


@rule(ops.Pow)
def expand_small_power(node: ops.Pow) -> Value | None:
    x, exponent = node.left, scalar(node.right)
    powers = {1: lambda: x, 2: lambda: x * x, 3: lambda: x * x * x}
    if x.dtype in FLOATS:
        powers |= {0.5: lambda: ops.Sqrt(x), -0.5: lambda: 1 / ops.Sqrt(x), -1: lambda: 1 / x}  # type: ignore[dict-item]
    return ops.broadcast(powers[exponent](), node.shape) if exponent in powers else None


@rule(ops.MatMul)
def multiply_outer_product(node: ops.MatMul) -> Value | None:
    """With a depth of one there is nothing to add up, and a plain product fuses."""
    outer = node.left.shape[-1] == node.right.shape[-2] == 1
    return node.left * node.right if outer and node.dtype in FLOATS else None


@rule(ops.Gather)
def pick_by_view(node: ops.Gather) -> Value | None:
    """One fixed position, as ONNX has `x[:, 3]`. One that may be out of range keeps its check."""
    if (position := scalar(node.indices)) is None:
        return None
    size = node.x.shape[node.axis]
    position += size if position < 0 else 0
    if not is_within(position, size):
        return None
    return ops.reshape(ops.Slice(node.x, node.axis, position, 1), node.shape)


@rule(ops.Gather)
def repeat_by_view(node: ops.Gather) -> Value | None:
    """Each element taken several times in a row, as a nearest resize by a whole factor does."""
    x, axis, rank = node.x, node.axis, node.indices.rank
    if not isinstance(node.indices, Constant) or not 0 < rank <= MAX_RANK - node.rank:
        return None
    if not (indices := node.indices.data).size:
        return None
    lines = (np.moveaxis(indices, at, -1)[(0,) * (rank - 1)] for at in range(rank))
    repeats = [max(int((line == 0).sum()), 1) for line in lines]
    if axis == x.rank - 1 and repeats[-1].bit_count() > 1:  # no vector would hold whole repeats
        return None
    pairs = [(length // times, times) for length, times in zip(indices.shape, repeats)]
    once, every = [n for size, _ in pairs for n in (size, 1)], [n for pair in pairs for n in pair]
    if (size := math.prod(once)) != x.shape[axis]:
        return None
    expected = np.broadcast_to(np.arange(size).reshape(once), every)
    if not np.array_equal(indices.ravel(), expected.ravel()):
        return None
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    repeated = Broadcast(Reshape(x, (*before, *once, *after)), (*before, *every, *after))
    return Reshape(repeated, node.shape)


@rule(ops.Gather)
def slide_by_view(node: ops.Gather) -> Value | None:
    """Positions that rise evenly along two axes or more, as in `unfold` and a signal's frames."""
    lengths = node.indices.shape
    probes = probes_of(lengths)
    index = tuple(0 if n == 1 else dims.of(probe) for probe, n in zip(probes, lengths))
    position = element_formula(node.indices, index) if len(lengths) > 1 else None
    if position is None:
        return None
    origin = dict.fromkeys(probes, 0)
    start = dims.substitute(position, origin)
    steps = tuple(dims.substitute(position, origin | {probe: 1}) - start for probe in probes)
    last = start + sum(step * (length - 1) for step, length in zip(steps, lengths))
    even = position == start + sum(step * at for step, at in zip(steps, index))
    if not even or sum(step != 0 for step in steps) < 2:
        return None
    if not all(dims.at_most(0, x) for x in (start, *steps, node.x.shape[node.axis] - 1 - last)):
        return None
    return SlidingWindows(node.x, node.axis, start, lengths, steps)


@rule(ops.Pool)
def crop_window(node: ops.Pool) -> Value | None:
    """Drop the last taps where they see only padding, as in a huge window used as a global one."""
    taps, after = list(node.taps), list(node.after)
    for axis, (size, before, dilation) in enumerate(
        zip(node.x.shape[2:], node.before, node.dilations)
    ):
        useless = dims.minimum(taps[axis] - dims.ceildiv(before + size, dilation), taps[axis] - 1)
        if (
            isinstance(useless, int)
            and useless > 0
            and dims.at_most(useless * dilation, after[axis])
        ):
            taps[axis] -= useless
            after[axis] -= useless * dilation
    changed = tuple(taps) != node.taps
    return replace(node, taps=tuple(taps), after=tuple(after)) if changed else None


RULES = (
    drop_identity,
    merge_views,
    merge_concats,
    slice_one_piece,
    drop_widening,
    delay_broadcast,
    stretch_early,
    stretch_indices,
    constant_to_the_right,
    drop_neutral_operand,
    positions_are_not_negative,
    expand_small_power,
    multiply_outer_product,
    pick_by_view,
    repeat_by_view,
    slide_by_view,
    crop_window,
)


def simplify(graph: Graph) -> Graph:
    """Remove ops that do nothing, and merge views."""
    return rewrite(graph, RULES)
