"""Broadcasting at run time, where a symbolic size may turn out to be 1.

Sizes that meet get a symbol for their common size, and each operand is stretched to that. So one
program serves every case, and only the op at which they meet pays for it.

A name that several axes share is a hint. Each gets a symbol of its own, and those are tied together
again where a guard needs it.
"""

import contextlib
import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from nncomp.ir import dims, guards, ops
from nncomp.ir.broadcasts import common_size, exactly, settled
from nncomp.ir.dims import Dim, Shape, Symbol
from nncomp.ir.graph import Graph, walk
from nncomp.ir.guards import BROADCAST_FAILS, Guard
from nncomp.ir.ops.stretching import CommonSize, all_stretchable, stretched
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_CACHE = 8  # inputs of one type, from which they are taken for a cache, whose layers share kernels


def with_own_symbols(inputs: Mapping[str, Value], promised: Collection[object]) -> dict[str, Value]:
    """Gives each axis its own symbol, but for the names that the user gave."""
    counts = Counter(x.type for x in inputs.values())
    taken, shapes, results = set[str](), dict[Any, Shape](), dict(inputs)

    def own(size: Dim, label: str, axis: int) -> Dim:
        if not isinstance(symbol := dims.as_atom(size), Symbol) or symbol.name in promised:
            return size
        names = symbol.name, f"{symbol.name}@{label}", f"{symbol.name}@{label}.{axis}"
        taken.add(name := next((name for name in names if name not in taken), names[-1]))
        return dims.symbol(name, symbol.lower, symbol.upper)

    for label, x in inputs.items():
        if isinstance(x, ops.Input):
            if (key := x.type if counts[x.type] >= _CACHE else label) not in shapes:
                shapes[key] = tuple(own(size, label, axis) for axis, size in enumerate(x.shape))
            results[label] = ops.Input(label, x.dtype, shapes[key])
    return results


