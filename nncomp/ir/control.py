"""Control flow: one op, which runs a graph some number of times. A branch runs it once or never."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.evaluator import evaluate
from nncomp.ir.graph import Graph
from nncomp.ir.ops.random import derived
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value
from nncomp.runtime.dtypes import numpy_dtype

COUNTER = TensorType("int64", ())


class Loop(ops.MultiResult):
    """Runs `body` up to `count` times, and while its first state is true.

        body: (iteration, *states, *captured) -> (*states, *rows)

    Its results are the number of iterations, the states, and each kind of row, stacked `capacity`
    high.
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
    def may_stop_early(self) -> bool:
        kept = next(iter(self.body.outputs.values()))
        return not (
            ops.scalar(self.states[0]) and (kept is self.body.inputs[1] or ops.scalar(kept))
        )

    def infer(self) -> TensorType:
        self.require(self.count.type == COUNTER, "the count must be an int64 scalar")
        self.require(
            self.states[0].type == TensorType("bool", ()), "the condition must be one bool"
        )
        self.require(not self.body.random_states, "its body must capture the random state")
        for before, after in zip(self.states, self.body.outputs.values()):
            problem = f"a state goes from {before.type} to {after.type}, and must keep its type"
            self.require((before.dtype, before.rank) == (after.dtype, after.rank), problem)
            for sizes in zip(before.shape, after.shape):
                self.require_equal(*sizes, problem)
        inner = {dims.as_atom(bind.size) for bind in self.body.binds}
        used = dims.symbols(*(size for x in self.body.outputs.values() for size in x.shape))
        self.require(inner.isdisjoint(used), "the size of a result depends on data inside it")
        return super().infer()

    def results(self) -> tuple[Value, list[Value], list[Value]]:
        """The number of iterations, the final states, and the stacks. Unused rows hold anything."""
        done, *tensors = self.each_result()
        return done, tensors[: len(self.states)], tensors[len(self.states) :]

    def evaluate_results(self, *operands: np.ndarray) -> list[np.ndarray]:
        done, split = 0, len(self.states)
        states, captured = list(operands[1 : 1 + split]), operands[1 + split :]
        kinds = self.result_types[1 + split :]
        stacks = [np.zeros(dims.static(x.shape), numpy_dtype(x.dtype)) for x in kinds]
        while done < operands[0] and states[0]:
            results = _run(self.body, [np.array(done), *states, *captured])
            states = results[:split]
            for stack, row in zip(stacks, results[split:]):
                stack[done] = row
            done += 1
        return [np.array(done), *states, *stacks]


def _run(body: Graph, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    return list(evaluate(body, {x.label: data for x, data in zip(body.inputs, operands)}).values())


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
