"""Float32 functions that a CPU works out in vectors of float64. A GPU has few units for those."""

import math

from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.exact_power import exact_power
from nncomp.ir.kernel.expressions import (
    Expr,
    Mask,
    any_lane,
    apply,
    masked,
    maximum,
    minimum,
    select,
)
from nncomp.ir.kernel.maths import LOG2_E, near_one, polynomial

_ROUNDER = 1.5 * 2**52 + 1023  # adding it leaves the nearest integer's exponent in the low bits
_HUGE = 2.0**127  # an exponent that is even, and saturates any base but 1
_LARGEST_QUOTIENT = 2.0**28  # whose floor is exact, and its product with a float32 too


def power(kernel: KernelBuilder, x: Expr, y: Expr) -> Expr:
    """C's `pow`. The error before rounding is 4e-10, so a result that float32 holds is exact."""
    if x.dtype == "float64" and not kernel.target.has_exact_libm:
        return exact_power(kernel, x, y)
    if x.dtype != "float32" or not kernel.target.has_fast_float64:
        return apply("libm.pow", x, y)
    size, y = abs(x), minimum(maximum(y, -_HUGE), _HUGE)
    n, m = near_one(size)
    n = select(size.equals(0.0), -math.inf, select(size < math.inf, n, size))
    s = (m.cast("float64") - 1.0) / (m.cast("float64") + 1.0)
    log2 = n.cast("float64") + s * polynomial(s * s, [2 * LOG2_E / k for k in range(1, 15, 2)])
    exponent = minimum(maximum(y.cast("float64") * log2, -200.0), 200.0)
    shifted = exponent + _ROUNDER
    series = [math.log(2) ** k / math.factorial(k) for k in range(9)]
    rest = polynomial(exponent - (shifted - _ROUNDER), series)
    result = (rest * (shifted.bitcast("int64") << 52).bitcast("float64")).cast("float32")
    whole, even = (apply("round", part).equals(part) for part in (y, y * 0.5))
    result = select(whole & ~even, apply("copysign", result, x), result)
    result = select(~whole & (x < 0.0) & (size < math.inf), math.nan, result)
    return select(x.equals(1.0) | y.equals(0.0), 1.0, result)


def remainder(kernel: KernelBuilder, x: Expr, y: Expr, mask: Mask) -> Expr:
    """C's `fmod`, which is exact. It is called only for huge quotients, infinities and NaN."""
    if x.dtype != "float32" or not kernel.target.has_fast_float64:
        return apply("libm.fmod", x, y)
    dividend, divisor = (kernel.let(abs(part).cast("float64")) for part in (x, y))
    quotient = kernel.let(apply("floor", dividend / divisor))
    rest = kernel.variable(apply("copysign", (dividend - quotient * divisor).cast("float32"), x))
    with kernel.when(any_lane(masked(mask, rest.is_nan() | (quotient > _LARGEST_QUOTIENT), False))):
        kernel.assign(rest, apply("libm.fmod", x, y))
    return kernel.let(rest)
