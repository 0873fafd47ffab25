"""Balances constant weights, and finds how dense a row must be to pair with each column.

A vector's density is mean(|x|)^2 / mean(x^2): 1 if all are of one size, 0.64 if they are normal,
and 1/n if only one of n counts. Two conditions keep sum(|a| |b|), against which a plain product's
error is measured, close to |a| |b|:

- If row and column are unrelated, the ratio is the root of the product of their densities.
- The row may lie just where the column is small. With t = _SMALL * mean(|b|), and a shortfall
  s = mean(max(1 - |b| / t, 0)^2), Cauchy-Schwarz gives for any row

      sum(|a| |b|) >= t * sum(|a|) * (1 - sqrt(s / density(a)))

  So sparse, block and triangular weights pair with no row that could hide in their zeros.
"""

import functools
import weakref
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.evaluator import evaluate_node
from nncomp.ir.graph import walk
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr
from nncomp.ir.value import Value
from nncomp.schedules.cpu.matmul import pack_panels

# Both operands are scaled to this size. Their sums cannot overflow, and elements have 2^174 below
# them in which to stay exact.
UNIT = 2.0**48
_LEAST_DENSITIES = 1 / 32  # the product of a row's and a column's
_SMALL, _SHORTFALL_MARGIN = 1 / 8, 2
_LEAST_DEPTH_SCALE, _LEAST_COLUMN_SIZE = 2.0**-44, 2.0**-56  # so that all scales are normal numbers
_EVEN_ENOUGH = 1 / 4  # then features go unscaled, and products of one input share its balanced rows
_USUAL_DENSITY = 0.4  # of activations; the weights are paired if most panels would take such rows


# The rows of `by_column`: the scale, minus the sum of b0*b1, and the density that the panel needs.
SCALE, TERM, DENSITY = range(3)


class BalancedWeights(NamedTuple):
    """weights[k, n] = balanced[k, n] * scales[n] * depth_scales[k], exactly."""

    panels: Value  # `balanced`, packed: [batch..., panels, depth, width]
    depth_scales: Value  # [batch..., depth]
    by_column: Value  # [batch..., panels, 3, width]

    def load(self, kernel: KernelBuilder, index: Shape) -> Expr:
        """The weight itself, at an index of the panels."""
        *batch, panel, step, column = index
        scale = kernel.load(self.by_column, (*batch, panel, SCALE, column))
        depth_scale = kernel.load(self.depth_scales, (*batch, step))
        return kernel.load(self.panels, index) * scale * depth_scale

    def lookup(self, rows: Dim, indices: Value) -> Value:
        """In the table of `rows` of which the weights are the transpose."""

        def gathered(x: Value) -> Value:
            count, depth, width = x.shape
            table = ops.Reshape(ops.swap_last_axes(x), (count * width, depth))
            return ops.Gather(ops.Slice(table, 0, 0, rows), indices, 0)

        scales = gathered(ops.Slice(self.by_column, 1, SCALE, 1))
        return gathered(self.panels) * scales * self.depth_scales


def restored(panels: np.ndarray, depth_scales: np.ndarray, by_column: np.ndarray) -> np.ndarray:
    """The panels of the weights themselves."""
    return panels * by_column[..., SCALE, None, :] * depth_scales[..., None, :, None]


# Layers that share weights share the result, for as long as a graph holds it.
_panels = weakref.WeakValueDictionary[Hashable, np.ndarray]()
_origins: dict[int, tuple[Value, Value, Value]] = {}  # by the id of those arrays


def balanced_weights(right: Value, span: int, width: int) -> BalancedWeights | None:
    """For [batch..., depth, columns], of which each `span` of the depth starts with a pair."""
    source, *views = walk([right])
    if not isinstance(source, ops.Constant) or source.data.size < dims.typical(right.type.size):
        return None
    if not all(isinstance(view, ops.View) for view in views):
        return None
    key = source, span, width, *(view.signature(lambda x: x.type) for view in views)
    if (data := _panels.get(key)) is not None:
        return BalancedWeights(ops.Constant(data), *_origins[id(data)][1:])
    with np.errstate(all="ignore"):
        weights = _balanced(_array(right), span, width)
    if weights:
        data = _panels[key] = _array(weights.panels)
        _origins[id(data)] = right, weights.depth_scales, weights.by_column
        weakref.finalize(data, _origins.pop, id(data))
    return weights


