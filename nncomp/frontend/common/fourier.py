"""Fourier transforms, with the options that models give them."""

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.ops.views import SlidingWindows
from nncomp.ir.value import Value

# In float32, a frame this short often has a term that cancels to exactly 0. Vocoders take its phase
# as atan(imaginary / real), which would be NaN.
_SHORT_FRAME = 64


def fourier(x: Value, axis: int, length: Dim | None, inverse: bool, onesided: bool) -> Value:
    """Transforms one axis of [..., 1 or 2]. With `onesided`, the signal is real."""
    y, to_real = ops.widened(ops.move_axis(x, axis, -2)), inverse and onesided
    if length is None:
        length = 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    half, last = length // 2 + 1, y.rank - 2

    def is_mirrored(z: Value) -> Value:
        """In a real signal's spectrum, each other term is its own mirror image."""
        term = ops.positions(z, last)
        return (term > 0) & ops.Not(ops.Equal(term * 2, ops.sizes([length])))

    if to_real:
        y = ops.Slice(y, last, 0, dims.minimum(y.shape[last], half))
        y *= ops.Where(is_mirrored(y), y.like(2), y.like(1))
    y = y if y.shape[last] == length else ops.crop_or_pad(y, last, 0, length)
    y = ops.Fourier(y, half if onesided and not inverse else length, inverse)
    if to_real:
        y = ops.Slice(y, last + 1, 0, 1)
    elif x.shape[-1] == 1:  # or the phase of a real term would take the sign of a rounding
        y = ops.Where(is_mirrored(y) | (ops.Iota(2) < 1), y, y.like(0))
    y = y / ops.cast(ops.sizes([length]), y.dtype) if inverse else y
    return ops.cast(ops.move_axis(y, -2, axis), x.dtype)


def short_time_fourier(
    x: Value, size: Dim, hop: Dim, window: Value | None, onesided: bool
) -> Value:
    """Transforms each frame of [batch, samples, 1 or 2]."""
    count = dims.maximum((x.shape[1] - size) // hop + 1, 0)
    dtype = "float64" if dims.at_most(size, _SHORT_FRAME) else ops.widened(x).dtype
    frames = ops.cast(SlidingWindows(x, 1, 0, (count, size), (hop, 1)), dtype)
    frames = frames * ops.along(ops.cast(window, dtype), 0, 2) if window else frames
    return ops.cast(fourier(frames, 2, size, False, onesided), x.dtype)
