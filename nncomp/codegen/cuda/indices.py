"""Prints index arithmetic, each division in the outermost block that has its symbols."""

import contextlib
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from nncomp.ir import dims
from nncomp.ir.dims import Atom, Dim, Symbol


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    names: dict[Atom, str] = field(default_factory=dict)


class Indices:
    """The lines of one function. Indices have 32 bits; what is made of sizes alone has 64."""

    def __init__(self, sizes: Sequence[Symbol]) -> None:
        self._sizes, self._numbers = set(sizes), itertools.count()
        self._scopes = [_Scope([], {symbol: f"size{n}" for n, symbol in enumerate(sizes)})]

    @property
    def lines(self) -> list[str]:
        return self._scopes[-1].lines

    @contextlib.contextmanager
    def block(self, heading: str) -> Iterator[None]:
        self._scopes.append(_Scope())
        yield
        body = self._scopes.pop().lines or ["pass"]
        self.lines.extend([f"{heading}:", *(f"    {line}" for line in body)])

    def temporary(self, text: str) -> str:
        self.lines.append(f"{(name := f'v{next(self._numbers)}')} = {text}")
        return name

    def is_temporary(self, text: str) -> bool:
        """Whether it is one, or one lane of one."""
        return re.fullmatch(r"v\d+(\[\d+])?", text) is not None

    def define(self, symbol: Symbol, texts: Sequence[str]) -> None:
        """Give the symbol a value for each lane."""
        for number, text in enumerate(texts):
            scalar = _in_lane(symbol, number)
            self._scopes[-1].names[scalar] = scalar.name
            self.lines.append(f"{scalar.name} = int32({text})")

    def in_lanes(self, dim: Dim, lanes: int) -> list[Dim]:
        """The scalar formula of each lane."""
        varying = [symbol for symbol in dims.symbols(dim) if symbol.lanes > 1]
        return [
            dims.substitute(
                dim, {s: n if s.name == "lane" else dims.of(_in_lane(s, n)) for s in varying}
            )
            for n in range(lanes)
        ]

    def text(self, dim: Dim) -> str:
        if isinstance(dim, int):
            return str(dim)
        if atom := dims.as_atom(dim):
            return self._name(atom)
        text = ""
        for monomial, coefficient in dim.terms:
            factors = [
                *map(self._name, monomial),
                *[str(abs(coefficient))] * (abs(coefficient) != 1),
            ]
            text += f" {'-' if coefficient < 0 else '+'} {' * '.join(factors) or 1}"
        return f"{'int64' if self._is_size(dim) else 'int32'}({text.removeprefix(' +').strip()})"

    def _is_size(self, dim: Dim) -> bool:
        return self._sizes.issuperset(dims.symbols(dim))

    def _name(self, atom: Atom) -> str:
        for scope in self._scopes:
            if atom in scope.names:
                return scope.names[atom]
        assert isinstance(atom, dims.Call), f"{atom} is not defined"
        left, right = self.text(atom.left), self.text(atom.right)
        if atom.function != "//":
            text = f"{atom.function}({left}, {right})"
        else:
            right = right if isinstance(atom.right, int) else f"max({right}, 1)"
            short = dims.at_most(0, atom.left) and not self._is_size(dims.of(atom))
            text = f"unsigned_quotient({left}, {right})" if short else f"{left} // {right}"
        symbols = dims.symbols(dims.of(atom))
        scope = next(s for s in reversed(self._scopes) if any(x in s.names for x in symbols))
        scope.names[atom] = name = f"v{next(self._numbers)}"
        scope.lines.append(f"{name} = {text}")
        return name


def _in_lane(symbol: Symbol, number: int) -> Symbol:
    if symbol.lanes == 1:
        return symbol
    return Symbol(f"{symbol.name}_{number}", symbol.lower, symbol.upper)