def origin(panels: Value) -> Value | None:
    """The weights from which these panels were balanced, if that was in this process."""
    known = isinstance(panels, ops.Constant) and _origins.get(id(panels.data))
    return known[0] if known else None


def _array(x: Value) -> np.ndarray:
    return x.data if isinstance(x, ops.Constant) else evaluate_node(x, [*map(_array, x.operands)])


@functools.lru_cache
def _signs(shape: tuple[int, ...]) -> ops.Constant:
    """They keep the sums of a0*a1 and b0*b1 small where an operand is all positive."""
    return ops.Constant(np.random.default_rng(0).choice(np.array([-1, 1], np.float32), shape))


def _power_of_two(x: np.ndarray) -> np.ndarray:
    return np.ldexp(np.float32(1), np.frexp(x * np.float32(0.5**0.5))[1])


def _mean_squares(x: np.ndarray) -> np.ndarray:
    return np.einsum("...kn,...kn->...n", x, x)[..., None, :] / x.shape[-2]


def _balanced(weights: np.ndarray, span: int, width: int) -> BalancedWeights | None:
    """The large arrays are worked on in place, since each pass over them shows in compile times.
    BLAS is not used, since its sums depend on the number of threads."""
    *batch, depth, columns = weights.shape
    work = np.abs(weights)
    inverses = 1 / np.maximum(work.sum(-2), _LEAST_COLUMN_SIZE)
    depth_sizes = np.einsum("...kn,...n->...k", work, inverses)[..., None]
    # Most are near the median, and so get one scale.
    depth_sizes /= np.maximum(np.median(depth_sizes, -2, keepdims=True), _LEAST_DEPTH_SCALE)
    depth_scales = _power_of_two(np.maximum(depth_sizes, _LEAST_DEPTH_SCALE))
    depth_scales = (depth_scales / depth_scales.max(-2, keepdims=True)).clip(_LEAST_DEPTH_SCALE)
    if even := depth_scales.min() >= _EVEN_ENOUGH and depth_sizes.all():
        depth_scales[...] = 1
    else:
        work *= 1 / depth_scales

    sums, squares = work.sum(-2, keepdims=True), _mean_squares(work)
    means, sizes = sums / depth, _power_of_two(np.maximum(np.sqrt(squares), _LEAST_COLUMN_SIZE))
    if not (squares < UNIT**2).all():  # as with an infinity or a NaN
        return None
    np.minimum(work, small := _SMALL * means, out=work)
    shortfalls = 1 - 2 * work.mean(-2, keepdims=True) / small + _mean_squares(work) / small**2
    needed = np.maximum(_LEAST_DENSITIES * squares / means**2, _SHORTFALL_MARGIN * shortfalls)
    # A column of zeros has a scale of 0, and so gives exactly 0 by either step.
    needed = np.select([sums == 0, means < _LEAST_COLUMN_SIZE], [0, np.inf], needed)

    def by_panel(x: np.ndarray) -> np.ndarray:
        x = np.pad(x[..., 0, :], [(0, 0)] * len(batch) + [(0, -columns % width)])
        return x.reshape(*batch, -1, width).astype(np.float32)

    needed = by_panel(needed).max(-1, keepdims=True)
    if np.median(needed) > _USUAL_DENSITY:
        return None
    signs = _signs((*batch, depth))
    depth_scales *= signs.data[..., None]
    np.multiply(weights, 1 / depth_scales, out=work)
    work *= UNIT / sizes
    pairs = (work[..., start : depth // span * span : span, :] for start in (0, 1))
    terms = np.einsum("...kn,...kn->...n", *pairs, dtype=np.float64)[..., None, :]
    table = by_panel(np.where(sums == 0, 0, sizes / UNIT)), by_panel(-terms), needed
    unused = np.nonzero(depth_sizes[..., 0] == 0)  # a feature that meets only zeros has no say
    depth_scales[unused] = np.where(weights[unused].any(-1, keepdims=True), depth_scales[unused], 0)
    return BalancedWeights(
        ops.Constant(_array(pack_panels(ops.Constant(work), 1, width))),
        signs if even else ops.Constant(depth_scales[..., 0]),
        ops.Constant(np.stack(np.broadcast_arrays(*table), -2)),
    )
