"""ONNX's floats of 8 bits or fewer, and integers of 4 or 2, which the IR has no types for.

Such a tensor is held as float32 or int8, and the translation remembers what it stands for.
"""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from nncomp.frontend.common.translation import Translation
from nncomp.frontend.onnx.files import NARROW_TYPES
from nncomp.frontend.onnx.node import Node
from nncomp.ir import ops
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_MOVING = """Concat Expand Flatten Gather Identity Pad Reshape Slice Split Squeeze Tile Transpose
    Unsqueeze"""
_READING = "Cast CastLike DequantizeLinear GatherBlockQuantized QuantizeLinear Shape Size"


def _key(x: Value) -> Any:
    """A body reads a copy of a constant, which has the same array."""
    return id(x.data) if isinstance(x, ops.Constant) else x


def type_of(translation: Translation, x: Value | None) -> str | None:
    return translation.narrow_types.get(_key(x), (None,))[0] if x else None


def marked(translation: Translation, x: Value, name: str) -> Value:
    for each in (x, translation.fold(x)):
        translation.narrow_types[_key(each)] = name, each
    return x


def constant(translation: Translation, data: np.ndarray) -> Value:
    if (name := data.dtype.name) not in NARROW_TYPES:
        return ops.Constant(data)
    return marked(translation, ops.Constant(data.astype("i1" if "int" in name else "f4")), name)


def passed_on(node: Node, results: Sequence[Any]) -> Sequence[Any]:
    """An op that only moves elements keeps their type."""
    found = (type_of(node.translation, x) for x in node.inputs)
    if (name := next(filter(None, found), None)) is None or node.op_type in _READING.split():
        return results
    if node.op_type not in _MOVING.split():
        raise ModelError(f"it cannot read {name}; dequantise or cast that first")
    return [marked(node.translation, y, name) for y in results]


def refuse_outputs(translation: Translation, outputs: dict[str, Value]) -> None:
    for label, x in outputs.items():
        if name := type_of(translation, x):
            raise ModelError(
                f"output {label!r} is {name}; ask for a dequantised tensor in outputs="
            )


def cast(node: Node, x: Value, name: str) -> Value:
    """`name` may be any type."""
    if name not in NARROW_TYPES:  # a tensor that stood for a narrow one becomes a new one
        return ops.Cast(x, name) if type_of(node.translation, x) else ops.cast(x, name)
    if "int" not in name:
        return marked(node.translation, _rounded(x, name, node.flag("saturate", True)), name)
    if "float" in x.dtype:
        raise ModelError(f"engines round a cast to {name} differently; use QuantizeLinear")
    limits = ml_dtypes.iinfo(name)
    wrapped = ((ops.cast(x, "int8") - limits.min) & (limits.max - limits.min)) + limits.min
    return marked(node.translation, wrapped, name)


def saturated(node: Node, x: Value, name: str) -> Value:
    limits = ml_dtypes.iinfo(name)
    return marked(node.translation, ops.clip(x, limits.min, limits.max), name)


def _rounded(x: Value, name: str, saturates: bool) -> Value:
    """Rounds to the nearest number of a narrow float type, and a tie to the even one."""
    if "e8m0" in name:
        raise ModelError(f"a cast to {name} is not supported; store the scales in that type")
    info, largest = ml_dtypes.finfo(name), float(ml_dtypes.finfo(name).max)
    dtype, word = ("float64", "int64") if x.dtype == "float64" else ("float32", "int32")
    x = ops.clip(ops.cast(x, dtype), -2 * largest, 2 * largest)
    power = ops.Bitcast(ops.Bitcast(x, word) & np.array(math.inf, dtype).view(word), dtype)
    step = ops.clip(power, float(info.smallest_normal), None) * float(info.eps)
    y = ops.Round(x / step) * step
    if saturates or info.bits < 8:
        y = ops.clip(y, -largest, largest)
    else:
        y = ops.Where(ops.Abs(y) > largest, y * (math.inf if name[-2:] == "m2" else math.nan), y)
    y = ops.Where(ops.Equal(y, y.like(0)), y.like(0), y) if name.endswith("uz") else y
    return ops.cast(y, "float32")
