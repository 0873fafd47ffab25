"""Records calls of operators. Each is translated at once, so mistakes show where they are made."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nncomp.frontend.webnn import arguments
from nncomp.frontend.webnn.arguments import FourBits, Limits, Tensor, require, value_of
from nncomp.frontend.webnn.operators import Operator
from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph, walk
from nncomp.ir.value import named
from nncomp.runtime.errors import ModelError, NncompError


@dataclass(eq=False)
class Operation:
    operator: Operator
    arguments: dict[str, Any]  # those that were given, checked; operands are MLOperands
    label: str
    results: tuple[MLOperand, ...] = ()


class MLOperand:
    """An input, a constant, or the result of an operator."""

    def __init__(
        self,
        recorder: Recorder,
        tensor: Tensor,
        name: str | None = None,
        operation: Operation | None = None,
    ) -> None:
        self._recorder, self._tensor, self._name, self._operation = (
            recorder,
            tensor,
            name,
            operation,
        )
        self._number = recorder.next_number()

    @property
    def name(self) -> str | None:
        """None, except for an input."""
        return self._name

    @property
    def data_type(self) -> str:
        return arguments.type_of(self._tensor)

    @property
    def shape(self) -> list[int]:
        """A dynamic size shows as its largest value."""
        return [dims.bounds(size)[1] for size in value_of(self._tensor).shape]

    def __repr__(self) -> str:
        return f"MLOperand(shape={self.shape}, data_type={self.data_type!r})"


def descriptor(operand: MLOperand) -> dict[str, Any]:
    sizes = zip(value_of(operand._tensor).shape, operand.shape)
    shape = [most if size == most else {"name": str(size), "maxSize": most} for size, most in sizes]
    return {"shape": shape, "data_type": operand.data_type}


def elements(source: Any, shape: tuple[int, ...] | None, data_type: str) -> np.ndarray:
    """An array or nested lists, converted to the type; or bytes that already have it."""
    dtype = np.dtype(arguments.stored_as(data_type))
    try:
        if isinstance(source, bytes | bytearray | memoryview):
            source = np.frombuffer(source, dtype)
        data = source
        if type(source) is not np.ndarray or source.dtype != dtype:
            with np.errstate(all="ignore"):
                data = np.asarray(source, dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise ModelError(f"the data cannot be read as {data_type}: {error}") from None
    if dtype.kind != "f" and data is not source and data.size:
        require(np.array_equal(data, source), f"the data holds numbers that are not {data_type}")
    low, high = arguments.FOUR_BIT_RANGES.get(data_type, (0, 0))
    if high and data.size:
        require(low <= data.min() and data.max() <= high, f"{data_type} is from {low} to {high}")
    if shape is None or data.shape == shape:
        return data
    fits = data.size == math.prod(shape)
    require(fits, f"the shape {list(shape)} needs {math.prod(shape)} elements, got {data.size}")
    return data.reshape(shape)


class Recorder:
    def __init__(self) -> None:
        self._inputs: dict[str, MLOperand] = {}
        self._count = 0

    def next_number(self) -> int:
        self._count += 1
        return self._count

    def own(self, operand: Any) -> Tensor:
        require(isinstance(operand, MLOperand), f"expected an MLOperand, got {operand!r:.40}")
        require(operand._recorder is self, "the operand belongs to a different MLGraphBuilder")
        return operand._tensor

    def _source(self, value: ops.Input | ops.Constant, data_type: str) -> MLOperand:
        tensor = FourBits(value) if data_type in arguments.FOUR_BIT_RANGES else value
        name = value.label if isinstance(value, ops.Input) else None
        return MLOperand(self, arguments.ANY_TENSOR(tensor), name)

    def input(self, name: str, shape: Any, data_type: str) -> MLOperand:
        require(name and isinstance(name, str), f"an input needs a name, got {name!r}")
        require(name not in self._inputs, f"there is already an input {name!r}")
        try:
            sizes = arguments.as_dims(arguments.listed(arguments.dimension)(shape))
            dtype = arguments.stored_as(arguments.one_of(*arguments.DATA_TYPES)(data_type))
            self._inputs[name] = self._source(ops.Input(name, dtype, sizes), data_type)
        except ModelError as error:
            raise ModelError(f"input {name!r}: {error}") from None
        return self._inputs[name]

    def constant(self, data: np.ndarray, data_type: str) -> MLOperand:
        """The array becomes the graph's."""
        return self._source(ops.Constant(data), data_type)

    def apply(self, operator: Operator, given: Mapping[str, Any], label: str | None = None) -> Any:
        """An option that is None has its default."""
        operation, prefix = Operation(operator, {}, str(label or "")), ""
        checked: dict[str, Any] = {}
        try:
            for name, parameter in operator.signature.parameters.items():
                check, argument, prefix = operator.checks[name], given.get(name), f"{name}: "
                if argument is None:
                    require(parameter.default is not parameter.empty, "it is required")
                elif not isinstance(check, Limits):
                    operation.arguments[name] = checked[name] = check(argument)
                elif check.many:
                    checked[name] = tuple(map(check, arguments.listed(self.own)(argument)))
                    operation.arguments[name] = tuple(argument)
                else:
                    operation.arguments[name], checked[name] = argument, check(self.own(argument))
            prefix = ""
            with named(operation.label or f"{operator.name}{self._count}"):
                made = operator.function(**checked)
            prefix = "the result: "
            tensors = list(map(arguments.ANY_TENSOR, made if isinstance(made, list) else [made]))
        except NncompError as error:
            where = f"{operator.name} [{label}]" if label else operator.name
            raise ModelError(f"{where}: {prefix}{error}") from None
        operation.results = tuple(MLOperand(self, x, None, operation) for x in tensors)
        return list(operation.results) if isinstance(made, list) else operation.results[0]

    def network(self, outputs: Any) -> Network:
        require(isinstance(outputs, Mapping) and outputs, "outputs must map names to operands")
        for name, operand in outputs.items():
            require(name and isinstance(name, str), f"an output needs a name, got {name!r}")
            self.own(operand)
            problem = "is an input or a constant; pass it through identity"
            require(operand._operation, f"output {name!r} {problem}")
        return Network(outputs)


class Network:
    """What some outputs need, in the order in which it was recorded."""

    def __init__(self, outputs: Mapping[str, MLOperand]) -> None:
        self._outputs = dict(outputs)
        found, pending = set(outputs.values()), list(outputs.values())
        while pending:
            operation = pending.pop()._operation
            for argument in operation.arguments.values() if operation else ():
                items = argument if isinstance(argument, tuple) else (argument,)
                new = {x for x in items if isinstance(x, MLOperand)} - found
                found |= new
                pending += new
        self._operands = sorted(found, key=lambda operand: operand._number)
        self._inputs = {x.name: x for x in self._operands if x.name}
        self._operations = list(dict.fromkeys(x._operation for x in self._operands if x._operation))

    def _graph(self) -> Graph:
        # An operator such as `shape` drops its operand, whose guards must still hold.
        values = {operand: value_of(operand._tensor) for operand in self._operands}
        guards = [guard for value in walk(values.values()) for guard in value.guards]
        inputs = (x for x in values.values() if isinstance(x, ops.Input))
        outputs = {name: values[operand] for name, operand in self._outputs.items()}
        return Graph(dict.fromkeys(inputs), outputs, guards)
