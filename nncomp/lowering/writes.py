"""The ops whose result lies in the memory of their operand, of which they write only a part."""

import dataclasses
from typing import Self

from nncomp import schedules
from nncomp.ir import dims, ops
from nncomp.ir.dims import Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask
from nncomp.ir.ops.views import behind_views
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value
from nncomp.schedules.gpu.sorting import SortedScatter


class Write(ops.Serial):
    """`x` is a tensor in memory, or a rearrangement of one. The result is that tensor, updated."""

    x: Value

    @property
    def memory(self) -> Value:
        x = self.x
        while isinstance(x, ops.Rearrangement):
            x = x.x
        return x

    def place(self, index: Shape) -> Shape:
        return behind_views(self.x, index)[1]

    def undone(self) -> Self:
        """The write that puts back what this one replaces. It stores that beforehand."""
        raise NotImplementedError


class WriteBox(Write):
    """Puts `part` at `starts`. With larger `sizes` it appends, along memory's outermost axis."""

    part: Value
    starts: Shape
    sizes: Shape
    is_for_gpu = True

    def infer(self) -> TensorType:
        return TensorType(self.x.dtype, self.sizes)

    def undone(self) -> Self:
        box = ops.UpdateSlice(self.x, self.part, self.starts).overwritten()
        return dataclasses.replace(self, part=ops.Store(box))

    def emit(self, kernel: KernelBuilder) -> None:
        def store(index: Shape, element: Expr, mask: Mask) -> None:
            moved = tuple(at + start for at, start in zip(index, self.starts))
            kernel.store(self.place(moved), element, mask)

        schedules.for_target(kernel.target).emit_formula(kernel, self.part, store)


class WriteRows(Write):
    """The updates of a ScatterRows."""

    rows: Value
    part: Value
    kind: str
    is_for_gpu = True

    def infer(self) -> TensorType:
        return TensorType(self.x.dtype, self.memory.shape)

    def undone(self) -> Self:
        # Like the scatter, this must not fail on a row that does not exist.
        rows = ops.clip(self.rows, 0, ops.sizes([dims.maximum(self.x.shape[0] - 1, 0)]))
        return dataclasses.replace(
            self, part=ops.Store(ops.Gather(self.x, rows, 0)), kind="replace"
        )

    def emit(self, kernel: KernelBuilder) -> None:
        scatter = SortedScatter if kernel.target.is_gpu else ops.ScatterRows
        scatter(self.x, self.rows, self.part, self.kind).emit_updates(kernel, self.place)
