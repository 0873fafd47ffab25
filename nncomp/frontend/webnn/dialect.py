"""Exported text is looser than the specification, which the builder keeps to.

torch2webnn writes PyTorch's arguments as they are. Each form that is taken here would otherwise be
an error, so no valid text changes its meaning.
"""

import math
from collections.abc import Mapping
from typing import Any

from nncomp.frontend.webnn.arguments import FLOATS, WHOLE_TYPES
from nncomp.frontend.webnn.arithmetic import saturated
from nncomp.frontend.webnn.network import MLOperand, Recorder, descriptor
from nncomp.frontend.webnn.operators import OPERATORS, Operator
from nncomp.frontend.webnn.weights import LONG_TYPES

Scalars = Mapping[MLOperand, float]  # the number that each `@scalar` of rank 0 was written as

# These are not keywords, since an operand may have such a name.
NUMBER_WORDS = {"inf": math.inf, "Infinity": math.inf, "nan": math.nan, "True": 1, "False": 0}
_BINARY = {"add", "sub", "mul", "div", "pow", "max", "min"}
_COMPARISONS = {"equal", "not_equal", "greater", "greater_or_equal", "lesser", "lesser_or_equal"}


def apply_loosely(
    recorder: Recorder, operator: Operator, given: dict[str, Any], label: str, scalars: Scalars
) -> Any:
    given = {
        key: item if key in operator.operands else _spelt_out(key, item)
        for key, item in given.items()
    }
    first, second = [*map(given.get, operator.operands), None][:2]
    first = first[0] if isinstance(first, list) and first else first
    if isinstance(first, MLOperand):
        given |= _implied(operator, given, first)
        if isinstance(second, MLOperand):
            if operator.name in _BINARY | _COMPARISONS and first.data_type != second.data_type:
                return _with_scalar(recorder, operator, given, label, scalars)
            if operator.name == "gemm" and max(len(first.shape), len(second.shape)) > 2:
                return _batched_gemm(recorder, operator, given, label)
    return recorder.apply(operator, given, label)


def _spelt_out(key: str, item: Any) -> Any:
    words: Mapping[str, Any] = LONG_TYPES if key.endswith("data_type") else NUMBER_WORDS
    return words.get(item, item) if isinstance(item, str) else item


def _implied(operator: Operator, given: dict[str, Any], x: MLOperand) -> dict[str, Any]:
    """Gives the arguments that follow from the first operand's shape."""
    rank, implied = len(x.shape), dict[str, Any]()

    def from_start(axis: Any) -> Any:
        if isinstance(axis, list):
            return list(map(from_start, axis))
        return axis + rank if isinstance(axis, int) and -rank <= axis < 0 else axis

    if operator.name != "unsqueeze":  # whose axes are the result's
        implied |= {x: from_start(given[x]) for x in ("axis", "axes", "permutation") if x in given}
    if operator.name == "expand" and isinstance(sizes := given.get("new_shape"), list):
        old = [-1] * (len(sizes) - rank) + descriptor(x)["shape"]
        if len(old) == len(sizes):
            implied["new_shape"] = [kept if new == -1 else new for kept, new in zip(old, sizes)]
    scale = given.get("scale")
    if (
        operator.name == "layer_normalization"
        and "axes" not in given
        and isinstance(scale, MLOperand)
    ):
        implied["axes"] = list(range(max(rank - len(scale.shape), 0), rank))
    return implied


def _with_scalar(
    recorder: Recorder, operator: Operator, given: dict[str, Any], label: str, scalars: Scalars
) -> Any:
    """A scalar beside a tensor of another type behaves as a Python number does in PyTorch."""
    # Of two scalars, an integer gives way.
    name, other = sorted(
        "ab", key=lambda x: (given[x] not in scalars, given[x].data_type in FLOATS)
    )
    scalar, tensor = given[name], given[other]
    if scalar not in scalars or tensor.data_type not in WHOLE_TYPES:
        return recorder.apply(operator, given, label)
    number, whole = scalars[scalar], not {scalar.data_type, tensor.data_type} & {*FLOATS}
    # PyTorch divides integers to floats, and WebNN truncates.
    if whole and (operator.name == "div" or saturated(number, tensor.data_type).item() != number):
        return recorder.apply(operator, given, label)

    def cast(x: MLOperand, data_type: str) -> Any:
        if x.data_type == data_type:
            return x
        return recorder.apply(OPERATORS["cast"], {"input": x, "data_type": data_type}, label)

    common = tensor.data_type if whole else "float32"  # float16 could not hold 1e-8
    operands = {
        name: recorder.constant(saturated(number, common), common),
        other: cast(tensor, common),
    }
    result = recorder.apply(operator, operands, label)
    narrows = tensor.data_type == "float16" and operator.name in _BINARY
    return cast(result, "float16") if narrows else result


def _batched_gemm(recorder: Recorder, operator: Operator, given: dict[str, Any], label: str) -> Any:
    """A linear layer is written as gemm whatever its input's rank."""
    a, b, transposes = given["a"], given["b"], given.get("b_transpose", False)
    if given.keys() - {"a", "b", "b_transpose"} or (transposes and len(b.shape) != 2):
        return recorder.apply(operator, given, label)
    if transposes:
        b = recorder.apply(OPERATORS["transpose"], {"input": b}, label)
    return recorder.apply(OPERATORS["matmul"], {"a": a, "b": b}, label)
