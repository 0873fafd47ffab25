"""GRU and LSTM. A cell is one step in one direction."""

from collections.abc import Sequence
from typing import Annotated, Any

from nncomp.frontend.common.recurrent import ACTIVATIONS, DEFAULT_ACTIVATIONS, Recurrence
from nncomp.frontend.webnn.arguments import (
    FLOATS,
    Flag,
    Limits,
    Matrix,
    Positive,
    Vector,
    listed,
    one_of,
    require_same_type,
    require_shape,
)
from nncomp.frontend.webnn.operators import operator
from nncomp.ir import ops
from nncomp.ir.value import Value

Stack = Annotated[Value, Limits(FLOATS, 3, 3)]
Direction = Annotated[str, one_of("forward", "backward", "both")]
GruLayout = Annotated[str, one_of("zrn", "rzn")]
LstmLayout = Annotated[str, one_of("iofg", "ifgo")]
GruActivations = Annotated[tuple[str, ...], listed(one_of(*ACTIVATIONS), 2)]
LstmActivations = Annotated[tuple[str, ...], listed(one_of(*ACTIVATIONS), 3)]

_DIRECTIONS = {"forward": "forward", "backward": "reverse", "both": "bidirectional"}
_WEIGHTS = "weight", "recurrent_weight", "bias", "recurrent_bias"


def _layer(
    layer: Recurrence,
    x: Value,
    given: Sequence[Value | None],
    initial: Sequence[Value | None],
    hidden: int,
    steps: int | None = None,
    peepholes: Value | None = None,
) -> list[Value]:
    """Gives the final states, and then the sequence. With no `steps`, tensors lack an axis."""
    names = (f"initial_{kind}_state" if steps else f"{kind}_state" for kind in ("hidden", "cell"))
    weights, states = dict(zip(_WEIGHTS, given)), dict(zip(names, initial))
    require_same_type(input=x, **weights, **states, peephole_weight=peepholes)
    sides, width = 2 if layer.direction == "bidirectional" else 1, len(layer.gates) * hidden
    first, (batch, depth) = (sides,) if steps else (), x.shape[-2:]
    require_shape((steps, batch, depth) if steps else x.shape, input=x)
    for (name, y), last in zip(weights.items(), [(depth,), (hidden,), (), ()]):
        require_shape((*first, width, *last), **{name: y})
    require_shape((*first, batch, hidden), **states)
    require_shape((*first, 3 * hidden), peephole_weight=peepholes)

    def stacked(y: Value | None) -> Any:
        return y and ops.widened(y if steps else ops.Reshape(y, (1, *y.shape)))

    wide, w, r, *biases, peepholes = map(stacked, (x, *given, peepholes))
    sequence, *finals = layer.apply(
        wide, w, r, biases, list(map(stacked, initial)), None, peepholes
    )
    results = [*finals, sequence] if steps else [ops.pick(y, 0, 0) for y in finals]
    return [ops.cast(y, x.dtype) for y in results]


def _options(gates: str, names: Sequence[str], way: str, reset_after: bool = False) -> Recurrence:
    functions, direction = [ACTIVATIONS[name] for name in names], _DIRECTIONS[way]
    return Recurrence(gates, functions, direction, reset_after, peep_at_old_cell=True)


@operator
def gru(
    input: Stack,
    weight: Stack,
    recurrent_weight: Stack,
    steps: Positive,
    hidden_size: Positive,
    bias: Matrix | None = None,
    recurrent_bias: Matrix | None = None,
    initial_hidden_state: Stack | None = None,
    reset_after: Flag = True,
    return_sequence: Flag = False,
    direction: Direction = "forward",
    layout: GruLayout = "zrn",
    activations: GruActivations = DEFAULT_ACTIVATIONS["GRU"],
) -> list[Value]:
    weights = weight, recurrent_weight, bias, recurrent_bias
    layer = _options(layout, activations, direction, reset_after)
    results = _layer(layer, input, weights, [initial_hidden_state], hidden_size, steps)
    return results if return_sequence else results[:-1]


@operator
def gru_cell(
    input: Matrix,
    weight: Matrix,
    recurrent_weight: Matrix,
    hidden_state: Matrix,
    hidden_size: Positive,
    bias: Vector | None = None,
    recurrent_bias: Vector | None = None,
    reset_after: Flag = True,
    layout: GruLayout = "zrn",
    activations: GruActivations = DEFAULT_ACTIVATIONS["GRU"],
) -> Value:
    weights = weight, recurrent_weight, bias, recurrent_bias
    layer = _options(layout, activations, "forward", reset_after)
    return _layer(layer, input, weights, [hidden_state], hidden_size)[0]


@operator
def lstm(
    input: Stack,
    weight: Stack,
    recurrent_weight: Stack,
    steps: Positive,
    hidden_size: Positive,
    bias: Matrix | None = None,
    recurrent_bias: Matrix | None = None,
    peephole_weight: Matrix | None = None,
    initial_hidden_state: Stack | None = None,
    initial_cell_state: Stack | None = None,
    return_sequence: Flag = False,
    direction: Direction = "forward",
    layout: LstmLayout = "iofg",
    activations: LstmActivations = DEFAULT_ACTIVATIONS["LSTM"],
) -> list[Value]:
    weights = weight, recurrent_weight, bias, recurrent_bias
    layer = _options(layout, activations, direction)
    states = initial_hidden_state, initial_cell_state
    results = _layer(layer, input, weights, states, hidden_size, steps, peephole_weight)
    return results if return_sequence else results[:-1]


@operator
def lstm_cell(
    input: Matrix,
    weight: Matrix,
    recurrent_weight: Matrix,
    hidden_state: Matrix,
    cell_state: Matrix,
    hidden_size: Positive,
    bias: Vector | None = None,
    recurrent_bias: Vector | None = None,
    peephole_weight: Vector | None = None,
    layout: LstmLayout = "iofg",
    activations: LstmActivations = DEFAULT_ACTIVATIONS["LSTM"],
) -> list[Value]:
    weights = weight, recurrent_weight, bias, recurrent_bias
    layer, states = _options(layout, activations, "forward"), (hidden_state, cell_state)
    return _layer(layer, input, weights, states, hidden_size, peepholes=peephole_weight)
