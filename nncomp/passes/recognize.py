"""Rules that find GELU, the norms and attention in the ops that exporters spell them with."""

import math
from collections.abc import Iterator

import numpy as np

from nncomp.ir import ops
from nncomp.ir.graph import Graph
from nncomp.ir.ops import Add, Div, MatMul, Mean, Mul, Normalize, Softmax, Sqrt, Sub, Where, scalar
from nncomp.ir.value import Value
from nncomp.passes.engine import has_one_user, rewrite, rule
from nncomp.passes.relative_positions import shift_relative_scores

_DEEPEST = 6  # levels of operands that a pattern looks through


def _is_moderate(factor: float) -> bool:
    return 1e-6 < abs(factor) < 1e6  # moving another could overflow


def _scalings(value: Value) -> Iterator[tuple[Value, float]]:
    """Each `(x, factor)` with `value == x * factor`, starting with the value itself."""
    factor = 1.0
    for _ in range(_DEEPEST):
        yield value, factor
        if not isinstance(value, Mul | Div) or value.left.shape != value.shape:
            return
        number = scalar(value.right)
        if number is None or not _is_moderate(number):
            return
        value, factor = value.left, factor * number if isinstance(value, Mul) else factor / number


def _coefficients(value: Value, x: Value, depth: int = _DEEPEST) -> np.ndarray:
    """The value as a polynomial in `x`, lowest power first; NaN if it is not one."""
    if value is x:
        return np.array([0.0, 1.0])
    if (number := scalar(value)) is not None:
        return np.array([number])
    if not depth or not isinstance(value, Add | Mul | Div):
        return np.array([math.nan])
    left, right = (_coefficients(operand, x, depth - 1) for operand in value.operands)
    if isinstance(value, Div):
        return left / right if len(right) == 1 and right[0] else np.array([math.nan])
    with np.errstate(all="ignore"):
        combine = np.polynomial.polynomial.polyadd if isinstance(value, Add) else np.convolve
        return combine(left, right)


_SLOPE = math.sqrt(2 / math.pi)
_GELU_FORMS = {
    ops.Erf: (ops.Gelu, [0, math.sqrt(0.5)]),
    ops.Tanh: (ops.GeluTanh, [0, _SLOPE, 0, 0.044715 * _SLOPE]),
}


@rule(Mul, commutative=True)
def recognize_gelu(node: Mul) -> Value | None:
    """x * (1 + erf(x / sqrt 2)) or its tanh form, with the half anywhere or still to come."""
    *_, (gate, gate_factor) = _scalings(node.right)
    match gate:
        case Add(ops.Erf(argument) | ops.Tanh(argument) as curve, one) if scalar(one) == 1:
            gelu, expected = _GELU_FORMS[type(curve)]
            for x, factor in _scalings(node.left):
                found = _coefficients(argument, x)
                fits = len(found) == len(expected) and np.allclose(found, expected, 1e-6, 0)
                if fits and x.shape == node.shape:
                    scale = 2 * factor * gate_factor
                    return gelu(x) if scale == 1 else gelu(x) * scale
    return None


@rule(Mul)
def finish_gelu(node: Mul) -> Value | None:
    match node:
        case Mul(Mul(ops.Gelu() | ops.GeluTanh() as x, a), b) if (scalar(a), scalar(b)) == (2, 0.5):
            return ops.broadcast(x, node.shape)
    return None


def _normalized(x: Value, divisor: Value) -> Value | None:
    match divisor:
        case Sqrt(Add(Mean(Mul(a, b), axes), epsilon)) if a is b is x and divisor.rank == x.rank:
            if axes and axes == tuple(range(axes[0], x.rank)) and scalar(epsilon) is not None:
                return Normalize(x, axes[0], scalar(epsilon), centered=False)
    return None


@rule(Div)
def recognize_rms_norm(node: Div) -> Value | None:
    return _normalized(node.left, node.right)


@rule(Mul, commutative=True)
def recognize_rms_norm_by_reciprocal(node: Mul) -> Value | None:
    match node:
        case Mul(x, Div(one, divisor)) if scalar(one) == 1 and node.rank == x.rank:
            return _normalized(x, divisor)
    return None


