"""Joins the assignments with which a loop fills a tensor, such as `result[:, step] = state`.

Fused, each goes over the whole tensor, so a chain of them takes quadratic time. Reads of the
unfinished tensor are sent to what was written there. Then only the last link of the chain has
readers, and it becomes a Concat.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph
from nncomp.ir.limits import MAX_RANK
from nncomp.ir.ops import Transpose
from nncomp.ir.ops.assigning import assign_slices
from nncomp.ir.value import Value
from nncomp.passes.cleanup import fold_constants
from nncomp.passes.simplify import simplify

_SHORT_CHAIN = 4  # stays as it is, and fuses with its neighbours
_MOST_SOURCES = 2  # of a read that goes past the chain

Box = dict[int, range]  # for each axis of which it takes only a stretch


@dataclass(frozen=True, eq=False)
class _Write:
    box: Box
    part: Value
    before: Value


Stretch = tuple[range, list[_Write]]  # with the writes that show in it, the last first


def join_assignments(graph: Graph) -> Graph:
    """Make one concatenation of a long chain of assignments to slices."""
    for _ in range(MAX_RANK):  # PyTorch nests a chain for each axis
        changed = _Chains(graph).with_direct_reads()
        changed = _Chains(changed).joined()
        if changed.values == graph.values:
            break
        graph = simplify(fold_constants(changed))
    return graph


class _Chains:
    def __init__(self, graph: Graph) -> None:
        self._graph, self._outputs = graph, set(graph.outputs.values())
        self._long: set[Value] = set()
        for value in reversed(graph.values):
            if value not in self._long and len(chain := _writes(value)) > _SHORT_CHAIN:
                self._long.update([value, *(write.before for write in chain[:-1])])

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
        found = _stretches(writes := _writes(x), axis, range(start, start + length))
        stretches = list(itertools.islice(found, _MOST_SOURCES + 1))
        if not writes or sum(max(len(shown), 1) for _, shown in stretches) > _MOST_SOURCES:
            return None
        return _assembled(writes[-1].before, axis, stretches)

    def _is_private(self, value: Value) -> bool:
        """Whether it is a link that only the next link reads."""
        users = self._graph.users[value]
        if value not in self._long or value in self._outputs or len(users) != 1:
            return False
        return users[0] in self._long and value is not users[0].operands[1]

    def joined(self) -> Graph:
        def change(old: Value, new: Value) -> Value:
            if old not in self._long or self._is_private(old):
                return new
            count = 1
            while self._is_private(old := old.operands[0]):
                count += 1
            if count <= _SHORT_CHAIN:
                return new
            writes = _writes(new)[:count]
            for axis in writes[0].box:
                whole = range(*dims.static([new.shape[axis]]))
                stretches = list(_stretches(writes, axis, whole))
                if sum(len(shown) for _, shown in stretches) <= 2 * count:
                    return _assembled(writes[-1].before, axis, stretches)
            return new

        return self._graph.map(change) if self._long else self._graph


def _writes(value: Value) -> list[_Write]:
    """Those to fixed boxes that lead to `value`, the last first."""
    writes = []
    while isinstance(value, ops.UpdateSlice) and value.cut_axes:
        spans = {at: (value.starts[at], value.part.shape[at]) for at in value.cut_axes}
        if any(dims.symbols(*span, value.shape[at]) for at, span in spans.items()):
            break
        box = {at: range(*dims.static([start, start + n])) for at, (start, n) in spans.items()}
        writes.append(_Write(box, value.part, value.x))
        value = value.x
    return writes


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


def _assembled(start: Value, axis: int, stretches: Sequence[Stretch]) -> Value:
    """Stretches of the tensor that was `start` before their writes."""
    pieces = []
    for span, writes in stretches:
        piece: Value = ops.Slice(start, axis, span.start, len(span))
        for write in reversed(writes):
            first = write.box[axis].start if axis in write.box else 0
            part = ops.Slice(write.part, axis, span.start - first, len(span))
            others = {at: (other.start, 1) for at, other in write.box.items() if at != axis}
            piece = assign_slices(piece, part, others)
        pieces.append(piece)
    return ops.Concat(tuple(pieces), axis)
