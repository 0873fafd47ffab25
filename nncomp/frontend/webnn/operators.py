"""The table of operators. Each is a function on Values, with pywebnn's parameters."""

import functools
import inspect
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from nncomp.frontend.common.op_builder import OpBuilder
from nncomp.frontend.webnn.arguments import Limits
from nncomp.ir.value import Value

Function = TypeVar("Function", bound=Callable[..., Any])

_IRREGULAR = {
    "where_": "where",
    "is_nan": "isNaN",
    "gather_nd": "gatherND",
    "scatter_nd": "scatterND",
    "pads": "padding",
    "x": "input",
}


def spec_name(name: str) -> str:
    """The specification's name for an operator or parameter."""
    return _IRREGULAR.get(name) or re.sub("_(.)", lambda found: found[1].upper(), name)


@dataclass(frozen=True)
class Operator:
    name: str
    function: Callable[..., Any]

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @functools.cached_property
    def checks(self) -> dict[str, Callable[[Any], Any]]:
        """For each parameter, the check in its annotation, which may be optional."""
        found = {}
        for name, parameter in self.signature.parameters.items():
            options = parameter.annotation, *typing.get_args(parameter.annotation)
            (found[name],) = next(x.__metadata__ for x in options if hasattr(x, "__metadata__"))
        return found

    @property
    def gives(self) -> Limits:
        """What the result's annotation says, or else the types of the operand that it follows."""
        if hasattr(annotation := self.signature.return_annotation, "__metadata__"):
            return annotation.__metadata__[0]
        return Limits(next(iter(self.operands.values())).types)

    @property
    def operands(self) -> dict[str, Limits]:
        return {name: check for name, check in self.checks.items() if isinstance(check, Limits)}


OPERATORS: dict[str, Operator] = {}


def define(name: str, function: Function) -> Function:
    OPERATORS[name] = Operator(name, function)
    return function


def operator(function: Function) -> Function:
    """Register under the function's name. `slice_` is `slice`, but `where_` stays as it is."""
    name = function.__name__
    return define(name if name in _IRREGULAR else name.removesuffix("_"), function)


def onnx(op_type: str, /, *inputs: Value | None, **attributes: Any) -> Value:
    return OpBuilder()(op_type, *inputs, **attributes)
