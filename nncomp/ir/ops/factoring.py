"""Factorisations of small matrices, and solves with the factors. Each matrix is one task."""

import numpy as np

from nncomp.ir.dims import Dim, Shape, minimum
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import apply, select
from nncomp.ir.ops.elementwise import Equal, Where, cast
from nncomp.ir.ops.kinds import Serial, broadcast_index, broadcast_shapes, common_dtype
from nncomp.ir.ops.sources import Iota
from nncomp.ir.ops.views import Reshape, Slice, SlidingWindows
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value

_TYPES = "float32", "float64"
_MOST_SWEEPS = 30  # Jacobi's method converges quadratically, mostly within ten


class FactorLU(Serial):
    """Gaussian elimination with partial pivoting, as LAPACK's getrf.

    The result has L below the diagonal and U elsewhere. A further column has, for each step, the
    row that was swapped with that step's own. A column with no pivot leaves a zero in U's diagonal.
    """

    x: Value

    def infer(self) -> TensorType:
        self.require(self.x.rank >= 2, "it takes matrices")
        *outer, width = self.x.shape
        return TensorType(common_dtype(self, self.operands, _TYPES), (*outer, width + 1))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (x,) = operands
        result = np.concatenate([x, np.zeros((*x.shape[:-1], 1), x.dtype)], -1)
        for batch in np.ndindex(x.shape[:-2]):
            a, swaps = result[batch][:, :-1], result[batch][:, -1]
            for k in range(min(a.shape)):
                swaps[k] = best = k + np.abs(a[k:, k]).argmax()
                a[[k, best]] = a[[best, k]]
                a[k + 1 :, k] /= a[k, k] or 1
                a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
        return result

    def emit(self, kernel: KernelBuilder) -> None:
        *outer, height, width = self.x.shape
        with kernel.parallel(outer, self.type.size * height) as batch:

            def get(row: Dim, column: Dim) -> expressions.Expr:
                return kernel.let(kernel.stored((*batch, row, column)))

            with kernel.loop(height) as row:
                with kernel.loop(width) as column:
                    kernel.store((*batch, row, column), kernel.load(self.x, (*batch, row, column)))
                kernel.store((*batch, row, width), expressions.literal(0, self.dtype))
            with kernel.loop(minimum(height, width)) as k:
                pivot, found = kernel.variable(get(k, k)), kernel.variable(expressions.index(k))
                with kernel.loop(height - k - 1) as below:
                    other = get(row := k + 1 + below, k)
                    wins = kernel.let((abs(other) > abs(pivot)) | other.is_nan() & ~pivot.is_nan())
                    kernel.assign(found, select(wins, expressions.index(row), found))
                    kernel.assign(pivot, select(wins, other, pivot))
                kernel.store((*batch, k, width), found.cast(self.dtype))
                best = kernel.bind(found, height)
                with kernel.loop(width) as column:
                    own, other = get(k, column), get(best, column)
                    kernel.store((*batch, best, column), own)
                    kernel.store((*batch, k, column), other)
                with kernel.loop(height - k - 1) as below:
                    row = k + 1 + below
                    factor = kernel.let(get(row, k) / select(pivot.equals(0), 1, pivot))
                    kernel.store((*batch, row, k), factor)
                    with kernel.loop(width - k - 1) as beside:
                        column = k + 1 + beside
                        rest = get(row, column) - factor * get(k, column)
                        kernel.store((*batch, row, column), rest)


def signed_pivots(packed: FactorLU) -> Value:
    """Gives the factors of a square matrix's determinant."""
    *outer, size, _ = packed.shape
    flat = Reshape(packed, (*outer, size * (size + 1)))
    pivots = SlidingWindows(flat, len(outer), 0, (size,), (size + 2,))
    swaps = Reshape(Slice(packed, packed.rank - 1, size, 1), pivots.shape)
    return Where(Equal(cast(swaps, "int64"), Iota(size)), pivots, -pivots)


