"""Passes that move work into the weights."""

import contextlib
from collections.abc import Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.evaluator import evaluate_node
from nncomp.ir.graph import Graph, walk
from nncomp.ir.ops import Add, Constant, Conv, MatMul, Mul
from nncomp.ir.value import Value
from nncomp.passes.engine import has_one_user, rewrite, rule
from nncomp.runtime.errors import InputError

_MOST_GROWTH = 256  # padding one column to a panel, of weights that a transform has enlarged


def _channel_axis(y: Value) -> int | None:
    """The axis of the result that the weights' columns or filters give, if it has weights."""
    match y:
        case MatMul(_, Constant()) if y.dtype == "float32" and has_one_user(y):
            return y.rank - 1
        case Conv(_, Constant()) if y.dtype == "float32" and has_one_user(y):
            return 1
    return None


def _per_channel(y: Value, constant: Value) -> np.ndarray | None:
    """The constant's finite elements, if it varies along nothing but the channels of `y`."""
    axis = _channel_axis(y)
    if axis is None or not isinstance(constant, Constant) or constant.rank > y.rank:
        return None
    sizes = enumerate(constant.shape, y.rank - constant.rank)
    fits = all(size == 1 or (position, size) == (axis, y.shape[axis]) for position, size in sizes)
    return constant.data.reshape(-1) if fits and np.isfinite(constant.data).all() else None


def _scaled(y: Value, scale: np.ndarray) -> Value | None:
    x, weights = y.operands
    assert isinstance(weights, Constant)
    with np.errstate(all="ignore"):
        data = weights.data * (
            scale.reshape(-1, *[1] * (y.rank - 1)) if isinstance(y, Conv) else scale
        )
    return (
        y.rebuilt([x, Constant(data)])
        if has_one_user(weights) and np.isfinite(data).all()
        else None
    )


@rule(Mul)
def fold_scale_into_weights(node: Mul) -> Value | None:
    """(x @ w + b) * s -> x @ (w * s) + b * s. Batch norm arrives here as a scale and a bias."""
    y, bias = node.left, None
    if isinstance(y, Add) and has_one_user(y) and _per_channel(y.left, y.right) is not None:
        bias, y = y.right, y.left
    if (scale := _per_channel(y, node.right)) is None or (scaled := _scaled(y, scale)) is None:
        return None
    return scaled if bias is None else scaled + computed(bias * node.right)


@rule(Add)
def merge_biases(node: Add) -> Value | None:
    match node:
        case Add(Add(y, first) as inner, second) if has_one_user(inner):
            if _per_channel(y, first) is not None and _per_channel(y, second) is not None:
                return y + computed(first + second)
    return None


def fold_scales(graph: Graph) -> Graph:
    """Fold constant scales and batch norm into the weights before them."""
    return rewrite(graph, [fold_scale_into_weights, merge_biases])


def computed(root: Value) -> Constant:
    arrays: dict[Value, np.ndarray] = {}
    for value in walk([root]):
        operands = [arrays[operand] for operand in value.operands]
        arrays[value] = (
            value.data if isinstance(value, Constant) else evaluate_node(value, operands)
        )
    return Constant(arrays[root], root.type.layout)


def is_worth_computing(roots: Sequence[Value]) -> bool:
    """Whether they follow from constants alone, and do not dwarf them."""
    if not all(root.follows_from_constants for root in roots):
        return False
    values = walk(roots)
    if any(isinstance(x, ops.Bind | ops.Serial) for x in values):
        return False
    stored = sum(x.data.size for x in values if isinstance(x, Constant))
    return max(dims.typical(x.type.size) for x in values) <= _MOST_GROWTH * stored


def pack_weights(graph: Graph) -> Graph:
    """Do now the packing that schedules asked for, wherever it is of constants."""

    def change(_: Value, value: Value) -> Value:
        with contextlib.suppress(InputError):  # it stays an error at run time
            if isinstance(value, ops.Store) and is_worth_computing([value]):
                return computed(value)
        return value

    return graph.map(change)
