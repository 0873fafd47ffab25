"""The text form of a graph: one statement a line, in a subset of Python's syntax.

    version(2)
    s0 = symbol('batch', 0, 2147483647)
    v0: float32[s0, 8] = Input('x', 'float32', (s0, 8))
    v1: float32[s0, 8] = Tanh(v0, name='activation')
    output('y', v1)

It is parsed with `ast` and never executed. A user's own op is written `user.Name`. An op with
several results has no type.
"""

import ast
import base64
import collections
import math
import operator
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np

from nncomp.ir import dims, migration
from nncomp.ir.dims import Polynomial
from nncomp.ir.graph import Graph
from nncomp.ir.guards import Guard
from nncomp.ir.ops import Bind, Input, MultiResult
from nncomp.ir.value import Value
from nncomp.ir.verifier import verify
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import ModelError, NncompError

TEXT_VERSION = 2
_MOST_LISTED = 16  # elements of a constant that is written out as numbers


def format_graph(graph: Graph, tensors: MutableMapping[str, np.ndarray] | None = None) -> str:
    """Large constants are written in base64, or put into `tensors` if that is given."""
    if tensors is None:
        return format_keeping(graph, None)

    def keep(data: np.ndarray) -> str:
        tensors[key := f"t{len(tensors)}"] = data
        return key

    return format_keeping(graph, keep)


def format_keeping(graph: Graph, keep: Callable[[np.ndarray], str] | None) -> str:
    """`keep` takes each large constant, and gives its key."""
    symbols = {symbol: f"s{number}" for number, symbol in enumerate(graph.mentioned_symbols())}
    values = {value: f"v{number}" for number, value in enumerate(graph.values)}
    op_names = _op_names(graph)

    def text(item: Any) -> str:
        if isinstance(item, Value):
            return values[item]
        if isinstance(item, Polynomial):
            return dims.format_dim(item, symbols)
        if isinstance(item, Graph):
            return f"graph({format_keeping(item, keep)!r})"
        if isinstance(item, tuple):
            return f"({', '.join(map(text, item))}{',' if len(item) == 1 else ''})"
        if not isinstance(item, np.ndarray):
            return repr(item.item() if isinstance(item, np.generic) else item)
        if item.size <= _MOST_LISTED:
            return f"array{text((item.dtype.name, item.shape, tuple(item.ravel().tolist())))}"
        if keep is None:
            encoded = base64.b64encode(item.tobytes()).decode()
            return f"base64{text((item.dtype.name, item.shape, encoded))}"
        return f"tensor({keep(item)!r})"

    lines = [f"version({TEXT_VERSION})"]
    lines += (f"{short} = symbol{(s.name, s.lower, s.upper)}" for s, short in symbols.items())
    for value in graph.values:
        arguments = [text(argument) for argument in value.arguments().values()]
        arguments += [f"name={value.name!r}"] if value.name else []
        declared = f": {value.dtype}[{', '.join(map(text, value.shape)) or '()'}]"
        target = values[value] + ("" if isinstance(value, MultiResult) else declared)
        lines.append(f"{target} = {op_names[type(value)]}({', '.join(arguments)})")
    lines += (f"guard{text((g.left, g.relation, g.right, g.reason))}" for g in graph.guards)
    lines += (f"output{text(output)}" for output in graph.outputs.items())
    return "\n".join(lines) + "\n"


def _op_names(graph: Graph) -> dict[type[Value], str]:
    """A name stands for its latest class. If a graph holds several of one name, the others get
    one that stands for none, so that its text is refused rather than misread."""
    names = {type(value): value.qualified_op for value in graph.values}
    counts = collections.Counter(names.values())
    return {
        op: name if counts[name] == 1 or Value.ops[name] is op else f"redefined.{op.__name__}"
        for op, name in names.items()
    }


def parse_graph(text: str, tensors: Mapping[str, np.ndarray] | None = None) -> Graph:
    """The graph that `format_graph` wrote. An error gives the line and column."""
    verify(graph := _parse(text, {} if tensors is None else tensors))
    return graph


def _parse(text: str, tensors: Mapping[str, np.ndarray]) -> Graph:
    parser = _Parser(tensors)
    for number, line in enumerate(text.split("\n"), 1):
        indent = len(line) - len(line.lstrip())
        try:
            for statement in ast.parse(line.strip()).body:
                parser.read_statement(statement)
        except SyntaxError as error:
            column = indent + (error.offset or 1)
            raise ModelError(f"line {number}, column {column}: {error.msg}") from None
        except (NncompError, ArithmeticError, AttributeError, LookupError, RecursionError,
                TypeError, ValueError) as error:  # fmt: skip
            raise ModelError(f"line {number}, column {indent + parser.column}: {error}") from None
    return Graph(parser.inputs, parser.outputs, parser.guards, parser.binds)


