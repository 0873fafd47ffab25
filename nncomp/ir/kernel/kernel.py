"""A kernel: loops over its own buffers and symbols, named by what it holds."""

import enum
import functools
import hashlib
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nncomp.ir import dims
from nncomp.ir.dims import Polynomial, Symbol
from nncomp.ir.kernel import statements
from nncomp.ir.kernel.expressions import Buffer, Expr
from nncomp.ir.kernel.statements import Define, Loop, Phase


class Access(enum.Flag):
    READ = enum.auto()  # what it held before the kernel
    WRITE = enum.auto()  # a kernel may also read back what it has written


@dataclass(eq=False)
class Kernel:
    """A kernel knows nothing of the program around it, so its code serves any other too."""

    buffers: list[Buffer]
    access: list[Access]  # one for each buffer
    phases: list[Phase]
    given_symbols: Sequence[Symbol] = ()  # it takes these first, even if it does not use them

    @functools.cached_property
    def _content(self) -> "_Content":
        return _Content(self)

    @property
    def symbols(self) -> list[Symbol]:
        """The sizes that it takes, in order."""
        return self._content.symbols

    @property
    def digest(self) -> str:
        """A hash of all that it holds, but for the names of its symbols and the code it calls."""
        return self._content.digest

    @property
    def name(self) -> str:
        return f"kernel_{self.digest[:16]}"

    @property
    def calls_out(self) -> bool:
        """Whether it runs a user's function, which its digest does not cover."""
        return self._content.calls_out

    def mentions(self, text: str) -> bool:
        """Whether any field is this string, such as the name of a primitive."""
        return repr(text) in self._content.vocabulary


class _Content:
    """Spells a kernel out field by field, so that a new statement or field cannot be forgotten."""

    def __init__(self, kernel: Kernel) -> None:
        self.calls_out = False
        self._words: list[str] = []
        self._numbers: dict[object, str] = {}  # of expressions, sizes and buffers already spelt
        self._sizes = {symbol: number for number, symbol in enumerate(kernel.given_symbols)}
        self._local = {phase.thread for phase in kernel.phases}
        for statement in statements.flattened(phase.tasks for phase in kernel.phases):
            if isinstance(statement, Loop):
                self._local.add(statement.counter)
            elif isinstance(statement, Define) and isinstance(statement.name, Symbol):
                self._local.add(statement.name)
        self._spell([kernel.given_symbols, kernel.buffers, kernel.access, kernel.phases])
        self.symbols = list(self._sizes)
        self.vocabulary = frozenset(self._words)
        self.digest = hashlib.sha256(" ".join(self._words).encode()).hexdigest()
        del self._words, self._numbers

    def _spell(self, items: Any) -> None:
        add, numbers = self._words.append, self._numbers
        for item in items:
            kind = type(item)
            if kind is str or kind is int or item is None:
                add(repr(item))
            elif kind is tuple or kind is list:
                add("(")
                self._spell(item)
            elif isinstance(item, (Expr, Polynomial, Symbol, dims.Call, Buffer)):
                if (number := numbers.get(item)) is None:
                    numbers[item] = f"#{len(numbers)}"
                    add(kind.__name__)
                    self._spell(self._fields(item))
                else:
                    add(number)
            elif kind.__module__ == statements.__name__:
                add(kind.__name__)
                self._spell(vars(item).values())
            else:
                add(self._leaf(item))
        add(")")

    def _fields(self, item: Any) -> Any:
        if isinstance(item, (Expr, Buffer)):
            return vars(item).values()
        if isinstance(item, Polynomial):
            return item.terms
        if isinstance(item, dims.Call):
            return item.function, item.left, item.right
        if item.lanes > 1 or item in self._local:
            return item.name, item.lower, item.upper, item.lanes
        return self._sizes.setdefault(item, len(self._sizes)), item.lower, item.upper

    def _leaf(self, item: Any) -> str:
        if isinstance(item, float):
            return f"float{struct.pack('d', item).hex()}"  # with the sign and payload of a NaN
        if not callable(item):
            return repr(item)
        self.calls_out = True
        return repr(getattr(item, "__name__", ""))
