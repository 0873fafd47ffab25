"""Builds a kernel with Python calls. Formulas and schedules are written against this class."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape, Symbol
from nncomp.ir.kernel import expressions, statements
from nncomp.ir.kernel.expressions import Buffer, Expr, Literal, Load, Mask, Variable, below, lane
from nncomp.ir.kernel.statements import Define, Loop, Phase, Statement, When, Write
from nncomp.ir.target import Target
from nncomp.ir.types import bits, computed_as, unflatten

if TYPE_CHECKING:
    from nncomp.ir.graph import Graph
    from nncomp.ir.guards import Guard
    from nncomp.ir.value import Value


def part_length(extent: Dim, size: int, part: Dim, lanes: int) -> Dim:
    """Of one of the parts, of `size` each but for the last, into which `range(extent)` is cut."""
    rest = extent - part * size
    if extent % lanes == size % lanes == 0:  # so that there is provably no tail
        return lanes * dims.minimum(size // lanes, rest // lanes)
    return dims.minimum(size, rest)


class KernelBuilder:
    """Tensors are reached only through the hooks, which lowering supplies. That is how any view
    and any elementwise op fuses with a schedule that knows nothing of it."""

    results: Sequence[Value]

    def __init__(self, target: Target) -> None:
        self.target = target
        self.phases: list[Phase] = []
        self._block: list[Statement] = []
        self._immutable: set[Expr] = set()
        self._numbers = itertools.count()
        self._shared_bytes = 0
        self.is_trial = False

    @staticmethod
    def limits(graph: Graph) -> tuple[Guard, ...]:
        """What this builder's kernels need of a graph's sizes."""
        return ()

    @staticmethod
    def launch_symbols(graph: Graph) -> list[Symbol]:
        """The sizes that each kernel takes, even if it does not use them."""
        return []

    # Hooks

    def load(self, value: Value, index: Sequence[Dim], mask: Mask = None) -> Expr:
        """An element of an operand. Lanes that `mask` excludes hold anything."""
        raise NotImplementedError

    def store(self, index: Sequence[Dim], element: Expr, mask: Mask = None) -> None:
        """Hand over an element of the op's result, once."""
        raise NotImplementedError

    def stored(self, index: Sequence[Dim], mask: Mask = None) -> Expr:
        """For a serial op, an element that it has stored."""
        raise NotImplementedError

    def memory_of(self, value: Value) -> Buffer:
        """The memory of a stored operand, or of one of the `results`."""
        raise NotImplementedError

    def locate(self, value: Value, index: Sequence[Dim]) -> tuple[Buffer, Dim] | None:
        """Where an element of an operand lies in memory, unless it is computed."""
        raise NotImplementedError

    def copy(
        self, buffer: Buffer, offset: Dim, value: Value, index: Sequence[Dim], mask: Mask
    ) -> None:
        """On a GPU, start to copy a vector of an operand, with zeros where `mask` fails."""
        raise statements.unsupported("Copy", "CPU")

    def prefetch(self, value: Value, index: Sequence[Dim]) -> None:
        """Ask for an element of a stored operand early. The index may be out of range."""
        raise NotImplementedError

    def prefetch_result(self, index: Sequence[Dim]) -> None:
        """Ask early for the memory that `store` will write at `index`, and read beside it."""
        raise NotImplementedError

    def check(self, value: Value, failed: Expr, *message: str | Expr) -> None:
        """Make the run fail, with a message that names `value`, if `failed` holds in any lane."""
        raise NotImplementedError

    # Statements

    def append(self, statement: Statement) -> None:
        self._block.append(statement)

    def let(self, value: Expr) -> Expr:
        """Compute `value` here, once."""
        if isinstance(value, Literal) or value in self._immutable:
            return value
        self.append(Define(variable := Variable(value.dtype, value.lanes, self._name("t")), value))
        self._immutable.add(variable)
        return variable

    def variable(self, initial: Expr, lanes: int = 1) -> Variable:
        variable = Variable(initial.dtype, max(lanes, initial.lanes), self._name("a"))
        self.append(Define(variable, initial, mutable=True))
        return variable

    def spread(self, value: Expr, lanes: int) -> Expr:
        """`value` as a vector, even if it is the same in every lane."""
        return value if value.lanes == lanes else self.variable(value, lanes)

    def assign(self, variable: Variable, value: Expr) -> None:
        self.append(statements.Assign(variable, value))

    def bind(self, value: Expr | Dim, extent: Dim) -> Dim:
        """An index, promised to lie in `range(extent)`, under a name that hides its formula."""
        if isinstance(value, int) or extent == 1:
            return value if isinstance(value, int) else 0
        value = value if isinstance(value, Expr) else expressions.index(value)
        symbol = Symbol(self._name("i"), 0, extent - 1, value.lanes)
        self.append(Define(symbol, value))
        return dims.of(symbol)

    def allocate(self, size: int, dtype: str = "float32") -> Buffer:
        self.append(statements.Allocate(buffer := Buffer(self._name("local"), dtype), size))
        return buffer

    def read(self, buffer: Buffer, offset: Dim, mask: Mask = None) -> Expr:
        return Load(computed_as(buffer.dtype), dims.lanes(offset), buffer, offset, mask)

    def write(self, buffer: Buffer, offset: Dim, value: Expr, mask: Mask = None) -> None:
        self.append(statements.Write(buffer, offset, value, mask))

    def allocate_shared(self, size: int, dtype: str, swizzled: bool = False) -> Buffer:
        buffer = Buffer(self._name("shared"), dtype, swizzled)
        if swizzled:
            self._shared_bytes += -self._shared_bytes % 1024  # the period of the pattern
        self.append(statements.Allocate(buffer, size, self._shared_bytes))
        self._shared_bytes += dims.ceildiv(size * bits(dtype), 128) * 16
        self.phases[-1].shared_bytes = max(self.phases[-1].shared_bytes, self._shared_bytes)
        return buffer

    def release_shared(self) -> None:
        """Later allocations take the place of the earlier ones."""
        self._shared_bytes = 0

    def barrier(self) -> None:
        self.append(statements.Synchronize("barrier"))

    def commit_copies(self) -> None:
        self.append(statements.Synchronize("commit_copies"))

    def await_copies(self, pending: int) -> None:
        self.append(statements.Synchronize("await_copies", pending))

    # Control flow

    @contextlib.contextmanager
    def inside(self, block: list[Statement]) -> Iterator[None]:
        """Statements go into `block`."""
        outer, self._block = self._block, block
        yield
        self._block = outer

    def accesses_of(self, emit: Callable[[], object]) -> list[Load | Write]:
        """The loads and writes that `emit` would add, without adding them."""
        block: list[Statement] = []
        was_trial, self.is_trial = self.is_trial, True
        with self.inside(block):
            emit()
        self.is_trial = was_trial
        return list(statements.memory_accesses(block))

    @contextlib.contextmanager
    def parallel(self, extents: Sequence[Dim], cycles: Dim) -> Iterator[Shape]:
        """A phase with one task for each index. Each thread gets a run of neighbouring tasks."""
        count = dims.product(extents)
        tasks = Loop(Symbol(self._name("task"), 0, count - 1), count)
        self.phases.append(Phase(tasks, cycles))
        with self.inside(tasks.body):
            yield tuple(map(self.bind, unflatten(dims.of(tasks.counter), extents), extents))

    @contextlib.contextmanager
    def blocks(self, extents: Sequence[Dim], threads: int) -> Iterator[tuple[Shape, Dim]]:
        """On a GPU, a block for each index. It gives that index, and the thread's number."""
        with self.parallel(extents, 0) as index:
            phase = self.phases[-1]
            phase.thread, phase.threads = Symbol("thread", 0, threads - 1), threads
            yield index, dims.of(phase.thread)

    @contextlib.contextmanager
    def loop(self, extent: Dim, condition: Variable | None = None) -> Iterator[Dim]:
        """With a condition, it also stops as soon as that is false."""
        loop = Loop(Symbol(self._name("i"), 0, extent - 1), extent, [], condition)
        with self.when(condition):
            self.append(loop)
        with self.inside(loop.body):
            yield 0 if extent == 1 else dims.of(loop.counter)

    @contextlib.contextmanager
    def loops(self, extents: Iterable[Dim]) -> Iterator[Shape]:
        with contextlib.ExitStack() as nest:
            yield tuple(nest.enter_context(self.loop(extent)) for extent in extents)

    @contextlib.contextmanager
    def when(self, condition: Mask) -> Iterator[None]:
        if condition is None:
            yield
            return
        self.append(branch := When(condition))
        with self.inside(branch.body):
            yield

    # The body of a `for` over one of these is emitted once for each value that it yields.

    def cases(self, dim: Dim, possible: Sequence[int]) -> Iterator[int]:
        """Specialise the body for each value that `dim` can take."""
        for case in possible:
            with self.when(expressions.index(dim).equals(case) if len(possible) > 1 else None):
                yield case

    def rarely(self, condition: Expr) -> Iterator[None]:
        """A branch that `accesses_of` leaves out, so that schedules plan for the usual case."""
        if not self.is_trial:
            with self.when(condition):
                yield

    def unrolled(self, extent: Dim, factor: int) -> Iterator[Dim]:
        """Each position in `range(extent)`, with the body repeated `factor` times in the loop."""
        passes, rest = extent // factor, extent % factor
        if passes != 0:
            with self.loop(passes) as step:
                yield from (step * factor + offset for offset in range(factor))
        if isinstance(rest, int):
            yield from (passes * factor + offset for offset in range(rest))
        else:
            with self.loop(rest) as offset:
                yield passes * factor + offset

    def vectors(self, extent: Dim, lanes: int, unroll: int = 1) -> Iterator[tuple[Dim, Mask]]:
        """A vector position and its mask, for whole vectors of `range(extent)` and for the tail."""
        for step in self.unrolled(extent // lanes, unroll):
            yield step * lanes + lane(lanes), None
        if (rest := extent % lanes) != 0:
            with self.when(below(0, rest)):
                yield (
                    extent // lanes * lanes + lane(lanes),
                    expressions.index(lane(lanes) - rest) < 0,
                )

    def vectors_of_part(
        self, extent: Dim, size: int, part: Dim, lanes: int
    ) -> Iterator[tuple[Dim, Mask]]:
        """Likewise for one of the parts, of `size` each, into which the range is cut."""
        for position, mask in self.vectors(part_length(extent, size, part, lanes), lanes):
            yield part * size + position, mask

    def _name(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"
