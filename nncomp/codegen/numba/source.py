"""Prints one phase of a scalar kernel as a Python function. What it calls is in `primitives`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from nncomp.codegen import scalars
from nncomp.codegen.scalars import convert, storage_type
from nncomp.ir import dims
from nncomp.ir.dims import Dim, Symbol
from nncomp.ir.kernel import expressions, statements
from nncomp.ir.kernel.expressions import Buffer, Expr, Mask
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.kernel.statements import Loop, Statement
from nncomp.ir.kernel.text import Printer
from nncomp.ir.types import FLOATS, INTEGERS, computed_as
from nncomp.runtime.errors import ModelError


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    parameters: dict[str, str]  # the type of each, with a star for a pointer
    functions: dict[str, Any]  # the user's, by the names that the text has for them


def phase_source(name: str, kernel: Kernel, tasks: Loop) -> Source:
    """A function that runs the tasks from `begin` to `end`."""
    sizes = {symbol: f"size{number}" for number, symbol in enumerate(kernel.symbols)}
    parameters = {
        "errors": "int64*",
        **dict.fromkeys(("first_check", "begin", "end", *sizes.values()), "int64"),
        **{buffer.name: f"{storage_type(buffer.dtype)}*" for buffer in kernel.buffers},
    }
    printer = _PythonPrinter(sizes, kernel.buffers)
    with printer.block(f"def {name}({', '.join(parameters)})"):
        printer.line("promise_no_overlap()")
        printer.loop(tasks, "begin, end")
    return Source(name, printer.text(), parameters, printer.functions)


def _stored(buffer: Buffer) -> str:
    return "uint8" if buffer.dtype == "bool" else buffer.dtype


class _PythonPrinter(Printer):
    def __init__(self, sizes: dict[Symbol, str], buffers: Sequence[Buffer]) -> None:
        super().__init__(sizes)
        self.functions: dict[str, Any] = {}
        self._declared = {buffer.name: storage_type(buffer.dtype) for buffer in buffers}

    def dim(self, dim: Dim) -> str:
        _require_scalar(dims.lanes(dim))
        return super().dim(dim)

    def _pointer(self, buffer: Buffer) -> str:
        own = self._declared[buffer.name] == (dtype := storage_type(buffer.dtype))
        return buffer.name if own else f"reinterpret({buffer.name}, {dtype}(0))"

    def statement(self, statement: Statement) -> None:
        match statement:
            case statements.Allocate(buffer, size, None):
                self._declared[buffer.name] = storage_type(buffer.dtype)
                self.line(f"{buffer.name} = stack({size}, {storage_type(buffer.dtype)}(0))")
            case statements.Write(buffer, offset, value, mask):
                element = convert(self.value(value), value.dtype, _stored(buffer))
                with self.block(mask is not None and f"if {self.value(mask)}"):
                    self.line(f"{self._pointer(buffer)}[{self.dim(offset)}] = {element}")
            case statements.Check(failed, number, values):
                shown = ", ".join([*map(self.value, values), "0", "0"][:2])
                with self.block(f"if {self.value(failed)}"):
                    self.line(f"report(errors, first_check + {number}, {shown})")
            case statements.CallFunction(function, inputs, outputs, attributes, failed):
                self.functions[name := f"function{len(self.functions)}"] = function
                arrays = [f"read_only({self._array(x)})" for x in inputs]
                arrays += (f"zeroed({self._array(x)})" for x in outputs)
                with self.block("try"):
                    self.line(f"{name}({', '.join([*arrays, *map(repr, attributes)])})")
                with self.block("except"):
                    self.line(f"{failed.name} = True")
            case statements.Prefetch() | statements.Fence():
                pass
            case statements.Define() | statements.Assign() | statements.Loop() | statements.When():
                super().statement(statement)
            case _:
                raise statements.unsupported(statement, "numba")

    def _array(self, array: statements.Array) -> str:
        pointer, dtype = self._pointer(array.buffer), array.buffer.dtype
        pointer = f"reinterpret({pointer}, False)" if dtype == "bool" else pointer
        return f"carray({pointer}, ({''.join(f'{self.dim(size)}, ' for size in array.shape)}))"

    def expression(self, expr: Expr) -> str:
        _require_scalar(expr.lanes)
        match expr:
            case expressions.Literal(dtype, _, number):
                return scalars.constant(number, dtype)
            case expressions.Load(_, _, buffer, offset, mask):
                return convert(
                    self._load(buffer, offset, mask), _stored(buffer), computed_as(buffer.dtype)
                )
            case expressions.Apply(dtype, _, "cast", (x,)) if (
                x.dtype in FLOATS and dtype in INTEGERS
            ):
                return self.value(scalars.saturating(x, dtype))
            case expressions.Apply(dtype, _, "cast" | "truncate", (x,)):
                return convert(self.operand(x), x.dtype, dtype)
            case expressions.Apply(dtype, _, "bitcast", (x,)):
                return f"bitcast({self.operand(x)}, {storage_type(dtype)}(0))"
            case expressions.Apply(_, _, name, operands):
                texts = list(map(self.operand, operands))
                return scalars.primitive(name, operands[-1].dtype, texts, "libm")
            case expressions.Variable() | expressions.Index():
                return super().expression(expr)
        raise statements.unsupported(expr, "numba")

    def _load(self, buffer: Buffer, offset: Dim, mask: Mask) -> str:
        pointer, place = self._pointer(buffer), self.dim(offset)
        if mask is None:
            return f"{pointer}[{place}]"
        return f"load_if({self.operand(mask)}, {pointer}, {place})"


def _require_scalar(lanes: int) -> None:
    if lanes > 1:
        raise ModelError("the numba back end has no vectors; a schedule must use target.lanes")
