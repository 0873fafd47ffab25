"""ReadValue and Assign: each variable becomes a state."""

from nncomp.frontend.openvino.layer import Layer
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


class Variables:
    def __init__(self, assigned: set[str]) -> None:
        self._assigned = assigned
        self.states: dict[str, ops.State] = {}
        self.outputs: dict[str, Value] = {}
        self._values: dict[str, Value] = {}

    def read(self, layer: Layer, first: Value | None = None) -> Value:
        """`first` is what it gives until something is assigned."""
        name = layer.attributes["variable_id"]
        if name in self._values:
            return self._values[name]
        if first and name not in self._assigned:
            return first
        dtype = first.dtype if first else layer.dtype("variable_type")
        shape = _shape(layer, name, first)
        source = first
        while isinstance(source, ops.View):
            source = source.x
        value: Value
        if not first or 0 in first.shape or _is_zeros(source):
            value = self._state(name, dtype, shape)
        elif isinstance(first, ops.Constant) and first.shape == shape:
            value = self._state(name, dtype, shape, first)
        elif first.shape == shape:  # it comes from the first call's inputs
            is_set = self._state(f"{name} is set", "bool", ())
            self.outputs[is_set.output] = ops.constant(True)
            value = ops.Where(is_set, self._state(name, dtype, shape), first)
        else:
            raise ModelError("a variable whose size changes must start empty")
        self._values[name] = value
        return value

    def assign(self, layer: Layer, x: Value) -> None:
        if (state := self.states.get(layer.attributes["variable_id"])) is not None:
            self.outputs[state.output] = x

    def _state(
        self, name: str, dtype: str, shape: dims.Shape, first: ops.Constant | None = None
    ) -> ops.State:
        initial = first.data if first else None
        self.states[name] = ops.State(name, dtype, shape, f"{name} (next)", initial)
        return self.states[name]


def _is_zeros(x: Value | None) -> bool:
    return isinstance(x, ops.Constant) and not any(x.data.tobytes())


def _shape(layer: Layer, name: str, first: Value | None) -> dims.Shape:
    """An axis that is dynamic and starts empty may grow. Any other keeps its first size."""
    declared = layer.words("variable_shape") if "variable_shape" in layer.attributes else ["..."]
    if declared == ["..."]:
        if not first:
            raise ModelError("its rank is not declared")
        declared = ["?"] * first.rank

    def size(axis: int, text: str) -> Dim:
        if first and first.shape[axis] != 0:
            return first.shape[axis]
        return int(text) if text.isdigit() else dims.symbol(f"{name}.shape[{axis}]")

    return tuple(size(*axis) for axis in enumerate(declared))
