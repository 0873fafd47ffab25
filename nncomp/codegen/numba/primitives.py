"""What generated numba source may call. None of it needs numba's runtime."""

import math
import types as python_types
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nncomp.ir.ops import LibraryFunction
from nncomp.runtime.dtypes import DTYPE_NAMES
from nncomp.runtime.executable import ContextHeader, Status

_function = numba.njit(error_model="numpy")
_CHECK, _VALUES = (
    (x.offset - ContextHeader.code.offset) // 8 for x in (ContextHeader.check, ContextHeader.values)
)
_UNARY = "ceil erf erfc exp fabs floor lgamma log log1p rint sqrt tanh"


def _library() -> Any:
    """C's math library, as a module that numba can look into."""
    module = python_types.ModuleType("libm")
    names = [*_UNARY.split(), *LibraryFunction.functions]
    for name, count in (dict.fromkeys(names, 1) | {"copysign": 2, "fmod": 2, "pow": 2}).items():
        for spelt, kind in ((name, types.float64), (f"{name}f", types.float32)):
            setattr(module, spelt, types.ExternalFunction(spelt, kind(*[kind] * count)))
    return module


def _lowered(signature: Any, emit: Callable[..., Any]) -> Any:
    """`emit` takes the builder, the LLVM type of the result, and the arguments."""
    return signature, lambda context, builder, _, given: emit(
        builder, context.get_value_type(signature.return_type), *given
    )


@intrinsic
def select(_: Any, condition: Any, if_true: Any, if_false: Any) -> Any:
    kind = types.unliteral(if_true)
    return _lowered(kind(types.boolean, kind, kind), lambda builder, _, *x: builder.select(*x))


def _division(signed: str, unsigned: str) -> Any:
    def divide(_: Any, a: Any, b: Any) -> Any:
        name = signed if a.signed else unsigned
        return _lowered(a(a, a), lambda builder, _, *x: getattr(builder, name)(*x))

    return intrinsic(divide)


quotient, remainder = _division("sdiv", "udiv"), _division("srem", "urem")


@intrinsic
def bitcast(_: Any, x: Any, like: Any) -> Any:
    return _lowered(like(x, like), lambda builder, kind, x, _: builder.bitcast(x, kind))


@intrinsic
def reinterpret(_: Any, pointer: Any, like: Any) -> Any:
    signature = types.CPointer(types.unliteral(like))(pointer, like)
    return _lowered(signature, lambda builder, kind, x, _: builder.bitcast(x, kind))


@intrinsic(prefer_literal=True)
def stack(_: Any, count: Any, like: Any) -> Any:
    def emit(builder: Any, _: Any, __: Any, element: Any) -> Any:
        return cgutils.alloca_once(builder, element.type, count.literal_value)

    return _lowered(types.CPointer(like)(count, like), emit)


@intrinsic
def read_only(_: Any, array: Any) -> Any:
    return _lowered(array.copy(readonly=True)(array), lambda _, __, x: x)


@intrinsic
def promise_no_overlap(_: Any) -> Any:
    """Of the calling function's tensors. Work that a loop does not change can then leave it. If it
    stays, LLVM's vectoriser takes exponential time over a long chain, as in a maximum."""

    def emit(context: Any, builder: Any, *_: Any) -> Any:
        for argument in builder.function.args:
            if argument.name.startswith("arg.tensor"):
                argument.add_attribute("noalias")
        return context.get_dummy_value()

    return types.void(), emit


@intrinsic
def _claim(_: Any, errors: Any) -> Any:
    """Whether this thread is the first to fail."""

    def emit(builder: Any, _: Any, code: Any) -> Any:
        states = (cgutils.intp_t(status.value) for status in (Status.OK, Status.CHECK_FAILED))
        return builder.extract_value(builder.cmpxchg(code, *states, "monotonic"), 1)

    return _lowered(types.boolean(errors), emit)


@_function
def report(errors: Any, check: int, first: int, second: int) -> None:
    if _claim(errors):
        errors[_CHECK], errors[_VALUES], errors[_VALUES + 1] = check, first, second


@_function
def zeroed(array: Any) -> Any:
    for position in range(array.size):
        array.flat[position] = 0
    return array


@intrinsic
def load_if(_: Any, wanted: Any, pointer: Any, offset: Any) -> Any:
    def emit(builder: Any, kind: Any, wanted: Any, pointer: Any, offset: Any) -> Any:
        spare = cgutils.alloca_once(builder, kind, zfill=True)
        return builder.load(builder.select(wanted, builder.gep(pointer, [offset]), spare))

    return _lowered(pointer.dtype(types.boolean, pointer, types.int64), emit)


@_function
def fma(a: Any, b: Any, c: Any) -> Any:
    return a * b + c


@_function
def from_bfloat16(word: Any) -> Any:
    return bitcast(np.uint32(word << 16), np.float32(0))


@_function
def to_bfloat16(x: Any) -> Any:
    word = np.int64(bitcast(x, np.uint32(0)))
    return np.uint16(0x7FC0 if x != x else word + 0x7FFF + (word >> 16 & 1) >> 16)


@_function
def from_float16(word: Any) -> Any:
    moved = np.uint32((np.int64(word) & 0x7FFF) << 13)
    if moved >= 0x7C00 << 13:
        moved = np.uint32(moved | 0x7F800000)
    size = bitcast(moved, np.float32(0)) * np.float32(2.0**112)  # also right for subnormals
    return -size if word >> 15 else size


@_function
def to_float16(x: Any) -> Any:
    whole = np.int64(bitcast(x, np.uint32(0)))
    sign, word = whole >> 16 & 0x8000, whole & 0x7FFFFFFF
    if not abs(x) < 65520:
        return np.uint16(sign | (0x7E00 if x != x else 0x7C00))
    if abs(x) < 2.0**-14:  # beside a half, the last bit of a float32 is a subnormal's
        return np.uint16(sign | np.int64(bitcast(abs(x) + np.float32(0.5), np.uint32(0))) & 0x7FF)
    return np.uint16(sign | word - (112 << 23) + 0xFFF + (word >> 13 & 1) >> 13)


NAMESPACE = {
    **{name: getattr(np, name) for name in DTYPE_NAMES if hasattr(np, name) and name != "bool"},
    **{
        name: item
        for name, item in globals().items()
        if type(item).__module__.startswith("numba.core") and name[0] != "_"
    },
    "libm": _library(),
    "carray": numba.carray,
    "inf": math.inf,
    "nan": math.nan,
}
