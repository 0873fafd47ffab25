"""Prints the kernel IR's primitives for one lane, for numba on a CPU or a GPU.

numba widens every integer result to 64 bits and reads every literal as 64 bits, so each is cast.
"""

import math
from collections.abc import Sequence

from nncomp.ir.kernel.expressions import Apply, Expr, select
from nncomp.ir.types import FLOATS, HALVES, bits, integer_range

_OPERATORS = {
    "add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^",
    "shift_left": "<<", "shift_right": ">>", "equal": "==", "less": "<", "less_equal": "<=",
}  # fmt: skip
_LIBRARY_NAMES = {"abs": "fabs", "round": "rint"}


def storage_type(dtype: str) -> str:
    """16-bit floats are held as their bits."""
    return "uint16" if dtype in HALVES else "uint8" if dtype == "bool" else dtype


def constant(value: float, dtype: str) -> str:
    if dtype == "bool":
        return str(bool(value))
    if dtype in FLOATS:
        overflows = dtype == "float32" and abs(value) >= 2.0**128 - 2.0**103
        return f"{dtype}({float(value * math.inf if overflows else value)!r})"
    low, _ = integer_range(dtype)
    return f"{dtype}({(int(value) - low) % (1 << bits(dtype)) + low})"


def primitive(name: str, dtype: str, arguments: Sequence[str], library: str) -> str:
    """`dtype` is that of the last argument, and `library` has C's math functions."""
    listed = ", ".join(arguments)
    if name in ("select", "fma"):
        return f"{name}({listed})"
    if name in ("div", "rem") and dtype not in FLOATS:
        return f"{'quotient' if name == 'div' else 'remainder'}({listed})"
    if name in _OPERATORS:
        exact = dtype in ("bool", *FLOATS) or name in ("equal", "less", "less_equal")
        return f"{'' if exact else dtype}({f' {_OPERATORS[name]} '.join(arguments)})"
    if name == "not":
        return f"({listed} ^ True)" if dtype == "bool" else f"{dtype}(~{listed})"
    if name == "neg":
        return f"(-{listed})" if dtype in FLOATS else f"{dtype}({dtype}(0) - {listed})"
    if dtype not in FLOATS:
        return f"{dtype}({name}({listed}))"
    function = _LIBRARY_NAMES.get(name, name.removeprefix("libm."))
    return f"{library}.{function}{'f' if dtype == 'float32' else ''}({listed})"


def convert(value: str, source: str, target: str) -> str:
    """Floats must be in the range of an integer `target`: see `saturating`."""
    if source == target:
        return value
    if source in HALVES:
        return convert(f"from_{source}({value})", "float32", target)
    if target in HALVES:
        return f"to_{target}({convert(value, source, 'float32')})"
    return f"({value} != {constant(0, source)})" if target == "bool" else f"{target}({value})"


def saturating(x: Expr, dtype: str) -> Expr:
    """A cast from float to integer, in terms of one whose operand is in range."""
    low, high = integer_range(dtype)
    too_low, too_high = x <= float(low), x >= float(high)
    safe = Apply(dtype, x.lanes, "truncate", (select(too_low | too_high | x.is_nan(), 0, x),))
    return select(too_low, low, select(too_high, high, safe))
