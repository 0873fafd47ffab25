"""Scales that are carried along, so that a whole epilogue becomes one FMA for each tensor in it."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from nncomp.ir import ops
from nncomp.ir.ops.byte_images import ScaleAdd
from nncomp.ir.value import Value


@dataclass(frozen=True)
class Bytes:
    """An image whose elements are (x - zero) * scales, with a scale for each channel."""

    x: Value
    scales: np.ndarray
    zero: int

    def as_affine(self) -> Affine:
        return Affine(((self.x, self.scales),), -self.zero * self.scales)


@dataclass(frozen=True)
class Affine:
    """A sum of images times factors, plus an offset, and then clipped. Arrays are by channel."""

    terms: tuple[tuple[Value, np.ndarray], ...]
    offset: np.ndarray
    low: float = -math.inf
    high: float = math.inf

    @staticmethod
    def of(x: Value, factors: np.ndarray | None = None) -> Affine:
        return Affine(((x, np.ones(1) if factors is None else factors),), np.zeros(1))

    @property
    def is_clipped(self) -> bool:
        return (self.low, self.high) != (-math.inf, math.inf)

    def plus(self, other: Affine | np.ndarray) -> Affine:
        if isinstance(other, np.ndarray):
            return replace(self, offset=self.offset + other)
        return Affine(self.terms + other.terms, self.offset + other.offset)

    def _constant(self, by_channel: np.ndarray) -> Value:
        shape = (1, -1, *[1] * (self.terms[0][0].rank - 2))
        same = (by_channel == by_channel[0]).all()
        return ops.constant(by_channel[0] if same else by_channel.reshape(shape), "float32")

    def _sum(self, scales: np.ndarray, shift: float) -> Value:
        """Stored bytes come last, so that every step follows the product in its epilogue."""
        total = self._constant(self.offset / scales + shift)
        for x, factors in sorted(self.terms, key=lambda term: term[0].dtype == "uint8"):
            total = ScaleAdd(x, self._constant(factors / scales), total)
        return total

    def as_floats(self) -> Value:
        low, high = (x if math.isfinite(x) else None for x in (self.low, self.high))
        return ops.clip(self._sum(np.ones(1), 0), low, high)

    def as_bytes(self, scales: np.ndarray, zero: int) -> Bytes:
        """The cast truncates and saturates, which mostly does the clipping too."""
        shift = zero + 0.5
        steps, low, high = self._sum(scales, shift), self.low / scales, self.high / scales
        if (low + shift >= 1).any():
            steps = ops.Maximum(steps, self._constant(low + shift))
        if (high + shift < 255).any():
            steps = ops.Minimum(steps, self._constant(high + shift))
        return Bytes(ops.Cast(steps, "uint8"), scales, zero)
