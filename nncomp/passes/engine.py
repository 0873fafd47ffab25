"""The rewrite engine. A rule is a named function from a value to its replacement, or to None."""

import contextlib
import contextvars
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from nncomp.ir.graph import Graph
from nncomp.ir.value import Value
from nncomp.ir.verifier import can_replace
from nncomp.runtime.errors import NncompError

_MOST_SWEEPS = 32  # rules that undo each other stop here, with a graph that is still right
_uses: contextvars.ContextVar[Counter[Value]] = contextvars.ContextVar("uses")


@dataclasses.dataclass(frozen=True)
class Firing:
    rule: str
    node: Value  # as it was before


_log: contextvars.ContextVar[tuple[list[Firing], float]] = contextvars.ContextVar("log")


@contextlib.contextmanager
def recording(most: float) -> Iterator[list[Firing]]:
    """Inside, rules stop after `most` firings, which is how a bad one is found by bisection."""
    firings: list[Firing] = []
    token = _log.set((firings, most))
    try:
        yield firings
    finally:
        _log.reset(token)


def may_fire(name: str, node: Value) -> bool:
    firings, most = _log.get(([], 1))
    if allowed := len(firings) < most:
        firings.append(Firing(name, node))
    return allowed


@dataclasses.dataclass(frozen=True)
class Rule:
    name: str
    ops: tuple[type[Value], ...]
    function: Callable[[Any], Value | None]
    commutative: bool = False

    def apply(self, value: Value) -> Value | None:
        try:
            result = self.function(value)
            if result is None and self.commutative:
                result = self.function(value.rebuilt(value.operands[::-1]))
        except Exception as error:
            error.add_note(f"rule {self.name}")
            raise
        if result is not None and not can_replace(value, result):
            raise NncompError(f"rule {self.name} replaced {value!r} with another type: {result!r}")
        return result


def rule(
    *ops: type[Value], commutative: bool = False
) -> Callable[[Callable[[Any], Value | None]], Rule]:
    """Make a rule for these ops. If `commutative`, it is also tried with the operands swapped."""
    return lambda function: Rule(function.__name__, ops, function, commutative)


def has_one_user(value: Value) -> bool:
    """Inside a rule: whether replacing the value's reader would make the value dead."""
    if (uses := _uses.get(None)) is None:
        raise NncompError("has_one_user works only inside a rule; elsewhere, read graph.users")
    return uses[value] <= 1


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
            if (result := candidate.apply(value)) is None or result is value:
                continue
            if may_fire(candidate.name, value):
                value = result
                break
        uses[value] += len(graph.users[old]) + outputs[old]
        return value

    token = _uses.set(uses)
    try:
        return graph.map(change)
    finally:
        _uses.reset(token)
