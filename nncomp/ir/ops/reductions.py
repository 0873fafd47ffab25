"""Reductions over whole axes, and the matrix product."""

import math
from collections.abc import Iterable

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask
from nncomp.ir.ops.elementwise import Equal, Fmod, IsNaN, Where, cast, widened
from nncomp.ir.ops.kinds import (
    COMBINERS,
    Composite,
    Reduction,
    broadcast_index,
    broadcast_shapes,
    identity,
    multiply_arrays,
    product_dtype,
)
from nncomp.ir.ops.sources import Iota, sizes
from nncomp.ir.ops.views import along
from nncomp.ir.types import FLOATS, TensorType, computed_as
from nncomp.ir.value import Value


def reduce_array(x: np.ndarray, combiner: str, axes: tuple[int, ...]) -> np.ndarray:
    function = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}
    initial = identity(combiner, x.dtype.name)
    dtype = np.float64 if x.dtype.kind == "f" else x.dtype
    return function[combiner].reduce(x, axes, dtype, keepdims=True, initial=initial)


class Reduce(Reduction):
    """The reduced axes stay, with size 1."""

    x: Value
    kind: str
    axes: tuple[int, ...]
    rereads = False

    def infer(self) -> TensorType:
        self.require(self.kind in COMBINERS, f"there is no reduction {self.kind!r}")
        self.require(self.x.dtype != "bool" or self.kind in ("max", "min"), "bool is not allowed")
        valid = [axis for axis in range(self.x.rank) if axis in self.axes]
        self.require(list(self.axes) == valid, f"{list(self.axes)} are not ascending axes")
        shape = tuple(1 if axis in self.axes else size for axis, size in enumerate(self.x.shape))
        return TensorType(self.x.dtype, shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return reduce_array(operands[0], self.kind, self.axes)

    @property
    def combiner(self) -> str:
        return self.kind

    @property
    def extents(self) -> Shape:
        return tuple(self.x.shape[axis] for axis in self.axes)

    def term(self, kernel: KernelBuilder, index: Shape, inner: Shape, mask: Mask) -> Expr:
        moving = dict(zip(self.axes, inner))
        return kernel.load(self.x, [moving.get(*fixed) for fixed in enumerate(index)], mask)


class Mean(Composite):
    """Of integers, it is exact and then truncated, even where their sum does not fit the type."""

    x: Value
    axes: tuple[int, ...]

    def infer(self) -> TensorType:
        return Reduce(self.x, "sum", self.axes).type

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        count = math.prod(operands[0].shape[axis] for axis in self.axes)
        if self.dtype in FLOATS:
            return reduce_array(operands[0], "sum", self.axes) / count
        total = np.array(operands[0].astype(object).sum(self.axes, keepdims=True), object, ndmin=1)
        return (np.sign(total) * (abs(total) // (count or 1))).reshape(dims.static(self.shape))

    def decompose(self) -> Value:
        count = dims.product(self.x.shape[axis] for axis in self.axes)
        if self.dtype in FLOATS:
            total = Reduce(widened(self.x), "sum", self.axes)
            return cast(total / sizes([count], dtype=total.dtype), self.dtype)
        # No type holds the sum of 64-bit integers, so quotients and remainders are added apart.
        x = cast(self.x, "uint64" if self.dtype == "uint64" else "int64")
        divisor = sizes([dims.maximum(count, 1)], dtype=x.dtype)
        rests = Reduce(Fmod(x, divisor), "sum", self.axes)
        whole, rest = Reduce(x / divisor, "sum", self.axes) + rests / divisor, Fmod(rests, divisor)
        up, down = (whole < 0) & (rest > 0), (whole > 0) & (rest < 0)  # toward zero
        return cast(whole + cast(up, x.dtype) - cast(down, x.dtype), self.dtype)


def reduce(x: Value, kind: str, axes: Iterable[int]) -> Value:
    """`kind` is "sum", "product", "max", "min" or "mean". Negative axes count from the end."""
    ordered = tuple(sorted(axis + x.rank if axis < 0 else axis for axis in axes))
    return Mean(x, ordered) if kind == "mean" else Reduce(x, kind, ordered)


def position_of_extreme(x: Value, kind: str, axis: int, last: bool = False) -> Value:
    """Where the "max" or "min" along an axis is. A NaN counts as the extreme."""
    found: Value = Equal(x, reduce(x, kind, [axis]))
    found.require_at_most(1, x.shape[axis], "an empty axis has no largest or smallest element")
    found = found | IsNaN(x) if x.dtype in FLOATS else found
    positions = along(Iota(x.shape[axis]), axis, x.rank)
    elsewhere = positions.like(-1 if last else np.iinfo(np.int64).max)
    return reduce(Where(found, positions, elsewhere), "max" if last else "min", [axis])


class MatMul(Reduction):
    """Both operands have rank 2 or more. The leading axes broadcast. 8-bit integers give int32."""

    left: Value
    right: Value

    def infer(self) -> TensorType:
        left, right = self.left.shape, self.right.shape
        self.require(len(left) >= 2 and len(right) >= 2, "both operands need rank 2 or more")
        self.require_equal(left[-1], right[-2], "the inner sizes differ")
        shape = (*broadcast_shapes(self, left[:-2], right[:-2]), left[-2], right[-1])
        return TensorType(product_dtype(self), shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return multiply_arrays(*operands)

    @property
    def extents(self) -> Shape:
        return self.left.shape[-1:]

    def term(self, kernel: KernelBuilder, index: Shape, inner: Shape, mask: Mask) -> Expr:
        *batch, row, column = index
        left = (*broadcast_index(self.left.shape[:-2], batch), row, *inner)
        right = (*broadcast_index(self.right.shape[:-2], batch), *inner, column)
        a, b = kernel.load(self.left, left, mask), kernel.load(self.right, right, mask)
        return a.cast(computed_as(self.dtype)) * b.cast(computed_as(self.dtype))