@rule(Normalize)
def recognize_layer_norm(node: Normalize) -> Value | None:
    """Layer norm is the RMS norm of the distances from the mean."""
    match node:
        case Normalize(Sub(x, Mean(same, axes)), axis, epsilon, False) if same is x:
            return Normalize(x, axis, epsilon) if axes == tuple(range(axis, x.rank)) else None
    return None


def _unscaled(scores: Value) -> tuple[Value, float, np.ndarray | None]:
    """What is scaled, its factor, and a factor for each head, as cosine attention learns."""
    *_, (scores, outer) = _scalings(scores)
    match scores:
        case Mul(x, ops.Constant(data)) if data.size and data.shape[-2:] == (1, 1):
            safe = x.dtype == "float32" and all(map(_is_moderate, data.flat))
            if safe and x.shape == scores.shape:
                *_, (x, inner) = _scalings(x)
                return x, outer * inner, data
    return scores, outer, None


def _is_product(value: Value, depth: int = _DEEPEST) -> bool:
    value, *_ = _unscaled(value)
    if depth and isinstance(value, Add | ops.Reshape):
        return any(_is_product(operand, depth - 1) for operand in value.operands)
    return isinstance(value, MatMul)


def _keeps_shape(node: Value, operand: Value) -> bool:
    sizes = zip(operand.shape, node.shape)
    return node.rank == operand.rank and not any(old == 1 != new for old, new in sizes)


@rule(MatMul)
def recognize_attention(node: MatMul) -> Value | None:
    """softmax(mask(scale * q @ k)) @ v, over the last axis, with or without NaN set to zero."""
    weights, zero_nan = node.left, False
    if not has_one_user(weights):
        return None
    match weights:
        case ops.Reshape(x) if x.shape[-2:] == weights.shape[-2:] and has_one_user(x):
            weights = x  # its heads go back into the batch
    match weights:
        case Where(ops.IsNaN(tested), zero, x) if tested is x and scalar(zero) == 0:
            weights, zero_nan = x if _keeps_shape(weights, x) else weights, True
    if not isinstance(weights, Softmax) or weights.axis != weights.rank - 1:
        return None
    scores, bias, visible, hidden = weights.x, node.like(0), ops.constant(True), -math.inf
    masks: list[Value] = [bias, visible]
    match scores:
        case Where(condition, x, fill) if scalar(fill) is not None and _keeps_shape(scores, x):
            scores, masks[1], hidden = x, condition, scalar(fill)
        case Where(condition, fill, x) if scalar(fill) is not None and _keeps_shape(scores, x):
            scores, masks[1], hidden = x, ops.Not(condition), scalar(fill)
    for _ in range(_DEEPEST):
        match scores:
            case Add(a, b) if _is_product(scores):
                x, term = (a, b) if _is_product(a) and _keeps_shape(scores, a) else (b, a)
                if not _keeps_shape(scores, x):
                    return None
                scores, masks[0] = x, term if masks[0] is bias else masks[0] + term
            case ops.Reshape(x) if x.shape[-2:] == scores.shape[-2:]:  # heads split from the batch
                masks = [
                    ops.reshape(ops.broadcast(mask, scores.shape), x.shape) if mask.rank else mask
                    for mask in masks
                ]
                scores = x
    product, scale, by_head = _unscaled(scores)
    if not isinstance(product, MatMul) or product.shape[:-2] != node.left.shape[:-2]:
        return None
    (*_, (queries, first)), (*_, (keys, second)) = map(_scalings, product.operands)
    keys, scale = ops.swap_last_axes(keys), scale * first * second
    if by_head is not None:
        largest = float(np.abs(by_head).max())  # so that no query outgrows float16
        queries, scale = queries * ops.constant(by_head / largest, queries.dtype), scale * largest
    return ops.Attention(queries, keys, node.right, masks[0], masks[1], scale, hidden, zero_nan)


RULES = (
    recognize_gelu,
    finish_gelu,
    recognize_rms_norm,
    recognize_rms_norm_by_reciprocal,
    recognize_layer_norm,
    shift_relative_scores,
    recognize_attention,
)


def recognize(graph: Graph) -> Graph:
    """Replace GELU, layer norm, RMS norm and attention with single ops."""
    return rewrite(graph, RULES)
