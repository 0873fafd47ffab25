"""Settles the order of each stored tensor's axes in memory.

A scheduled op stores its vectors along one axis, and that axis goes innermost: so convolutions
give channels-last tensors. Any other kernel writes what its scheduled readers want, or else keeps
the order of what it reads. A reader that still finds the wrong order gets a copy.
"""

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.graph import Graph
from nncomp.ir.types import TensorType, any_index
from nncomp.ir.value import Value
from nncomp.passes.extensions import Extension, first_answer
from nncomp.passes.fuse import epilogue_of, is_anchor, is_in_memory, kernel_values, with_kernels

Layout = tuple[int, ...]
_WIDEST_VECTOR = 16


def assign_layouts(graph: Graph, *rules: Extension) -> Graph:
    """Order each stored tensor's axes. Inputs and outputs stay row-major."""
    graph = with_kernels(graph)
    outputs, wishes = set(graph.outputs.values()), _wishes(graph)
    copies: dict[tuple[Value, int], Value] = {}

    def readable(operand: Value, axis: int | None) -> Value:
        if axis is None or _is_contiguous_along(operand, axis):
            return operand
        if (operand, axis) not in copies:
            layout = _innermost(operand.rank, axis)
            copies[operand, axis] = (
                ops.Constant(operand.data, layout, name=operand.name)
                if isinstance(operand, ops.Constant)
                else ops.Store(operand, layout)
            )
        return copies[operand, axis]

    def change(old: Value, value: Value) -> Value:
        if isinstance(value, ops.Scheduled):
            return value.rebuilt(list(map(readable, value.operands, value.contiguous_axes())))
        if type(value) is ops.Store and old not in outputs:
            if (asked := first_answer(rules, value.x)) is not None:
                return ops.Store(value.x, tuple(asked))
            choices = _producers_layout(value), wishes.get(old), _inherited_layout(value), ()
            return ops.Store(value.x, next(layout for layout in choices if layout is not None))
        return value

    return graph.map(change)


def _innermost(rank: int, axis: int) -> Layout:
    return () if axis == rank - 1 else (*range(axis), *range(axis + 1, rank), axis)


def _source(value: Value, index: Shape) -> tuple[Value, Shape]:
    while isinstance(value, ops.View | ops.Pad):
        index, value = value.source_index(index), value.x
    return value, index


def _moves_with(offset: Dim, probe: Dim) -> bool:
    return dims.as_atom(probe) in dims.symbols(offset)


def _layout_for(value: Value, index: Shape, probe: Dim) -> Layout | None:
    """A layout of `value` in which a step of `probe` moves `index` on by one element."""
    for axis in reversed(range(value.rank)):
        layout = _innermost(value.rank, axis)
        offset = TensorType(value.dtype, value.shape, layout).offset(index)
        if _moves_with(offset, probe) and not _moves_with(offset - probe, probe):
            return layout
    return None


def _is_contiguous_along(operand: Value, axis: int) -> bool:
    probe = any_index(operand.shape)
    source, index = _source(operand, probe)
    offset = source.type.offset(index)
    steady = not _moves_with(offset, probe[axis]) or not _moves_with(
        offset - probe[axis], probe[axis]
    )
    return not is_in_memory(source) or steady or operand.shape[axis] == 1


def _wishes(graph: Graph) -> dict[Value, Layout]:
    wishes: dict[Value, Layout] = {}
    for value in graph.values:
        if isinstance(value, ops.Scheduled):
            for operand, axis in zip(value.operands, value.contiguous_axes()):
                if axis is not None and operand.shape[axis] != 1:
                    probe = any_index(operand.shape)
                    source, index = _source(operand, probe)
                    if (layout := _layout_for(source, index, probe[axis])) is not None:
                        wishes.setdefault(source, layout)
    for output in graph.outputs.values():  # change the order while the tensor is still small
        if not any(map(is_anchor, values := kernel_values(output))):
            for x in values:
                if dims.typical(x.type.size) < dims.typical(output.type.size):
                    wishes.setdefault(x, ())
    return wishes


def _producers_layout(store: ops.Store) -> Layout | None:
    values = kernel_values(store)
    anchor = next(filter(is_anchor, values), None)
    if not isinstance(anchor, ops.Scheduled) or (axis := anchor.vector_axis()) is None:
        return None
    views = [x for x in epilogue_of(anchor, values) if isinstance(x, ops.Rearrangement)]
    natural = TensorType(anchor.dtype, anchor.shape, _innermost(anchor.rank, axis))

    def stride(moved: int) -> int:
        index: Shape = tuple(int(at == moved) for at in range(store.rank))
        for view in reversed(views):
            index = view.source_index(index)
        return dims.typical(natural.offset(index))

    # The order in which the op makes its result keeps every store contiguous. Heads that were split
    # from its vector axis are kept together instead, if whole vectors fit in one.
    axes = sorted(
        (at for at in range(store.rank) if store.shape[at] != 1), key=stride, reverse=True
    )
    if not axes:
        return ()
    innermost = store.shape[axes[-1]]
    if innermost == anchor.shape[axis] or innermost % _WIDEST_VECTOR == 0:
        return _innermost(store.rank, axes[-1])
    return (
        () if axes == sorted(axes) else (*(at for at in range(store.rank) if at not in axes), *axes)
    )


def _inherited_layout(store: ops.Store) -> Layout | None:
    """The innermost axis of the first tensor that the kernel reads with the same rank."""
    values = kernel_values(store)
    viewed = {value.x for value in values if isinstance(value, ops.Transpose | ops.Reshape)}
    for value in values:
        if isinstance(value, ops.Store) and value.rank == store.rank and value.type.layout:
            return None if value in viewed else value.type.layout
    return None