class Broadcasting:
    """This serves one `Translation`. Until `start`, sizes that meet must be equal."""

    def __init__(self, translation: Any) -> None:
        self._translation, self._outermost = translation, translation.binds
        self._inputs: list[Symbol] | None = None
        self._members: dict[Symbol, Shape] = {}  # of each common size
        self._owners: dict[Symbol, object] = {}  # the region that made it, as its `binds`
        self._covers: list[tuple[object, Dim, Shape]] = []  # a size that is common to these, there
        self._ties: dict[Symbol, Dim] = {}
        self._local: list[Guard] | None = None  # in a branch, the ties that hold only there
        self._reviewed: set[Value] = set()

    def start(self, inputs: Iterable[Value]) -> None:
        self._inputs = dims.symbols(*(size for x in inputs for size in x.shape))

    @contextlib.contextmanager
    def branch(self) -> Iterator[None]:
        """Sizes from outside that a branch ties are equal only there, by guards of its own."""
        before, enclosing, local = dict(self._ties), self._local, list[Guard]()
        self._local = local
        try:
            yield
            self._translation.made.append(carrier := ops.sizes([0]))
            carrier.guards.extend(local)
        finally:
            dropped = {dims.as_atom(guard.left) for guard in local}
            self._ties = {x: y for x, y in self._ties.items() if x not in dropped} | before
            self._local = enclosing

    def together(self, tensors: Sequence[Value], kept: int = 0) -> list[Value]:
        """Gives the tensors, ready to broadcast on all but the last `kept` axes."""
        tensors = all_stretchable(tensors, kept)
        if self._inputs is None or len(tensors) < 2:
            return tensors
        shape = self.shape([x.shape[: max(x.rank - kept, 0)] for x in tensors])
        return [stretched(x, shape, kept) for x in tensors]

    def shape(self, shapes: Sequence[Shape]) -> Shape:
        result: list[Dim] = [1] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(result) - len(shape)):
                result[axis] = self.meet(result[axis], size)
        return tuple(result)

    def meet(self, a: Dim, b: Dim) -> Dim:
        """Gives the size to which two broadcast."""
        if a in (b, 1) or b == 1 or not dims.symbols(a, b):
            return b if a == 1 else a
        a, b = (dims.substitute(size, self._ties) for size in (a, b))
        if self._inputs is None:
            return self._equal(a, b)
        covers = {size: self._covered_by(size) for size in (a, b)}
        for size, other in ((a, b), (b, a)):
            if {*covers[other]} <= {*covers[size]} or _is_longer(size, other):
                return size
        for size, other in sorted(((a, b), (b, a)), key=lambda pair: -len(covers[pair[0]])):
            # Formulas of the same symbols, as in a skip connection, are meant to be equal.
            if len(covers[other]) == 1 and self._roots(size) & self._roots(other):
                found = {*dims.symbols(other)}
                near = (x for x in (size, *covers[size]) if found.intersection(dims.symbols(x)))
                simpler = self._equal(next(near, size), other)
                return size if len(covers[size]) > 1 else simpler
        if fixed := [size for size in (a, b) if isinstance(size, int) or dims.at_most(2, size)]:
            return fixed[0] if len(fixed) == 1 else self._equal(a, b)
        members = tuple(dict.fromkeys(covers[a] + covers[b]))
        if not {*dims.symbols(*members)} <= {*self._outer_symbols()}:
            return self._equal(a, b)
        return self._common(members)

    def _equal(self, a: Dim, b: Dim) -> Dim:
        self._require(Guard(a, "==", b, f"node {ops.sizes([0]).name!r}: {BROADCAST_FAILS}"))
        return min(a, b, key=lambda size: (not isinstance(size, int), len(str(size))))

    def _require(self, guard: Guard) -> None:
        if not guard.is_proved():
            self._translation.made.append(carrier := ops.sizes([0]))
            carrier.guards.append(guard)
            self._review(guard)

    def _outer_symbols(self) -> list[Symbol]:
        bound = (bind.size for bind in self._outermost.values())
        return [*(self._inputs or ()), *dims.symbols(*bound)]

    def _holds_here(self, region: object) -> bool:
        return region is self._outermost or region is self._translation.binds

    def _covered_by(self, size: Dim) -> Shape:
        symbol = dims.as_atom(size)
        found = list(self._members.get(symbol, (size,)) if isinstance(symbol, Symbol) else (size,))
        for region, common, members in self._covers:
            if self._holds_here(region) and dims.substitute(common, self._ties) == size:
                found += members
        return tuple(dict.fromkeys(dims.substitute(x, self._ties) for x in found))

    def _roots(self, size: Dim) -> set[Symbol]:
        """Gives the symbols that it follows from, which are no common sizes."""
        return {
            root
            for symbol in dims.symbols(dims.substitute(size, self._ties))
            for member in self._members.get(symbol, (None,))
            for root in ({symbol} if member is None else self._roots(member))
        }

    def _common(self, members: Shape) -> Dim:
        for symbol, region in self._owners.items():
            if {dims.substitute(x, self._ties) for x in self._members[symbol]} != {*members}:
                continue
            if symbol not in self._ties and not self._holds_here(region):
                # Two regions then share it, so neither may tie it.
                region = self._owners[symbol] = self._outermost
            if self._holds_here(region):
                return dims.substitute(dims.of(symbol), self._ties)
        hints = list(dict.fromkeys(dims.as_declared(size) for size in members))
        hint = hints[0] if len(hints) == 1 else f"max({', '.join(hints)})"
        lowers, uppers = zip(*map(dims.bounds, members))
        limits = max(min(lowers), 0), min(max(uppers), dims.MAX_SYMBOLIC_SIZE)
        symbol = Symbol(f"{hint}@{len(self._members) + 1}", *limits)
        self._members[symbol], self._owners[symbol] = members, self._translation.binds
        formula = ops.sizes([common_size(members)])
        self._outermost[symbol] = CommonSize(formula, size=dims.of(symbol), members=members)
        return dims.of(symbol)

    def reviewed(self, x: Value) -> Value:
        """Ties what a new tensor's guards ask for, and gives it in the sizes that remain."""
        if self._inputs is None:
            return x
        self._reviewed.update(new := walk([x], stop=self._reviewed.__contains__))
        for guard in (guard for value in new for guard in value.guards):
            self._review(guard)
        shape = tuple(dims.substitute(size, self._ties) for size in x.shape)
        return x if shape == x.shape else ops.Stretch(x, shape)

    def _review(self, guard: Guard) -> None:
        if guard.relation != "==" or (guard := guard.substitute(self._ties)).left == guard.right:
            return
        order = self._outer_symbols()
        found = [x for x in order if x in dims.symbols(guard.left, guard.right)]
        solved = guards.solve([guard], order, len(order) - len(self._inputs or ()))
        alike = (pair for pair in itertools.combinations(found[::-1], 2) if self._are_alike(*pair))
        pairs = {later: dims.of(earlier) for later, earlier in alike}
        for ties in [solved, *({symbol: size} for symbol, size in pairs.items()), pairs]:
            if ties and all(self._may_tie(*tie) for tie in ties.items()) and _proves(ties, guard):
                for symbol, size in ties.items():
                    self._tie(symbol, dims.substitute(size, self._ties))
                return

    def _are_alike(self, a: Symbol, b: Symbol) -> bool:
        """Whether they have one name, or have met outside any branch."""
        if a.declared_name == b.declared_name:
            return True
        return any(
            {dims.of(a), dims.of(b)} <= {dims.of(common), *self._covered_by(dims.of(common))}
            and (common in (a, b) or region is self._outermost)
            for common, region in self._owners.items()
        )

    def _may_tie(self, symbol: Symbol, size: Dim) -> bool:
        if symbol in self._owners:
            others = dims.symbols(size)
            is_outer = {*others} <= {*self._outer_symbols()} - {symbol}
            return is_outer and self._owners[symbol] is self._translation.binds
        other = dims.as_atom(size)
        inputs = self._inputs or ()
        return symbol in inputs and other in inputs and self._are_alike(symbol, *dims.symbols(size))

    def _tie(self, symbol: Symbol, size: Dim) -> None:
        members = self._covered_by(dims.of(symbol))
        self._ties = {x: dims.substitute(y, {symbol: size}) for x, y in self._ties.items()}
        self._ties[symbol] = size
        if self._local is not None and self._owners.get(symbol) is not self._translation.binds:
            reason = f"node {ops.sizes([0]).name!r}: two of its sizes must agree"
            self._local.append(Guard(dims.of(symbol), "==", size, reason))
        elif symbol in self._owners:
            reason = f"node {self._outermost.pop(symbol).name!r}: {BROADCAST_FAILS}"
            is_implied = {*self._covered_by(size)} <= {*members}
            self._covers.append((self._owners[symbol], size, members))
            for guard in () if is_implied else exactly(size, members, reason):
                self._require(guard)
        for common, region in self._owners.items():
            if common not in self._ties:
                left = self._covered_by(dims.of(common))
                is_covered = size in left and {*left} <= {*self._covered_by(size)}
                if len(left) == 1 or (is_covered and region is self._translation.binds):
                    self._tie(common, size if is_covered else left[0])

    def finish(self, graph: Graph) -> Graph:
        """Gives the outermost graph with its ties made."""
        for guard in graph.guards if self._inputs else ():  # some of their sizes met only later
            self._review(guard)
        if not self._ties and not self._members:
            return graph
        late = (guard for value in self._translation.made for guard in value.guards)
        inputs = {*(self._inputs or ())}
        # Those that follow from the inputs' sizes come before any data is read.
        binds = sorted(
            self._outermost.values(),
            key=lambda x: not (isinstance(x, CommonSize) and self._roots(x.size) <= inputs),
        )
        graph = Graph(graph.inputs, graph.outputs, [*graph.guards, *late], binds)
        return settled(graph.substitute(self._ties) if self._ties else graph)


def _is_longer(size: Dim, other: Dim) -> bool:
    """Whether it is the other plus something, as `past + new` is. No rounding explains that."""
    is_plain = all(isinstance(x, Symbol) for x in dims.atoms(size - other))
    is_related = not {*dims.symbols(size)}.isdisjoint(dims.symbols(other))
    return is_plain and is_related and dims.at_most(other, size)


def _proves(ties: Mapping[Symbol, Dim], guard: Guard) -> bool:
    try:
        return guard.substitute(ties).is_proved()
    except ModelError:
        return False
