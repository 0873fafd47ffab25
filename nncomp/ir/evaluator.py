"""Runs a graph with NumPy: the reference that compiled code is tested against."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Symbol
from nncomp.ir.graph import Graph
from nncomp.ir.ops import Constant, MultiResult, Result
from nncomp.ir.types import HALVES
from nncomp.ir.value import Value
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import InputError, ModelError
from nncomp.runtime.seeds import RandomStates
from nncomp.runtime.signature import TensorSpec, check_names, readable


def evaluate_node(value: Value, operands: Sequence[Any]) -> Any:
    """The array of one node whose sizes are all static, or the list that a MultiResult gives."""
    if isinstance(value, MultiResult):
        return value.evaluate_results(*operands)
    if isinstance(value, Result):
        if (whole := operands[0][value.number]).size != value.type.size:
            raise InputError(f"{value.describe()}: {whole.size} elements are not {value.type}")
        return whole.reshape(value.shape)
    widened = [x.astype(np.float32) if x.dtype.name in HALVES else x for x in operands]
    with np.errstate(all="ignore"):
        result = np.asarray(value.evaluate(*widened)).astype(numpy_dtype(value.dtype), copy=False)
    assert result.shape == value.shape, f"{value} evaluates to shape {result.shape}"
    return result


def input_specs(graph: Graph) -> list[TensorSpec]:
    return [
        TensorSpec(
            x.label,
            numpy_dtype(x.dtype),
            tuple(n if isinstance(n, int) else dims.as_declared(n) for n in x.shape),
        )
        for x in graph.inputs
    ]


def evaluate(graph: Graph, inputs: Mapping[str, Any], seed: int = 0) -> dict[str, np.ndarray]:
    """The graph's outputs for named inputs. Random ops draw what they would in the first call of a
    module that was loaded with `seed`."""
    if graph.random_states:
        graph = graph.with_random_state(Constant(RandomStates(seed).take()))
    specs = input_specs(graph)
    check_names("input", inputs, specs)
    arrays = [readable(inputs[spec.name], spec) for spec in specs]
    try:
        graph = bind(graph, [array.shape for array in arrays])
        graph = graph.substitute({}, {x: Constant(data) for x, data in zip(graph.inputs, arrays)})
        while first := next((bind for bind in graph.binds if bind.gives_size), None):
            size, symbol = (
                int(*_compute(Graph([], {"": first.x})).values()),
                dims.as_atom(first.size),
            )
            if not isinstance(symbol, Symbol) and size != first.size:
                raise ModelError(f"{first.describe()}: a size must be {first.size}, got {size}")
            sizes: dict[Symbol, Dim] = {symbol: size} if isinstance(symbol, Symbol) else {}
            graph = graph.substitute(sizes, {first: Constant(np.array(size))})
    except ModelError as error:
        raise InputError(str(error)) from None
    return _compute(graph)


def _compute(graph: Graph) -> dict[str, np.ndarray]:
    results: dict[Value, np.ndarray] = {}
    outputs = set(graph.outputs.values())
    for value in graph.values:
        if isinstance(value, Constant):
            results[value] = value.data
        else:
            results[value] = evaluate_node(value, [results[x] for x in value.operands])
        for operand in set(value.operands) - outputs:
            if graph.users[operand][-1] is value:
                del results[operand]
    return {name: np.array(results[value]) for name, value in graph.outputs.items()}


def bind(graph: Graph, shapes: Sequence[tuple[int, ...]]) -> Graph:
    """The graph with every size static, for inputs of these shapes."""
    sizes: dict[Symbol, Dim] = {}
    for value, shape in zip(graph.inputs, shapes):
        for declared, size in zip(value.shape, shape):
            if isinstance(symbol := dims.as_atom(declared), Symbol):
                sizes.setdefault(symbol, size)
    for value, shape in zip(graph.inputs, shapes):
        if tuple(dims.substitute(size, sizes) for size in value.shape) != shape:
            raise ModelError(f"input {value.label!r} must be {value.type}, got shape {shape}")
    return graph.substitute(sizes)
