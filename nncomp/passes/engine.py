"""The rewrite engine. A rule is a named function from a value to its replacement, or to None."""

import contextvars
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from nncomp.ir.graph import Graph
from nncomp.ir.value import Value
from nncomp.runtime.errors import NncompError

_MOST_SWEEPS = 32  # rules that undo each other stop here, with a graph that is still right
_uses: contextvars.ContextVar[Counter[Value]] = contextvars.ContextVar("uses")


@dataclasses.dataclass(frozen=True)
class Rule:
    name: str
    ops: tuple[type[Value], ...]
    function: Callable[[Any], Value | None]
    commutative: bool = False

    def apply(self, value: Value) -> Value | None:
        result = self.function(value)
        if result is None and self.commutative:
            result = self.function(value.rebuilt(value.operands[::-1]))
        if result is not None and (result.dtype, result.rank) != (value.dtype, value.rank):
            raise self._broke(value, result)
        # Symbolic sizes may be spelt differently; guards have made them equal.
        for old, new in zip(value.shape, result.shape) if result is not None else ():
            if isinstance(old, int) and isinstance(new, int) and old != new:
                raise self._broke(value, result)
        return result

    def _broke(self, value: Value, result: Value | None) -> NncompError:
        return NncompError(f"rule {self.name} replaced {value!r} with another type: {result!r}")


def rule(
    *ops: type[Value], commutative: bool = False
) -> Callable[[Callable[[Any], Value | None]], Rule]:
    """Make a rule for these ops. If `commutative`, it is also tried with the operands swapped."""
    return lambda function: Rule(function.__name__, ops, function, commutative)


def has_one_user(value: Value) -> bool:
    """Inside a rule: whether replacing the value's reader would make the value dead."""
    return _uses.get()[value] <= 1


def rewrite(graph: Graph, rules: Iterable[Rule]) -> Graph:
    """Apply the rules, operands first, until none fires."""
    rules = list(rules)
    for _ in range(_MOST_SWEEPS):
        swept = _sweep(graph, rules)
        if (swept.outputs, swept.binds) == (graph.outputs, graph.binds):
            break
        graph = swept
    return graph


def _sweep(graph: Graph, rules: list[Rule]) -> Graph:
    outputs = Counter(graph.outputs.values())
    uses: Counter[Value] = Counter({x: len(graph.users[x]) + outputs[x] for x in graph.inputs})
    by_op: dict[type[Value], list[Rule]] = {}

    def change(old: Value, value: Value) -> Value:
        if type(value) not in by_op:
            by_op[type(value)] = [rule for rule in rules if isinstance(value, rule.ops)]
        for candidate in by_op[type(value)]:
            if (result := candidate.apply(value)) is not None and result is not value:
                value = result
                break
        uses[value] += len(graph.users[old]) + outputs[old]
        return value

    token = _uses.set(uses)
    try:
        return graph.map(change)
    finally:
        _uses.reset(token)
