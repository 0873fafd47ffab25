"""Finds how a kernel's tensors lie in memory, which only what was fused into it knows."""

from collections.abc import Callable, Iterator

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, literal
from nncomp.ir.types import probes_of
from nncomp.ir.value import Value

Store = Callable[[Shape, Expr, Mask], None]


def memory_order(kernel: KernelBuilder, shape: Shape, store: Callable[[Shape], None]) -> list[int]:
    """The result's axes that are not 1, from the outermost to the innermost."""
    probes = probes_of(shape)
    offset = kernel.accesses_of(lambda: store(tuple(map(dims.of, probes))))[-1].offset
    return _by_distance(offset, probes, shape)


def written_axis(kernel: KernelBuilder, shape: Shape, dtype: str) -> int | None:
    """The result's axis that is innermost in memory, once the epilogue has moved it."""
    order = memory_order(kernel, shape, lambda index: kernel.store(index, literal(0, dtype)))
    return order[-1] if order else None


def read_axes(kernel: KernelBuilder, shape: Shape, body: Callable[[Shape], None]) -> Iterator[int]:
    """For each operand that is not broadcast, the result's axis along which it lies, if any."""
    probes = probes_of(shape)
    moving = {probe for probe, size in zip(probes, shape) if size != 1}
    for load in kernel.accesses_of(lambda: body(tuple(map(dims.of, probes))))[:-1]:
        if moving <= {*dims.symbols(load.offset)}:
            steps = dict(dims.terms(load.offset))
            yield from (at for at, x in enumerate(probes) if x in moving and steps.get((x,)) == 1)


def before_merging(kernel: KernelBuilder, value: Value, store: Store) -> tuple[Value, Store]:
    """What to loop over, and how to store it: a Reshape's operand, if that divides less."""
    if not isinstance(value, ops.Reshape):
        return value, store

    def reshaped(index: Shape, element: Expr, mask: Mask) -> None:
        store(value.result_index(index), element, mask)

    if _divisions(kernel, value.x, reshaped) < _divisions(kernel, value, store):
        return before_merging(kernel, value.x, reshaped)
    return value, store


def _divisions(kernel: KernelBuilder, value: Value, store: Store) -> int:
    index = tuple(map(dims.of, probes := probes_of(value.shape)))
    accesses = kernel.accesses_of(lambda: store(index, kernel.load(value, index), None))
    calls = {x for each in accesses for x in dims.atoms(each.offset) if isinstance(x, dims.Call)}
    return sum(not {*probes}.isdisjoint(dims.symbols(dims.of(x))) for x in calls)


def _by_distance(offset: Dim, probes: list[dims.Symbol], shape: Shape) -> list[int]:
    def distance(axis: int) -> int:
        return dims.typical(dims.substitute(offset, {p: int(p is probes[axis]) for p in probes}))

    axes = (axis for axis, size in enumerate(shape) if size != 1)
    return sorted(axes, key=distance, reverse=True)


class Terms:
    """A reduction's terms. If each is read only once, they come in the order of their memory."""

    def __init__(self, kernel: KernelBuilder, node: ops.Reduction) -> None:
        self.node, self._kernel, extents = node, kernel, node.extents
        self._order = list(range(len(extents)))
        if not node.rereads and len(extents) > 1 and 0 not in (*node.shape, *extents):
            probes = probes_of(extents)
            first, inner = (0,) * node.rank, tuple(map(dims.of, probes))
            loads = kernel.accesses_of(lambda: node.term(kernel, first, inner, None))
            # The operand that is broadcast along the fewest of these axes is the largest.
            offsets = (load.offset for load in loads)
            offset = max(offsets, key=lambda x: len({*probes} & {*dims.symbols(x)}), default=0)
            self._order = _by_distance(offset, probes, extents)
        self.extents = tuple(extents[axis] for axis in self._order)

    def load(self, index: Shape, position: Shape, mask: Mask = None) -> Expr:
        """The term at a `position` within `extents`, for the result at `index`."""
        moved = dict(zip(self._order, position))
        inner = tuple(moved.get(axis, 0) for axis in range(len(self.node.extents)))
        return self.node.term(self._kernel, index, inner, mask)
