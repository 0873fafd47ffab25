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
SHARED_START = 1024  # a card keeps the first kilobyte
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
    addresses: dict[str, int]  # of variables
    tables: dict[int, np.ndarray]  # the module's initialised bytes, by their addresses
    local_bytes: int = 0
    body: list[Instruction] = field(default_factory=list)
    labels: dict[str, int] = field(default_factory=dict)
    registers: dict[str, np.dtype] = field(default_factory=dict)  # each as its bits


def parse(text):
    """The functions of a module, by name."""
    text, functions = re.sub(r"//.*|\.loc\b.*", "", text), {}
    addresses, tables = dict.fromkeys(re.findall(r"\.shared .* (\w+)\[]", text), SHARED_START), {}
    for name, size, given in re.findall(r"\.global .* (\w+)\[(\d+)] = \{(.*)}", text):
        addresses[name] = (len(tables) + 1) << 16
        data = np.array(given.split(","), np.uint8)
        tables[addresses[name]] = np.pad(data, (0, int(size) - len(data)))
    for results, name, parameters, directives, body in re.findall(_FUNCTION, text, re.DOTALL):
        limit = int(min(re.findall(r"ntid (\d+)", directives), default=1024))
        function = Function(_names(parameters), _names(results), limit, dict(addresses), tables)
        for statement in re.findall(_STATEMENT, body):
            _add(function, *statement)
        functions[name] = function
    return functions


def _names(declarations):
    return re.findall(r"(\w+)(?:\[\d+])?\s*(?:[,)]|$)", declarations)


def _add(function, labels, guard, opcode, rest):
    function.labels |= dict.fromkeys(re.findall(r"([$\w]+):", labels), len(function.body))
    if opcode == ".reg":
        kind, names = rest.strip(" \t.").split(maxsplit=1)
        bits = TYPES[kind if kind == "pred" else f"b{kind[1:]}"]
        for name, count in re.findall(r"([%\w]+)(?:<(\d+)>)?", names):
            numbers = range(int(count)) if count else [""]
            function.registers |= {f"{name}{number}": bits for number in numbers}
    elif opcode == ".local":
        name, size = re.search(r"(\w+)\[(\d+)]", rest).groups()
        function.addresses[name], function.local_bytes = 0, int(size)
    elif opcode not in (".param", ".pragma"):
        operands = [
            single or re.findall(r"[^\s,+]+", group)
            for group, single in re.findall(r"[\[{(](.*?)[]})]|([^\s,]+)", rest, re.DOTALL)
        ]
        name, *modifiers = opcode.split(".")
        text = " ".join([opcode, *rest.split()])
        function.body.append(Instruction(text, guard or None, name, modifiers, operands))
