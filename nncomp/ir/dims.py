"""Symbolic integers: the sizes of tensors, and the indices of kernels.

A Dim is an int, or a canonical polynomial over symbols, floor divisions, minima and maxima, so `==`
compares forms. A remainder is `a - b * (a // b)`: splitting an index and flattening it again then
cancels by plain algebra, which is how views vanish inside kernels.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias, overload

from nncomp.ir.limits import MAX_FORMULA_LENGTH, MAX_SYMBOLIC_SIZE
from nncomp.runtime.errors import ModelError

FROM_DATA = "size#"  # starts the name of a size that the model computes, which cannot be pinned
_LARGE = 1_000_003  # a size at which no usual range is empty
_LONGEST_PERIOD = 1024
USUAL_SIZE = 64
_KEY = operator.attrgetter("key")
_GUESSES: contextvars.ContextVar[Mapping[str, int]] = contextvars.ContextVar("guesses")


@dataclass(frozen=True)
class Symbol:
    """An unknown between two inclusive bounds. With several lanes, it is one value a lane."""

    name: str
    lower: int = 0
    upper: Dim = MAX_SYMBOLIC_SIZE
    lanes: int = 1

    @property
    def declared_name(self) -> str:
        """What follows an "@" only tells apart the axes that a model names alike."""
        return self.name.partition("@")[0]

    @functools.cached_property
    def key(self) -> str:
        return f"{self.name!r}{self.lower}:{_key(self.upper)}:{self.lanes}"

    def __hash__(self) -> int:
        return hash(self.name)


@dataclass(frozen=True)
class Call:
    """`//`, `min` or `max` of two Dims. A divisor is never negative, and zero divides as one."""

    function: str
    left: Dim
    right: Dim

    @functools.cached_property
    def key(self) -> str:
        return f"{self.function}({_key(self.left)},{_key(self.right)})"

    def __hash__(self) -> int:
        return hash(self.key)


Atom: TypeAlias = Symbol | Call
Monomial: TypeAlias = tuple[Atom, ...]


@dataclass(frozen=True, repr=False, eq=False)
class Polynomial:
    """A sum of monomials with their coefficients, highest degree first; never a constant."""

    terms: tuple[tuple[Monomial, int], ...]
    key: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @functools.cached_property
    def _split(self) -> tuple[Polynomial, int]:
        """The constant term apart. An unrolled loop's offsets differ only in it, so they share
        the work on the rest."""
        monomial, constant = self.terms[-1]
        if monomial:
            return self, 0
        return Polynomial(self.terms[:-1], self.key.rpartition("+")[0]), constant

    @functools.cached_property
    def symbols(self) -> tuple[Symbol, ...]:
        found: dict[Symbol, None] = {}
        for atom in atoms(self):
            inside = [atom] if isinstance(atom, Symbol) else symbols(atom.left, atom.right)
            found.update(dict.fromkeys(inside))
        return tuple(found)

    @functools.cached_property
    def lanes(self) -> int:
        return max(symbol.lanes for symbol in self.symbols)

    def __add__(self, other: Dim) -> Dim:
        rest, constant = self._split
        if isinstance(other, int):
            return _shifted(rest, constant + other)
        if not isinstance(other, Polynomial):
            return NotImplemented
        return _add(rest, other._split[0]) + (constant + other._split[1])

    def __mul__(self, other: Dim) -> Dim:
        if not isinstance(other, int | Polynomial):
            return NotImplemented
        return self if other == 1 else _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return other + -self

    def __floordiv__(self, other: Dim) -> Dim:
        return floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - floordiv(self, other) * other

    def __rmod__(self, other: Dim) -> Dim:
        return other - floordiv(other, self) * self

    def __repr__(self) -> str:
        return format_dim(self)


Dim: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Dim, ...]


def _key(dim: Dim) -> str:
    return str(dim) if isinstance(dim, int) else dim.key


def terms(dim: Dim) -> tuple[tuple[Monomial, int], ...]:
    return dim.terms if isinstance(dim, Polynomial) else (((), dim),) if dim else ()


def atoms(dim: Dim) -> list[Atom]:
    return list(dict.fromkeys(atom for monomial, _ in terms(dim) for atom in monomial))


def from_terms(parts: Iterable[tuple[Monomial, int]]) -> Dim:
    sums: dict[tuple[str, ...], tuple[Monomial, int]] = {}
    for monomial, coefficient in parts:
        name = tuple(map(_KEY, monomial))
        sums[name] = monomial, coefficient + (sums[name][1] if name in sums else 0)
    names = sorted((name for name in sums if sums[name][1]), key=lambda name: (-len(name), name))
    if not any(names):
        return sums[()][1] if names else 0
    key = "+".join(f"{sums[name][1]}*{'*'.join(name)}" for name in names)
    if len(key) > MAX_FORMULA_LENGTH:
        raise ModelError("a symbolic size has too long a formula; pin some sizes with shapes=")
    return Polynomial(tuple(sums[name] for name in names), key)


def _shifted(rest: Polynomial, constant: int) -> Polynomial:
    if not constant:
        return rest
    total = Polynomial((*rest.terms, ((), constant)), f"{rest.key}+{constant}*")
    vars(total).update(_split=(rest, constant), symbols=rest.symbols, lanes=rest.lanes)
    return total


@functools.lru_cache(maxsize=1 << 14)
def _add(left: Dim, right: Dim) -> Dim:
    return from_terms([*terms(left), *terms(right)])


@functools.lru_cache(maxsize=1 << 14)
def _multiply(left: Dim, right: Dim) -> Dim:
    return from_terms(
        (tuple(sorted(mine + theirs, key=_KEY)), a * b)
        for mine, a in terms(left)
        for theirs, b in terms(right)
    )


@functools.lru_cache(maxsize=1 << 14)
def from_term(monomial: Monomial, coefficient: int) -> Dim:
    return from_terms([(monomial, coefficient)])


def of(atom: Atom) -> Dim:
    return from_term((atom,), 1)


def symbol(name: str, lower: int = 0, upper: Dim = MAX_SYMBOLIC_SIZE) -> Dim:
    """A size that is known only at run time."""
    return of(Symbol(name, lower, upper))


def as_atom(dim: Dim) -> Atom | None:
    match terms(dim):
        case (((atom,), 1),):
            return atom
    return None


def symbols(*dims: Dim) -> list[Symbol]:
    """The symbols inside `dims`, in order of appearance."""
    if len(dims) == 1:
        return [] if isinstance(dims[0], int) else list(dims[0].symbols)
    return list(dict.fromkeys(s for d in dims if isinstance(d, Polynomial) for s in d.symbols))


def static(shape: Iterable[Dim]) -> tuple[int, ...]:
    """Sizes that must be known now."""
    sizes = tuple(shape)
    if found := symbols(*sizes):
        if any(x.name.startswith(FROM_DATA) for x in found):
            advice = "give the inputs that decide it with constants="
            raise ModelError(f"a size that depends on data must be static here; {advice}")
        name = found[0].declared_name
        raise ModelError(f"the size {name} must be static here; pin it with shapes=")
    return tuple(size for size in sizes if isinstance(size, int))


def lanes(dim: Dim) -> int:
    return dim.lanes if isinstance(dim, Polynomial) else 1


def product(dims: Iterable[Dim]) -> Dim:
    return math.prod(dims)


@overload
def ceildiv(dividend: int, divisor: int) -> int: ...
@overload
def ceildiv(dividend: Dim, divisor: Dim) -> Dim: ...
def ceildiv(dividend: Dim, divisor: Dim) -> Dim:
    return floordiv(dividend + divisor - 1, divisor)


def minimum(left: Dim, right: Dim) -> Dim:
    if at_most(left, right):
        return left
    return right if at_most(right, left) else of(Call("min", *sorted((left, right), key=_key)))


def maximum(left: Dim, right: Dim) -> Dim:
    if at_most(left, right):
        return right
    return left if at_most(right, left) else of(Call("max", *sorted((left, right), key=_key)))


def absolute(dim: Dim) -> Dim:
    return maximum(dim, -dim)


def is_negative(dim: Dim) -> Dim:
    """1 where `dim` is below zero, and otherwise 0."""
    return minimum(maximum(-dim, 0), 1)


def is_not_one(size: Dim) -> Dim:
    return minimum(absolute(size - 1), 1)


def floordiv(dividend: Dim, divisor: Dim) -> Dim:
    if isinstance(divisor, Polynomial):
        return _divide_by_polynomial(dividend, divisor)
    if isinstance(dividend, int) or divisor <= 1:
        return dividend if divisor <= 1 else dividend // divisor
    return _divide_by_constant(dividend, divisor)


@functools.lru_cache(maxsize=1 << 14)
def _divide_by_constant(dividend: Dim, divisor: int) -> Dim:
    quotient = from_terms((m, c // divisor) for m, c in terms(dividend) if not m or not c % divisor)
    rest = dividend - quotient * divisor
    low, high = bounds(rest)
    if low // divisor == high // divisor:
        return quotient + low // divisor
    # (g*x + r) // (g*c) is (x + r // g) // c, which is simpler when r // g is a constant.
    for factor in sorted({math.gcd(c, divisor) for m, c in terms(rest) if m} - {1}, reverse=True):
        coarse = from_terms((m, c // factor) for m, c in terms(rest) if m and not c % factor)
        low, high = bounds(rest - coarse * factor)
        if low // factor == high // factor:
            return quotient + floordiv(coarse + low // factor, divisor // factor)
    # (x // a + y) // c is (x + a*y) // (a*c).
    match [(m, c) for m, c in terms(rest) if m]:
        case [((Call("//", inner, int(first)) as call,), 1)]:
            return quotient + floordiv(inner + (rest - of(call)) * first, first * divisor)
    return quotient + of(Call("//", rest, divisor))


@functools.lru_cache(maxsize=1 << 14)
def _divide_by_polynomial(dividend: Dim, divisor: Polynomial) -> Dim:
    quotient: Dim = 0
    rest = dividend
    while step := next(filter(None, (_divide_term(t, divisor.terms[0]) for t in terms(rest))), 0):
        quotient, rest = quotient + step, rest - step * divisor
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, divisor)):
        return quotient
    if isinstance(rest, int) and rest < 0 and at_most(-rest, divisor):
        return quotient - 1
    if len(terms(rest)) >= len(terms(dividend)):
        quotient, rest = 0, dividend
    return quotient + of(Call("//", rest, divisor))


def _divide_term(term: tuple[Monomial, int], divisor: tuple[Monomial, int]) -> Dim:
    """The exact quotient of two terms, or 0 if there is none."""
    left = list(term[0])
    for atom in divisor[0]:
        if atom not in left:
            return 0
        left.remove(atom)
    return 0 if term[1] % divisor[1] else from_terms([(tuple(left), term[1] // divisor[1])])


@functools.lru_cache(maxsize=1 << 14)
def bounds(dim: Dim) -> tuple[int, int]:
    """Inclusive bounds, by interval arithmetic."""
    low = high = 0
    for monomial, coefficient in terms(dim):
        ends = [coefficient]
        for atom in monomial:
            ends = [end * other for end in (min(ends), max(ends)) for other in _atom_bounds(atom)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _atom_bounds(atom: Atom) -> tuple[int, int]:
    if isinstance(atom, Symbol):
        return atom.lower, max(atom.lower, bounds(atom.upper)[1])
    left, right = bounds(atom.left), bounds(atom.right)
    if atom.function == "//":
        ends = [a // max(b, 1) for a in left for b in right]
        return min(ends), max(ends)
    pick = min if atom.function == "min" else max
    return pick(left[0], right[0]), pick(left[1], right[1])


def at_most(left: Dim, right: Dim) -> bool:
    """Whether `left <= right` can be proved. False means only that it cannot."""
    if isinstance(left, int) and isinstance(right, int):
        return left <= right
    return _nonnegative(right - left, 3)


@functools.lru_cache(maxsize=1 << 14)
def _nonnegative(dim: Dim, depth: int) -> bool:
    low, high = bounds(dim)
    if low >= 0 or high < 0 or not depth:
        return low >= 0
    if _has_counterexample(dim):
        return False
    if (values := _one_period(dim)) and values[0] <= values[-1] and min(values) >= 0:
        return True
    # Write dim as factor * atom + rest, and put the atom's worst symbolic value in its place.
    for atom in atoms(dim):
        factor = sum(_divide_term(term, ((atom,), 1)) for term in terms(dim))
        rising, falling = bounds(factor)[0] >= 0, bounds(factor)[1] <= 0
        if not (rising or falling) or atom in atoms(factor):
            continue
        rest = dim - factor * of(atom)
        match atom:
            case Symbol(upper=Polynomial() as upper) if falling:
                cases, need = [rest + factor * upper], all
            case Call("//", left, int(divisor)):
                cases, need = [rest * divisor + factor * (left - rising * (divisor - 1))], all
                cases[0] += divisor - 1  # an integer above -1 is not negative
            case Call("min" | "max" as function, left, right):
                cases = [rest + factor * left, rest + factor * right]
                need = all if rising == (function == "min") else any
            case _:
                continue
        if need(_nonnegative(case, depth - 1) for case in cases):
            return True
    return False


def _one_period(dim: Dim) -> list[int]:
    """Sums and fixed divisions of one symbol take the same steps over and over. Its values from the
    symbol's least until that starts again, or none for any other formula."""

    def period(part: Dim) -> int:
        lengths = []
        for monomial, _ in terms(part):
            match monomial:
                case (Call("//", left, int(divisor)),):
                    lengths.append(period(left) * divisor)
                case () | (Symbol(),):
                    lengths.append(1)
                case _:
                    return 0
        return math.lcm(*lengths)

    if len(found := symbols(dim)) != 1 or not 0 < (length := period(dim)) <= _LONGEST_PERIOD:
        return []
    points = range(found[0].lower, found[0].lower + length + 1)
    return list(static(substitute(dim, {found[0]: point}) for point in points))