class FactorCholesky(Serial):
    """The lower triangular L with L @ L^T = x, of which only the lower triangle is read.

    If `x` is not positive definite, an element of the diagonal is zero or NaN.
    """

    x: Value

    def infer(self) -> TensorType:
        self.require(self.x.rank >= 2, "it takes matrices")
        self.require_equal(self.x.shape[-2], self.x.shape[-1], "the matrices must be square")
        return TensorType(common_dtype(self, self.operands, _TYPES), self.x.shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        lower = np.tril(operands[0])
        for k in range(lower.shape[-1]):
            column = lower[..., k:, k]
            column -= (lower[..., k:, :k] * lower[..., k : k + 1, :k]).sum(-1)
            column[..., :1] = np.sqrt(column[..., :1])
            column[..., 1:] /= column[..., :1]
        return lower

    def emit(self, kernel: KernelBuilder) -> None:
        *outer, size, _ = self.shape
        with kernel.parallel(outer, self.type.size * size) as batch, kernel.loop(size) as row:

            def rest(column: Dim) -> expressions.Expr:
                total = kernel.variable(kernel.load(self.x, (*batch, row, column)))
                with kernel.loop(column) as k:
                    left, right = (kernel.stored((*batch, at, k)) for at in (row, column))
                    kernel.assign(total, total - left * right)
                return total

            with kernel.loop(row) as column:
                element = rest(column) / kernel.stored((*batch, column, column))
                kernel.store((*batch, row, column), element)
                kernel.store((*batch, column, row), expressions.literal(0, self.dtype))
            kernel.store((*batch, row, row), apply("sqrt", rest(row)))


class SolveLower(Serial):
    """The y with `lower @ y = x`, by forward substitution. Leading axes broadcast.

    Nothing above the diagonal is read. With `unit`, the diagonal is taken to be ones.
    """

    lower: Value
    x: Value
    unit: bool = False
    rereads = True

    def infer(self) -> TensorType:
        self.require(min(self.lower.rank, self.x.rank) >= 2, "it takes matrices")
        for size in self.lower.shape[-2:]:
            self.require_equal(size, self.x.shape[-2], "the matrices do not fit")
        batch = broadcast_shapes(self, self.lower.shape[:-2], self.x.shape[:-2])
        return TensorType(common_dtype(self, self.operands, _TYPES), (*batch, *self.x.shape[-2:]))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        lower, x = operands
        y = np.broadcast_to(x, np.broadcast_shapes((*lower.shape[:-1], 1), x.shape)).copy()
        for k in range(y.shape[-2]):
            y[..., k, :] /= 1 if self.unit else lower[..., k, k, None]
            y[..., k + 1 :, :] -= lower[..., k + 1 :, k, None] * y[..., k, None, :]
        return y

    def emit(self, kernel: KernelBuilder) -> None:
        *outer, size, width = self.shape
        lanes = 1 if width == 1 else kernel.target.lanes
        with kernel.parallel(outer, self.type.size * size // lanes) as batch:
            left, right = (broadcast_index(x.shape[:-2], batch) for x in self.operands)
            for column, mask in kernel.vectors(width, lanes):
                with kernel.loop(size) as row:
                    total = kernel.variable(kernel.load(self.x, (*right, row, column), mask), lanes)
                    with kernel.loop(row) as k:
                        factor = kernel.load(self.lower, (*left, row, k))
                        earlier = kernel.stored((*batch, k, column), mask)
                        kernel.assign(total, total - factor * earlier)
                    if not self.unit:
                        kernel.assign(total, total / kernel.load(self.lower, (*left, row, row)))
                    kernel.store((*batch, row, column), total, mask)


class Orthogonalize(Serial):
    """Rotates pairs of columns until their first `rows` rows are orthogonal (one-sided Jacobi).

    So a matrix U S V^T, stacked on an identity, becomes U S stacked on V.
    """

    x: Value
    rows: int

    def infer(self) -> TensorType:
        self.require(self.x.rank >= 2, "it takes matrices")
        self.require_at_most(self.rows, self.x.shape[-2], "there are fewer rows")
        return TensorType(common_dtype(self, self.operands, ["float64"]), self.x.shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (x,) = operands
        top = np.nan_to_num(x[..., : self.rows, :])
        return x @ np.linalg.svd(top).Vh.swapaxes(-1, -2)  # the same, but for order and signs

    def emit(self, kernel: KernelBuilder) -> None:
        *outer, height, width = self.shape
        with kernel.parallel(outer, 30 * self.type.size * width) as batch:
            with kernel.loops((height, width)) as index:
                kernel.store((*batch, *index), kernel.load(self.x, (*batch, *index)))
            rotated = kernel.variable(expressions.literal(True, "bool"))
            with kernel.loop(_MOST_SWEEPS, rotated):
                kernel.assign(rotated, expressions.literal(False, "bool"))
                with kernel.loop(width) as second, kernel.loop(second) as first:
                    kernel.assign(rotated, self._rotate(kernel, batch, first, second) | rotated)

    def _rotate(self, kernel: KernelBuilder, batch: Shape, *columns: Dim) -> expressions.Expr:
        """It gives whether the two columns needed it."""
        xx, yy, xy = (kernel.variable(expressions.literal(0, self.dtype)) for _ in range(3))
        with kernel.loop(self.rows) as row:
            x, y = (kernel.let(kernel.stored((*batch, row, at))) for at in columns)
            for total, term in (xx, x * x), (yy, y * y), (xy, x * y):
                kernel.assign(total, total + term)
        with kernel.when(needed := kernel.let(xy * xy > xx * yy * 1e-30)):
            ratio = kernel.let((yy - xx) / (xy * 2))
            tangent = select(ratio < 0, -1, expressions.literal(1, self.dtype))
            tangent = kernel.let(tangent / (abs(ratio) + apply("sqrt", ratio * ratio + 1)))
            cosine = kernel.let(1 / apply("sqrt", tangent * tangent + 1))
            with kernel.loop(self.shape[-2]) as row:
                x, y = (kernel.let(kernel.stored((*batch, row, at))) for at in columns)
                for at, element in zip(columns, (x - tangent * y, y + tangent * x)):
                    kernel.store((*batch, row, at), element * cosine)
        return needed
