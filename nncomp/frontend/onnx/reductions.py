"""Converters for reductions and matrix products."""

import functools
import math
from collections.abc import Callable, Sequence

from nncomp.frontend.onnx import computed_axes
from nncomp.frontend.onnx.node import Node, converts
from nncomp.ir import ops
from nncomp.ir.ops.elementwise import in_floats
from nncomp.ir.ops.factoring import FactorLU, signed_pivots
from nncomp.ir.ops.stretching import stretchable, stretched
from nncomp.ir.value import Value


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    peak = ops.reduce(x, "max", axes)
    peak = ops.Where(ops.Abs(peak) < math.inf, peak, peak.like(0))  # inf - inf would be NaN
    return ops.Log(ops.reduce(ops.Exp(x - peak), "sum", axes)) + peak


_REDUCTIONS: dict[str, Callable[[Value, Sequence[int]], Value]] = {
    "ReduceSum": lambda x, axes: ops.reduce(x, "sum", axes),
    "ReduceProd": lambda x, axes: ops.reduce(x, "product", axes),
    "ReduceMax": lambda x, axes: ops.reduce(x, "max", axes),
    "ReduceMin": lambda x, axes: ops.reduce(x, "min", axes),
    "ReduceMean": lambda x, axes: ops.reduce(x, "mean", axes),
    "ReduceSumSquare": lambda x, axes: ops.reduce(x * x, "sum", axes),
    "ReduceL1": lambda x, axes: ops.reduce(ops.Abs(x), "sum", axes),
    "ReduceL2": lambda x, axes: ops.Sqrt(ops.reduce((wide := in_floats(x)) * wide, "sum", axes)),
    "ReduceLogSum": lambda x, axes: ops.Log(ops.reduce(in_floats(x), "sum", axes)),
    "ReduceLogSumExp": lambda x, axes: _log_sum_exp(in_floats(x), axes),
}


def _drop_axes(node: Node, x: Value, axes: Sequence[int]) -> Value:
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    return x if node.get("keepdims", 1) else ops.reshape(x, kept)


@converts(*_REDUCTIONS)
def reduce(node: Node, x: Value, axes: Value | None = None) -> Value:
    if axes and computed_axes.are_computed(node, axes):
        y = _REDUCTIONS[node.op_type](*computed_axes.split_for_reducing(node, x, axes))
        y = ops.cast(ops.Reshape(y, y.shape[::2]), x.dtype)
        return y if node.get("keepdims", 1) else computed_axes.squeezed(node, y, axes)
    chosen = node.axes(axes, x.rank) or ([] if node.get("noop_with_empty_axes") else range(x.rank))
    return _drop_axes(node, ops.cast(_REDUCTIONS[node.op_type](x, chosen), x.dtype), chosen)


@converts("ArgMax", "ArgMin")
def position_of_extreme(node: Node, x: Value) -> Value:
    axis, kind, last = node.axis(x.rank), node.op_type[3:].lower(), node.get("select_last_index")
    return _drop_axes(node, ops.position_of_extreme(x, kind, axis, bool(last)), [axis])


@converts("MatMul")
def matmul(node: Node, left: Value, right: Value) -> Value:
    return any_rank(node, left, right, ops.MatMul)


def any_rank(
    node: Node, left: Value, right: Value, multiply: Callable[[Value, Value], Value]
) -> Value:
    """A vector counts as one row on the left, and as one column on the right."""
    left, right = node.together(left, right, kept=2)
    product = multiply(
        ops.reshape(left, (1, *left.shape)) if left.rank == 1 else left,
        ops.reshape(right, (*right.shape, 1)) if right.rank == 1 else right,
    )
    sides = zip(product.shape[-2:], (left, right))
    return ops.reshape(product, [*product.shape[:-2], *(size for size, x in sides if x.rank > 1)])


@converts("Gemm")
def gemm(node: Node, left: Value, right: Value, bias: Value | None = None) -> Value:
    left = ops.swap_last_axes(left) if node.get("transA") and left.rank > 1 else left
    right = ops.Transpose(right, (1, 0) if node.get("transB") else (0, 1))
    terms = [(product := matmul(node, left, right), node.get("alpha", 1))]
    if bias and (beta := node.get("beta", 1)):
        terms.append((stretched(stretchable(bias, product.shape), product.shape), beta))
    if any(factor != 1 for _, factor in terms):  # an integer is cut short only once, at the end
        terms = [(in_floats(x), factor) for x, factor in terms]
    scaled = (x if factor == 1 else x * factor for x, factor in terms)
    return ops.cast(functools.reduce(ops.Add, scaled), product.dtype)


@converts("Einsum")
def einsum(node: Node, *operands: Value) -> Value:
    return ops.einsum(node.attributes["equation"], operands, node.translation.broadcasting.meet)


@converts("Det")
def determinant(node: Node, x: Value) -> Value:
    factors = FactorLU(ops.widened(x))
    factors.require_equal(x.shape[-2], x.shape[-1], "the matrices must be square")
    return ops.cast(ops.pick(ops.reduce(signed_pivots(factors), "product", [-1]), -1, 0), x.dtype)
