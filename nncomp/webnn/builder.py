"""MLGraphBuilder. It has a method for each entry in the front end's table of operators."""

import inspect
from collections.abc import Callable, Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np

from nncomp.files import AnyPath, user_path
from nncomp.frontend.webnn import arguments
from nncomp.frontend.webnn.arithmetic import saturated
from nncomp.frontend.webnn.network import MLOperand, Recorder, elements
from nncomp.frontend.webnn.operators import OPERATORS, Operator, spec_name
from nncomp.frontend.webnn.writer import format_network, write_network
from nncomp.runtime import InputError, ModelError
from nncomp.webnn.graph import MLGraph
from nncomp.webnn.resources import InvalidStateError, MLTensor, Owner, checked_shape

Outputs = Mapping[str, MLOperand]


class MLGraphBuilder:
    """Builds one graph. Each operator also takes `label=`, its name in errors and profiles."""

    def __init__(self, context: Owner | None = None) -> None:
        if not isinstance(context, Owner | None):
            raise InputError(f"expected an MLContext, got {type(context).__name__}")
        self._context, self._recorder, self._built = context, Recorder(), False
        self._open("MLGraphBuilder")

    @classmethod
    def new_uncompiled(cls) -> "MLGraphBuilder":
        """A builder without a context. Its graph compiles when it is first run."""
        return cls()

    def _open(self, call: str) -> Recorder:
        if self._built:
            raise InvalidStateError(f"{call}: build was already called on this builder")
        if self._context:
            self._context._check_alive()
        return self._recorder

    def input(self, name: str, shape: Any, data_type: str = "float32") -> MLOperand:
        return self._open("input").input(name, shape, data_type)

    def constant(self, value: Any, shape: Any = None, data_type: str | None = None) -> MLOperand:
        """A copy of an array, nested lists, bytes or a constant tensor; or a saturated number."""
        recorder = self._open("constant")
        try:
            if isinstance(value, MLTensor):
                arguments.require(self._context and value.constant, "it needs a constant tensor")
                assert self._context
                self._context._own(value, MLTensor, "the tensor")
                return recorder.constant(value._array.numpy(), value.data_type)
            data_type = data_type or str(getattr(value, "dtype", "float32")).removeprefix("torch.")
            sizes = checked_shape(() if shape is None else shape, data_type)
            if isinstance(value, Real):
                value = saturated(arguments.number(value), data_type)
            data = elements(value, None if shape is None else sizes, data_type)
            return recorder.constant(np.array(data), data_type)
        except ModelError as error:
            raise ModelError(f"constant: {error}") from None

    def build(self, outputs: Outputs) -> MLGraph:
        """Compile what these outputs need. The builder is then used up."""
        graph = MLGraph(self._open("build").network(outputs)._outputs)
        self._built = True
        if self._context:
            graph._compiled_for(self._context)
        return graph

    def save(self, outputs: Outputs, path: AnyPath) -> None:
        """Write `.webnn` text and its `.safetensors` file, without building."""
        write_network(self._open("save").network(outputs), user_path(path))

    rustnn_save_webnn = save

    def rustnn_webnn_text_for_outputs(self, outputs: Outputs) -> str:
        """`.webnn` text that holds its constants."""
        return format_network(self._open("rustnn_webnn_text_for_outputs").network(outputs))

    def operand_shape(self, operand: MLOperand) -> list[int]:
        self._recorder.own(operand)
        return operand.shape

    def operand_data_type(self, operand: MLOperand) -> str:
        self._recorder.own(operand)
        return operand.data_type

    if TYPE_CHECKING:

        def __getattr__(self, operator: str) -> Callable[..., Any]: ...


def _method(operator: Operator) -> Callable[..., Any]:
    plain = inspect.Parameter.POSITIONAL_OR_KEYWORD
    signature = inspect.Signature(
        [
            inspect.Parameter("self", plain),
            *(x.replace(annotation=x.empty) for x in operator.signature.parameters.values()),
            inspect.Parameter("label", inspect.Parameter.KEYWORD_ONLY, default=None),
        ]
    )

    def method(self: MLGraphBuilder, *positional: Any, **named: Any) -> Any:
        label = named.get("label")
        call = f"{operator.name} [{label}]" if label else operator.name
        if "x" in signature.parameters and "input" in named:  # pywebnn has had both names
            named["x"] = named.pop("input")
        try:
            given = signature.bind(self, *positional, **named).arguments
        except TypeError as error:
            raise ModelError(f"{call}: {error}") from None
        return self._open(call).apply(operator, given, label)

    method.__name__, method.__qualname__ = operator.name, f"MLGraphBuilder.{operator.name}"
    method.__doc__ = f"WebNN's {spec_name(operator.name)}."
    method.__signature__ = signature  # type: ignore[attr-defined]
    return method


for _operator in OPERATORS.values():
    setattr(MLGraphBuilder, _operator.name, _method(_operator))
