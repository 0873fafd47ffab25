"""Reads the `.webnn` text format."""

import functools
import json
import math
from pathlib import Path
from typing import Any

import lark
import numpy as np

from nncomp.frontend.common.files import read_text
from nncomp.frontend.webnn import arguments
from nncomp.frontend.webnn.arguments import require
from nncomp.frontend.webnn.arithmetic import saturated
from nncomp.frontend.webnn.dialect import NUMBER_WORDS, apply_loosely
from nncomp.frontend.webnn.network import MLOperand, Network, Recorder
from nncomp.frontend.webnn.operators import OPERATORS, Operator, spec_name
from nncomp.frontend.webnn.weights import LONG_TYPES, Weights, unpacked
from nncomp.runtime.errors import ModelError, NncompError, unknown_name

NAME = r"[A-Za-z_\/$][A-Za-z0-9_.\/]*"
_GRAMMAR = rf"""
start: "webnn_graph" STRING VERSION "@quantized"? "{{" _block* "}}"
_block: "inputs" "{{" input* "}}" | "consts" "{{" constant* "}}"
      | "nodes" "{{" node* "}}" | "outputs" "{{" (output ("," | ";")?)* "}}"
input: NAME ":" NAME list ";"
constant: NAME ":" NAME list annotation* ";"
annotation: "@" NAME "(" (BYTES | STRING | NUMBER | NAME) ")"
node: (NAME | "[" NAME ("," NAME)* "]") "=" (call | NAME) ";"
output: NAME
call: NAME "(" (_argument ("," _argument)* ","?)? ")"
_argument: option | _value
option: NAME "=" _value
_value: NAME | STRING | NUMBER | list | record | call
list: "[" (_value ("," _value)* ","?)? "]"
record: "{{" (entry ("," entry)* ","?)? "}}"
entry: (NAME | STRING) ":" _value
VERSION: /v[0-9]+/
NAME: /{NAME}/
STRING: /"([^"\\\n]|\\.)*"/
NUMBER: /-?[0-9]+(\.[0-9]*)?([eE][-+]?[0-9]+)?|-inf|-Infinity/
BYTES: /\[[0-9,\s]*\]/
%ignore /\s+/
%ignore /#[^\n]*/
"""
_WORDS = {"true": True, "false": False, "null": None, "NaN": math.nan}
_SYNONYMS = {"to": "dataType", "type": "dataType", "roundingType": "outputShapeRounding"}


@functools.cache
def _operators() -> dict[str, Operator]:
    """In lower case, since exporters disagree on the capitals."""
    return {spec_name(name).lower(): operator for name, operator in OPERATORS.items()}


@functools.cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr")


def read_network(path: Path, manifest: Path | None = None, weights: Path | None = None) -> Network:
    text = read_text(path)
    require(not text.lstrip().startswith("{"), f"{path} is JSON, not `.webnn` text")
    try:
        _, version, *items = _parser().parse(text).children
    except lark.UnexpectedInput as error:
        found = str(getattr(error, "token", None) or getattr(error, "char", ""))
        what = f"{found!r:.40}" if found else "the end of the file"
        place = f"line {error.line}, column {error.column}"
        raise ModelError(f"{path}, {place}: did not expect {what}") from None
    require(version in ("v1", "v2"), f"{path} has version {version}; v1 and v2 can be read")
    reader = _Reader(Weights(path, manifest, weights))
    for kind in ("input", "constant", "node", "output"):  # the blocks may come in any order
        for item in items:
            if isinstance(item, lark.Tree) and item.data == kind:
                try:
                    getattr(reader, kind)(*item.children)
                except (NncompError, OverflowError, RecursionError, ValueError) as error:
                    line = getattr(item.children[0], "line", "")
                    raise ModelError(f"{path}, line {line}: {error}") from None
    require(reader.outputs, f"{path} has no outputs")
    return reader.recorder.network(reader.outputs)