@functools.lru_cache(maxsize=1 << 14)
def tidied(size: Dim) -> Dim:
    """As one division, if it is an even step function, as any way of rounding up a size is."""
    values = _one_period(size)
    steps = [(at, b - a) for at, (a, b) in enumerate(itertools.pairwise(values), 1) if a != b]
    if not steps or (len(values) - 1) % len(steps):
        return size
    (first, rise), width, (only,) = steps[0], (len(values) - 1) // len(steps), symbols(size)
    if steps != [(first + n * width, rise) for n in range(len(steps))]:
        return size
    return values[0] + rise * floordiv(of(only) - only.lower + width - first, width)


@functools.lru_cache(maxsize=1 << 14)
def _example(dim: Dim, highest: bool) -> int:
    """Its value with free sizes large, and each other symbol at one end of its range."""

    def value(atom: Atom) -> Dim:
        if isinstance(atom, Call):
            return _apply(atom, *(_example(side, highest) for side in (atom.left, atom.right)))
        if atom.upper == MAX_SYMBOLIC_SIZE:
            return max(atom.lower, _LARGE)
        return _example(atom.upper, highest) if highest else atom.lower

    return bounds(sum(product(map(value, monomial)) * c for monomial, c in terms(dim)))[0]


def _has_counterexample(nonnegative: Dim) -> bool:
    """Far quicker than a proof that fails. A point at which some range is empty shows nothing."""
    return any(
        _example(nonnegative, highest) < 0
        and all(x.lower <= _example(x.upper, highest) for x in _with_limits(nonnegative))
        for highest in (False, True)
    )


