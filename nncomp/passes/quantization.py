"""Finds the integer arithmetic in a graph that dequantises, computes in floats and quantises."""

from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph
from nncomp.ir.ops import Constant, Conv, Dequantize, MatMul, Quantize, scalar
from nncomp.ir.types import INT8S
from nncomp.ir.value import Value
from nncomp.passes.cleanup import fold_constants
from nncomp.passes.engine import has_one_user, rewrite, rule
from nncomp.passes.weight_only_quantization import keep_table_quantized, keep_weights_quantized

_DEEPEST_PRODUCT = 1 << 15  # 255 * 255 times this still fits in int32


@rule(Dequantize)
def store_unsigned(node: Dequantize) -> Value | None:
    """Products want uint8 on the left, and then every reader can share that one tensor."""
    match node:
        case Dequantize(Quantize(x, scale, zero) as q) if q.dtype == "int8":
            unsigned = Quantize(x, scale, ops.with_sign(zero, "uint8"))
            return node.rebuilt([unsigned, node.scale, ops.with_sign(node.zero, "uint8")])
    return None


def _is_uniform(x: Dequantize) -> bool:
    return x.scale.rank == x.zero.rank == 0 and (scalar(x.scale) or 0) > 0


@rule(ops.View, ops.Pool)
def move_integers(node: ops.View | ops.Pool) -> Value | None:
    """What only selects elements can select the integers."""
    source = node.x
    if not isinstance(source, Dequantize) or getattr(node, "kind", "max") != "max":
        return None
    if _is_uniform(source):
        return Dequantize(node.rebuilt([source.x]), source.scale, source.zero)
    if isinstance(node, ops.Transpose) and not source.block:
        full = (ops.reshape(x, (1,) * (node.rank - x.rank) + x.shape) for x in source.operands)
        x, scale, zero = (_transposed(node, x) for x in full)
        return Dequantize(x, scale, zero)
    return None


def _transposed(node: ops.Transpose, x: Value) -> Value:
    moved = node.rebuilt([x])
    match x:
        case Constant(data) | ops.Reshape(Constant(data)):
            return Constant(data.reshape(dims.static(x.shape)).transpose(node.permutation))
    return moved


@rule(Quantize)
def drop_round_trip(node: Quantize) -> Value | None:
    match node:
        case Quantize(Dequantize(x, scale, zero) as inner) if (
            _is_uniform(inner) and x.dtype in INT8S
        ):
            same = scalar(scale) == scalar(node.scale) and scalar(zero) == scalar(node.zero)
            if same and x.dtype == node.dtype and scalar(zero) is not None:
                return ops.broadcast(x, node.shape) if scale.dtype == "float32" else None
    return None


def _varies_only_along(x: Dequantize, axes: set[int]) -> bool:
    return not x.block and all(
        size == 1 or axis in axes
        for parameter in (x.scale, x.zero)
        for axis, size in enumerate(parameter.shape, x.rank - parameter.rank)
    )


@rule(MatMul, Conv)
def multiply_integers(node: MatMul | Conv) -> Value | None:
    left, right = node.operands
    if not (isinstance(left, Dequantize) and isinstance(right, Dequantize)):
        return None
    depth = dims.product(node.extents)
    if {left.x.dtype, right.x.dtype} - set(INT8S) or not dims.at_most(depth, _DEEPEST_PRODUCT):
        return None
    if isinstance(node, MatMul):
        free = set(range(left.rank - 1)), set(range(right.rank)) - {right.rank - 2}
    elif node.weights.shape[1] != 1 or node.groups == 1:
        free = set(), {0}
    else:  # depthwise has no depth to pack, and is faster in floats
        return None
    if not all(map(_varies_only_along, (left, right), free)):
        return None
    scale = ops.widened(left.scale) * ops.widened(right.scale)
    total = ops.integer_product(node.rebuilt([left.x, right.x]), left.zero, right.zero)
    scale = ops.along(scale, 1, node.rank) if isinstance(node, Conv) else scale
    return ops.cast(ops.cast(total, scale.dtype) * scale, node.dtype)


@rule(Dequantize)
def round_in_floats(node: Dequantize) -> Value | None:
    """Bytes that nothing else reads need not be made. As in their cast, a NaN becomes 0."""
    match node:
        case Dequantize(Quantize(x, scale, zero) as q) if q.dtype == "uint8" and has_one_user(q):
            if x.dtype == node.dtype == "float32" and not node.block:
                steps = ops.Round(x / scale) + ops.cast(zero, x.dtype)
                steps = ops.Where(steps > 0, steps, x.like(0))
                steps = ops.Where(steps < 255, steps, x.like(255))
                return (steps - ops.cast(node.zero, x.dtype)) * node.scale
    return None


@rule(Quantize, Dequantize)
def expand_quantization(node: Quantize | Dequantize) -> Value:
    return node.decompose()


def find_integer_products(graph: Graph) -> Graph:
    """Multiply quantised operands as integers, and keep other quantised weights small.

    What remains becomes plain arithmetic.
    """
    if not any(isinstance(value, Quantize | Dequantize) for value in graph.values):
        return graph
    graph = rewrite(graph, [store_unsigned, move_integers, drop_round_trip])
    keeping = keep_table_quantized, keep_weights_quantized  # a tied table is then not shared
    for each in (multiply_integers, *keeping, round_in_floats, expand_quantization):
        graph = rewrite(graph, [each])
    return fold_constants(graph)
