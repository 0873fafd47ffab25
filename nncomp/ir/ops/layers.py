"""Softmax, the norms and attention: composites that schedules treat as a whole."""

import math

import numpy as np

from nncomp.ir.ops.elementwise import Exp, IsNaN, Log, Sqrt, Where, cast, widened
from nncomp.ir.ops.kinds import Composite, broadcast_shapes, common_dtype
from nncomp.ir.ops.reductions import reduce
from nncomp.ir.ops.views import swap_last_axes
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value


def _softmax(x: np.ndarray, axis: int) -> np.ndarray:
    powers = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return powers / powers.sum(axis, np.float64, keepdims=True).astype(x.dtype)


class Softmax(Composite):
    x: Value
    axis: int

    def infer(self) -> TensorType:
        self.require(0 <= self.axis < self.x.rank, "the axis is not valid")
        return TensorType(common_dtype(self, self.operands), self.x.shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return _softmax(operands[0], self.axis)

    def decompose(self) -> Value:
        x = widened(self.x)
        powers = Exp(x - reduce(x, "max", [self.axis]))
        return cast(powers / reduce(powers, "sum", [self.axis]), self.dtype)


class LogSoftmax(Composite):
    x: Value
    axis: int

    def infer(self) -> TensorType:
        return Softmax(self.x, self.axis).type

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        shifted = operands[0] - operands[0].max(self.axis, keepdims=True, initial=-np.inf)
        return shifted - np.log(np.exp(shifted).sum(self.axis, np.float64, keepdims=True))

    def decompose(self) -> Value:
        x = widened(self.x)
        shifted = x - reduce(x, "max", [self.axis])
        return cast(shifted - Log(reduce(Exp(shifted), "sum", [self.axis])), self.dtype)


class Normalize(Composite):
    """Layer norm over the axes from `axis` on, or RMS norm if not `centered`.

    Scale and bias are ordinary ops after it, which fuse into its kernel.
    """

    x: Value
    axis: int
    epsilon: float
    centered: bool = True

    def infer(self) -> TensorType:
        self.require(0 <= self.axis < self.x.rank, "the axis is not valid")
        return TensorType(common_dtype(self, self.operands), self.x.shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        x, axes = operands[0].astype(np.float64), tuple(range(self.axis, self.rank))
        count = math.prod(x.shape[self.axis :])
        x = x - x.sum(axes, keepdims=True) / count if self.centered else x
        return x / np.sqrt((x * x).sum(axes, keepdims=True) / count + self.epsilon)

    def decompose(self) -> Value:
        x, axes = widened(self.x), range(self.axis, self.rank)
        if self.centered:
            x = x - reduce(x, "mean", axes)
            x = x - reduce(x, "mean", axes)  # what rounding left of a mean far from zero
        return cast(x / Sqrt(reduce(x * x, "mean", axes) + self.epsilon), self.dtype)


class Attention(Composite):
    """softmax(where(visible, scale * queries @ keys^T + bias, hidden_score)) @ values.

    Leading axes broadcast. With `zero_hidden`, a row whose scores are all -inf gives zeros. With
    `zero_nan`, so does any row whose softmax is NaN.
    """

    queries: Value  # [..., queries, depth]
    keys: Value  # [..., keys, depth]
    values: Value  # [..., keys, width]
    bias: Value  # broadcasts to [..., queries, keys], as does `visible`
    visible: Value
    scale: float
    hidden_score: float = -math.inf
    zero_nan: bool = False
    zero_hidden: bool = False

    def infer(self) -> TensorType:
        queries, keys, values = self.queries.shape, self.keys.shape, self.values.shape
        self.require(min(map(len, (queries, keys, values))) >= 2, "a rank is below 2")
        self.require(self.visible.dtype == "bool", "the mask must be boolean")
        self.require_equal(queries[-1], keys[-1], "queries and keys differ in depth")
        self.require_equal(keys[-2], values[-2], "keys and values differ in number")
        batch = broadcast_shapes(self, queries[:-2], keys[:-2], values[:-2])
        scores = (*batch, queries[-2], keys[-2])
        widest = broadcast_shapes(self, scores, self.bias.shape, self.visible.shape)
        grows = len(widest) > len(scores) or any(a == 1 != b for a, b in zip(scores, widest))
        self.require(not grows, "a mask is larger than the scores")
        return TensorType(common_dtype(self, self.operands[:4]), (*batch, queries[-2], values[-1]))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        queries, keys, values, bias, visible = operands
        scores = queries @ np.swapaxes(keys, -1, -2) * self.scale + bias
        weights = _softmax(scores := np.where(visible, scores, self.hidden_score), -1)
        if self.zero_hidden:
            weights = np.where(np.isneginf(scores).all(-1, keepdims=True), 0, weights)
        return (np.where(np.isnan(weights), 0, weights) if self.zero_nan else weights) @ values

    def decompose(self) -> Value:
        scores = self.queries @ swap_last_axes(self.keys) * self.scale + self.bias
        scores = Where(self.visible, scores, scores.like(self.hidden_score))
        weights: Value = Softmax(scores, scores.rank - 1)
        if self.zero_hidden:
            is_hidden = reduce(scores, "max", [scores.rank - 1]) <= -math.inf
            weights = Where(is_hidden, weights.like(0), weights)
        if self.zero_nan:
            weights = Where(IsNaN(weights), weights.like(0), weights)
        return weights @ self.values
