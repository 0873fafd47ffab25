"""GRU and LSTM. A cell is one step in one direction."""

from typing import Annotated, Any

from nncomp.frontend.common.op_builder import OpBuilder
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
GruActivations = Annotated[tuple[str, ...], listed(one_of("relu", "sigmoid", "tanh"), 2)]
LstmActivations = Annotated[tuple[str, ...], listed(one_of("relu", "sigmoid", "tanh"), 3)]

_GRU_ACTIVATIONS, _LSTM_ACTIVATIONS = ("sigmoid", "tanh"), ("sigmoid", "tanh", "tanh")
_ONNX_GATES = {"GRU": "zrn", "LSTM": "iofg"}
_ONNX_DIRECTIONS = {"forward": "forward", "backward": "reverse", "both": "bidirectional"}


def _layer(
    op_type: str,
    x: Value,
    weights: dict[str, Value | None],
    states: dict[str, Value | None],
    steps: int | None,
    hidden: int,
    layout: str,
    activations: tuple[str, ...],
    direction: str = "forward",
    peepholes: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    """The final states, and then the sequence. With no `steps`, tensors lack their first axis."""
    require_same_type(input=x, **weights, **states, peephole_weight=peepholes)
    sides, width = 1 + (direction == "both"), len(layout) * hidden
    first, (batch, depth) = (sides,) if steps else (), x.shape[-2:]
    require_shape((steps, batch, depth) if steps else x.shape, input=x)
    for (name, given), last in zip(weights.items(), [(depth,), (hidden,), (), ()]):
        require_shape((*first, width, *last), **{name: given})
    require_shape((*first, batch, hidden), **states)
    require_shape((*first, 3 * hidden), peephole_weight=peepholes)

    def stacked(tensor: Value) -> Value:
        return ops.widened(tensor if steps else ops.Reshape(tensor, (1, *tensor.shape)))

    def in_order(tensor: Value | None) -> Value:
        whole = stacked(tensor or ops.broadcast(x.like(0), (*first, width)))
        starts = (layout.index(gate) * hidden for gate in _ONNX_GATES[op_type])
        gates = tuple(ops.Slice(whole, 1, start, hidden) for start in starts)
        return whole if layout == _ONNX_GATES[op_type] else ops.Concat(gates, 1)

    weight, recurrent, *biases = map(in_order, weights.values())
    sequence, *finals = OpBuilder().several(
        *(op_type, 3, stacked(x), weight, recurrent, ops.Concat(tuple(biases), 1), None),
        *(tensor and stacked(tensor) for tensor in (*states.values(), peepholes)),
        direction=_ONNX_DIRECTIONS[direction],
        activations=[name.capitalize().encode() for name in activations] * sides,
        peep_at_old_cell=True,
        **attributes,
    )
    results = [*finals, sequence] if steps else [ops.pick(y, 0, 0) for y in finals]
    return [ops.cast(y, x.dtype) for y in results]


def _weights(*tensors: Value | None) -> dict[str, Value | None]:
    return dict(zip(("weight", "recurrent_weight", "bias", "recurrent_bias"), tensors))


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
    activations: GruActivations = _GRU_ACTIVATIONS,
) -> list[Value]:
    weights = _weights(weight, recurrent_weight, bias, recurrent_bias)
    states = {"initial_hidden_state": initial_hidden_state}
    options = steps, hidden_size, layout, activations, direction
    results = _layer("GRU", input, weights, states, *options, linear_before_reset=reset_after)
    return results[: 1 + return_sequence]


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
    activations: GruActivations = _GRU_ACTIVATIONS,
) -> Value:
    weights = _weights(weight, recurrent_weight, bias, recurrent_bias)
    options = None, hidden_size, layout, activations
    return _layer(
        "GRU",
        input,
        weights,
        {"hidden_state": hidden_state},
        *options,
        linear_before_reset=reset_after,
    )[0]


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
    activations: LstmActivations = _LSTM_ACTIVATIONS,
) -> list[Value]:
    weights = _weights(weight, recurrent_weight, bias, recurrent_bias)
    states = {
        "initial_hidden_state": initial_hidden_state,
        "initial_cell_state": initial_cell_state,
    }
    options = steps, hidden_size, layout, activations, direction, peephole_weight
    return _layer("LSTM", input, weights, states, *options)[: 2 + return_sequence]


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
    activations: LstmActivations = _LSTM_ACTIVATIONS,
) -> list[Value]:
    weights = _weights(weight, recurrent_weight, bias, recurrent_bias)
    states: dict[str, Value | None] = {"hidden_state": hidden_state, "cell_state": cell_state}
    options = None, hidden_size, layout, activations, "forward", peephole_weight
    return _layer("LSTM", input, weights, states, *options)
