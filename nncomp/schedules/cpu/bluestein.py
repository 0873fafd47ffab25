"""Bluestein's FFT for a symbolic length: a convolution, by transforms of a power of two.

That power is found at run time, and the tensors have room for the largest that it could be. The
convolution takes its terms in any order, so nothing reverses their bits.
"""

import math
from collections.abc import Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import lane
from nncomp.ir.ops.fourier import complex_product
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu.fft import Complex

_BLOCK = 32  # points that the butterflies leave to a transform of static length
_EXPONENT = 0x7FF << 52  # its bits in a float64


class Butterflies(ops.Serial):
    """These are the radix-2 stages that join points `_BLOCK` or more apart, in the first `size`.

    Forward they come before the blocks' own transforms, and inverse after them. Entry `half + j`
    of `twiddles` is for pair `j` of the stage whose pairs lie `half` apart.
    """

    x: Value  # [signals, 2, room]
    twiddles: Value  # [2, room]
    size: Value
    inverse: bool

    def infer(self) -> TensorType:
        return TensorType(self.x.dtype, self.x.shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (y, twiddles), size = (x[..., 0, :] + 1j * x[..., 1, :] for x in operands[:2]), operands[2]
        halves = [_BLOCK << stage for stage in range((int(size) // _BLOCK).bit_length() - 1)]
        for half in halves if self.inverse else reversed(halves):
            a, b = y[:, :size].reshape(len(y), size // half // 2, 2, half).transpose(2, 0, 1, 3)
            w = twiddles[half : 2 * half]
            pair = (a + b * w.conj(), a - b * w.conj()) if self.inverse else (a + b, (a - b) * w)
            y[:, :size] = np.stack(pair, 2).reshape(len(y), size)
        return np.stack([y.real, y.imag], 1)

    def contiguous_axes(self) -> Sequence[int | None]:
        return [None, None, None]

    def vector_axis(self) -> int:  # type: ignore[override]
        return 2

    def emit(self, kernel: KernelBuilder) -> None:
        (signals, _, room), lanes = self.shape, kernel.target.lanes
        with kernel.parallel([signals], 4 * self.type.size) as (signal,):
            with kernel.loop(2) as part:
                for at, mask in kernel.vectors(room, lanes):
                    index = signal, part, at
                    kernel.store(index, kernel.load(self.x, index, mask), mask)
            size = kernel.load(self.size, ())
            half = kernel.variable(expressions.index(_BLOCK) if self.inverse else size >> 1)
            going, pairs = kernel.variable(size > _BLOCK), kernel.bind(size / (2 * lanes), room)
            with kernel.loop(64, going):
                with kernel.loop(pairs) as step:
                    pair = kernel.let(expressions.index(step * lanes))
                    within = kernel.let(pair & (half - 1))
                    places = pair * 2 - within, pair * 2 - within + half, half + within
                    low, high, at = (kernel.bind(x, room) + lane(lanes) for x in places)
                    w = Complex(*(kernel.load(self.twiddles, (part, at)) for part in range(2)))
                    self._join(kernel, signal, low, high, w)
                kernel.assign(half, half << 1 if self.inverse else half >> 1)
                kernel.assign(going, (half >= _BLOCK) & (half < size))

    def _join(self, kernel: KernelBuilder, signal: Dim, low: Dim, high: Dim, w: Complex) -> None:
        a, b = (Complex(*(kernel.stored((signal, n, at)) for n in range(2))) for at in (low, high))
        b = (b * w.conjugate()).let(kernel) if self.inverse else b
        difference = (a - b).let(kernel)
        for at, y in ((low, a + b), (high, difference if self.inverse else difference * w)):
            kernel.store((signal, 0, at), y.real)
            kernel.store((signal, 1, at), y.imaginary)


def _power_below(x: Value) -> Value:
    """Gives the largest power of two that is at most a positive integer, in float64."""
    word = ops.Bitcast(ops.cast(x, "float64"), "int64")
    return ops.Bitcast(word & _EXPONENT, "float64")


def _on_circle(angles: Value, dtype: str) -> Value:
    """Gives [2, angles]. Each is under half a turn, where a float32 still has its digits."""
    row = ops.cast(ops.Reshape(angles, (1, *angles.shape)), dtype)
    return ops.Store(ops.Concat(tuple(ops.LibraryFunction(row, f) for f in ("cos", "sin")), 0))


def any_length(node: ops.Fourier, target: Target, choices: Choices) -> Value | None:
    if isinstance(length := node.length, int):
        return None
    blocks, whole = 4 * length // _BLOCK + 1, ops.sizes([length])
    room, signals = blocks * _BLOCK, dims.product(node.shape[:-2])
    size = ops.cast(_power_below(ops.sizes([dims.maximum(4 * length - 4, _BLOCK)])), "int64")
    places = ops.clip(ops.Iota(room), 1, None)
    fractions = ops.cast(places, "float64") / _power_below(places) - 1
    twiddles = _on_circle(fractions * -math.pi, node.dtype)

    def butterflies(x: Value, inverse: bool) -> Value:
        return ops.swap_last_axes(Butterflies(ops.swap_last_axes(x), twiddles, size, inverse))

    def in_blocks(x: Value, inverse: bool) -> Value:
        split = ops.Reshape(x, (x.shape[0], blocks, _BLOCK, 2))
        return ops.Reshape(ops.Fourier(split, _BLOCK, inverse), x.shape)

    def padded(x: Value) -> Value:
        return ops.crop_or_pad(x, x.rank - 2, 0, room)

    squares = ops.Mod(ops.Iota(length) * ops.Iota(length) + whole, whole * 2) - whole
    angles = ops.cast(squares, "float64") * (node.turn / 2) / ops.cast(whole, "float64")
    chirp = ops.swap_last_axes(_on_circle(angles, node.dtype))
    # The filter is the chirp's conjugate, on both sides of a circle of `size`.
    distances = ops.Minimum(ops.Iota(room), ops.Abs(size - ops.Iota(room)))
    taps: Value = ops.Gather(chirp, ops.Minimum(distances, whole - 1), 0)
    taps = ops.Reshape(taps * (taps.like([1, -1]) / ops.cast(size, node.dtype)), (1, room, 2))
    x = complex_product(ops.Reshape(node.x, (signals, *node.x.shape[-2:])), chirp)
    spectra = (in_blocks(butterflies(y, False), False) for y in (padded(x), taps))
    y = butterflies(in_blocks(complex_product(*spectra), True), True)
    y = complex_product(ops.Slice(y, 1, 0, node.kept), ops.Slice(chirp, 0, 0, node.kept))
    return ops.Reshape(y, node.shape)
