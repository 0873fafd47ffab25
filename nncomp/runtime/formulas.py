"""Evaluates the formulas of a manifest."""

import math
from collections.abc import Callable, Mapping
from typing import Any

_FUNCTIONS: dict[str, Callable[[list[int]], int]] = {
    "+": sum,
    "*": math.prod,
    "//": lambda pair: pair[0] // max(pair[1], 1),
    "min": min,
    "max": max,
}


def compute(formula: Any, sizes: Mapping[Any, int]) -> int:
    if not isinstance(formula, list):
        return formula if isinstance(formula, int) else sizes[formula]
    return _FUNCTIONS[formula[0]]([compute(operand, sizes) for operand in formula[1:]])
