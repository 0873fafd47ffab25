"""Joins the assignments with which a loop fills a tensor, such as `result[:, step] = state`.

Each is a Where over the whole tensor, so a chain of them takes quadratic time. Reads of the
unfinished tensor are sent to what was written there. Then only the last link of the chain has
readers, and it becomes a Concat.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.evaluator import evaluate
from nncomp.ir.graph import Graph
from nncomp.ir.limits import MAX_RANK
from nncomp.ir.ops import Transpose
from nncomp.ir.ops.assigning import assign_slices
from nncomp.ir.types import replaced
from nncomp.ir.value import Value
from nncomp.passes.cleanup import fold_constants
from nncomp.passes.simplify import simplify

_SHORT_CHAIN = 4  # stays as it is, and fuses with its neighbours
_MOST_SOURCES = 2  # of a read that goes past the chain
_LARGEST_MASK, _DEEPEST_MASK = 1 << 22, 8

Box = dict[int, range]  # for each axis of which it takes only a stretch


@dataclass(frozen=True, eq=False)
class _Write:
    box: Box
    part: Value  # read at the whole tensor's index
    before: Value


Stretch = tuple[range, list[_Write]]  # with the writes that show in it, the last first


def join_assignments(graph: Graph) -> Graph:
    """Make one concatenation of a long chain of assignments to slices."""
    box_of = functools.cache(_box_of)
    for _ in range(MAX_RANK):  # PyTorch nests a chain for each axis
        changed = _Chains(graph, box_of).with_direct_reads()
        changed = _Chains(changed, box_of).joined()
        if changed.values == graph.values:
            break
        graph = simplify(fold_constants(changed))
    return graph


class _Chains:
    def __init__(self, graph: Graph, box_of: Callable[[Value, int], Box]) -> None:
        self._graph, self._outputs = graph, set(graph.outputs.values())
        self._box_of = box_of
        self._long: set[Value] = set()
        in_a_row: dict[Value, int] = {}  # so that the masks of other models are never computed
        for value in graph.values:
            if isinstance(value, ops.Where):
                in_a_row[value] = in_a_row.get(value.if_false, 0) + 1
        for value in reversed([x for x, count in in_a_row.items() if count > _SHORT_CHAIN]):
            if value not in self._long and len(chain := self._writes(value)) > _SHORT_CHAIN:
                self._long.update([value, *(write.before for write in chain[:-1])])

    def _writes(self, value: Value) -> list[_Write]:
        """Those that lead to `value`, the last first."""
        writes, shape = [], value.shape
        while isinstance(value, ops.Where) and value.shape == shape:
            mask, part, value = value.operands
            if not (box := self._box_of(mask, len(shape))):
                break
            writes.append(_Write(box, part, value))
        return writes

    def with_direct_reads(self) -> Graph:
        def change(old: Value, new: Value) -> Value:
            match old, new:
                case ops.Slice(link), ops.Slice(x, axis) if link in self._long:
                    return self._read(x, axis, new) or new
                # An exporter to ONNX moves the axis that it writes to the front, and back.
                case ops.Slice(Transpose(link)), ops.Slice(Transpose(x, order), axis):
                    if link in self._long and (part := self._read(x, order[axis], new)):
                        return Transpose(part, order)
            return new

        return self._graph.map(change) if self._long else self._graph

    def _read(self, x: Value, axis: int, view: ops.Slice) -> Value | None:
        """As much of an axis as the view takes, if it comes from few places."""
        start, length = view.start, view.length
        if not (isinstance(start, int) and isinstance(length, int) and length and view.step == 1):
            return None
        found = _stretches(writes := self._writes(x), axis, range(start, start + length))
        stretches = list(itertools.islice(found, _MOST_SOURCES + 1))
        if not writes or sum(max(len(shown), 1) for _, shown in stretches) > _MOST_SOURCES:
            return None
        return _assembled(x.shape, writes[-1].before, axis, stretches)

    def _is_private(self, value: Value) -> bool:
        """Whether it is a link that only the next link reads."""
        users = self._graph.users[value]
        if value not in self._long or value in self._outputs or len(users) != 1:
            return False
        return users[0] in self._long and value not in users[0].operands[:2]

    def joined(self) -> Graph:
        def change(old: Value, new: Value) -> Value:
            if old not in self._long or self._is_private(old):
                return new
            count = 1
            while self._is_private(old := old.operands[2]):
                count += 1
            if count <= _SHORT_CHAIN:
                return new
            writes = self._writes(new)[:count]
            for axis in writes[0].box:
                whole = range(*dims.static([new.shape[axis]]))
                stretches = list(_stretches(writes, axis, whole))
                if sum(len(shown) for _, shown in stretches) <= 2 * count:
                    return _assembled(new.shape, writes[-1].before, axis, stretches)
            return new

        return self._graph.map(change) if self._long else self._graph


def _is_fixed(value: Value, depth: int = 0) -> bool:
    """Whether it is a constant, or was only too large to be folded."""
    if not isinstance(size := value.type.size, int) or not 0 < size <= _LARGEST_MASK:
        return False
    plain = isinstance(value, ops.Constant | ops.Iota | ops.Elementwise | ops.Reshape)
    return plain and depth <= _DEEPEST_MASK and all(_is_fixed(x, depth + 1) for x in value.operands)


def _box_of(mask: Value, rank: int) -> Box:
    """Where a mask is true, as broadcast to `rank`. Empty if that is not known to be a box."""
    if not _is_fixed(mask) or not (flags := evaluate(Graph([], {"mask": mask}), {})["mask"]).any():
        return {}
    spans = [range(positions.min(), positions.max() + 1) for positions in np.nonzero(flags[None])]
    if np.count_nonzero(flags) != dims.product(map(len, spans)):
        return {}
    axes = enumerate(zip(spans[1:], flags.shape), rank - flags.ndim)
    return {axis: span for axis, (span, size) in axes if len(span) < size}


def _stretches(writes: Sequence[_Write], axis: int, window: range) -> Iterator[Stretch]:
    """Cuts a window of an axis wherever other writes start to show."""
    spans = ((write, write.box.get(axis, window)) for write in writes)
    near = [(x, span) for x, span in spans if span.start < window.stop and window.start < span.stop]
    ends = {end for _, span in near for end in (span.start, span.stop) if end in window}

    def shown(cut: tuple[int, int]) -> list[_Write]:
        found = []
        for write in (write for write, span in near if cut[0] in span):
            found.append(write)
            if _hides_the_rest(write, axis):
                break
        return found

    cuts = itertools.pairwise(sorted({window.start, *ends, window.stop}))
    for found, run in itertools.groupby(cuts, shown):
        neighbours = list(run)
        yield range(neighbours[0][0], neighbours[-1][1]), found


def _hides_the_rest(write: _Write, axis: int) -> bool:
    return list(write.box) == [axis]


def _assembled(shape: dims.Shape, start: Value, axis: int, stretches: Sequence[Stretch]) -> Value:
    """Stretches of the tensor that was `start` before their writes."""
    pieces = []
    for span, writes in stretches:
        piece = _cropped(start, shape, {axis: span})
        for write in reversed(writes):
            part = _cropped(write.part, shape, write.box | {axis: span})
            others = {at: (other.start, 1) for at, other in write.box.items() if at != axis}
            piece = assign_slices(piece, part, others)
        pieces.append(piece)
    return ops.Concat(tuple(pieces), axis)


def _cropped(x: Value, shape: dims.Shape, box: Box) -> Value:
    """A box of `x` as broadcast to `shape`, from under the padding that it does not reach."""
    x = x.x if isinstance(x, ops.Broadcast) else x
    x = ops.reshape(x, (1,) * (len(shape) - x.rank) + x.shape)
    for axis, span in box.items():
        shape = replaced(shape, axis, len(span))
        x = x if x.shape[axis] == 1 else _sliced(x, axis, span.start, len(span))
    return ops.broadcast(x, shape)


def _sliced(x: Value, axis: int, start: dims.Dim, length: int) -> Value:
    if isinstance(x, ops.Pad):
        inner = start - x.before[axis]
        if dims.at_most(0, inner) and dims.at_most(inner + length, x.x.shape[axis]):
            amounts = (replaced(side, axis, 0) for side in (x.before, x.after))
            return ops.Pad(_sliced(x.x, axis, inner, length), x.fill, *amounts)
    return ops.Slice(x, axis, start, length)
