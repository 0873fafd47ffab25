"""A large window is pooled one axis at a time, which adds its sides instead of multiplying them."""

import math
from typing import Any

from nncomp.ir import dims, ops
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices

_STORE_COST = 8  # in taps
_LAUNCH_COST = 1 << 15  # likewise, for each multiprocessor of a GPU


def _only(node: ops.Pool, x: Value, axes: range) -> ops.Pool:
    neutral = {"taps": 1, "strides": 1, "dilations": 1, "before": 0, "after": 0}
    fields: dict[str, Any] = {
        name: tuple(n if axis in axes else other for axis, n in enumerate(getattr(node, name)))
        for name, other in neutral.items()
    }
    return ops.Pool(x, node.kind, **fields)


def _taps(node: ops.Pool) -> int:
    return dims.typical(node.type.size) * math.prod(node.taps)


def by_axis(node: ops.Pool, target: Target, choices: Choices) -> Value | None:
    launch = _LAUNCH_COST * target.multiprocessors if target.is_gpu else 0
    for axis in range(1, len(node.taps)):
        first = _only(node, node.x, range(axis))
        rest = _only(node, first, range(axis, len(node.taps)))
        between = _STORE_COST * dims.typical(first.type.size) + launch
        if _taps(first) + between + _taps(rest) < _taps(node):
            return rest
    return None
