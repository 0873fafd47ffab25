"""Evaluates the formulas of a manifest."""

import math
from collections.abc import Callable, Mapping
from typing import Any

Ranges = tuple[tuple[str, tuple[int, int]], ...]  # each symbol's least and greatest value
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


def bounds(formula: Any, ranges: Ranges) -> tuple[int, int]:
    """Inclusive, by interval arithmetic. They are exact if each range has one number."""
    if not isinstance(formula, list):
        return (formula, formula) if isinstance(formula, int) else dict(ranges)[formula]
    function, (first, *others) = _FUNCTIONS[formula[0]], (bounds(x, ranges) for x in formula[1:])
    for other in others:  # each function takes its extremes at the corners
        corners = [function([a, b]) for a in first for b in other]
        first = min(corners), max(corners)
    return first
