"""Converters for batches of small matrices: factorisations, solves, inverses and determinants.

As in LAPACK, `info` is 0 for a matrix that could be factored, and otherwise the step that failed.
"""

import math
from typing import Any

import numpy as np

from nncomp.frontend.torch.call import Call, converts
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.ops.factoring import (
    FactorCholesky,
    FactorLU,
    Orthogonalize,
    SolveLower,
    signed_pivots,
)
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

_LARGEST = 32  # rows or columns, beyond which LAPACK's blocked kernels are much faster
_LARGEST_ROTATED = 16  # likewise for singular values
_transposed = ops.swap_last_axes


def _small(x: Value, limit: int = _LARGEST) -> Value:
    if not all(isinstance(size, int) and size <= limit for size in x.shape[-2:]):
        raise ModelError(f"only matrices of a fixed size up to {limit} x {limit} are compiled")
    return x


def _diagonal(x: Value) -> Value:
    *outer, height, width = x.shape
    flat = ops.Reshape(x, (*outer, height * width))
    return ops.Slice(flat, len(outer), 0, dims.minimum(height, width), *dims.static([width + 1]))


def _identity(call: Call, size: Dim) -> Value:
    return call.value(ops.Equal(ops.along(ops.Iota(size), 0, 2), ops.Iota(size)))


def _info(failed: Value) -> Value:
    """From a flag for each step."""
    (count,) = dims.static(failed.shape[-1:])
    steps = ops.Where(failed, ops.Iota(count) + 1, ops.sizes([count + 1]))
    first = ops.pick(ops.reduce(steps, "min", [-1]), -1, 0)
    return ops.Where(first > count, first.like(0), first)


def _lu(x: Value) -> tuple[Value, Value, Value]:
    """Both factors in one matrix, the swaps counted from 1, and `info`."""
    packed, (height, width) = FactorLU(_small(x)), x.shape[-2:]
    factors = ops.Slice(packed, x.rank - 1, 0, width)
    swaps = ops.Slice(ops.pick(packed, -1, width), x.rank - 2, 0, dims.minimum(height, width))
    return factors, ops.cast(swaps, "int32") + 1, _info(ops.Equal(_diagonal(factors), x.like(0)))


def _permutation(swaps: Value, size: Dim, undone: bool = False) -> Value:
    """For each row after the swaps, the row that it was."""
    swaps = ops.checked_positions(ops.Where(swaps > 0, swaps - 1, swaps.like(_LARGEST)), size)
    rows: Value = ops.broadcast(ops.Iota(size), (*swaps.shape[:-1], size))
    for step in range(*dims.static(swaps.shape[-1:]))[:: 1 if undone else -1]:
        own, other = rows.like(step), ops.Slice(swaps, swaps.rank - 1, step, 1)
        rows = ops.Where(ops.Equal(rows, own), other, ops.Where(ops.Equal(rows, other), own, rows))
    return rows


def _substitute(a: Value, b: Value, upper: bool, unit: bool = False) -> Value:
    if not upper:
        return SolveLower(_small(a), b, unit)
    a = ops.flip(ops.flip(a, a.rank - 1), a.rank - 2)
    y = SolveLower(_small(a), ops.flip(b, b.rank - 2), unit)
    return ops.flip(y, y.rank - 2)


def _swapped(x: Value, swaps: Value, undone: bool = False) -> Value:
    rows = _permutation(swaps, x.shape[-2], undone)
    rows = ops.Reshape(rows, (*rows.shape, 1))
    x = ops.broadcast(x, rows.shape)
    return ops.GatherElements(x, ops.broadcast(rows, x.shape), x.rank - 2)


@converts("linalg_lu_factor_ex")
def factor(call: Call, x: Value, pivots: bool, checks: bool) -> list[Value]:
    if not pivots:
        raise ModelError("it must pivot")
    factors, swaps, info = _lu(x)
    if checks:
        call.onnx.check(info, "a matrix is singular")
    return [factors, swaps, info]


@converts("lu_unpack")
def unpack(call: Call, factors: Value, swaps: Value, *wanted: bool) -> list[Value]:
    (height, width), nothing = _small(factors).shape[-2:], ops.broadcast(factors.like(0), (0,))
    rows, columns = ops.positions(factors, -2), ops.positions(factors, -1)
    lower = ops.Where(rows > columns, factors, ops.cast(ops.Equal(rows, columns), factors.dtype))
    upper = ops.Where(rows > columns, factors.like(0), factors)
    triangles = (
        ops.Slice(y, factors.rank - back, 0, dims.minimum(height, width)) if wanted[0] else nothing
        for y, back in ((lower, 1), (upper, 2))
    )
    if not wanted[1]:
        return [nothing, *triangles]
    order = _permutation(swaps, height)
    return [ops.Equal(rows, ops.Reshape(order, (*order.shape[:-1], 1, height))), *triangles]


@converts("linalg_lu")
def factor_and_unpack(call: Call, x: Value, pivots: bool) -> list[Value]:
    factors, swaps, _ = factor(call, x, pivots, False)
    return unpack(call, factors, swaps, True, True)


@converts("linalg_lu_solve")
def solve_by_factors(
    call: Call, factors: Value, swaps: Value, b: Value, left: bool, adjoint: bool
) -> Value:
    b = b if left else _transposed(b)
    if left != adjoint:
        y = _substitute(factors, _swapped(b, swaps), upper=False, unit=True)
        y = _substitute(factors, y, upper=True)
    else:
        y = _substitute(turned := _transposed(factors), b, upper=False)
        y = _swapped(_substitute(turned, y, upper=True, unit=True), swaps, undone=True)
    return y if left else _transposed(y)


