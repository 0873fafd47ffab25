"""The converter for recurrent layers."""

from nncomp.frontend.common.recurrent import ACTIVATIONS, DEFAULT_ACTIVATIONS, Recurrence
from nncomp.frontend.openvino.layer import Layer, converts
from nncomp.ir import ops
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_GATES = {"RNN": "h", "GRU": "zrn", "LSTM": "figo"}


@converts("RNNSequence-5 GRUSequence-5 LSTMSequence-5")
def sequence(layer: Layer, x: Value, *inputs: Value) -> list[Value]:
    *states, lengths, w, r, bias = inputs
    kind, (_, width, hidden) = layer.type.removesuffix("Sequence"), r.shape
    activations = layer.words("activations", ",".join(DEFAULT_ACTIVATIONS[kind]))
    if not set(activations) <= set(ACTIVATIONS):
        raise ModelError(f"its activations {activations} are not supported")
    recurrence = Recurrence(
        _GATES[kind],
        [ACTIVATIONS[name] for name in activations],
        layer.word("direction"),
        batch_first=True,
        clip=float(layer.word("clip", "0")) or None,
        linear_before_reset=layer.flag("linear_before_reset"),
    )
    # The two biases come summed, but for a last one that a GRU's reset gate may multiply.
    last = ops.Slice(bias, 1, width, hidden if recurrence.linear_before_reset else 0)
    biases = ops.Slice(bias, 1, 0, width), ops.pad(last, [width - last.shape[1]], [0])
    rows, *finals = recurrence.apply(x, w, r, biases, states, lengths, None, layer.onnx.fold)
    return [ops.move_axis(rows, 2, 1), *finals]
