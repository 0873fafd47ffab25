"""Inlined float32 functions, right over the whole range; float64 calls the C library.

Each polynomial is a minimax fit on the interval given, with its error before rounding.
"""

import functools
import math
from collections.abc import Callable, Sequence

from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    Expr,
    Mask,
    any_lane,
    apply,
    fma,
    index,
    literal,
    masked,
    maximum,
    minimum,
    select,
    with_gpu_instruction,
)

LOG2_E = 1 / math.log(2)
RAISE = 64  # bits, which lift every denormal into the normal range
_LN2_HIGH = 0.693145751953125  # few enough bits that its product with any exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LOG10_2_HIGH = 0.301025390625  # as few bits
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest integer in the low bits
# Pieces of 8 bits and a rest, so that their products with a count of 16 bits are exact.
_HALF_PI = (201 * 2.0**-7, 127 * 2.0**-18, -43 * 2.0**-26, 17 * 2.0**-34, 2.56334415e-12)
_LARGEST_ANGLE = 1e5  # for those pieces
_TWO_OVER_PI = (0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041, 0xFE5163AB)


def _float32_only(function: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
    @functools.wraps(function)
    def choose(x: Expr) -> Expr:
        return function(x) if x.dtype == "float32" else apply(f"libm.{function.__name__}", x)

    return choose


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    result = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        result = fma(result, x, coefficient)
    return result


def _power_of_two(exponent: Expr) -> Expr:
    return ((exponent + 127) << 23).bitcast("float32")


def _exp_over_power(x: Expr, n: Expr) -> Expr:
    """exp(x) / 2**n, for the nearest such power."""
    r = fma(n, -_LN2_LOW, fma(n, -_LN2_HIGH, x))
    # |r| <= log(2) / 2; relative error 2e-9
    fit = (1.0, 1.0, 0.499999942, 0.166664313, 0.041668002, 0.00837415533, 0.00138436534)
    return polynomial(r, fit)


@_float32_only
def exp(x: Expr) -> Expr:
    x = minimum(maximum(x, -104.0), 89.0)
    n = apply("round", x * LOG2_E)
    exponent = (n + _ROUNDER).bitcast("int32") << 16 >> 16
    half = exponent >> 1  # two steps reach both denormal numbers and infinity
    return _exp_over_power(x, n) * _power_of_two(half) * _power_of_two(exponent - half)


def raised_exp(x: Expr) -> Expr:
    """exp(x) * 2**RAISE for float32 x <= 0 or NaN. It is as exact as `exp`, in fewer steps."""
    bias = 127 + RAISE
    x = maximum(x, -bias / LOG2_E)  # where the power's bits are those of zero
    shifted = fma(x, LOG2_E, _ROUNDER + bias)
    power = (shifted.bitcast("int32") << 23).bitcast("float32")
    return _exp_over_power(x, shifted - (_ROUNDER + bias)) * power


def exp2_up_to_128(x: Expr) -> Expr:
    """2**x for float32 x <= 128 or NaN. It may be infinite from 127.5, and zero below -126."""
    bounded = maximum(x, -127.0)
    shifted = bounded + (_ROUNDER + 127)
    # |r| <= 1/2; relative error 9e-8
    fit = (1.0, 0.693146978, 0.240222421, 0.0555073374, 0.00967151266, 0.00132647269)
    power = (shifted.bitcast("int32") << 23).bitcast("float32")
    formula = polynomial(bounded - (shifted - (_ROUNDER + 127)), fit) * power
    return with_gpu_instruction(formula, "gpu.exp2", x)


def exp_of_nonpositive(x: Expr) -> Expr:
    return exp2_up_to_128(x * LOG2_E)


@_float32_only
def expm1(x: Expr) -> Expr:
    series = [1 / math.factorial(n) for n in range(1, 9)]  # |x| <= 1/2; relative error 2e-8
    return select(abs(x) < 0.5, x * polynomial(x, series), exp(x) - 1.0)


def near_one(x: Expr) -> tuple[Expr, Expr]:
    """The n and m for which a positive x is 2**n * m, with m between sqrt(1/2) and sqrt(2)."""
    denormal = x < 2.0**-126
    word = select(denormal, x * 2.0**24, x).bitcast("int32")
    exponent = (word - 0x3F3504F3) >> 23
    m = (word - (exponent << 23)).bitcast("float32")
    return exponent.cast("float32") - select(denormal, 24.0, 0.0), m


def _logarithm(x: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """`combine` takes that n, and log(m)."""
    n, m = near_one(x)
    s = (m - 1.0) / (m + 1.0)
    # log(m) = 2 atanh(s), |s| <= 0.1716; relative error 8e-10
    near = fma(s * s * s, polynomial(s * s, (0.666667765, 0.39977527, 0.298721536)), s + s)
    result = select(x < math.inf, combine(n, near), x)
    return select(x <= 0.0, select(x < 0.0, math.nan, -math.inf), result)


@_float32_only
def log(x: Expr) -> Expr:
    return _logarithm(x, lambda n, rest: fma(n, _LN2_HIGH, fma(n, _LN2_LOW, rest)))


@_float32_only
def log2(x: Expr) -> Expr:
    """Like `log10`, it is exact at the powers of its base, where models round it to an integer."""
    return _logarithm(x, lambda n, rest: fma(rest, LOG2_E, n))


@_float32_only
def log10(x: Expr) -> Expr:
    low, scale = math.log10(2) - _LOG10_2_HIGH, math.log10(math.e)
    return _logarithm(x, lambda n, rest: fma(n, _LOG10_2_HIGH, fma(rest, scale, n * low)))


def whole_if_adjacent(x: Expr) -> Expr:
    """A float64 that is a unit in the last place from an integer becomes that integer."""
    whole = apply("round", x)
    return select(abs(x - whole) <= abs(whole) * 2.0**-52, whole, x)


@_float32_only
def log1p(x: Expr) -> Expr:
    u = x + 1.0  # the ratio below cancels this rounding
    return select(u.equals(1.0) | u.equals(math.inf), x, log(u) * (x / (u - 1.0)))


@_float32_only
def tanh(x: Expr) -> Expr:
    # |x| <= 0.625; relative error 4e-9
    fit = (-0.333332839, 0.133314913, -0.0537434979, 0.0206505868, -0.00571704451)
    near = fma(x * x * x, polynomial(x * x, fit), x)
    decay = exp2_up_to_128(abs(x) * (-2 * LOG2_E))
    return apply("copysign", select(abs(x) < 0.625, near, (1.0 - decay) / (1.0 + decay)), x)


@_float32_only
def erf(x: Expr) -> Expr:
    # erf(x) / x for |x| <= 1, and log2(erfc(|x|)) up to 4, where erf rounds to 1; errors 1e-9
    near = (1.12837917, -0.376126271, 0.112836002, -0.0268544446, 0.00518953545,
            -0.000802084227, 7.88912284e-05)  # fmt: skip
    far = (-2.66841671, -3.80722434, -1.21636264, -0.0598728374, 0.0142695412,
           -0.00263459697, 0.000267726792)  # fmt: skip
    tail = exp2_up_to_128(polynomial(minimum(abs(x), 4.0) - 1.0, far))
    return select(abs(x) < 1.0, x * polynomial(x * x, near), apply("copysign", 1.0 - tail, x))


@_float32_only
def atan(x: Expr) -> Expr:
    t = select(abs(x) > 1.0, 1.0 / abs(x), abs(x))
    # 0 <= t <= 1; relative error 2e-8
    fit = (-0.333331525, 0.199937671, -0.14211002, 0.106657691, -0.0755166113, 0.0432047658,
           -0.0163632408, 0.00291944528)  # fmt: skip
    angle = fma(t * t * t, polynomial(t * t, fit), t)
    return apply("copysign", select(abs(x) > 1.0, math.pi / 2 - angle, angle), x)


@_float32_only
def asin(x: Expr) -> Expr:
    return atan(x / apply("sqrt", (1.0 - x) * (1.0 + x)))


@_float32_only
def acos(x: Expr) -> Expr:
    return 2.0 * atan(apply("sqrt", (1.0 - x) / (1.0 + x)))


def trigonometric(kernel: KernelBuilder, name: str, x: Expr, mask: Mask) -> Expr:
    """The "sin", "cos" or "tan"."""
    if x.dtype != "float32":
        return apply(f"libm.{name}", x)
    quadrant, r = _quarter_turns(kernel, abs(x), mask)
    # |r| <= 0.795; relative errors 4e-9 and 2e-10
    sine = fma(r * r * r, polynomial(r * r, (-0.166666538, 0.00833210442, -0.000195074594)), r)
    cosine = polynomial(r * r, (1.0, -0.5, 0.0416666456, -0.00138872943, 2.44294188e-05))

    def turned(turns: Expr, sign: Expr | int) -> Expr:
        word = select((turns & 1).equals(0), sine, cosine).bitcast("int32")
        return (word ^ ((turns << 30 ^ sign) & -(1 << 31))).bitcast("float32")

    sin, cos = turned(quadrant, x.bitcast("int32")), turned(quadrant + 1, 0)
    return {"sin": sin, "cos": cos, "tan": sin / cos}[name]


def _quarter_turns(kernel: KernelBuilder, angle: Expr, mask: Mask) -> tuple[Expr, Expr]:
    """The nearest number of them, in the low two bits, and the angle that is left."""
    shifted, rest = fma(angle, 2 / math.pi, _ROUNDER), angle
    for piece in _HALF_PI:
        rest = fma(shifted - _ROUNDER, -piece, rest)
    turns, rest = kernel.variable(shifted.bitcast("int32")), kernel.variable(rest)
    huge = (angle > _LARGEST_ANGLE) & (angle < math.inf)
    with kernel.when(any_lane(masked(mask, huge, False))):
        total = _in_fixed_point(kernel, angle)
        high, low = ((total >> shift).cast("int32") for shift in (30, 6))
        fraction = fma((low & 0xFFFFFF).cast("float32"), 2.0**-24, high.cast("float32"))
        kernel.assign(turns, select(huge, ((total + (1 << 61)) >> 62).cast("int32"), turns))
        kernel.assign(rest, select(huge, fraction * (math.pi * 2.0**-33), rest))
    return kernel.let(turns), kernel.let(rest)


def _in_fixed_point(kernel: KernelBuilder, angle: Expr) -> Expr:
    """In units of 2**-64 turns, so that whole turns overflow and vanish (Payne and Hanek)."""
    word = kernel.let(angle.bitcast("int32"))
    digits = kernel.let((word & 0x7FFFFF | 0x800000).cast("uint64"))
    total = kernel.variable(literal(0, "uint64"), angle.lanes)
    with kernel.loop(len(_TWO_OVER_PI)) as counter:
        step, factor = index(counter).cast("int32"), literal(0, "uint64")
        for number, bits in enumerate(_TWO_OVER_PI):
            factor = select(step.equals(number), bits, factor)
        shift = (word >> 23) - 120 - step * 32
        distance, product = minimum(abs(shift), 63).cast("uint64"), digits * factor
        term = select(shift < 0, product >> distance, product << distance)
        kernel.assign(total, total + select(shift < 64, term, 0))
    return total


def sigmoid(x: Expr) -> Expr:
    if x.dtype != "float32":
        return 1.0 / (1.0 + exp(-x))
    return 1.0 / (1.0 + exp2_up_to_128(minimum(x * -LOG2_E, 128.0)))


def gelu(x: Expr) -> Expr:
    """x Phi(x), as max(x, 0) - |x| Phi(-|x|). Like that product, it is NaN at -inf."""
    if x.dtype != "float32":
        return x * 0.5 * apply("libm.erfc", x * -math.sqrt(0.5))
    # log2(Phi(-t)) for t <= 6, beyond which the tail is under 1e-8; absolute error 2e-7
    fit = (-0.999999435, -1.15113385, -0.458980918, -0.0531442966, 0.00792345433,
           -0.000727699809, 2.92071518e-05)  # fmt: skip
    t = select(abs(x) < 6.0, abs(x), 0.0)
    return fma(-t, exp2_up_to_128(polynomial(t, fit)), select(x > 0.0, x, x * 0.0))


def gelu_tanh(x: Expr) -> Expr:
    scale = 2 * math.sqrt(2 / math.pi)
    return x * sigmoid(x * fma(x * x, 0.044715 * scale, scale))
