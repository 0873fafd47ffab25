"""Special functions. Two are the C library's, and the rest are formulas of a float64 tensor.

The formulas are accurate to about 1e-14, so a float32 result is rounded once and no more.
"""

import functools
import math
import statistics
from collections.abc import Sequence

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import apply, literal, maximum, select
from nncomp.ir.kernel.maths import exp, log1p
from nncomp.ir.ops.elementwise import (
    Abs,
    Equal,
    Erf,
    Exp,
    LibraryFunction,
    Log,
    Round,
    Sqrt,
    Unary,
    Where,
    cast,
)
from nncomp.ir.ops.kinds import Serial, common_dtype
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value

_ROOT_PI = math.sqrt(math.pi)
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510  # B2, B4, ...


def _log_gamma(x: float) -> float:
    try:
        return math.lgamma(x)
    except (ValueError, OverflowError):  # a pole, or too large
        return math.inf


class LogGamma(Unary):
    numpy, formula = np.vectorize(_log_gamma, [np.float64]), functools.partial(apply, "libm.lgamma")


class Erfc(Unary):
    numpy, formula = np.vectorize(math.erfc, [np.float64]), functools.partial(apply, "libm.erfc")


class RunningLogSumExp(Serial):
    """log(cumsum(exp(x))) along the last axis, which neither overflows nor underflows."""

    x: Value

    def infer(self) -> TensorType:
        self.require(self.x.rank, "it needs an axis")
        return TensorType(common_dtype(self, self.operands, ["float64"]), self.x.shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return np.logaddexp.accumulate(operands[0], -1)

    def emit(self, kernel: KernelBuilder) -> None:
        with kernel.parallel(self.shape[:-1], 100 * self.type.size) as line:
            total = kernel.variable(literal(-math.inf, self.dtype))
            with kernel.loop(self.shape[-1]) as at:
                x = kernel.load(self.x, (*line, at))
                gap = select(x.equals(total), 0, abs(x - total))  # two infinities may be equal
                kernel.assign(total, maximum(x, total) + log1p(exp(-gap)))
                kernel.store((*line, at), total)


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The constant term comes first."""
    *rest, last = coefficients
    return functools.reduce(lambda total, term: total * x + term, reversed(rest), x.like(last))


def polygamma(order: int, x: Value) -> Value:
    """The derivative of that order of the digamma function, which is itself order 0."""
    shift, sign, factorial = 10 + order, (-1) ** order, math.factorial
    z = Where(x < 0, 1 - x, Abs(x) if order else x)
    # A recurrence moves z to where the asymptotic series is exact.
    near = sum(((1 / (z + k)) ** (order + 1) for k in reversed(range(shift))), x.like(0))
    r = 1 / (z + shift)
    terms = [
        b * factorial(2 * k + order - 1) / factorial(2 * k) for k, b in enumerate(_BERNOULLI, 1)
    ]
    far = (_polynomial(r * r, terms) * r + factorial(order) / 2) * r
    far = (far + factorial(order - 1)) * r**order if order else far - Log(z + shift)
    y = (near * float(factorial(order)) + far) * -sign
    # The reflection formula has a derivative of the cotangent, which is a polynomial in it.
    derivative = Polynomial([0, 1])
    for _ in range(order):
        derivative = derivative.deriv() * Polynomial([-1, 0, -1])
    cotangent = 1 / LibraryFunction((x - Round(x)) * math.pi, "tan")
    reflected = y * sign - _polynomial(
        cotangent, [*map(float, derivative.coef.real)]
    ) * math.pi ** (order + 1)
    if not order:  # the two sides of a pole differ in sign
        reflected = Where(Equal(x, Round(x)), x.like(math.nan), reflected)
    return Where(x < 0, reflected, y)


def scaled_erfc(x: Value) -> Value:
    """exp(x**2) * erfc(x)."""
    terms = [math.prod(0.5 - n for n in range(1, k + 1)) for k in range(8)]
    return Where(x > 25, _polynomial(1 / (x * x), terms) / _ROOT_PI / x, Exp(x * x) * Erfc(x))


def inverse_erf(x: Value, rest: Value) -> Value:
    """`rest` is 1 - |x|, which a caller may know to more digits than `x` has."""
    # Winitzki's approximation, and then Halley's method.
    a, logarithm = 0.147, Log(rest * (2 - rest))
    middle = logarithm / 2 + 2 / (math.pi * a)
    y: Value = Sqrt(Abs(Sqrt(middle * middle - logarithm / a) - middle))
    for _ in range(3):
        error, half = Where(rest < 0.5, rest - Erfc(y), Erf(y) - Abs(x)), Exp(y * y / 2)
        step = error * half * half * (_ROOT_PI / 2)
        y = y - step / (1 + y * step)
    y = Where(Equal(rest, x.like(0)), x.like(math.inf), y)
    return Where(x < 0, -y, y)


@functools.cache
def _quotient_series(low: float, high: float, degree: int) -> list[float]:
    """erfinv(x) / x, in powers of sqrt(-log(1 - x**2)) less the middle of that range."""

    def quotient(root: float) -> float:
        square = math.exp(-root * root)
        x = math.sqrt(1 - square)
        return -statistics.NormalDist().inv_cdf(square / (1 + x) / 2) / math.sqrt(2) / x

    fitted = Chebyshev.interpolate(np.vectorize(quotient), degree, [low, high])
    half = (high - low) / 2
    powers = fitted.convert(domain=[low, high], window=[-half, half], kind=Polynomial)
    return list(map(float, powers.coef.real))


def single_inverse_erf(x: Value) -> Value:
    """For float32, whose x is at least 2**-24 from 1. Polynomials, so it runs in vectors."""
    root = Sqrt(-Log((1 - x) * (1 + x)))
    near, far = (
        _polynomial(cast(root, "float64") - (low + high) / 2, _quotient_series(low, high, 12))
        for low, high in ((0, 2), (2, 4))
    )
    y = x * cast(Where(root < 2, near, far), "float32")
    return Where(Equal(Abs(x), x.like(1)), x * math.inf, y)


def modified_bessel(order: int, x: Value, scaled: bool) -> Value:
    """I0 or I1. If `scaled`, times exp(-|x|)."""
    size, factorial = Abs(x), math.factorial
    series = [1 / (factorial(k) * factorial(k + order)) for k in range(36)]
    near = _polynomial(x * x / 4, series) * (size / 2 if order else 1)
    ratios = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, 20)]
    far = _polynomial(1 / size, np.cumprod([1, *ratios]).tolist()) / Sqrt(size * (2 * math.pi))
    y = (
        Where(size < 20, near * Exp(-size), far)
        if scaled
        else Where(size < 20, near, far * Exp(size))
    )
    return Where(x < 0, -y, y) if order else y
