"""Ops on complex tensors, each of which is a real tensor and an imaginary one while importing."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from nncomp.frontend.common.fourier import fourier
from nncomp.frontend.torch.call import CONVERTERS, Call
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


@dataclass(frozen=True)
class Complex:
    real: Value
    imag: Value


def _part(name: str, x: Any) -> Any:
    """The "real" or "imag" of a tensor, a number, a size, or a list of those."""
    if isinstance(x, list):
        return [_part(name, item) for item in x]
    if isinstance(x, Complex | complex):
        return getattr(x, name)
    if name == "real":
        return x
    return ops.broadcast(x.like(0), x.shape) if isinstance(x, Value) else 0


def _by_parts(name: str, numbers: Sequence[int], call: Call, *arguments: Any) -> Any:
    """An op that is linear in the arguments at `numbers`."""
    if any(isinstance(x, complex) for at, x in enumerate(arguments) if at not in numbers):
        raise ModelError("its factor must be real")
    convert = CONVERTERS[name]
    real, imag = (
        convert(
            call, *(_part(part if at in numbers else "real", x) for at, x in enumerate(arguments))
        )
        for part in ("real", "imag")
    )
    return list(map(Complex, real, imag)) if isinstance(real, list) else Complex(real, imag)


def _product(name: str, call: Call, a: Any, b: Any) -> Complex:
    def term(first: str, second: str) -> Value:
        x, y = (call.value(_part(*pair)) for pair in ((first, a), (second, b)))
        return CONVERTERS[name](call, x, y)

    if not isinstance(b, Complex | complex):
        return Complex(term("real", "real"), term("imag", "real"))
    return Complex(
        term("real", "real") - term("imag", "imag"), term("real", "imag") + term("imag", "real")
    )


def _quotient(call: Call, a: Any, b: Any) -> Complex:
    if isinstance(b, Complex | complex):  # turned by a unit, so that no square overflows
        real, imag = call.value(b.real), call.value(b.imag)
        b = CONVERTERS["hypot"](call, real, imag)
        a = _product("mul", call, a, Complex(real / b, -imag / b))
    return Complex(*(call.value(_part(part, a)) / call.value(b) for part in ("real", "imag")))


def _polar(call: Call, size: Value, angle: Value) -> Complex:
    return Complex(*(size * ops.LibraryFunction(angle, name) for name in ("cos", "sin")))


def _paired(call: Call, x: Complex) -> Value:
    return ops.Concat(tuple(ops.Reshape(y, (*y.shape, 1)) for y in (x.real, x.imag)), x.real.rank)


def _unpaired(call: Call, x: Value) -> Complex:
    return Complex(ops.pick(x, -1, 0), ops.pick(x, -1, 1))


def _fourier(
    call: Call, x: Value, axes: Sequence[int], scaling: int, inverse: bool, halved: bool
) -> Value:
    """The result, in pairs, is over the number of points, to the power of `scaling / 2`."""
    axes = [axis % len(call.shape) for axis in axes]
    lengths = call.shape if inverse else x.shape
    for axis in axes if inverse else reversed(axes):
        x = fourier(x, axis, lengths[axis], inverse, halved and axis == axes[-1])
    points = call.value(dims.product(lengths[axis] for axis in axes))
    return x * ops.Pow(points, points.like(inverse - scaling / 2))  # the inverse has divided once


def _of_real(call: Call, x: Value, axes: Sequence[int], scaling: int, halved: bool) -> Complex:
    y = _fourier(call, ops.Reshape(x, (*x.shape, 1)), axes, scaling, False, halved)
    return _unpaired(call, y)


def _of_complex(
    call: Call, x: Complex, axes: Sequence[int], scaling: int, forward: bool
) -> Complex:
    return _unpaired(call, _fourier(call, _paired(call, x), axes, scaling, not forward, False))


def _to_real(call: Call, x: Complex, axes: Sequence[int], scaling: int, _: Dim) -> Value:
    return _fourier(call, _paired(call, x), axes, scaling, True, True)


_LINEAR = {
    (0,): """view.default _unsafe_view squeeze unsqueeze _to_copy clone alias detach lift_fresh_copy
        expand permute select.int slice.Tensor split_with_sizes cat repeat flip diagonal unfold
        index.Tensor _unsafe_index index_select masked_select gather neg sum mean cumsum
        scalar_tensor _pad_circular reflection_pad1d reflection_pad2d reflection_pad3d
        replication_pad1d replication_pad2d replication_pad3d""",
    (0, 1): "add sub slice_scatter select_scatter diagonal_scatter linspace",
    (0, 2): "constant_pad_nd index_put",
    (1, 2): "where.self",
    (1,): "full full_like copy",
    (): "empty",
}
COMPLEX_CONVERTERS: dict[str, Callable[..., Any]] = {
    **{x: functools.partial(_by_parts, x, at) for at in _LINEAR for x in _LINEAR[at].split()},
    **{x: functools.partial(_product, x) for x in ("mul", "mm", "bmm", "matmul")},
    **dict.fromkeys(("_conj", "_conj_physical"), lambda call, x: Complex(x.real, -x.imag)),
    **dict.fromkeys(("div.Tensor", "div.Scalar"), _quotient),
    "reciprocal": lambda call, x: _quotient(call, 1, x),
    "abs": lambda call, x: CONVERTERS["hypot"](call, x.real, x.imag),
    "angle": lambda call, x: CONVERTERS["atan2"](call, x.imag, x.real),
    "exp": lambda call, x: _polar(call, ops.Exp(x.real), x.imag),
    "complex": lambda call, *parts: Complex(*(ops.broadcast(x, call.shape) for x in parts)),
    "polar": _polar,
    "view_as_real": _paired,
    "view_as_complex": _unpaired,
    "_fft_r2c": _of_real,
    "_fft_c2c": _of_complex,
    "_fft_c2r": _to_real,
}
