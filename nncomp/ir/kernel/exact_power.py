"""A float64 power for GPUs, where the library's can miss an exact result, such as `2 ** n`."""

import math

from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, any_lane, apply, fma, literal, select

# A larger exponent takes any base but 0 and 1 out of range. As many square roots leave none exact.
_EXPONENT_BITS = 11


def exact_power(kernel: KernelBuilder, x: Expr, y: Expr) -> Expr:
    """The power by square roots and products, if none of them rounds, and else the library's.

    A step that rounds gives NaN.
    """
    count, lanes = _EXPONENT_BITS, max(x.lanes, y.lanes)
    base = kernel.variable(select(y < 0.0, _if_exact(1.0 / x, 1.0 / x, x, 1.0), x), lanes)
    exponent = kernel.variable(abs(y), lanes)
    with kernel.when(any_lane(~_is_whole(y) & _is_whole(y * 2.0**count))), kernel.loop(count):
        whole, root = kernel.let(_is_whole(exponent)), kernel.let(apply("sqrt", abs(base)))
        kernel.assign(base, select(whole, base, _if_exact(root, root, root, base)))
        kernel.assign(exponent, select(whole, exponent, exponent * 2.0))
    usable = kernel.let(_is_whole(exponent) & (exponent < 2.0**count))
    rest = kernel.variable(exponent.cast("int32"))
    power = kernel.variable(literal(1.0, x.dtype), lanes)
    with kernel.loop(count):
        kernel.assign(power, select((rest & 1).equals(1), _product(power, base), power))
        kernel.assign(base, _product(base, base))
        kernel.assign(rest, rest >> 1)
    return select(usable & ~power.is_nan(), power, apply("libm.pow", x, y))


def _is_whole(x: Expr) -> Expr:
    return apply("round", x).equals(x)


def _if_exact(result: Expr, a: Expr, b: Expr, product: Expr | float) -> Expr:
    """`result` if `a * b` is `product` before any rounding, and else NaN."""
    return select(fma(a, b, -product).equals(0.0), result, math.nan)


def _product(a: Expr, b: Expr) -> Expr:
    return _if_exact(rounded := a * b, a, b, rounded)
