"""Prints the kernel IR for people, in the manner of Python. It is not read back."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Polynomial, Symbol
from nncomp.ir.kernel import expressions, statements
from nncomp.ir.kernel.expressions import Buffer, Expr
from nncomp.ir.kernel.kernel import Access, Kernel
from nncomp.ir.kernel.statements import Loop, Statement

_OPERATORS = {
    "add": "+",
    "sub": "-",
    "mul": "*",
    "div": "/",
    "and": "&",
    "or": "|",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
}
_ACCESS_FORMATS = {
    Access.READ: "{}",
    Access.WRITE: "Out[{}]",
    Access.READ | Access.WRITE: "InOut[{}]",
}


def format_kernel(kernel: Kernel) -> str:
    """Its symbols are `size0` and so on; `lane` is the number of a vector's lane."""
    printer = Printer({symbol: f"size{number}" for number, symbol in enumerate(kernel.symbols)})
    parameters = [f"size{number}" for number in range(len(kernel.symbols))]
    for buffer, access in zip(kernel.buffers, kernel.access):
        parameters.append(f"{buffer.name}: {_ACCESS_FORMATS[access].format(buffer.dtype)}")
    with printer.block(f"def {kernel.name}({', '.join(parameters)})"):
        for phase in kernel.phases:
            printer.loop(phase.tasks, printer.dim(phase.tasks.extent), "parallel")
    return printer.text()


class Printer:
    """An expression that one statement uses twice gets a name, so the text stays linear in size."""

    def __init__(self, sizes: Mapping[Symbol, str]) -> None:
        self._indent, self._numbers = "", itertools.count()
        self._atoms: collections.ChainMap[Any, str] = collections.ChainMap(dict(sizes))
        self._lines: list[str] = []
        self._uses: collections.Counter[Expr] = collections.Counter()
        self._shared: dict[Expr, str] = {}

    def text(self) -> str:
        return "\n".join(self._lines) + "\n"

    def line(self, text: str) -> None:
        self._lines.append(self._indent + text)

    @contextlib.contextmanager
    def block(self, heading: str | Literal[False]) -> Iterator[None]:
        outer, self._atoms = (self._indent, self._atoms), self._atoms.new_child()
        if heading:
            self.line(f"{heading}:")
            self._indent += "    "
        start = len(self._lines)
        yield
        if heading and len(self._lines) == start:
            self.line("pass")
        self._indent, self._atoms = outer

    def dim(self, dim: Dim) -> str:
        """Each division, minimum and maximum gets a line. A divisor of zero divides as one."""
        for atom in dims.atoms(dim):
            if isinstance(atom, dims.Call) and atom not in self._atoms:
                left, right = self.dim(atom.left), self.dim(atom.right)
                text = f"{atom.function}({left}, {right})"
                if atom.function == "//":
                    left = left if left.isidentifier() else f"({left})"
                    text = f"{left} // {right if right.isdigit() else f'max({right}, 1)'}"
                self._atoms[atom] = f"n{next(self._numbers)}"
                self.line(f"{self._atoms[atom]} = {text}")
        return dims.format_dim(dim, self._atoms)

    def loop(self, loop: Loop, bounds: str, kind: str = "range") -> None:
        once = (bounds, kind, loop.condition) == ("1", "range", None)
        with self.block(not once and f"for {loop.counter.name} in {kind}({bounds})"):
            self._statements(loop.body)
            if loop.condition is not None:
                self.line(f"if not {self.value(loop.condition)}: break")

    def _statements(self, block: Sequence[Statement]) -> None:
        for statement in block:
            self._uses.clear()
            self._shared.clear()
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        match statement:
            case statements.Define(name, value) | statements.Assign(name, value):
                is_new_vector = name.lanes > 1 and type(statement) is statements.Define
                lanes = f"  # {name.lanes} lanes" if is_new_vector else ""
                self.line(f"{name.name} = {self.value(value)}{lanes}")
            case statements.Write(buffer, offset, value, mask):
                self.line(f"{self._access(buffer, offset, mask)} = {self.value(value)}")
            case statements.Loop(_, extent):
                self.loop(statement, self.dim(extent))
            case statements.When(condition, body):
                with self.block(f"if {self.value(condition)}"):
                    self._statements(body)
            case statements.Fence():
                self.line("Fence()")
            case _:
                self.line(self._item(statement))

    def _item(self, item: Any) -> str:
        match item:
            case Expr():
                return self.value(item)
            case Polynomial():
                return self.dim(item)
            case Buffer(name):
                return name
            case tuple():
                return f"({', '.join(map(self._item, item))})"
            case None | int() | float() | str():
                return repr(item)
        if type(item).__module__ != statements.__name__:
            return getattr(item, "__name__", type(item).__name__)
        fields = tuple(getattr(item, field.name) for field in dataclasses.fields(item))
        return type(item).__name__ + self._item(fields)

    def value(self, expr: Expr) -> str:
        pending = [expr]
        while pending:
            self._uses[each := pending.pop()] += 1
            if self._uses[each] == 1 and isinstance(each, expressions.Apply):
                pending += each.arguments
        return self._shared.get(expr) or self.expression(expr)

    def operand(self, expr: Expr) -> str:
        if expr in self._shared:
            return self._shared[expr]
        text = self.expression(expr)
        simple = isinstance(expr, expressions.Literal | expressions.Variable)
        if simple or (self._uses[expr] < 2 and len(text) < 80):
            return text
        self._shared[expr] = name = f"v{next(self._numbers)}"
        self.line(f"{name} = {text}")
        return name

    def expression(self, expr: Expr) -> str:
        match expr:
            case expressions.Variable(name=name):
                return name
            case expressions.Literal(value=number):
                return f"{number:.9g}" if isinstance(number, float) else str(number)
            case expressions.Index(dim=dim):
                return f"int64({self.dim(dim)})"
            case expressions.Load(_, _, buffer, offset, mask):
                return self._access(buffer, offset, mask)
            case expressions.LoadMatrices(_, _, buffer, offset, transposed):
                return f"load_matrices{self._item((buffer, offset, transposed))}"
            case expressions.Pick(sources=sources):
                return f"({', '.join(f'{self.operand(x)}[{number}]' for x, number in sources)})"
            case expressions.DescribeMatrices(_, _, buffer, offset, panel):
                return f"describe_matrices{self._item((buffer, offset, panel))}"
            case expressions.Apply(_, _, name, (left, right)) if name in _OPERATORS:
                return f"({self.operand(left)} {_OPERATORS[name]} {self.operand(right)})"
        assert isinstance(expr, expressions.Apply)
        name = f"{expr.primitive}_{expr.dtype}" if "cast" in expr.primitive else expr.primitive
        return f"{name}({', '.join(map(self.operand, expr.arguments))})"

    def _access(self, buffer: Buffer, offset: Dim, mask: expressions.Mask) -> str:
        return f"{buffer.name}[{self.dim(offset)}{'' if mask is None else f', {self.value(mask)}'}]"
