"""Padding that repeats a tensor's own elements."""

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, any_lane, both, masked, maximum, minimum
from nncomp.ir.ops.indexing import Pad, within
from nncomp.ir.ops.kinds import Formula
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value


class PadByBorder(Formula):
    """Like `numpy.pad` in the mode "reflect", "edge" or "wrap". No amount is negative."""

    x: Value
    mode: str
    before: Shape
    after: Shape

    def infer(self) -> TensorType:
        known = self.mode in ("reflect", "edge", "wrap")
        self.require(known, f"there is no padding mode {self.mode!r}")
        padded = Pad(self.x, self.x.like(0), self.before, self.after, name=self.name)
        self.guards.extend(padded.guards)
        least = dims.minimum(padded.type.size, 1)
        for axis in self._padded_axes:
            self.require_at_most(least, self.x.shape[axis], "an empty axis has no border")
        return padded.type

    @property
    def _padded_axes(self) -> list[int]:
        return [axis for axis, sides in enumerate(zip(self.before, self.after)) if sides != (0, 0)]

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        if not self.type.size or not self._padded_axes:
            return np.resize(operands[0], dims.static(self.shape))
        amounts = list(zip(dims.static(self.before), dims.static(self.after)))
        return np.pad(operands[0], amounts, self.mode)  # type: ignore[call-overload]

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        """Only a vector that meets a border along its own axis gathers single elements."""
        source = [position - amount for position, amount in zip(index, self.before)]
        along = [at for at in self._padded_axes if dims.lanes(source[at]) > 1]
        along = [] if kernel.target.is_gpu else along

        def load_with_borders(axes: list[int], mask: Mask) -> Expr:
            for axis in axes:
                source[axis] = self._source_position(kernel, axis, source[axis])
            return kernel.load(self.x, source, mask)

        inside = within([source[at] for at in along], [self.x.shape[at] for at in along])
        across = [at for at in self._padded_axes if at not in along]
        element = load_with_borders(across, both(mask, inside))
        if inside is None:
            return element
        result = kernel.variable(element, inside.lanes)
        for _ in kernel.rarely(any_lane(~inside)):
            kernel.assign(result, masked(inside, result, load_with_borders(along, mask)))
        return result

    def _source_position(self, kernel: KernelBuilder, axis: int, position: Dim) -> Dim:
        size, amount = self.x.shape[axis], dims.maximum(self.before[axis], self.after[axis])
        if within([position], [size]) is None:
            return position
        last = expressions.index(size - 1)
        if self.mode == "edge":
            found = minimum(maximum(expressions.index(position), 0), last)
        elif self.mode == "wrap":
            found = expressions.index(position % dims.maximum(size, 1))
        else:
            if not dims.at_most(amount + 1, size):  # it may be reflected several times
                position %= dims.maximum(2 * size - 2, 1)
            found = last - abs(last - abs(expressions.index(position)))
        return kernel.bind(found, size)
