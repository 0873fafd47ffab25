"""From PTX text to functions, which are lists of instructions."""

import functools
import re
from dataclasses import dataclass, field

import ml_dtypes
import numpy as np

TYPES = {
    **{
        f"{name}{8 * size}": np.dtype(f"{kind}{size}")
        for name, kind in ("bu", "uu", "si")
        for size in (1, 2, 4, 8)
    },
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "pred": np.dtype(bool),
}
_FUNCTION = r"\.(?:entry|func)\s*(\([^)]*\))?\s*(\w+)\s*\(([^)]*)\)([^{;]*)\{(.*?)\n\}"
_STATEMENT = r"((?:[\s{}]|[$\w]+:)*)(?:@(\S+)\s+)?([^\s;]*)([^;]*);"


@dataclass
class Instruction:
    text: str
    guard: str | None
    name: str
    modifiers: list[str]
    operands: list  # a name or a number, or a list of those for what stands in brackets

    @functools.cached_property
    def types(self):
        return [
            TYPES[x.removesuffix("x2")] for x in self.modifiers if x.removesuffix("x2") in TYPES
        ]


@dataclass
class Function:
    parameters: list[str]
    results: list[str]
    most_threads: int
    body: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    registers: dict[str, np.dtype] = field(default_factory=dict)  # each as its bits


def parse(text):
    """The functions of a module, by name."""
    text, functions = re.sub(r"//.*|\.loc\b.*", "", text), {}
    for results, name, parameters, directives, body in re.findall(_FUNCTION, text, re.DOTALL):
        limit = re.search(r"ntid (\d+)", directives)
        function = Function(_names(parameters), _names(results), int(limit[1]) if limit else 1024)
        for statement in re.findall(_STATEMENT, body):
            _add(function, *statement)
        functions[name] = function
    return functions


def _names(declarations):
    return re.findall(r"(\w+)\s*(?:[,)]|$)", declarations)


def _add(function, labels, guard, opcode, rest):
    function.labels |= dict.fromkeys(re.findall(r"([$\w]+):", labels), len(function.body))
    if opcode == ".reg":
        kind, name, count = re.match(r"\s*\.(\w+)\s+([%\w]+)(?:<(\d+)>)?", rest).groups()
        names = [f"{name}{number}" for number in range(int(count))] if count else [name]
        bits = TYPES[kind if kind == "pred" else f"b{kind[1:]}"]
        function.registers |= dict.fromkeys(names, bits)
    elif opcode not in (".param", ".pragma"):
        operands = [
            single or re.findall(r"[^\s,+]+", group)
            for group, single in re.findall(r"[\[{(](.*?)[]})]|([^\s,]+)", rest, re.DOTALL)
        ]
        name, *modifiers = opcode.split(".")
        text = " ".join([opcode, *rest.split()])
        function.body.append(Instruction(text, guard or None, name, modifiers, operands))
