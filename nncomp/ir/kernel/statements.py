"""The statements of a kernel."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from nncomp.ir.dims import Dim, Shape, Symbol
from nncomp.ir.kernel.expressions import Buffer, Expr, Load, Mask, Variable
from nncomp.runtime.errors import ModelError


@dataclass
class Define:
    """Give a variable, or a symbol for use in offsets, its first value."""

    name: Variable | Symbol
    value: Expr
    mutable: bool = False


@dataclass
class Assign:
    variable: Variable
    value: Expr


@dataclass
class Allocate:
    """Memory on the stack of the thread that runs the task, aligned to a cache line. On a GPU it
    starts at a given byte of the block's shared memory."""

    buffer: Buffer
    size: int
    shared_at: int | None = None


@dataclass
class Copy:
    """On a GPU, start to copy 16 aligned bytes into shared memory, or zeros if `mask` fails."""

    buffer: Buffer
    offset: Dim
    source: Buffer
    source_offset: Dim
    mask: Mask


@dataclass
class Synchronize:
    """On a GPU, one of these.

    barrier: of the block.
    meet: likewise, but its warps may come to it at different places in the code.
    commit_copies: make a group of those started so far.
    await_copies: until at most `pending` of this thread's groups have not landed.
    await_products: likewise for `wgmma`, so that the earlier products' tiles may be reused.
    publish: let `wgmma` see this thread's writes to shared memory, after the next barrier.
    follow_launch: wait for the kernel before to end, and let the next one start and wait likewise.
    """

    what: str
    pending: int = 0


@dataclass
class Write:
    buffer: Buffer
    offset: Dim
    value: Expr
    mask: Mask


@dataclass
class Prefetch:
    """Start to bring a line into the cache. The offset may lie outside the buffer."""

    buffer: Buffer
    offset: Dim
    to_write: bool = False  # also takes the line from other cores, which a store would wait for


@dataclass
class PrefetchSpan:
    """On a GPU, start to bring a multiple of 16 aligned bytes into the cache."""

    buffer: Buffer
    offset: Dim
    bytes: Dim


@dataclass
class Fence:
    """A hint: these vectors are in consecutive registers here, and no later load starts earlier.
    Left alone, a back end hoists loads, and moves sums about, until it runs out of registers."""

    vectors: tuple[Expr, ...]
    first_register: int
    others: tuple[Expr, ...] = ()  # vectors that are still in some register


@dataclass
class Rows:
    """A matrix in memory, whose rows start `pitch` elements apart."""

    buffer: Buffer
    offset: Dim
    pitch: Dim


@dataclass
class MatrixInstruction:
    """On a CPU's numbered matrix registers, one of these.

    clear, load, store: one register.
    stream: load it, past the first-level cache.
    the name of a matrix extension: add the product of the last two registers to the first.
    `SIGNED_BY_UNSIGNED`: likewise.
    """

    what: str
    registers: tuple[int, ...]
    rows: Rows | None = None


@dataclass
class Check:
    """If `failed` holds in any lane, record the kernel's check `number` with that lane's values.
    The kernel goes on, and the model stops after it."""

    failed: Expr
    number: int
    values: tuple[Expr, ...]


@dataclass
class Loop:
    counter: Symbol
    extent: Dim
    body: list[Statement] = field(default_factory=list)
    condition: Expr | None = None  # ends the loop early when it is false after a pass


@dataclass
class Array:
    """A buffer, as a row-major array."""

    buffer: Buffer
    shape: Shape


@dataclass
class CallFunction:
    """Call a numba function, on outputs that are set to zero. If it raises, `failed` is set."""

    function: Any
    inputs: tuple[Array, ...]
    outputs: tuple[Array, ...]
    attributes: tuple[Any, ...]
    failed: Variable


@dataclass
class When:
    condition: Expr
    body: list[Statement] = field(default_factory=list)


Statement: TypeAlias = (
    Define
    | Assign
    | Allocate
    | Copy
    | Synchronize
    | Write
    | Prefetch
    | PrefetchSpan
    | Fence
    | MatrixInstruction
    | Check
    | Loop
    | When
    | CallFunction
)
_WITH_PARTS = Expr | Statement | Rows | Array


def unsupported(item: object, back_end: str) -> ModelError:
    """The error for a statement, an expression or a primitive that a back end cannot emit."""
    name = item if isinstance(item, str) else type(item).__name__
    return ModelError(f"a kernel uses {name}, which the {back_end} back end does not have")


def flattened(block: Iterable[Statement]) -> Iterator[Statement]:
    """A block's statements in order, with those inside its loops and branches."""
    for statement in block:
        yield statement
        if isinstance(statement, Loop | When):
            yield from flattened(statement.body)


def memory_accesses(block: Iterable[Statement]) -> Iterator[Load | Write]:
    """The loads and writes in a block, in order. A load counts where it is given a name."""
    for statement in flattened(block):
        match statement:
            case Define(_, Load() as access) | (Write() as access):
                yield access


def buffer_names(block: Iterable[Statement]) -> set[str]:
    """Of the memory that a block touches in any way."""
    names: set[str] = set()
    seen: set[int] = set()  # since expressions share their parts
    pending: list[Any] = list(block)
    while pending:
        if isinstance(item := pending.pop(), Buffer):
            names.add(item.name)
        elif isinstance(item, list | tuple):
            pending += item
        elif isinstance(item, _WITH_PARTS) and id(item) not in seen:
            seen.add(id(item))
            pending += vars(item).values()
    return names


@dataclass
class Phase:
    """A parallel loop, whose passes are the tasks that threads share. Phases run in turn."""

    tasks: Loop
    cycles: Dim  # a rough cost of all tasks, which decides whether other threads are worth waking
    matrix_shapes: tuple[tuple[Dim, int], ...] = ()  # the rows and words of each matrix register
    # On a GPU a task is a block, and each of its threads runs the body.
    thread: Symbol | None = None
    threads: int = 1
    shared_bytes: int = 0