_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: dims.floordiv,
}


class _Parser:
    def __init__(self, tensors: Mapping[str, np.ndarray]) -> None:
        self.inputs: list[Input] = []
        self.outputs: dict[str, Value] = {}
        self.guards: list[Guard] = []
        self.binds: list[Bind] = []
        self.column = 1
        self._names: dict[str, Any] = {"inf": math.inf, "nan": math.nan}
        self._functions: dict[str, Callable[..., Any]] = Value.ops | {
            "version": _check_version,
            "Part": migration.part,
            "Store": migration.store,
            "symbol": dims.symbol,
            "min": dims.minimum,
            "max": dims.maximum,
            "array": lambda dtype, shape, items: np.array(items, numpy_dtype(dtype)).reshape(shape),
            "base64": lambda dtype, shape, encoded: np.frombuffer(
                base64.b64decode(encoded), numpy_dtype(dtype)
            ).reshape(shape),
            "tensor": lambda key: _look_up(tensors, key, "stored tensor"),
            "graph": lambda text: _parse(text, tensors),
            "guard": lambda *parts: self.guards.append(Guard(*parts)),
            "output": self._add_output,
        }

    def read_statement(self, statement: ast.stmt) -> None:
        match statement:
            case ast.Expr(ast.Call() as call):
                self._read(call)
            case ast.Assign([ast.Name(name)], source):
                self._define(name, self._read(source))
            case ast.AnnAssign(
                ast.Name(name), ast.Subscript(ast.Name(dtype), sizes), ast.Call() as call
            ):
                value, shape = migration.typed(self._read(call)), self._read(sizes)
                shape = shape if isinstance(shape, tuple) else (shape,)
                fits = (value.dtype, value.shape) == (dtype, shape)
                if not fits and not isinstance(value, MultiResult):
                    raise ModelError(f"{name} is {value.type}, not {dtype}{list(shape)}")
                self._define(name, value)
            case _:
                self.column = 1
                raise ModelError("expected a definition, a guard or an output")

    def _define(self, name: str, item: Any) -> None:
        if name in self._names:
            raise ModelError(f"{name} is defined twice")
        self._names[name] = item
        if isinstance(item, Input) and item not in self.inputs:
            self.inputs.append(item)
        if isinstance(item, Bind):
            self.binds.append(item)

    def _add_output(self, name: str, value: Value) -> None:
        if not isinstance(value, Value) or not isinstance(name, str) or name in self.outputs:
            raise ModelError("an output takes a new name in quotes, and a value")
        self.outputs[name] = value

    def _read(self, node: ast.expr) -> Any:
        self.column = node.col_offset + 1
        match node:
            case ast.Constant(literal):
                return literal
            case ast.Name(name):
                return _look_up(self._names, name, "value or symbol")
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(self._read, items))
            case ast.UnaryOp(ast.USub(), operand):
                return -self._read(operand)
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                sides = self._read(left), self._read(right)
                if all(isinstance(side, int | Polynomial) for side in sides):
                    return _OPERATORS[type(op)](*sides)
            case ast.Call(ast.Name() | ast.Attribute(ast.Name()) as callee, arguments, keywords):
                name = ast.unparse(callee) if isinstance(callee, ast.Attribute) else callee.id
                if name not in self._functions and f"user.{name}" in self._functions:
                    name = f"user.{name}"  # stored text may lack the prefix
                function = _look_up(self._functions, name, "op")
                positional = [self._read(argument) for argument in arguments]
                named = {str(keyword.arg): self._read(keyword.value) for keyword in keywords}
                self.column = node.col_offset + 1
                return function(*positional, **named)
        raise ModelError(f"{ast.unparse(node):.40} is not allowed here")


def _look_up(table: Mapping[str, Any], name: str, kind: str) -> Any:
    if name not in table:
        raise ModelError(f"there is no {kind} named {name}")
    return table[name]


def _check_version(version: int) -> None:
    if version > TEXT_VERSION:
        raise ModelError(
            f"the text has version {version}, newer than {TEXT_VERSION}; upgrade nncomp"
        )
