"""Reads the conditions on sizes that a .pt2 file holds as Python text, without running it."""

import ast
import functools
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.exported_program import _convert_guards_to_code
from torch.utils import _pytree as pytree

from nncomp.runtime.errors import ModelError

_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.And: operator.and_,
    ast.Or: operator.or_,
}


def saved_conditions(program: ExportedProgram) -> list[Any]:
    """As SymPy expressions. A program that was traced in this process needs none read."""
    traced = set(_convert_guards_to_code(program.graph_module))
    saved = [text for text in program._guards_code if text not in traced]
    sources, conditions = _sources(program) if saved else {}, []
    for text in saved:
        try:
            holds = _read(ast.parse(text, mode="eval").body, sources)
        except (ArithmeticError, SyntaxError, TypeError, ValueError) as error:
            raise ModelError(
                f"the module was exported for sizes where {text[:300]}, which nncomp cannot check. "
                "Compare integers, or make these axes static"
            ) from error
        if isinstance(holds, torch.SymBool):
            conditions.append(holds.node.expr)
    return conditions


def _sources(program: ExportedProgram) -> dict[str, Any]:
    """Each size of each input, under every spelling that torch has for it."""
    kinds = zip(program.graph_signature.input_specs, program.graph.find_nodes(op="placeholder"))
    inputs = [node.meta.get("val") for spec, node in kinds if spec.kind.name == "USER_INPUT"]
    positional, keywords = program.call_spec.in_spec.unflatten(range(len(inputs)))
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    arguments = dict(zip(names, positional)) | keywords
    sources = {}
    for path, position in pytree.tree_leaves_with_path(arguments):
        named, x = f"L{pytree.keystr(path)}", inputs[position]
        starred = re.sub(r"^L\['(\w+)_(\d+)'\]", r"L['\1'][\2]", named)  # rest_1 is *rest's second
        for source in (named, starred, f"L['flat_args'][{position}]"):
            for axis in range(x.ndim if isinstance(x, torch.Tensor) else 0):
                sources[f"{source}.size()[{axis}]"] = x.size(axis)
                sources[f"{source}.stride()[{axis}]"] = x.stride(axis)
    return sources


def _read(node: ast.expr, sources: Mapping[str, Any]) -> Any:
    """Arithmetic on torch's symbolic integers builds the formula that the text was printed from."""

    def fold(function: Callable[[Any, Any], Any], *parts: ast.expr) -> Any:
        return functools.reduce(function, (_read(part, sources) for part in parts))

    match node:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.Subscript() if ast.unparse(node) in sources:
            return sources[ast.unparse(node)]
        case ast.UnaryOp(ast.USub(), operand):
            return -_read(operand, sources)
        case ast.UnaryOp(ast.Not(), operand):
            return torch.sym_not(_read(operand, sources))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return fold(_OPERATORS[type(op)], left, right)
        case ast.Compare(left, [relation], [right]) if type(relation) in _OPERATORS:
            return fold(_OPERATORS[type(relation)], left, right)
        case ast.BoolOp(connective, parts):
            return fold(_OPERATORS[type(connective)], *parts)
        case ast.Call(ast.Name("abs"), [operand]):
            return abs(_read(operand, sources))
        case ast.Call(ast.Attribute(ast.Name("torch"), "sym_float"), [operand]):
            return torch.sym_float(_read(operand, sources))
        case ast.Call(ast.Name("min" | "max" as name), parts):
            return fold(torch.sym_min if name == "min" else torch.sym_max, *parts)
    raise ValueError(f"{ast.unparse(node)} is not arithmetic on sizes")