class _Reader:
    def __init__(self, weights: Weights) -> None:
        self.recorder, self._weights = Recorder(), weights
        self.outputs: dict[str, MLOperand] = {}
        self._operands: dict[str, MLOperand] = {}
        self._scalars: dict[MLOperand, float] = {}

    def input(self, name: str, short_type: str, shape: lark.Tree) -> None:
        made = self.recorder.input(str(name), self._value(shape), _data_type(short_type))
        self._operands[name] = made

    def constant(self, name: str, short_type: str, sizes: lark.Tree, *annotations: Any) -> None:
        require(name not in self._operands, f"{name} is declared twice")
        data_type = _data_type(short_type)
        shape = arguments.listed(arguments.integer(1))(self._value(sizes))
        source, given = annotations[-1].children if annotations else ("weights", None)
        argument: Any = str(name) if given is None else self._value(given)
        if source == "scalar" and isinstance(argument, str):
            argument = NUMBER_WORDS.get(argument)
        match source, argument:
            case "weights", str(key):
                data = self._weights.read(key, shape, data_type)
            case "scalar", int(number) | float(number):
                data = np.broadcast_to(saturated(number, data_type), shape)
            case "bytes", list(numbers):
                data = unpacked(bytes(numbers), shape, data_type)
            case _:
                raise ModelError('a constant takes @weights("key"), @scalar(1) or @bytes([1, 2])')
        self._operands[name] = made = self.recorder.constant(data, data_type)
        if source == "scalar" and not shape:
            self._scalars[made] = number

    def node(self, *parts: Any) -> None:
        *names, source = parts
        made = self._call(names[0], source) if isinstance(source, lark.Tree) else None
        results = made if isinstance(made, list) else [made or self._operand(source)]
        require(len(results) == len(names), f"{len(results)} results for {len(names)} names")
        self._operands.update(zip(names, results))

    def output(self, name: str) -> None:
        operand = self._operand(name)
        if not operand._operation:
            operand = self.recorder.apply(OPERATORS["identity"], {"x": operand})
        self.outputs[str(name)] = operand

    def _operand(self, name: Any) -> Any:
        if isinstance(name, list):
            return [self._operand(item) for item in name]
        if isinstance(name, str) and name not in self._operands:
            raise unknown_name("operand", str(name), map(str, self._operands))
        return self._operands[name] if isinstance(name, str) else name

    def _call(self, result: str, call: Any) -> Any:
        name, *listed = call.children
        if name.lower() not in _operators():
            raise unknown_name("operator", str(name), map(spec_name, OPERATORS))
        operator, positional, options = _operators()[name.lower()], [], {}
        for item in listed:
            if isinstance(item, lark.Tree) and item.data == "option":
                key, given = item.children
                options[_SYNONYMS.get(str(key), str(key))] = self._value(given)
            else:
                positional.append(self._value(item))
        label = options.pop("label", None) or result
        given = _by_parameter(operator, positional, options)
        given |= {key: self._operand(given[key]) for key in operator.operands if key in given}
        return apply_loosely(self.recorder, operator, given, label, self._scalars)

    def _value(self, item: Any) -> Any:
        """A name stays a string until it is known to stand for an operand."""
        if isinstance(item, lark.Token):
            if item.type == "NAME":
                return _WORDS.get(item, str(item))
            return -math.inf if item == "-inf" else json.loads(item, strict=False)
        if item.data == "record":
            return dict(tuple(map(self._value, entry.children)) for entry in item.children)
        values = list(map(self._value, item.children))
        if item.data != "call":
            return values
        require(values[0] == "dyn" and len(values) == 3, 'only dyn("name", size) may be nested')
        return {"name": values[1], "maxSize": values[2]}


def _data_type(short: str) -> str:
    return LONG_TYPES[arguments.one_of(*LONG_TYPES)(str(short))]


def _by_parameter(
    operator: Operator, positional: list[Any], options: dict[str, Any]
) -> dict[str, Any]:
    if operator.name == "concat" and all(isinstance(item, str) for item in positional):
        positional = [positional] if positional else []
    if operator.name == "pad" and "padding" not in options:
        halves = (options.pop(f"{side}Padding", None) for side in ("beginning", "ending"))
        first, last = map(arguments.listed(arguments.integer(0)), halves)
        require(len(first) == len(last), "beginningPadding and endingPadding differ in length")
        options["padding"] = first + last
    require(len(positional) <= len(operator.operands), "only operands may go without a name")
    given, parameters = dict(zip(operator.operands, positional)), operator.signature.parameters
    names = {name: name for name in parameters} | {spec_name(name): name for name in parameters}
    for key, argument in options.items():
        if key not in names:
            raise unknown_name(
                f"{spec_name(operator.name)} option", key, map(spec_name, parameters)
            )
        given[names[key]] = argument
    return given
