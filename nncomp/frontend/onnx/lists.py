"""The forms that a sequence of tensors takes while a model is imported."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from nncomp.frontend.common import loops
from nncomp.frontend.common.translation import Subgraph, Translation
from nncomp.frontend.onnx.node import Tensors
from nncomp.frontend.onnx.survey import check_node_count
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


class List(Tensors):
    @property
    def count(self) -> Dim:
        raise NotImplementedError

    def at(self, translation: Translation, position: Dim) -> Value:
        raise NotImplementedError

    def on(self, parts: Sequence[Value]) -> "List":
        raise NotImplementedError

    def listed(self, translation: Translation) -> list[Value]:
        (count,) = dims.static([self.count])
        check_node_count(count)
        return [self.at(translation, position) for position in range(count)]

    def packed(self, translation: Translation) -> Sequence["Stack | Ragged"]:
        """Gives its tensors in the forms that a loop can extend."""
        return [Stack(loops.as_row(x)) for x in self.listed(translation)]

    def concatenated(
        self, translation: Translation, axis: Callable[[int], int], is_new: bool
    ) -> Value:
        """`axis` gives the axis for the result's rank."""
        pieces = self.listed(translation)
        at = axis(pieces[0].rank + is_new)
        if is_new:
            pieces = [ops.Reshape(x, (*x.shape[:at], 1, *x.shape[at:])) for x in pieces]
        return ops.Concat(tuple(pieces), at)


@dataclass(frozen=True)
class Listed(List):
    tensors: Sequence[Value]
    given_whole: List | None = None  # from outside a loop, so that no iteration joins them again

    @property
    def count(self) -> Dim:
        return len(self.tensors)

    @functools.cached_property
    def whole(self) -> List | None:
        """This form can be read at a position that is known only at run time."""
        if self.given_whole or len({(x.dtype, x.rank) for x in self.tensors}) != 1:
            return self.given_whole
        return joined([Stack(loops.as_row(x)) for x in self.tensors])

    @property
    def parts(self) -> Sequence[Value]:
        return [*self.tensors, *(self.whole.parts if self.whole else ())]

    def on(self, parts: Sequence[Value]) -> List:
        count = len(self.tensors)
        return Listed(parts[:count], self.whole and self.whole.on(parts[count:]))

    def at(self, translation: Translation, position: Dim) -> Value:
        if isinstance(position, int):
            return self.tensors[position]
        if not self.whole:
            raise ModelError("its tensors differ in rank, so its position must be fixed")
        return self.whole.at(translation, position)


@dataclass(frozen=True)
class Split(List):
    """These are equal shares of an axis, but for the last. With no `share`, they lack that axis."""

    x: Value
    axis: int
    share: Dim | None

    @property
    def count(self) -> Dim:
        return dims.ceildiv(self.x.shape[self.axis], 1 if self.share is None else self.share)

    @property
    def parts(self) -> Sequence[Value]:
        return [self.x]

    def on(self, parts: Sequence[Value]) -> List:
        return replace(self, x=parts[0])

    def at(self, translation: Translation, position: Dim) -> Value:
        if (share := self.share) is None:
            return ops.pick(self.x, self.axis, position)
        length = (
            1 if share == 1 else dims.minimum(share, self.x.shape[self.axis] - position * share)
        )
        y = ops.Slice(self.x, self.axis, position * share, length)
        y.require_at_most(1, length, "the sequence is too short")
        return y

    def packed(self, translation: Translation) -> Sequence["Stack | Ragged"]:
        if self.share is None:
            return [Stack(ops.move_axis(self.x, self.axis, 0))]
        return super().packed(translation)


@dataclass(frozen=True)
class Stack(Split):
    """These are the rows of a tensor, as a loop appends them."""

    axis: int = 0
    share: None = None

    def packed(self, translation: Translation) -> Sequence["Stack | Ragged"]:
        return [self]

    def concatenated(
        self, translation: Translation, axis: Callable[[int], int], is_new: bool
    ) -> Value:
        y = ops.move_axis(self.x, 0, at := axis(self.x.rank - 1 + is_new))
        if is_new:
            return y
        return ops.Reshape(y, (*y.shape[:at], y.shape[at] * y.shape[at + 1], *y.shape[at + 2 :]))

    def as_ragged(self) -> "Ragged":
        count, *shape = self.x.shape
        shapes = ops.broadcast(ops.sizes(shape, (1, len(shape))), (count, len(shape)))
        return Ragged.of(ops.reshape(self.x, (self.x.type.size,)), shapes, shape)


@dataclass(frozen=True)
class Ragged(List):
    """These tensors differ in size."""

    elements: Value  # of all of them, end to end
    shapes: Value  # a row for each
    starts: Value  # of each, among the elements
    common: Sequence[Dim | None]  # the sizes in which they all agree

    @staticmethod
    def of(elements: Value, shapes: Value, common: Sequence[Dim | None]) -> "Ragged":
        sizes = ops.reshape(ops.reduce(shapes, "product", [1]), shapes.shape[:1])
        return Ragged(elements, shapes, ops.cumulate(sizes, "sum", 0, exclusive=True), common)

    @property
    def count(self) -> Dim:
        return self.shapes.shape[0]

    @property
    def parts(self) -> Sequence[Value]:
        return [self.elements, self.shapes, self.starts]

    def on(self, parts: Sequence[Value]) -> "Ragged":
        return Ragged(parts[0], parts[1], parts[2], self.common)

    def packed(self, translation: Translation) -> Sequence["Stack | Ragged"]:
        return [self]

    def at(self, translation: Translation, position: Dim) -> Value:
        row = ops.pick(self.shapes, 0, position)
        shape = [
            translation.bound(ops.pick(row, 0, axis)) if size is None else size
            for axis, size in enumerate(self.common)
        ]
        start = translation.bound(ops.pick(self.starts, 0, position))
        return ops.reshape(ops.Slice(self.elements, 0, start, dims.product(shape)), shape)

    def concatenated(
        self, translation: Translation, axis: Callable[[int], int], is_new: bool
    ) -> Value:
        """Another loop joins them, and checks that their other sizes agree."""
        at = axis(len(self.common) + is_new)

        def iterate(own: Sequence[Value], outer: Sequence[Value]) -> list[Value]:
            piece = self.on(outer).at(translation, translation.bound(own[0]))
            return [own[1], loops.as_row(piece) if is_new else ops.move_axis(piece, at, 0)]

        body = Subgraph(self.parts, iterate)
        (rows,) = loops.loop(translation, ops.sizes([self.count]), None, [], body)
        return ops.move_axis(rows, 0, at)


def joined(lists: Sequence[Stack | Ragged]) -> List:
    stacks = tuple(x.x for x in lists if isinstance(x, Stack))
    if len(stacks) == len(lists) and len({x.shape[1:] for x in stacks}) == 1:
        return Stack(ops.Concat(stacks, 0))
    parts = [x.as_ragged() if isinstance(x, Stack) else x for x in lists]
    if len({len(x.common) for x in parts}) > 1:
        raise ModelError("the tensors of a sequence that a loop extends must have one rank")
    return Ragged.of(
        ops.Concat(tuple(x.elements for x in parts), 0),
        ops.Concat(tuple(x.shapes for x in parts), 0),
        [sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(x.common for x in parts))],
    )
