"""The converter for RNN, GRU and LSTM."""

import functools
from collections.abc import Iterator
from dataclasses import replace

from nncomp.frontend.common.recurrent import DEFAULT_ACTIVATIONS, Activation, Recurrence
from nncomp.frontend.onnx.node import Node, convert, converts
from nncomp.ir import ops
from nncomp.ir.value import Value

_GATES = {"RNN": "h", "GRU": "zrn", "LSTM": "iofg"}
_PARAMETERS = {
    **dict.fromkeys(("LeakyRelu", "ThresholdedRelu", "Elu"), ("alpha",)),
    **dict.fromkeys(("HardSigmoid", "Affine", "ScaledTanh"), ("alpha", "beta")),
}


def _activations(node: Node) -> Iterator[Activation]:
    names = [name.decode() for name in node.get("activations", [])]
    values = {key: iter(node.get(f"activation_{key}", [])) for key in ("alpha", "beta")}
    for name in names or map(str.capitalize, DEFAULT_ACTIVATIONS[node.op_type]):
        found = {key: next(values[key], None) for key in _PARAMETERS.get(name, ())}
        given = {key: value for key, value in found.items() if value is not None}
        yield functools.partial(convert, replace(node, op_type=name, attributes=given))


@converts("RNN", "GRU", "LSTM")
def recurrent(node: Node, x: Value, w: Value, r: Value, *optional: Value | None) -> list[Value]:
    bias, lengths, *states, peepholes = (*optional, *[None] * 5)[:5]
    x.require(x.rank == r.rank == 3, "the input and the weights must have rank 3")
    layer = Recurrence(
        _GATES[node.op_type],
        list(_activations(node)),
        node.get("direction", "forward"),
        batch_first=bool(node.get("layout")),
        clip=node.get("clip"),
        linear_before_reset=bool(node.get("linear_before_reset")),
        input_forget=bool(node.get("input_forget")),
    )
    biases = [bias and ops.Slice(bias, 1, start, r.shape[1]) for start in (0, r.shape[1])]
    return layer.apply(x, w, r, biases, states, lengths, peepholes, node.fold)
