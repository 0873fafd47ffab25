"""RNN, GRU and LSTM: one product for the inputs of all steps, and then a loop."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from nncomp.frontend.common.translation import Translation
from nncomp.ir import ops
from nncomp.ir.control import Loop, body_graph, body_inputs
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value

Activation = Callable[[Value], Value]
ACTIVATIONS: dict[str, Activation] = {
    "relu": lambda x: ops.clip(x, 0, None),
    "sigmoid": ops.Sigmoid,
    "tanh": ops.Tanh,
}
DEFAULT_ACTIVATIONS = {
    "RNN": ("tanh",),
    "GRU": ("sigmoid", "tanh"),
    "LSTM": ("sigmoid", "tanh", "tanh"),
}
_REVERSALS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


@dataclass(frozen=True)
class Recurrence:
    """A recurrent layer's options. `gates` has a letter for each gate, in the weights' order."""

    gates: str  # "h"; "zrn" or "rzn"; or "iofg" in any order
    activations: Sequence[Activation]  # for both directions, or for each in turn
    direction: str = "forward"
    linear_before_reset: bool = False
    batch_first: bool = False
    clip: float | None = None
    input_forget: bool = False
    peep_at_old_cell: bool = False  # whether the output gate does, as in WebNN

    def apply(
        self,
        x: Value,
        w: Value,
        r: Value,
        biases: Sequence[Value | None],
        initial: Sequence[Value | None],
        lengths: Value | None,
        peepholes: Value | None,
        fold: Callable[[Value], Value] | None = None,
    ) -> list[Value]:
        """Gives every step's output, and the final states. The axes are as in ONNX."""
        if self.batch_first:
            x, initial = ops.move_axis(x, 1, 0), [y and ops.move_axis(y, 1, 0) for y in initial]
        (steps, batch, _), (_, width, hidden) = x.shape, r.shape
        if lengths:
            lengths.require_equal(lengths.type.size, batch, "each sequence needs one length")
        lengths = ops.along(ops.cast(lengths, "int64"), 0, 2) if lengths else ops.sizes([steps])
        count, results = max(len(self.gates) - 1, 1), []
        for side, backwards in enumerate(_REVERSALS[self.direction]):

            def own(tensor: Value | None, *shape: Dim, side: int = side) -> Value:
                return ops.pick(tensor, 0, side) if tensor else ops.broadcast(x.like(0), shape)

            projected = x @ ops.swap_last_axes(own(w)) + own(biases[0], width)
            tensors = [projected, lengths, ops.swap_last_axes(own(r)), own(biases[1], width)]
            tensors += [own(peepholes)] if peepholes else []
            states = [own(y, batch, hidden) for y in initial[: 2 if len(self.gates) == 4 else 1]]
            for size in (state.shape[0] for state in states if state.shape[0] != 1):
                projected.require_equal(size, batch, "the first state has another batch")
            activations = self.activations[side * count :] or self.activations
            cell = functools.partial(_Cell, self, activations)
            results.append(_run(cell, tensors, states, backwards, fold or Translation().fold))
        rows, *finals = (
            ops.Concat(tuple(ops.Reshape(y, (1, *y.shape)) for y in sides), 0)
            for sides in zip(*results)
        )
        if self.batch_first:
            return [ops.Transpose(rows, (2, 1, 0, 3)), *(ops.move_axis(y, 0, 1) for y in finals)]
        return [ops.move_axis(rows, 0, 1), *finals]


@dataclass(frozen=True)
class _Cell:
    """A cell is one direction's step. Its tensors belong to the loop's body."""

    layer: Recurrence
    activations: Sequence[Activation]
    weights: Value  # [hidden, gates * hidden]
    bias: Value
    peepholes: Value | None = None  # of the gates "iof"

    def _gate(self, x: Value, first: int, count: int = 1) -> Value:
        hidden = self.weights.shape[0]
        return ops.Slice(x, x.rank - 1, first * hidden, count * hidden)

    def _activate(self, number: int, x: Value) -> Value:
        if (limit := self.layer.clip) is not None:
            x = ops.clip(x, -limit, limit)
        return self.activations[number](x)

    def _recurrent(self, h: Value, first: int, count: int) -> Value:
        return h @ self._gate(self.weights, first, count) + self._gate(self.bias, first, count)

    def step(self, x: Value, h: Value, *c: Value) -> list[Value]:
        if len(self.layer.gates) > 1:
            return self._lstm(x, h, *c) if c else self._gru(x, h)
        return [self._activate(0, x + self._recurrent(h, 0, 1))]

    def _gru(self, x: Value, h: Value) -> list[Value]:
        gates = self._activate(0, self._gate(x, 0, 2) + self._recurrent(h, 0, 2))
        update, reset = (self._gate(gates, self.layer.gates.index(name)) for name in "zr")
        if self.layer.linear_before_reset:
            recalled = reset * self._recurrent(h, 2, 1)
        else:
            recalled = self._recurrent(reset * h, 2, 1)
        return [(1 - update) * self._activate(1, self._gate(x, 2) + recalled) + update * h]

    def _lstm(self, x: Value, h: Value, c: Value) -> list[Value]:
        sums = x + self._recurrent(h, 0, 4)

        def gate(name: str, cell: Value) -> Value:
            y = self._gate(sums, self.layer.gates.index(name))
            y = y + self._gate(self.peepholes, "iof".index(name)) * cell if self.peepholes else y
            return self._activate(0, y)

        admit = gate("i", c)
        keep = 1 - admit if self.layer.input_forget else gate("f", c)
        new = keep * c + admit * self._activate(1, self._gate(sums, self.layer.gates.index("g")))
        peeped = c if self.layer.peep_at_old_cell else new
        return [gate("o", peeped) * self.activations[2](new), new]


def _run(
    cell: Callable[..., _Cell],
    tensors: Sequence[Value],
    states: Sequence[Value],
    backwards: bool,
    fold: Callable[[Value], Value],
) -> list[Value]:
    """Gives every step's output, and the final states."""
    steps, carried = tensors[0].shape[0], (ops.constant(True), *states)

    def advance(
        time: Value, before: Sequence[Value], projected: Value, lengths: Value, *parameters: Value
    ) -> list[Value]:
        """Gives the next states, and this step's output."""
        after = cell(*parameters).step(ops.Gather(projected, time, 0), *before)
        if lengths.rank == 0:  # none were given, so every sequence is whole
            return [*after, after[0]]
        active = time < lengths
        kept = [ops.Where(active, new, old) for new, old in zip(after, before)]
        return [*kept, ops.Where(active, after[0], after[0].like(0))]

    if steps == 1:
        *finals, row = advance(ops.sizes([0]), states, *tensors)
        return [ops.Reshape(row, (1, *row.shape)), *finals]
    folded = [fold(x) for x in tensors[1:]]  # constants go inside, where they are packed
    varying = [x for x, known in zip(tensors[1:], folded) if not isinstance(known, ops.Constant)]
    captured = (tensors[0], *varying)
    inputs = body_inputs([ops.sizes([0]), *carried, *captured])
    stand_ins = iter(inputs[1 + len(carried) :])
    inside = [x if isinstance(x, ops.Constant) else next(stand_ins) for x in (None, *folded)]
    time = ops.sizes([steps - 1]) - inputs[0] if backwards else inputs[0]
    body = body_graph(inputs, [inputs[1], *advance(time, inputs[2 : 1 + len(carried)], *inside)])
    _, finals, (rows,) = Loop(ops.sizes([steps]), carried, captured, body, steps).results()
    return [ops.flip(rows, 0) if backwards else rows, *finals[1:]]
