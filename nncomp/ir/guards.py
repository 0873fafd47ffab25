"""Facts about symbolic sizes that could not be proved, and are checked on entry instead."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from nncomp.ir import dims
from nncomp.ir.dims import Call, Dim, Symbol
from nncomp.ir.errors import MisfitError

FITS = "1 or =="  # the relation of a size to the one that it is stretched to
BROADCAST_FAILS = "the shapes do not broadcast"
_MOST_TRIED = 1024  # values, in the search for a symbol's least
_BY_ZERO = "divides a size by zero"


@dataclass(frozen=True)
class Guard:
    """`relation` is "==", "<=" or FITS. `reason` says who needs it, in the user's terms."""

    left: Dim
    relation: str
    right: Dim
    reason: str = field(default="", compare=False)

    def is_proved(self) -> bool:
        """Whether it always holds. One that never can is an error."""
        if self.relation == FITS:
            may_be_one = not (dims.at_most(2, self.left) or self.left == 0)
            return self.left in (1, self.right) if may_be_one else self.as_comparison().is_proved()
        pairs = [(self.left, self.right), (self.right, self.left)][: 1 + (self.relation == "==")]
        if self.left == self.right or all(dims.at_most(low, high) for low, high in pairs):
            return True
        if any(dims.at_most(high + 1, low) for low, high in pairs):
            raise MisfitError(f"{self.reason}: {self}")
        return False

    def as_comparison(self) -> "Guard":
        if self.relation != FITS:
            return self
        return Guard(
            self.left, "==", 1 + (self.right - 1) * dims.is_not_one(self.left), self.reason
        )

    def substitute(self, values: Mapping[Symbol, Dim]) -> "Guard":
        left, right = dims.substitute(self.left, values), dims.substitute(self.right, values)
        return Guard(left, self.relation, right, self.reason)

    def __str__(self) -> str:
        words = {"==": "equal", "<=": "be at most", FITS: "be 1 or equal"}[self.relation]
        return f"{self.left} must {words} {self.right}"


def nonzero_divisor(divisor: Dim, node: str) -> list[Guard]:
    """What a model's division by a size needs, since in a formula 0 divides as 1."""
    guard = Guard(1, "<=", dims.absolute(divisor), f"node {node!r} {_BY_ZERO}")
    return [] if guard.is_proved() else [guard]


def only_if(taken: Dim, guard: Guard) -> Guard:
    """For a branch that runs even where `taken` is 0. No type rests on the guard of a divisor."""
    is_divisor = guard.reason.endswith(_BY_ZERO)
    return Guard(taken, "<=", guard.right, guard.reason) if is_divisor else guard


def solve(guards: Iterable[Guard], declared: Sequence[Symbol], late: int = 0) -> dict[Symbol, Dim]:
    """What the guards say of single symbols: another formula for one, or tighter bounds.

    A guard that the answer implies is provable after substitution; the others stay guards. The last
    `late` of the symbols depend on data, so no earlier one may be written in terms of them.
    """
    values: dict[Symbol, Dim] = {}
    rank = {symbol.name: position for position, symbol in enumerate(declared)}
    for guard in guards:
        guard = guard.substitute(values)
        if not guard.is_proved() and (step := _solve_one(guard, rank, len(declared) - late)):
            values = {symbol: dims.substitute(value, step) for symbol, value in values.items()}
            values |= step
    return values


def _solve_one(guard: Guard, rank: Mapping[str, int], first_late: int) -> dict[Symbol, Dim]:
    if guard.relation == FITS:
        is_plain = dims.at_most(2, guard.left) or guard.left == 0 or guard.right == 1
        return _solve_one(guard.as_comparison(), rank, first_late) if is_plain else {}
    if guard.relation == "<=":
        return _tighten(guard.right - guard.left)
    for call, other in ((guard.left, guard.right), (guard.right, guard.left)):
        match dims.as_atom(call):
            case Call("min" | "max" as function, left, right) if other in (left, right):
                excess = left + right - 2 * other
                return _tighten(excess if function == "min" else -excess)
    difference = guard.left - guard.right
    # The name that the user declared first survives.
    for symbol in sorted(dims.symbols(difference), key=lambda s: -rank.get(s.name, 0)):
        for value in (dims.of(symbol) - difference, dims.of(symbol) + difference):
            if symbol not in dims.symbols(value) and dims.at_most(0, value):
                return {symbol: value}
        if rank.get(symbol.name, 0) >= first_late:
            break
    return {}


def _tighten(nonnegative: Dim) -> dict[Symbol, Dim]:
    match dims.terms(nonnegative):
        case [((Symbol(name, lower, int(upper)) as symbol,), factor), *rest] if not any(
            monomial for monomial, _ in rest
        ):
            constant = sum(coefficient for _, coefficient in rest)
            if factor > 0:
                lower = max(lower, -(constant // factor))
            else:
                upper = min(upper, constant // -factor)
            return {symbol: dims.symbol(name, lower, upper)}
    if len(found := dims.symbols(nonnegative)) == 1:  # as a window needs behind several strides
        tried = range(found[0].lower, found[0].lower + _MOST_TRIED)
        holds = (n for n in tried if dims.at_most(0, dims.substitute(nonnegative, {found[0]: n})))
        if (least := next(holds, tried.start)) > tried.start and dims.at_most(
            least, found[0].upper
        ):
            return {found[0]: dims.symbol(found[0].name, least, found[0].upper)}
    return {}
