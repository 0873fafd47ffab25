"""Lets symbolic sizes broadcast, where the other ops stretch only a literal 1."""

from collections.abc import Sequence

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask
from nncomp.ir.ops.kinds import View
from nncomp.ir.ops.memory import Bind
from nncomp.ir.ops.views import broadcast
from nncomp.ir.ops.windows import crop_or_pad
from nncomp.ir.types import TensorType, computed_as
from nncomp.ir.value import Value


class CommonSize(Bind):
    """This defines the size to which `members` broadcast."""

    members: Shape = ()


class Stretch(View):
    """Each axis of `x` has the size in `sizes`, or turns out to be 1 and is repeated."""

    sizes: Shape

    def infer(self) -> TensorType:
        self.require(len(self.sizes) == self.x.rank, "the ranks differ")
        for own, size in zip(self.x.shape, self.sizes):
            self.require_fit(own, size)
        return TensorType(self.x.dtype, self.sizes)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.broadcast_to(operands[0], dims.static(self.sizes))

    @property
    def _steps(self) -> list[Dim]:
        return [1 if a == b else dims.is_not_one(a) for a, b in zip(self.x.shape, self.sizes)]

    def source_index(self, index: Shape) -> Shape:
        return tuple(at * step for at, step in zip(index, self._steps))

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        """A step across the lanes would make a gather, so the usual case has a branch."""
        axes = [
            n
            for n, step in enumerate(self._steps)
            if dims.lanes(index[n]) > 1 and dims.symbols(step)
        ]
        source = self.source_index(index)
        usual = [index[n] if n in axes else at for n, at in enumerate(source)]
        if not axes or kernel.is_trial:
            return kernel.load(self.x, usual, mask)
        pairs = (map(expressions.index, (self.x.shape[n], self.sizes[n])) for n in axes)
        is_usual = expressions.both(*(own.equals(size) for own, size in pairs))
        assert is_usual is not None
        zero, lanes = expressions.literal(0, computed_as(self.dtype)), max(map(dims.lanes, index))
        result = kernel.variable(zero, lanes)
        for condition, at in ((is_usual, usual), (~is_usual, source)):
            with kernel.when(condition):
                kernel.assign(result, kernel.load(self.x, at, mask))
        return result


def stretched(x: Value, shape: Sequence[Dim], kept: int = 0) -> Value:
    """`shape` ends before the last `kept` axes. Sizes that are certain are left to the reader."""
    sizes = list(x.shape)
    for back in range(1, min(len(shape), x.rank - kept) + 1):
        if sizes[-kept - back] != 1 and dims.symbols(sizes[-kept - back], shape[-back]):
            sizes[-kept - back] = shape[-back]
    return x if tuple(sizes) == x.shape else Stretch(x, tuple(sizes))


def _stretches(size: Dim, other: Dim) -> bool:
    return not isinstance(size, int) and dims.at_most(size, 1) and not dims.at_most(other, 1)


def _require_filled(x: Value, size: Dim, other: Dim) -> None:
    x.require_at_most(dims.minimum(other, 1), size, "an empty axis does not broadcast")


def stretchable(x: Value, shape: Sequence[Dim], kept: int = 0) -> Value:
    """Lets a slice such as `x[:, :1]`, whose size is 0 or 1, broadcast with `shape`.

    The last `kept` axes stay as they are.
    """
    for axis in range(-min(x.rank, len(shape)), -kept):
        size, other = x.shape[axis], shape[axis]
        if _stretches(size, other):
            x = crop_or_pad(x, axis % x.rank, 0, 1)  # the padding is then never read
            _require_filled(x, size, other)
    return x


def expanded(x: Value, shape: Sequence[Dim]) -> Value:
    """Like `broadcast`, where either side may stretch."""
    x = stretchable(x, shape)
    pairs = list(zip(shape, ((1,) * len(shape) + x.shape)[x.rank :]))
    y = broadcast(x, [own if _stretches(size, own) else size for size, own in pairs])
    for size, own in pairs:
        if _stretches(size, own):
            _require_filled(y, size, own)
    return y


def all_stretchable(tensors: Sequence[Value], kept: int = 0) -> list[Value]:
    shapes, results = dict.fromkeys(x.shape for x in tensors), list(tensors)
    for shape in shapes:
        results = [stretchable(x, shape, kept) for x in results]
    return results
