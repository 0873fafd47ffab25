"""Converters for special functions, which are mostly worked out in float64."""

import functools
import math
from collections.abc import Callable

from nncomp.frontend.torch.call import CONVERTERS, Call, converts
from nncomp.ir import ops
from nncomp.ir.ops import special
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_HIGHEST_ORDER = 12  # of polygamma, whose formula grows with it


def _normal_quantile(p: Value) -> Value:
    return special.inverse_erf(2 * p - 1, 2 * ops.Minimum(p, 1 - p)) * math.sqrt(2)


_FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "lgamma": special.LogGamma,
    "digamma": functools.partial(special.polygamma, 0),
    "erfc": special.Erfc,
    "special_erfcx": special.scaled_erfc,
    "special_ndtri": _normal_quantile,
    **{
        name: functools.partial(special.modified_bessel, order, scaled=name.endswith("e"))
        for order, plain in enumerate(("i0", "special_i1"))
        for name in (plain, f"special_i{order}e", f"special_modified_bessel_i{order}")
    },
}


def _in_float64(function: Callable[[Value], Value], call: Call, x: Value) -> Value:
    return function(ops.cast(call.value(x), "float64"))


CONVERTERS.update({name: functools.partial(_in_float64, f) for name, f in _FUNCTIONS.items()})


@converts("erfinv")
def inverse_erf(call: Call, x: Value) -> Value:
    if (x := call.value(x)).dtype == "float32":
        return special.single_inverse_erf(x)
    return special.inverse_erf(x, 1 - ops.Abs(x))


@converts("polygamma")
def polygamma(call: Call, order: int, x: Value) -> Value:
    if not 0 <= order <= _HIGHEST_ORDER:
        raise ModelError(f"the order must be from 0 to {_HIGHEST_ORDER}")
    return _in_float64(functools.partial(special.polygamma, order), call, x)


@converts("logcumsumexp", "_logcumsumexp")
def running_log_sum_exp(call: Call, x: Value, axis: int) -> Value:
    y = _in_float64(special.RunningLogSumExp, call, ops.move_axis(x, axis, -1))
    return ops.move_axis(y, -1, axis)