def _with_limits(dim: Dim) -> list[Symbol]:
    return [inner for x in symbols(dim) for inner in (x, *_with_limits(x.upper))]


def _apply(call: Call, left: Dim, right: Dim) -> Dim:
    return {"//": floordiv, "min": minimum, "max": maximum}[call.function](left, right)


def substitute(dim: Dim, values: Mapping[Symbol, Dim]) -> Dim:
    if not any(symbol in values for symbol in symbols(dim)):
        return dim

    def replace(atom: Atom) -> Dim:
        if isinstance(atom, Symbol):
            return values.get(atom, of(atom))
        return _apply(atom, substitute(atom.left, values), substitute(atom.right, values))

    return sum(product(map(replace, monomial)) * c for monomial, c in terms(dim))


def as_declared(dim: Dim) -> str:
    """Gives the formula in the model's own names."""
    return format_dim(dim, {x: x.declared_name for x in symbols(dim)})


def typical(dim: Dim) -> int:
    """A likely value, for choices that affect only speed."""
    guesses = _GUESSES.get({})
    values: dict[Symbol, Dim] = {
        x: max(x.lower, min(guesses.get(x.declared_name, USUAL_SIZE), bounds(of(x))[1]))
        for x in symbols(dim)
    }
    return bounds(substitute(dim, values))[0]


