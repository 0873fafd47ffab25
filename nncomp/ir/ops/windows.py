"""Ops that slide a window over the axes after batch and channel: convolution and pooling."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, both, masked
from nncomp.ir.ops.indexing import pad, within
from nncomp.ir.ops.kinds import Reduction, common_dtype, identity, multiply_arrays, product_dtype
from nncomp.ir.ops.reductions import reduce_array
from nncomp.ir.ops.views import Slice
from nncomp.ir.types import NUMBERS, TensorType, computed_as, replaced
from nncomp.ir.value import Value


@dataclass(frozen=True)
class Window:
    """One entry for each spatial axis. Ops keep these as plain fields."""

    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @property
    def spans(self) -> list[int]:
        return [(taps - 1) * dilation + 1 for taps, dilation in zip(self.taps, self.dilations)]

    def result_sizes(self, node: Value, x: Value) -> Shape:
        parts = self.taps, self.strides, self.dilations, self.before, self.after
        fits = x.rank > 2 and all(len(part) == x.rank - 2 for part in parts)
        node.require(fits, "the window needs one size, stride, dilation and padding for each axis")
        positive = min(self.taps + self.strides + self.dilations) > 0
        node.require(positive, "window sizes, strides and dilations must be positive")
        result = []
        for size, taps, stride, dilation, before, after in zip(x.shape[2:], *parts):
            span, padded = (taps - 1) * dilation + 1, before + size + after
            node.require_at_most(0, dims.minimum(before, after), "the padding is negative")
            node.require_at_most(span, padded, "the window is larger than the padded input")
            result.append((padded - span) // stride + 1)
        return tuple(result)

    def source(self, position: Sequence[Dim], tap: Sequence[Dim]) -> Shape:
        parts = zip(position, self.strides, tap, self.dilations, self.before)
        return tuple(p * stride + t * dilation - before for p, stride, t, dilation, before in parts)

    def inside(self, source: Sequence[Dim], sizes: Sequence[Dim]) -> Mask:
        """Whether a source position is in the tensor rather than in its padding."""
        amounts = zip(source, sizes, self.before, self.after)
        return both(*(within([p], [size]) for p, size, *ends in amounts if ends != [0, 0]))

    def arrays(
        self, x: np.ndarray, sizes: Shape, fill: float
    ) -> Iterator[tuple[tuple, np.ndarray]]:
        """Each tap, and what it sees at every position of the result."""
        amounts = zip(dims.static(self.before), dims.static(self.after))
        padded = np.pad(x, [(0, 0), (0, 0), *amounts], constant_values=np.array(fill, x.dtype))
        for tap in itertools.product(*map(range, self.taps)):
            steps = zip(tap, self.dilations, self.strides)
            shifted = padded[
                :, :, *(slice(t * dilation, None, stride) for t, dilation, stride in steps)
            ]
            yield tap, shifted[:, :, *map(slice, sizes)]


class Conv(Reduction):
    """`x` is [batch, channels, ...]; `weights` is [filters, channels / groups, taps...]."""

    x: Value
    weights: Value
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape
    groups: int = 1

    @property
    def window(self) -> Window:
        taps = dims.static(self.weights.shape[2:])
        return Window(taps, self.strides, self.dilations, self.before, self.after)

    def infer(self) -> TensorType:
        sizes = self.window.result_sizes(self, self.x)
        filters, channels = dims.static(self.weights.shape[:2])
        self.require(
            self.groups > 0 and not filters % self.groups, "groups must divide the filters"
        )
        self.require_equal(self.x.shape[1], channels * self.groups, "the channels differ")
        return TensorType(product_dtype(self), (self.x.shape[0], filters, *sizes))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        x, weights = operands
        batch, filters, *sizes = dims.static(self.shape)
        channels, positions = weights.shape[1], math.prod(sizes)
        total = np.zeros(
            (batch, self.groups, filters // self.groups, positions), computed_as(self.dtype)
        )
        for tap, seen in self.window.arrays(x, self.shape[2:], 0):
            matrix = weights[..., *tap].reshape(self.groups, filters // self.groups, channels)
            columns = seen.reshape(batch, self.groups, channels, positions)
            total += multiply_arrays(np.ascontiguousarray(matrix), columns).astype(total.dtype)
        return total.reshape(batch, filters, *sizes)

    @property
    def extents(self) -> Shape:
        return self.weights.shape[1:]

    def term(self, kernel: KernelBuilder, index: Shape, inner: Shape, mask: Mask) -> Expr:
        (batch, output, *position), (channel, *tap) = index, inner
        filters, channels = self.weights.shape[:2]
        channel += output // (filters // self.groups) * channels
        source = self.window.source(position, tap)
        inside = self.window.inside(source, self.x.shape[2:])
        seen = masked(inside, kernel.load(self.x, (batch, channel, *source), both(mask, inside)), 0)
        weight = kernel.load(self.weights, (output, *inner), mask)
        return seen.cast(computed_as(self.dtype)) * weight.cast(computed_as(self.dtype))


class Pool(Reduction):
    """The "max" or "sum" of each window. Padding takes no part."""

    x: Value
    kind: str
    taps: tuple[int, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape
    after: Shape

    @property
    def window(self) -> Window:
        return Window(self.taps, self.strides, self.dilations, self.before, self.after)

    def infer(self) -> TensorType:
        self.require(self.kind in ("max", "sum"), f"there is no pooling {self.kind!r}")
        shape = self.x.shape[:2] + self.window.result_sizes(self, self.x)
        return TensorType(common_dtype(self, self.operands, NUMBERS), shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        views = self.window.arrays(operands[0], self.shape[2:], identity(self.kind, self.dtype))
        return reduce_array(np.stack([seen for _, seen in views]), self.kind, (0,))[0]

    @property
    def combiner(self) -> str:
        return self.kind

    @property
    def extents(self) -> Shape:
        return self.taps

    def term(self, kernel: KernelBuilder, index: Shape, inner: Shape, mask: Mask) -> Expr:
        source = self.window.source(index[2:], inner)
        inside = self.window.inside(source, self.x.shape[2:])
        seen = kernel.load(self.x, (*index[:2], *source), both(mask, inside))
        return masked(inside, seen, identity(self.kind, self.dtype))


def crop_or_pad(x: Value, axis: int, start: Dim, length: Dim) -> Value:
    """`length` elements of an axis from `start`, with zeros where there are none."""
    before, after = dims.maximum(-start, 0), dims.maximum(start + length - x.shape[axis], 0)
    nothing = (0,) * x.rank
    x = pad(x, replaced(nothing, axis, before), replaced(nothing, axis, after))
    return Slice(x, axis, start + before, length)
