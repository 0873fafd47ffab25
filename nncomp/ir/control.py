"""Control flow: the ops that hold graphs of their own."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Symbol
from nncomp.ir.errors import MisfitError
from nncomp.ir.evaluator import evaluate
from nncomp.ir.graph import Graph
from nncomp.ir.ops.random import derived
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value
from nncomp.runtime.dtypes import numpy_dtype

COUNTER, FLAG = TensorType("int64", ()), TensorType("bool", ())


class Control(ops.MultiResult):
    """A body reads only its inputs and the symbols around it. Its guards hold only if it runs."""

    finds_sizes = True

    @property
    def bodies(self) -> list[Graph]:
        return [x for x in self.arguments().values() if isinstance(x, Graph)]

    def _with_sizes(self, attribute: Any, sizes: Mapping[Symbol, Dim]) -> Any:
        try:
            return super()._with_sizes(attribute, sizes)
        except MisfitError as error:
            return failing(attribute, sizes, str(error))

    def _require_operands(self, body: Graph, operands: Sequence[Value]) -> None:
        fits = [(x.dtype, x.rank) for x in body.inputs] == [(x.dtype, x.rank) for x in operands]
        self.require(fits, "its body must have an input for each operand")
        self.require(not body.random_states, "its body must capture the random state")


class If(Control):
    """An If runs one of two bodies on the captured tensors. Results whose sizes differ are open."""

    condition: Value
    captured: tuple[Value, ...]
    then: Graph
    otherwise: Graph

    @functools.cached_property
    def result_types(self) -> list[TensorType]:
        return [TensorType(x.dtype, x.shape) for x in self.then.outputs.values()]

    def infer(self) -> TensorType:
        self.require(self.condition.type == FLAG, "the condition must be one bool")
        for body in self.bodies:
            self._require_operands(body, self.captured)
        for a, b in zip(self.then.outputs.values(), self.otherwise.outputs.values(), strict=True):
            problem = f"its branches give {a.type} and {b.type}, and must agree in type and rank"
            self.require((a.dtype, a.rank) == (b.dtype, b.rank), problem)
        return super().infer()

    def evaluate_results(self, *operands: np.ndarray) -> list[np.ndarray]:
        return _run(self.then if operands[0] else self.otherwise, operands[1:])


class Loop(Control):
    """Runs `body` up to `count` times, and while its first state is true.

        body: (iteration, *states, *captured) -> (*states, *rows)

    Its results are the number of iterations, the states, and each kind of row, stacked `capacity`
    high. A state may change in size along an axis that has a symbol of the body's own, and is then
    open. With no capacity, a stack is open too: it holds rows of any sizes, end to end.
    """

    count: Value
    states: tuple[Value, ...]
    captured: tuple[Value, ...]
    body: Graph
    capacity: Dim

    @functools.cached_property
    def result_types(self) -> list[TensorType]:
        rows = list(self.body.outputs.values())[len(self.states) :]
        stacks = (TensorType(row.dtype, (self.capacity, *row.shape)) for row in rows)
        return [COUNTER, *(TensorType(x.dtype, x.shape) for x in self.states), *stacks]

    @property
    def changing_symbols(self) -> dict[Symbol, tuple[int, int]]:
        """Each size that changes between iterations has its state and its axis here."""
        outer = dims.symbols(*(size for x in self.operands for size in x.shape))
        return {
            symbol: (number, axis)
            for number, x in enumerate(self.body.inputs[1 : 1 + len(self.states)])
            for axis, symbol in enumerate(map(dims.as_atom, x.shape))
            if isinstance(symbol, Symbol) and symbol not in outer
        }

    @property
    def may_stop_early(self) -> bool:
        kept = next(iter(self.body.outputs.values()))
        return not (
            ops.scalar(self.states[0]) and (kept is self.body.inputs[1] or ops.scalar(kept))
        )

    def infer(self) -> TensorType:
        self.require(self.count.type == COUNTER, "the count must be an int64 scalar")
        self.require(self.states[0].type == FLAG, "the condition must be one bool")
        self._require_operands(self.body, self.operands)
        states = self.body.inputs[1 : 1 + len(self.states)]
        for before, after in zip(states, self.body.outputs.values()):
            problem = f"a state goes from {before.type} to {after.type}, and must keep its type"
            self.require((before.dtype, before.rank) == (after.dtype, after.rank), problem)
            for old, new in zip(before.shape, after.shape):
                if not isinstance(dims.as_atom(old), Symbol):
                    self.require_equal(old, new, problem)
        return super().infer()

    def results(self) -> tuple[Value, list[Value], list[Value]]:
        """The number of iterations, the final states, and the stacks. Unused rows hold anything."""
        done, *tensors = self.each_result()
        return done, tensors[: len(self.states)], tensors[len(self.states) :]

    def evaluate_results(self, *operands: np.ndarray) -> list[np.ndarray]:
        done, split = 0, len(self.states)
        states, captured = list(operands[1 : 1 + split]), operands[1 + split :]
        kinds = self.result_types[1 + split :]
        stacks = [[np.zeros(0, numpy_dtype(x.dtype))] for x in kinds]
        while done < operands[0] and states[0]:
            results = _run(self.body, [np.array(done), *states, *captured])
            states = results[:split]
            for stack, row in zip(stacks, results[split:]):
                stack.append(row.ravel())
            done += 1
        joined = list(map(np.concatenate, stacks))
        if self.capacity != 0:
            joined = [np.resize(x, dims.static(kind.shape)) for x, kind in zip(joined, kinds)]
        return [np.array(done), *states, *joined]


def _run(body: Graph, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    return list(evaluate(body, {x.label: data for x, data in zip(body.inputs, operands)}).values())


def own_symbols(body: Graph) -> list[Symbol]:
    """These sizes depend on data inside the body."""
    return dims.symbols(*(bind.size for bind in body.binds))


def has_checks(body: Graph) -> bool:
    return not all(bind.gives_size for bind in body.binds)


def failing(body: Graph, sizes: Mapping[Symbol, Dim], message: str) -> Graph:
    """This stands for a body that cannot run with these sizes. It fails the run that gets to it."""
    sizes = {**{x: x.lower for x in own_symbols(body)}, **sizes}

    def shape(x: Value) -> dims.Shape:
        return tuple(dims.maximum(dims.substitute(size, sizes), 0) for size in x.shape)

    inputs = [ops.Input(x.label, x.dtype, shape(x)) for x in body.inputs]
    outputs = {name: ops.broadcast(x.like(0), shape(x)) for name, x in body.outputs.items()}
    return Graph(inputs, outputs, (), [ops.check(ops.constant(True), message)])


def body_inputs(tensors: Sequence[Value], first: int = 0) -> list[ops.Input]:
    """What stands for these tensors inside a body."""
    return [ops.Input(f"operand{n}", x.dtype, x.shape) for n, x in enumerate(tensors, first)]


def with_fresh_numbers(body: Graph, captured: Sequence[Value]) -> tuple[Graph, tuple[Value, ...]]:
    """If the body has random ops, it captures the state and derives one for each iteration."""
    if not body.random_states:
        return body, tuple(captured)
    (inner,) = body_inputs([state := ops.RandomState()], len(body.inputs))
    return body.with_random_state(derived(inner, body.inputs[0]), inner), (*captured, state)


def body_graph(
    inputs: Sequence[ops.Input], results: Sequence[Value], like: Graph | None = None
) -> Graph:
    outputs = {f"result{number}": value for number, value in enumerate(results)}
    return Graph(inputs, outputs, like.guards if like else (), like.binds if like else ())
