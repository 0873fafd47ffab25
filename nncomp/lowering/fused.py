"""Builds the kernel of one Store, with everything that is fused into it."""

import contextlib
import copy
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace

from nncomp import schedules
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape, Symbol
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer, Expr, Mask, Variable, literal
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.kernel.statements import Check, Define, Prefetch, Write
from nncomp.ir.ops.views import behind_views
from nncomp.ir.program import Message
from nncomp.ir.target import Target
from nncomp.ir.types import computed_as
from nncomp.ir.value import Value
from nncomp.lowering.sharing import Group, needs_buffer
from nncomp.passes.fuse import epilogue_of, is_anchor
from nncomp.schedules.gpu.builder import GpuBuilder


class FusedKernel(KernelBuilder):
    """Supplies the hooks: a load computes the formulas before it, a store those after it."""

    def __init__(self, target: Target, group: Group) -> None:
        super().__init__(target)
        values, tensors = group.values, group.tensors
        self.checks: dict[tuple[int, Message], int] = {}  # by position among `values`, and text
        self.buffers = {
            value: Buffer(f"tensor{number}", value.dtype) for number, value in enumerate(tensors)
        }
        self._root, self.values, self._counters = group.results[0], values, group.counters
        self.results = group.results
        self._access = list(map(group.access, tensors))
        self._anchor = next(filter(is_anchor, values), None)
        self._epilogue = epilogue_of(self._anchor, values) if self._anchor else []
        self._equal: dict[Dim, Dim] = {}  # sizes that the version being built takes to be equal
        self._current: dict[Value, Expr] = {}  # the epilogue's elements so far
        self._loaded: dict[Hashable, Expr] | None = None  # within one outermost load or store

    def build(self, symbols: Sequence[Symbol]) -> Kernel:
        stretches = (x for x in self.values if isinstance(x, ops.Stretch))
        pairs = (pair for x in stretches for pair in zip(x.x.shape, x.shape))
        sizes = {own: size for own, size in pairs if own not in (1, size)}
        if sizes and not (isinstance(self._anchor, ops.Scheduled) or self.target.is_gpu):
            self._emit_in_two_versions(sizes)
        else:
            self._emit()
        return Kernel(list(self.buffers.values()), self._access, self.phases, tuple(symbols))

    def _emit(self) -> None:
        if isinstance(self._anchor, ops.Scheduled):
            self._anchor.emit(self)
        elif isinstance(self._anchor, ops.Reduction):
            schedules.for_target(self.target).emit_reduction(self, self._anchor)
        else:
            schedules.for_target(self.target).emit_formula(self, self.values[-1])

    def _emit_in_two_versions(self, sizes: dict[Dim, Dim]) -> None:
        """If nothing stretches, as is usual, loops can merge axes. One version gets no tasks."""
        excess = sum(dims.absolute(own - size) for own, size in sizes.items())
        stretches = dims.minimum(excess, 1)
        for equal, enabled in ((sizes, 1 - stretches), ({}, stretches)):
            self._equal, first = equal, len(self.phases)
            self._emit()
            for phase in self.phases[first:]:
                phase.tasks.extent *= enabled
                phase.cycles *= enabled

    def load(self, value: Value, index: Sequence[Dim], mask: Mask = None) -> Expr:
        if value in self._current:
            return self._current[value]
        if value not in self.buffers and (number := ops.scalar(value)) is not None:
            return literal(number, computed_as(value.dtype))
        outer, key = self._loaded, (value, tuple(index), mask)
        loaded = self._loaded = {} if outer is None else outer
        if key not in loaded:
            if isinstance(value, ops.Stretch) and self._is_idle(value):
                loaded[key] = self.load(value.x, index, mask)
            elif isinstance(value, ops.Formula):
                loaded[key] = self.let(value.element(self, tuple(index), mask))
            else:
                offset = self._offset(value, index)
                loaded[key] = self.let(self.read(self.buffers[value], offset, mask))
        self._loaded = outer
        return loaded[key]

    def _is_idle(self, x: ops.Stretch) -> bool:
        return all(size in (own, self._equal.get(own)) for own, size in zip(x.x.shape, x.shape))

    def _offset(self, value: Value, index: Sequence[Dim]) -> Dim:
        shape = tuple(self._equal.get(size, size) for size in value.shape)
        return (value.type if shape == value.shape else replace(value.type, shape=shape)).offset(
            index
        )

    def store(self, index: Sequence[Dim], element: Expr, mask: Mask = None) -> None:
        index, element = tuple(index), self.let(element)
        self._loaded, self._current = {}, {self._anchor: element} if self._anchor else {}
        for value in self._epilogue:
            if isinstance(value, ops.Rearrangement):
                index = value.result_index(index)
            elif isinstance(value, ops.Elementwise):
                element = self.let(value.element(self, index, mask))
            self._current[value] = element
        self._loaded, self._current = None, {}
        self.write(self.buffers[self._root], self._root.type.offset(index), element, mask)

    def stored(self, index: Sequence[Dim], mask: Mask = None) -> Expr:
        return self.let(self.read(self.buffers[self._root], self._root.type.offset(index), mask))

    def memory_of(self, value: Value) -> Buffer:
        return self.buffers[value]

    def locate(self, value: Value, index: Sequence[Dim]) -> tuple[Buffer, Dim] | None:
        value, index = behind_views(value, index)
        return (self.buffers[value], value.type.offset(index)) if needs_buffer(value) else None

    @contextlib.contextmanager
    def parallel(self, extents: Sequence[Dim], cycles: Dim) -> Iterator[Shape]:
        with super().parallel(extents, cycles) as index:
            for counter, constant in self._counters.items():
                self.append(Define(counter, self.load(constant, ())))
            yield index

    @contextlib.contextmanager
    def when(self, condition: Mask) -> Iterator[None]:
        """What a branch loads is not known after it."""
        outer, self._loaded = self._loaded, copy.copy(self._loaded)
        with super().when(condition):
            yield
        self._loaded = outer

    def prefetch(self, value: Value, index: Sequence[Dim]) -> None:
        if place := self.locate(value, index):
            self.append(Prefetch(*place))

    def prefetch_result(self, index: Sequence[Dim]) -> None:
        assert self._anchor
        element = Variable(computed_as(self._anchor.dtype), 1, "unused")
        known = {*dims.symbols(*index), *dims.symbols(*self._anchor.shape), *self._counters}
        large = {b for x, b in self.buffers.items() if x.type.size == self._root.type.size}
        for access in self.accesses_of(lambda: self.store(index, element)):
            if access.buffer in large and known.issuperset(dims.symbols(access.offset)):
                self.append(Prefetch(access.buffer, access.offset, isinstance(access, Write)))

    def check(self, value: Value, failed: Expr, *message: str | Expr) -> None:
        shown = [part for part in message if isinstance(part, Expr)]
        parts = tuple(shown.index(part) if isinstance(part, Expr) else part for part in message)
        number = self.checks.setdefault((self.values.index(value), parts), len(self.checks))
        self.append(Check(failed, number, tuple(shown)))


class _FusedGpuKernel(GpuBuilder, FusedKernel):
    pass


def builder_for(target: Target) -> type[FusedKernel]:
    return _FusedGpuKernel if target.is_gpu else FusedKernel