@contextlib.contextmanager
def guessing(sizes: Mapping[str, int]) -> Iterator[None]:
    """Inside, these are the typical values of the symbols so named, unless they have one."""
    token = _GUESSES.set({**sizes, **_GUESSES.get({})})
    try:
        yield
    finally:
        _GUESSES.reset(token)


def format_dim(dim: Dim, names: Mapping[Any, str] | None = None) -> str:
    """The formula in Python's syntax, in which `names` may stand for any of its atoms."""

    def operand(part: Dim) -> str:
        bare = isinstance(part, int) or isinstance(as_atom(part), Symbol)
        return format_dim(part, names) if bare else f"({format_dim(part, names)})"

    def factor(atom: Atom, alone: bool) -> str:
        if names and atom in names:
            return names[atom]
        if isinstance(atom, Symbol):
            return atom.name
        if atom.function != "//":
            left, right = (format_dim(side, names) for side in (atom.left, atom.right))
            return f"{atom.function}({left}, {right})"
        text = f"{operand(atom.left)} // {operand(atom.right)}"
        return text if alone else f"({text})"

    text = ""
    for monomial, coefficient in terms(dim):
        factors = [factor(atom, len(monomial) == coefficient == 1) for atom in monomial]
        if abs(coefficient) != 1 or not factors:
            factors.insert(0, str(abs(coefficient)))
        sign = "-" if coefficient < 0 else "+"
        text += (f" {sign} " if text else sign.strip("+")) + "*".join(factors)
    return text or "0"
