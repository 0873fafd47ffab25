"""A graph: named inputs and outputs, every value between them, and the guards on their sizes."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Symbol
from nncomp.ir.guards import Guard
from nncomp.ir.limits import MAX_NODES
from nncomp.ir.ops import Bind, Input, RandomState
from nncomp.ir.value import Value, named
from nncomp.runtime.errors import ModelError


def walk(
    roots: Iterable[Value],
    stop: Callable[[Value], bool] = lambda _: False,
    operands: Callable[[Any], Iterable[Value]] = operator.attrgetter("operands"),
) -> list[Value]:
    """Every value that `roots` need, operands first. It does not look behind a `stop` value."""
    order: list[Value] = []
    seen: set[Value] = set()
    stack: list[tuple[Value | None, Iterable[Value]]] = [(None, iter(roots))]
    while stack:
        for operand in stack[-1][1]:
            if operand not in seen:
                seen.add(operand)
                stack.append((operand, iter(() if stop(operand) else operands(operand))))
                break
        else:
            if (finished := stack.pop()[0]) is not None:
                order.append(finished)
    return order


def substituted(
    values: Iterable[Value], sizes: Mapping[Symbol, Dim], given: Mapping[Value, Value]
) -> dict[Value, Value]:
    """What each of `values`, operands first, becomes with `sizes` and `given` put in."""
    new = dict(given)
    for value in values:
        if value not in new:
            try:
                new[value] = value.rebuilt([new[operand] for operand in value.operands], sizes)
            except ModelError as error:
                raise ModelError(f"{value.describe()}: {error}") from None
    return new


class Graph:
    """Immutable: a pass builds a new graph, which shares the values that did not change.

    A guard outlives the node that needed it, since later types may rest on it. `binds` are the
    sizes that depend on data, and the checks on data. Each is computed before the next, and all
    before the outputs.
    """

    def __init__(
        self,
        inputs: Iterable[Input],
        outputs: Mapping[str, Value],
        guards: Iterable[Guard] = (),
        binds: Iterable[Bind] = (),
    ) -> None:
        self.inputs = tuple(x for x in inputs if not isinstance(x, RandomState))
        self.outputs: Mapping[str, Value] = dict(outputs)
        self.binds = tuple(dict.fromkeys(binds))
        for kind, given in ((Input, self.inputs), (Value, self.outputs.values())):
            if strays := [x for x in given if not isinstance(x, kind)]:
                raise ModelError(f"a graph needs {kind.__name__}s here, got {strays[0]!r:.60}")
        self.values = tuple(walk([*self.inputs, *self.binds, *outputs.values()]))
        if len(self.values) > MAX_NODES:
            raise ModelError(
                f"the graph has {len(self.values):,} nodes; the limit is {MAX_NODES:,}"
            )
        found = (guard for value in self.values for guard in value.guards)
        self.guards = tuple(dict.fromkeys([*guards, *found]))

    @functools.cached_property
    def users(self) -> Mapping[Value, list[Value]]:
        """The distinct values that read each value, in order. Being an output does not count."""
        users: dict[Value, list[Value]] = {value: [] for value in self.values}
        for value in self.values:
            for operand in dict.fromkeys(value.operands):
                users[operand].append(value)
        return users

    @property
    def symbols(self) -> list[Symbol]:
        """Those of the inputs, and then those that depend on data."""
        given = (size for value in self.inputs for size in value.shape)
        return dims.symbols(*given, *(bind.size for bind in self.binds))

    @property
    def random_states(self) -> list[Value]:
        return [value for value in self.values if isinstance(value, RandomState)]

    def with_random_state(self, state: Value, *inputs: Input) -> Graph:
        """With `state` for each RandomState, and any further inputs that it needs."""
        wider = Graph([*self.inputs, *inputs], self.outputs, self.guards, self.binds)
        return wider.substitute({}, dict.fromkeys(self.random_states, state))

    def mentioned_symbols(self) -> list[Symbol]:
        """With those that only an enclosing graph defines."""
        sizes = [side for guard in self.guards for side in (guard.left, guard.right)]
        for value in self.values:
            sizes += value.shape
            for argument in value.arguments().values():
                if isinstance(argument, Graph):
                    inner = {bind.size for bind in argument.binds}
                    sizes += (
                        x for x in map(dims.of, argument.mentioned_symbols()) if x not in inner
                    )
                items = argument if isinstance(argument, tuple) else (argument,)
                sizes += (item for item in items if isinstance(item, dims.Polynomial))
        return dims.symbols(*sizes)

    def with_outputs(self, outputs: Mapping[str, Value]) -> Graph:
        """The same inputs, and outputs that may be built on this graph's values."""
        return Graph(self.inputs, outputs, self.guards, self.binds)

    def map(self, change: Callable[[Value, Value], Value]) -> Graph:
        """Rebuild in order. `change(old, new)` is given each value, and that value on the
        rebuilt operands; it gives what takes its place."""
        new: dict[Value, Value] = {value: value for value in self.inputs}
        guards = list(self.guards)
        for value in self.values:
            if value not in new:
                try:
                    with named(value.name):
                        rebuilt = value.rebuilt([new[operand] for operand in value.operands])
                        new[value] = change(value, rebuilt)
                    if not isinstance(new[value], Value):
                        raise ModelError(f"it was replaced with {new[value]!r:.60}, not a Value")
                except Exception as error:
                    error.add_note(f"at {value!r}")
                    raise
                guards += rebuilt.guards
        outputs = {name: new[value] for name, value in self.outputs.items()}
        return Graph(self.inputs, outputs, guards, self._binds_among(new))

    def _binds_among(self, new: Mapping[Value, Value]) -> list[Bind]:
        return [kept for bind in self.binds if isinstance(kept := new[bind], Bind)]

    def substitute(
        self, sizes: Mapping[Symbol, Dim], values: Mapping[Value, Value] | None = None
    ) -> Graph:
        """Put `sizes` for symbols and `values` for inputs, and infer every type again."""
        new = substituted(self.values, sizes, values or {})
        guards = [guard.substitute(sizes) for guard in self.guards]
        for symbol, size in sizes.items():  # what was proved from the old bounds must still hold
            size, reason = dims.substitute(size, sizes), f"the model limits {symbol.name}"
            guards.append(Guard(symbol.lower, "<=", size, reason))
            guards.append(Guard(size, "<=", symbol.upper, reason))
        return Graph(
            [kept for value in self.inputs if isinstance(kept := new[value], Input)],
            {name: new[value] for name, value in self.outputs.items()},
            [guard for guard in guards if not guard.is_proved()],
            self._binds_among(new),
        )

    def _repr_svg_(self) -> str | None:
        """For Jupyter, which falls back on the text if nothing can draw."""
        from nncomp.workbench.drawing import draw

        try:
            return draw(self)
        except ModuleNotFoundError:
            return None

    def __repr__(self) -> str:
        inputs = ", ".join(f"{value.label}: {value.type}" for value in self.inputs)
        outputs = ", ".join(f"{name}: {value.type}" for name, value in self.outputs.items())
        return f"<Graph ({inputs}) -> ({outputs}), {len(self.values)} values>"
