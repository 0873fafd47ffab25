"""Elementwise ops: each has its NumPy reference and its formula in the kernel IR."""

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from nncomp.ir.kernel import expressions, maths, wide_maths
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, apply, masked, select
from nncomp.ir.ops.kinds import Elementwise, common_dtype
from nncomp.ir.types import FLOATS, HALVES, INTEGERS, NUMBERS, bits, computed_as, integer_range
from nncomp.ir.value import Value
from nncomp.runtime.dtypes import DTYPE_NAMES, numpy_dtype
from nncomp.runtime.errors import InputError


class Unary(Elementwise):
    x: Value
    dtypes = FLOATS


class Binary(Elementwise):
    left: Value
    right: Value
    dtypes = NUMBERS


class Add(Binary):
    numpy, formula = np.add, operator.add


class Sub(Binary):
    numpy, formula = np.subtract, operator.sub


class Mul(Binary):
    numpy, formula = np.multiply, operator.mul


class Maximum(Binary):
    numpy, formula = np.maximum, expressions.maximum


class Minimum(Binary):
    numpy, formula = np.minimum, expressions.minimum


class _Division(Binary):
    """Integer division by zero is an error. The lowest integer over -1 wraps around."""

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        if self.dtype in INTEGERS and self.type.size and not operands[1].all():
            raise InputError(f"{self.describe()}: integer division by zero")
        return super().evaluate(*operands)

    def combine(self, kernel: KernelBuilder, mask: Mask, *elements: Expr) -> Expr:
        left, right = elements
        if self.dtype in FLOATS:
            return self.on_floats(kernel, mask, left, right)
        kernel.check(self, masked(mask, right.equals(0), False), "integer division by zero")
        negates = right.equals(-1) if self.dtype.startswith("int") else right.equals(0)
        safe = select(right.equals(0) | negates, 1, right)
        return self.on_integers(select(negates, -left, left), safe)

    def on_floats(self, kernel: KernelBuilder, mask: Mask, left: Expr, right: Expr) -> Expr:
        return wide_maths.remainder(kernel, left, right, mask)

    def on_integers(self, left: Expr, right: Expr) -> Expr:
        return apply("rem", left, right)


class Div(_Division):
    """Integers truncate toward zero."""

    @staticmethod
    def numpy(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        return left / right if left.dtype.kind == "f" else (left - np.fmod(left, right)) // right

    def on_floats(self, kernel: KernelBuilder, mask: Mask, left: Expr, right: Expr) -> Expr:
        return left / right

    def on_integers(self, left: Expr, right: Expr) -> Expr:
        return left / right


class Fmod(_Division):
    """The remainder with the sign of the dividend."""

    numpy = np.fmod


class Mod(_Division):
    """The remainder with the sign of the divisor."""

    numpy = np.mod

    def combine(self, kernel: KernelBuilder, mask: Mask, *elements: Expr) -> Expr:
        rest, divisor = super().combine(kernel, mask, *elements), elements[1]
        return select(((rest < 0) ^ (divisor < 0)) & ~rest.equals(0), rest + divisor, rest)


class Pow(Binary):
    """An integer to a negative power is 0, unless it is 1 or -1."""

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        base, exponent = operands
        if self.dtype in FLOATS:
            return np.power(base, exponent)
        power = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
        return np.where((exponent < 0) & (np.abs(base) != 1), 0, power)

    def combine(self, kernel: KernelBuilder, mask: Mask, *elements: Expr) -> Expr:
        base, exponent = elements
        if self.dtype in FLOATS:
            return wide_maths.power(kernel, base, exponent)
        lanes = max(base.lanes, exponent.lanes)
        power = kernel.variable(expressions.literal(1, self.dtype), lanes)
        square, rest = kernel.variable(base), kernel.variable(exponent)
        with kernel.loop(bits(self.dtype)):
            kernel.assign(power, select((rest & 1).equals(1), power * square, power))
            kernel.assign(square, square * square)
            kernel.assign(rest, rest >> 1)
        return select((exponent < 0) & ~abs(base).equals(1), 0, power)


class Equal(Binary):
    dtypes, gives, numpy, formula = DTYPE_NAMES, "bool", np.equal, Expr.equals


class Less(Binary):
    gives, numpy, formula = "bool", np.less, operator.lt


class LessEqual(Binary):
    gives, numpy, formula = "bool", np.less_equal, operator.le


class And(Binary):
    """Logical on booleans and bitwise on integers, as are Or, Xor and Not."""

    dtypes, numpy, formula = ("bool", *INTEGERS), np.bitwise_and, operator.and_


class Or(Binary):
    dtypes, numpy, formula = And.dtypes, np.bitwise_or, operator.or_


class Xor(Binary):
    dtypes, numpy, formula = And.dtypes, np.bitwise_xor, operator.xor


class Not(Unary):
    dtypes, numpy, formula = And.dtypes, np.invert, operator.invert


def _shifts_out(count: Expr) -> Expr:
    return (count < 0) | (count >= bits(count.dtype))


class ShiftLeft(Binary):
    dtypes, numpy = INTEGERS, np.left_shift

    @staticmethod
    def formula(x: Expr, count: Expr) -> Expr:
        return select(_shifts_out(count), 0, x << count)


class ShiftRight(Binary):
    dtypes, numpy = INTEGERS, np.right_shift

    @staticmethod
    def formula(x: Expr, count: Expr) -> Expr:
        return select(_shifts_out(count), x >> bits(x.dtype) - 1 >> 1, x >> count)


class Where(Elementwise):
    condition: Value
    if_true: Value
    if_false: Value
    numpy, formula = np.where, select

    def infer_dtype(self) -> str:
        self.require(self.condition.dtype == "bool", "the condition must be boolean")
        return common_dtype(self, self.operands[1:], DTYPE_NAMES)


class Cast(Elementwise):
    """Floats truncate to integers and saturate, with NaN as 0. Integers wrap."""

    x: Value
    to: str

    def infer_dtype(self) -> str:
        return self.to

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (x,) = operands
        if x.dtype.kind == "f" and self.to in INTEGERS:
            (low, high), wide = integer_range(self.to), np.nan_to_num(x.astype(np.float64))
            whole = np.clip(wide, low, high).astype(self.to)
            return np.where(wide >= high, np.array(high, self.to), whole)
        return x.astype(np.float32) if self.to == "bfloat16" else x

    def combine(self, kernel: KernelBuilder, mask: Mask, *elements: Expr) -> Expr:
        return elements[0].cast(self.to).cast(computed_as(self.to))


class Widen(Cast):
    """A Cast of 16-bit weights that is never folded, so that they stay small in memory."""

    to: str = "float32"


class Bitcast(Elementwise):
    """The same bits as another type of the same width."""

    x: Value
    to: str

    def infer_dtype(self) -> str:
        fits = "bool" not in (self.x.dtype, self.to) and bits(self.x.dtype) == bits(self.to)
        self.require(fits, f"its bits do not make a {self.to}")
        return self.to

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0].astype(numpy_dtype(self.x.dtype)).view(numpy_dtype(self.to))

    def combine(self, kernel: KernelBuilder, mask: Mask, *elements: Expr) -> Expr:
        return elements[0].cast(self.x.dtype).bitcast(self.to).cast(computed_as(self.to))