@converts("_linalg_solve_ex")
def solve(call: Call, a: Value, b: Value, left: bool, checks: bool) -> list[Value]:
    if b.rank == 1 or b.shape == a.shape[:-1]:  # vectors
        b = ops.Reshape(b, (*b.shape, 1))
    factors, swaps, info = factor(call, a, True, checks)
    return [solve_by_factors(call, factors, swaps, b, left, False), factors, swaps, info]


@converts("linalg_inv_ex")
def invert(call: Call, x: Value, checks: bool) -> list[Value]:
    factors, swaps, info = factor(call, x, True, checks)
    identity = _identity(call, x.shape[-1])
    return [solve_by_factors(call, factors, swaps, identity, True, False), info]


@converts("_linalg_det")
def determinant(call: Call, x: Value) -> list[Value]:
    return [ops.reduce(signed_pivots(FactorLU(_small(x))), "product", [-1])]


@converts("_linalg_slogdet")
def log_determinant(call: Call, x: Value) -> list[Value]:
    pivots = signed_pivots(FactorLU(_small(x)))
    signs = call.value(pivots > 0) - call.value(pivots < 0)
    return [ops.reduce(signs, "product", [-1]), ops.reduce(ops.Log(ops.Abs(pivots)), "sum", [-1])]


@converts("linalg_cholesky_ex")
def cholesky(call: Call, x: Value, upper: bool, checks: bool) -> list[Value]:
    lower = FactorCholesky(_small(_transposed(x) if upper else x))
    info = _info(ops.Not(_diagonal(lower) > 0))
    if checks:
        call.onnx.check(info, "a matrix is not positive definite")
    return [_transposed(lower) if upper else lower, info]


@converts("cholesky")
def checked_cholesky(call: Call, x: Value, upper: bool) -> Value:
    return cholesky(call, x, upper, checks=True)[0]


@converts("cholesky_solve")
def solve_by_cholesky(call: Call, b: Value, triangle: Value, upper: bool) -> Value:
    lower = _transposed(triangle) if upper else triangle
    return _substitute(_transposed(lower), _substitute(lower, b, upper=False), upper=True)


@converts("cholesky_inverse")
def invert_by_cholesky(call: Call, triangle: Value, upper: bool) -> Value:
    call.onnx.check(ops.Equal(_diagonal(_small(triangle)), call.value(0)), "a matrix is singular")
    return solve_by_cholesky(call, _identity(call, triangle.shape[-1]), triangle, upper)


@converts("linalg_solve_triangular")
def solve_triangular(call: Call, a: Value, b: Value, upper: bool, left: bool, unit: bool) -> Value:
    if left:
        return _substitute(a, b, upper, unit)
    return _transposed(_substitute(_transposed(a), _transposed(b), not upper, unit))


@converts("triangular_solve")
def solve_triangular_and_copy(call: Call, b: Value, a: Value, *options: bool) -> list[Value]:
    upper, turned, unit = options
    y = _substitute(_transposed(a) if turned else a, b, upper != turned, unit)
    return [y, ops.broadcast(a, (*y.shape[:-2], 1, 1))]


def _singular_vectors(call: Call, x: Value) -> tuple[Value, Value, Value]:
    """U, S and V for a matrix that is at least as tall as wide, in any order. S is a row."""
    height, width = dims.static(_small(x, _LARGEST_ROTATED).shape[-2:])
    x = ops.cast(x, "float64")
    call.onnx.check(ops.Not(ops.Abs(x) < math.inf), "a matrix is not finite")
    scale = ops.clip(ops.reduce(ops.Abs(x), "max", [-2, -1]), 1e-300, None)  # no square overflows
    identity = ops.broadcast(ops.cast(_identity(call, width), x.dtype), (*x.shape[:-2], 1, 1))
    both = Orthogonalize(ops.Concat((x / scale, identity), axis := x.rank - 2), height)
    left, right = ops.Slice(both, axis, 0, height), ops.Slice(both, axis, height, width)
    lengths = ops.Sqrt(ops.reduce(left * left, "sum", [axis]))
    return left / lengths, lengths * scale, right


def _is_wide(x: Value) -> bool:
    return not dims.at_most(x.shape[-1], x.shape[-2])


@converts("_linalg_svd")
def singular_values(call: Call, x: Value, *_: Any) -> list[Value | None]:
    """The vectors are refused, since their signs are LAPACK's own choice."""
    values = _singular_vectors(call, _transposed(x) if _is_wide(x) else x)[1]
    return [None, ops.top(values, values.shape[-1], x.rank - 1, largest=True)[0], None]


@converts("linalg_pinv.atol_rtol_tensor")
def pseudo_inverse(
    call: Call, x: Value, absolute: Value | None, relative: Value | None, symmetric: bool
) -> Value:
    if _is_wide(_small(x, _LARGEST_ROTATED)):
        return _transposed(pseudo_inverse(call, _transposed(x), absolute, relative, symmetric))
    if symmetric:
        x = ops.Where(ops.positions(x, -2) < ops.positions(x, -1), _transposed(x), x)
    left, values, right = _singular_vectors(call, x)

    def each_matrix(limit: Value) -> Value:
        return ops.Reshape(ops.cast(limit, "float64"), (*limit.shape, 1, 1))

    absolute = each_matrix(absolute or x.like(0))
    default = values.like(np.finfo(x.dtype).eps * dims.static(x.shape[-2:])[0])
    relative = (
        each_matrix(relative) if relative else ops.Where(absolute > 0, values.like(0), default)
    )
    kept = values > ops.Maximum(absolute, relative * ops.reduce(values, "max", [-1]))
    left = ops.Where(kept, left / values, values.like(0))
    return right @ _transposed(left)
