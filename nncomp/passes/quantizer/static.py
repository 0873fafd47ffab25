"""Static scales: convolutions read and write bytes, on the ranges that calibration has seen.

    relu(conv(x, w) + b + shortcut)   ->   uint8(conv(bytes, integers) * m + bytes * n + c)

Each channel of an image has its own scale, which the weights that read it absorb.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Set
from dataclasses import dataclass, replace

import numpy as np

from nncomp.ir import ops
from nncomp.ir.graph import Graph
from nncomp.ir.ops.byte_images import SumOfBytes
from nncomp.ir.value import Value
from nncomp.passes.quantizer.affine import Affine, Bytes
from nncomp.passes.quantizer.images import Images, has_narrow_groups, selects
from nncomp.passes.quantizer.keys import value_keys
from nncomp.passes.settings import Quantization, current_target
from nncomp.schedules.cpu import chained

_FINEST = 1 / 16  # of a channel's step, against the widest channel's
_MOST_SPREAD = 8  # the largest sample over the usual one, which then keeps five bits
_NEXT_TO_NOTHING = 1e-20


@dataclass(frozen=True)
class Ranges:
    """What calibration has seen in each channel of an image."""

    lowest: np.ndarray
    highest: np.ndarray
    mean: np.ndarray
    count: int  # of elements in one channel
    samples: int  # in which the image was not all but 0
    log_peaks: float  # the sum over those of the logarithm of the largest magnitude

    @staticmethod
    def of_sample(lowest: np.ndarray, highest: np.ndarray, total: np.ndarray, count: int) -> Ranges:
        peak = max(highest.max(), -lowest.min())
        peaks = (1, math.log(peak)) if peak > _NEXT_TO_NOTHING else (0, 0.0)
        return Ranges(lowest, highest, total / count, count, *peaks)

    def joined(self, other: Ranges) -> Ranges:
        count = self.count + other.count
        return Ranges(
            np.minimum(self.lowest, other.lowest),
            np.maximum(self.highest, other.highest),
            self.mean + (other.mean - self.mean) * (other.count / count),
            count,
            self.samples + other.samples,
            self.log_peaks + other.log_peaks,
        )

    def scales_and_zero(self) -> tuple[np.ndarray, int]:
        """A quiet channel's scale is midway to the widest one's, since other data may excite it."""
        below, above = np.maximum(-self.lowest, 0), np.maximum(self.highest, 0)
        zero = min(int(np.ceil(255 * below.max() / (below.max() + above.max() or 1))), 254)
        needed = np.maximum(below / max(zero, 1), above / (255 - zero))
        widest = needed.max()
        return np.maximum(np.sqrt(needed * widest), widest * _FINEST), zero

    @property
    def is_usable(self) -> bool:
        """Not if the image was always 0, nor if a few samples dwarf the usual one."""
        peak = max(self.highest.max(), -self.lowest.min())
        return bool(self.samples and peak <= _MOST_SPREAD * math.exp(self.log_peaks / self.samples))


def calibrated_images(graph: Graph, options: Quantization) -> tuple[Images, dict[Value, Ranges]]:
    keys = value_keys(graph) if options.convs else {}
    known = {x: options.ranges[key] for x, key in keys.items() if key in options.ranges}
    known = {x: ranges for x, ranges in known.items() if ranges.is_usable}

    def may_round(conv: ops.Conv) -> bool:
        return conv.x in known and keys[conv] in options.convs and not options.keeps(conv.name)

    return Images(graph, may_round), known


def with_static_scales(graph: Graph, options: Quantization) -> Graph:
    images, known = calibrated_images(graph, options)
    if not images.convs:
        return graph
    ranges = {x: known[x] for x in images.narrow if x in known}
    shared = ranges.keys() & images.derived.keys()
    return graph.map(_Rewriter(graph, images.convs, ranges, shared).change)


def conv_alone(conv: ops.Conv, ranges: Ranges) -> Value:
    """The convolution on static scales, between tensors of floats."""
    x = Affine.of(conv.x).as_bytes(*ranges.scales_and_zero())
    return _convolved(conv, x, ranges.mean).as_floats()


class _Rewriter:
    """Each value gets a form in floats, which dies unless an output or another layer needs it."""

    def __init__(
        self,
        graph: Graph,
        convs: Collection[Value],
        ranges: Mapping[Value, Ranges],
        shared: Set[Value],
    ) -> None:
        self.graph, self.convs, self.ranges, self.shared = graph, convs, ranges, shared
        self.outputs = set(graph.outputs.values())
        self.affines: dict[Value, Affine] = {}
        self.bytes: dict[Value, Bytes] = {
            x: Affine.of(x).as_bytes(*ranges[x].scales_and_zero())
            for x in graph.inputs
            if x in ranges
        }

    def change(self, old: Value, value: Value) -> Value:
        if moved := self._moved(old):
            self.bytes[old] = moved
            return moved.as_affine().as_floats()
        if not isinstance(old, ops.Conv):  # one that is kept in float reads floats
            operands = zip(old.operands, value.operands)
            value = value.rebuilt([self._floats(x, new) for x, new in operands])
        if affine := self._affine(old, value):
            self.affines[old], value = affine, affine.as_floats()
        if old in self.ranges:
            scales, zero = self.ranges[old].scales_and_zero()
            made = (affine or Affine.of(value)).as_bytes(scales, zero)
            # For a lone reader that is no epilogue, fusion would widen them before the store.
            lone = [x.op for x in self.graph.users[old]] == ["Concat"]
            self.bytes[old] = replace(made, x=ops.Store(made.x)) if lone else made
        return value

    def _moved(self, old: Value) -> Bytes | None:
        """What only moves elements moves the bytes, and rounds nothing again."""
        if selects(old) and old.operands[0] in self.shared:
            source = self.bytes[old.operands[0]]
            fill = [source.x.like(source.zero)] if isinstance(old, ops.Pad) else []
            return replace(source, x=old.rebuilt([source.x, *fill]))
        if isinstance(old, ops.Concat) and old.axis == 1 and set(old.pieces) <= self.shared:
            pieces = [self.bytes[x] for x in old.pieces]
            if len({x.zero for x in pieces}) == 1:
                scales = np.concatenate([x.scales for x in pieces])
                return Bytes(old.rebuilt([x.x for x in pieces]), scales, pieces[0].zero)
        return None

    def _floats(self, old: Value, new: Value) -> Value:
        return self.bytes[old].as_affine().as_floats() if old in self.shared else new

    def _affine(self, old: Value, value: Value) -> Affine | None:
        def operand(at: int) -> Affine | None:
            if (x := old.operands[at]) in self.shared:
                return self.bytes[x].as_affine()
            alone = len(self.graph.users[x]) == 1 and x not in self.outputs
            return self.affines.get(x) if alone else None

        match old:
            case ops.Conv(x) if old in self.convs:
                return _convolved(old, self.bytes[x], self.ranges[x].mean)
            case ops.Pool(x, "sum") if x in self.shared:
                source = self.bytes[x]
                sums = SumOfBytes(
                    source.x,
                    "sum",
                    old.taps,
                    old.strides,
                    old.dilations,
                    old.before,
                    old.after,
                    source.zero,
                )
                return Affine.of(sums, source.scales)
            case ops.Mean(x, axes) if x in self.shared and 1 not in axes:
                source = self.bytes[x]
                means = old.rebuilt([ops.Cast(source.x, "float32")])
                return replace(source, x=means).as_affine()
            case ops.Add(left, _) if left.shape == old.shape:
                return _added(old, value, operand)
            case ops.Maximum(x, limit) | ops.Minimum(x, limit) if x.shape == old.shape:
                if (bound := ops.scalar(limit)) is None or not (inner := operand(0)):
                    return None
                side = "low" if isinstance(old, ops.Maximum) else "high"
                return replace(inner, **{side: bound}) if inner.low <= bound <= inner.high else None
        return None


def _added(old: Value, new: Value, operand: Callable[[int], Affine | None]) -> Affine | None:
    left, right = (x if x and not x.is_clipped else None for x in map(operand, (0, 1)))
    other = old.operands[1]
    if isinstance(other, ops.Constant):
        sizes = enumerate(other.shape, old.rank - other.rank)
        by_channel = all(size == 1 or axis == 1 for axis, size in sizes)
        fits = by_channel and np.isfinite(other.data).all()
        return left.plus(other.data.ravel()) if left and fits else None
    if other.shape != old.shape or not (left or right):
        return None
    return (left or Affine.of(new.operands[0])).plus(right or Affine.of(new.operands[1]))


def _convolved(conv: ops.Conv, x: Bytes, mean: np.ndarray) -> Affine:
    assert isinstance(conv.weights, ops.Constant)
    shape, ones = conv.weights.data.shape, (1,) * (conv.rank - 2)

    def by_weight(by_channel: np.ndarray) -> np.ndarray:
        grouped = by_channel.astype(np.float32).reshape(conv.groups, -1, *ones)
        return grouped.repeat(shape[0] // conv.groups, 0)

    def by_filter(weights: np.ndarray) -> np.ndarray:
        return weights.reshape(shape[0], -1)

    weights = conv.weights.data * by_weight(x.scales)
    if has_narrow_groups(conv):
        centered = ops.Cast(x.x, "float32")
        return Affine.of(
            conv.rebuilt([centered - x.zero if x.zero else centered, ops.Constant(weights)])
        )
    if chained.wants_chains(conv, current_target()):  # rounding moves each weight by up to a half
        room = chained.LARGEST_REACH - chained.CHAIN_WEIGHTS / 2
        scales = chained.reaches(conv, x.x, ops.Constant(weights)) / room
    else:
        scales = np.abs(by_filter(weights)).max(1) / 127
    scales = np.maximum(scales, np.finfo(np.float32).tiny)
    levels = weights / scales.reshape(-1, 1, *ones)
    integers = np.rint(levels)
    # The bias makes up for what rounding the weights does to the mean.
    lost = by_filter((levels - integers) * by_weight(mean / x.scales)).sum(1, np.float64)
    offset = (lost - x.zero * by_filter(integers).sum(1, np.float64)) * scales
    nothing, padded = (0,) * len(ones), x.x
    if any(amount != 0 for amount in (*conv.before, *conv.after)):
        padded = ops.Pad(x.x, x.x.like(x.zero), (0, 0, *conv.before), (0, 0, *conv.after))
    filters = ops.Constant(integers.astype(np.int8))
    sums = replace(conv, x=padded, weights=filters, before=nothing, after=nothing)
    return Affine(((sums, scales),), offset)