def cast(x: Value, dtype: str) -> Value:
    return x if x.dtype == dtype else Cast(x, dtype)


def clip(x: Value, low: Value | float | None, high: Value | float | None) -> Value:
    x = x if low is None else Maximum(x, x.like(low))
    return x if high is None else Minimum(x, x.like(high))


def floor_divide(left: Value, right: Value) -> Value:
    """Python's `//`, with no step that can overflow."""
    rest, quotient = Fmod(left, right), left / right
    if left.dtype in FLOATS:
        quotient = Where(Equal(right, right.like(0)), quotient, Round((left - rest) / right))
    return quotient - cast(Where(right < 0, rest > 0, rest < 0), left.dtype)


def widened(x: Value) -> Value:
    """16-bit floats as float32, for sums that would overflow or lose their digits."""
    return Cast(x, "float32") if x.dtype in HALVES else x


def in_floats(x: Value) -> Value:
    """Like `widened`, and integers as float64."""
    return widened(x) if x.dtype in FLOATS else Cast(x, "float64")


class Neg(Unary):
    dtypes, numpy, formula = NUMBERS, np.negative, operator.neg


class Abs(Unary):
    dtypes, numpy, formula = NUMBERS, np.abs, abs


class Sqrt(Unary):
    numpy, formula = np.sqrt, partial(apply, "sqrt")


class Floor(Unary):
    numpy, formula = np.floor, partial(apply, "floor")


class Ceil(Unary):
    numpy, formula = np.ceil, partial(apply, "ceil")


class Round(Unary):
    """Halves go to the even neighbour."""

    numpy, formula = np.rint, partial(apply, "round")


class IsNaN(Unary):
    gives, numpy, formula = "bool", np.isnan, Expr.is_nan


class Exp(Unary):
    numpy, formula = np.exp, maths.exp


class Log(Unary):
    numpy, formula = np.log, maths.log


class Log1p(Unary):
    numpy, formula = np.log1p, maths.log1p


class Tanh(Unary):
    numpy, formula = np.tanh, maths.tanh


def _in_float64(function: Callable[[np.ndarray], np.ndarray]) -> Callable:
    return lambda x: function(x.astype(np.float64))


_erfc = np.vectorize(math.erfc, [np.float64])


class Erf(Unary):
    numpy, formula = np.vectorize(math.erf, [np.float64]), maths.erf


class Sigmoid(Unary):
    numpy, formula = _in_float64(lambda x: 1 / (1 + np.exp(-x))), maths.sigmoid


class Gelu(Unary):
    formula = maths.gelu
    numpy = _in_float64(lambda x: x / 2 * _erfc(-x / math.sqrt(2)))


class GeluTanh(Unary):
    formula = maths.gelu_tanh
    numpy = _in_float64(
        lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    )


class LibraryFunction(Unary):
    """A function of C's math library. The hyperbolic ones are too rare to deserve a polynomial."""

    function: str
    functions = (
        "sin", "cos", "tan", "asin", "acos", "atan",
        "sinh", "cosh", "asinh", "acosh", "atanh", "expm1", "log2", "log10",
    )  # fmt: skip

    def infer_dtype(self) -> str:
        self.require(self.function in self.functions, f"there is no function {self.function!r}")
        return super().infer_dtype()

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return getattr(np, self.function)(*operands)

    def combine(self, kernel: KernelBuilder, mask: Mask, *elements: Expr) -> Expr:
        (x,) = elements
        if self.function in ("sin", "cos", "tan"):
            return maths.trigonometric(kernel, self.function, x, mask)
        inexact = x.dtype == "float64" and not kernel.target.has_exact_libm
        if self.function in ("log2", "log10") and inexact:
            return maths.whole_if_adjacent(apply(f"libm.{self.function}", x))
        if self.function in ("asin", "acos", "atan", "expm1", "log2", "log10"):
            return getattr(maths, self.function)(x)
        return apply(f"libm.{self.function}", x)
