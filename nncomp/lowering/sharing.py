"""Finds the kernels that can be one. What they disagree on is then read from memory."""

import dataclasses
import math
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Symbol
from nncomp.ir.kernel.kernel import Access
from nncomp.ir.ops.views import behind_views
from nncomp.ir.types import any_index
from nncomp.ir.value import Value
from nncomp.passes.fuse import is_in_memory, kernel_results, kernel_values

_FEW_KERNELS = 4  # keep their slices' starts as literals, which saves each of them a load


@dataclass(frozen=True)
class Group:
    """What a Store's kernel is built from."""

    values: list[Value]  # as `kernel_values` orders them
    counters: dict[Symbol, Value]  # in the starts of slices, each with the constant that it is
    reads: list[Value] = dataclasses.field(default_factory=list)
    results: list[Value] = dataclasses.field(default_factory=list)  # the first gets `store`

    @property
    def tensors(self) -> list[Value]:
        """One for each of the kernel's buffers. A result that is also read has only one."""
        return list(dict.fromkeys([*self.reads, *self.results]))

    def access(self, tensor: Value) -> Access:
        if tensor not in self.results:
            return Access.READ
        return Access.READ | Access.WRITE if tensor in self.reads else Access.WRITE

    def structure(self) -> Hashable:
        return _structure(self.values, self.tensors), *map(self.access, self.tensors)


def needs_buffer(value: Value) -> bool:
    return is_in_memory(value) and ops.scalar(value) is None


def kernel_groups(stores: Iterable[ops.Store]) -> dict[ops.Store, Group]:
    written = kernel_results(stores)
    groups = {store: Group(kernel_values(store), {}) for store in written}
    sliced = {
        store: group
        for store, group in groups.items()
        if any(isinstance(x, ops.Slice) for x in group.values)
    }
    for family in _families(sliced, any_starts=True):
        groups |= _with_counters(family)
    for family in _families(groups, any_starts=False):
        groups |= _with_tensors(family)
    return {root: dataclasses.replace(x, results=written[root]) for root, x in groups.items()}


def _structure(
    values: list[Value], tensors: Collection[Value], any_starts: bool = False
) -> Hashable:
    """Equal for kernels that differ only in what `tensors` hold."""
    positions = {value: position for position, value in enumerate(values)}

    def describe(x: Value) -> Hashable:
        if any_starts and isinstance(x, ops.Slice) and _only_moves_address(x):
            return positions[x.x], x.axis, x.length, x.step
        return _traits(x, values) if x in tensors else x.signature(positions.__getitem__)

    return *(x.type for x in tensors), *map(describe, values)


def _traits(tensor: Value, values: list[Value]) -> Hashable:
    """All that a kernel may assume of a tensor's elements: that they are constant, and then which
    axes they fit as indices."""
    if not isinstance(tensor, ops.Constant):
        return None
    lookups = (x for x in values if isinstance(x, ops.Lookup) and x.viewed_indices is tensor)
    return tuple(lookup.all_within(size) for lookup in lookups for size in lookup.x.shape)


def _only_moves_address(view: ops.Slice) -> bool:
    """Whether its start is a number, and any other would be read with the same strides."""
    index = any_index(view.x.shape)
    source, at = behind_views(view.x, index)
    if not isinstance(view.start, int) or not needs_buffer(source):
        return False
    divisions = (x for x in dims.atoms(source.type.offset(at)) if not isinstance(x, Symbol))
    return all(dims.as_atom(index[view.axis]) not in dims.symbols(dims.of(x)) for x in divisions)


def _families(groups: Mapping[ops.Store, Group], any_starts: bool) -> list[dict[ops.Store, Group]]:
    """Kernels that are equal but for the scalars in their elementwise ops."""
    families: dict[Hashable, dict[ops.Store, Group]] = {}
    for root, group in groups.items():
        values = group.values
        fixed = {x for v in values if not isinstance(v, ops.Elementwise) for x in v.operands}
        free = [x for x in values if needs_buffer(x) or (is_in_memory(x) and x not in fixed)]
        families.setdefault(_structure(values, [*free, root], any_starts), {})[root] = group
    return list(families.values())


def _with_counters(family: Mapping[ops.Store, Group]) -> Mapping[ops.Store, Group]:
    """For the steps of a loop that an exporter wrote out, each with its own slice of a tensor.

    Starts of 8, 72, 136 ... become `8 + 64 * counter`, so what was known of alignment still is.
    """
    starts: dict[int, Dim] = {}  # by position among the values
    counters: dict[tuple[int, ...], Symbol] = {}  # by the value in each kernel
    for position, column in enumerate(zip(*(group.values for group in family.values()))):
        given = [x.start for x in column if isinstance(x, ops.Slice) and isinstance(x.start, int)]
        if len(set(given)) > 1:
            first = min(given)
            stride = math.gcd(*(start - first for start in given))
            counts = tuple((start - first) // stride for start in given)
            counter = counters.setdefault(counts, Symbol(f"counter{len(counters)}", 0, max(counts)))
            starts[position] = first + stride * dims.of(counter)
    if len(set(zip(*counters))) <= _FEW_KERNELS:
        return family
    return {
        root: Group(
            _with_starts(group.values, starts),
            {counter: ops.sizes([counts[member]]) for counts, counter in counters.items()},
        )
        for member, (root, group) in enumerate(family.items())
    }


def _with_starts(values: list[Value], starts: Mapping[int, Dim]) -> list[Value]:
    new = {x: x for x in values if is_in_memory(x)}
    for position, value in enumerate(values):
        if value not in new:
            moved = value.rebuilt([new[x] for x in value.operands])
            if position in starts and isinstance(moved, ops.Slice):
                moved = dataclasses.replace(moved, start=starts[position])
            new[value] = moved
    return [new[x] for x in values]


def _with_tensors(family: Mapping[ops.Store, Group]) -> Mapping[ops.Store, Group]:
    """A scalar is a literal unless the family disagrees on it, as quantised layers do on scales."""
    columns = zip(*(group.values for group in family.values()))
    varies = [len({repr(ops.scalar(x)) for x in column}) > 1 for column in columns]
    groups = {}
    for root, group in family.items():
        read = (x for x, differs in zip(group.values, varies) if differs or needs_buffer(x))
        groups[root] = dataclasses.replace(group, reads=[*read, *group.counters.values()])
    return groups
