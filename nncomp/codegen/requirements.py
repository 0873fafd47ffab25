"""What must hold of the inputs' sizes before any kernel runs, with a message for each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Symbol
from nncomp.ir.guards import Guard
from nncomp.ir.program import Function, Message


@dataclass(frozen=True)
class Axis:
    """The size that the caller gave for one axis of an input, or after those, of a state."""

    input: int
    axis: int


@dataclass(frozen=True)
class Requirement:
    left: Axis | Dim
    relation: str
    right: Dim
    message: Message  # in which 0 stands for the left value and 1 for the right


def _axes(function: Function) -> Iterator[tuple[Axis, Dim, str]]:
    for number, (what, declared) in enumerate(function.given):
        for axis, size in enumerate(declared.shape):
            yield Axis(number, axis), size, f"axis {axis} of {what}"


def symbol_sources(function: Function) -> dict[Symbol, Axis]:
    """The first axis that gives each symbol, in the order in which kernels take them."""
    first = {dims.as_atom(size): axis for axis, size, _ in reversed(list(_axes(function)))}
    return {symbol: first[symbol] for symbol in function.input_symbols}


def size_message(what: str, size: Dim, source: str = "") -> Message:
    wanted: Message = (str(size),) if isinstance(size, int) else (f"{size} = ", 1, source)
    return f"{what} must be ", *wanted, ", got ", 0


def requirements(function: Function) -> Iterator[Requirement]:
    """The bounds of the symbols come first, since every other formula rests on them."""
    sources, names = symbol_sources(function), {axis: what for axis, _, what in _axes(function)}
    for symbol, axis in sources.items():
        if axis.input >= len(function.inputs):
            advice = "call the function that writes it first, or assign it"
            yield Requirement(axis, ">=", 0, (f"{names[axis]} has no size yet; {advice}",))
        for relation, bound, words in ((">=", symbol.lower, "least"), ("<=", symbol.upper, "most")):
            message = f"{symbol.name} must be at {words} {bound}, got ", 0, f" ({names[axis]})"
            yield Requirement(axis, relation, bound, message)
    givers = {dims.of(symbol): axis for symbol, axis in sources.items()}
    for axis, size, what in _axes(function):
        if givers.get(size) != axis:
            source = f" (from {names[givers[size]]})" if size in givers else ""
            yield Requirement(axis, "==", size, size_message(what, size, source))
    yield from guards_on(function, function.input_symbols)


def guards_on(
    function: Function, known: Sequence[Symbol], newest: Symbol | None = None
) -> Iterator[Requirement]:
    """The guards that these symbols allow to be checked; with `newest`, those that need it."""
    for guard in function.guards:
        used = dims.symbols(guard.left, guard.right)
        if set(used) <= set(known) and (newest is None or newest in used):
            yield requirement_of(guard)


def requirement_of(guard: Guard) -> Requirement:
    text, plain = f"{guard.reason}: {guard}, got ", guard.as_comparison()
    return Requirement(plain.left, plain.relation, plain.right, (text, 0, " and ", 1))
