"""Fourier transforms. Complex numbers are pairs along a last axis."""

import math

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value

_LONGEST_DIRECT, _LEAST_FACTOR = 200, 4  # of a transform, where two stages do not yet pay


def _roots(exponents: Value, length: Dim, inverse: bool, dtype: str) -> tuple[Value, Value]:
    """Gives the twiddle factors: the root of unity of order `length`, to these powers."""
    steps, whole_turn = ops.Iota(length), ops.sizes([length])
    angle = ops.cast(steps, "float64") * (math.tau if inverse else -math.tau)
    angle /= ops.cast(whole_turn, "float64")
    cosines, sines = (ops.cast(ops.LibraryFunction(angle, f), dtype) for f in ("cos", "sin"))
    # Exactly zero at half a turn, or the phase of a real term would take the sign of a rounding.
    sines = ops.Where(ops.Equal(steps * 2, whole_turn), sines.like(0), sines)
    # A large matrix is made in every run, so it only looks up its angles.
    exponents = ops.Mod(exponents, whole_turn)
    return ops.Gather(cosines, exponents, 0), ops.Gather(sines, exponents, 0)


def _fourier(x: Value, length: Dim, kept: Dim, inverse: bool = False) -> Value:
    """The first `kept` terms for [..., points, 1 or 2]."""
    x = ops.widened(x)
    if isinstance(length, int) and length > _LONGEST_DIRECT:
        # An even second factor keeps the middle term of a real signal real.
        divisors = (n for n in range(_LEAST_FACTOR, math.isqrt(length) + 1) if length % n == 0)
        if first := max((n for n in divisors if length // n % 2 == length % 2), default=0):
            return _in_two_stages(x, first, length // first, kept, inverse)
    return _as_one_product(x, length, kept, inverse)


def _in_two_stages(x: Value, first: int, second: int, kept: Dim, inverse: bool) -> Value:
    """Cooley and Tukey's way: fold into a matrix, transform its columns, turn, transform rows."""
    (*batch, _, parts), length = x.shape, first * second
    x = ops.Reshape(ops.crop_or_pad(x, x.rank - 2, 0, length), (*batch, first, second, parts))
    y = ops.move_axis(_fourier(ops.move_axis(x, -3, -2), first, first, inverse), -3, -2)
    exponents = ops.along(ops.Iota(first), 0, 3) * ops.along(ops.Iota(second), 0, 2)
    cosine, sine = _roots(exponents, length, inverse, y.dtype)
    scale = 1 if inverse else 1 << first.bit_length()  # so that float16 holds what lies between
    y = y * (cosine / scale) + ops.flip(y, y.rank - 1) * (ops.Concat((-sine, sine), 2) / scale)
    y = _fourier(y, second, rows := dims.ceildiv(kept, first), inverse) * scale
    y = ops.Reshape(ops.move_axis(y, -3, -2), (*batch, rows * first, 2))
    return ops.Slice(y, y.rank - 2, 0, kept)


def _as_one_product(x: Value, length: Dim, kept: Dim, inverse: bool) -> Value:
    *batch, points, parts = x.shape
    wide = ops.Reshape(x, (*batch, 1, points * parts))
    exponents = ops.along(ops.Iota(points), 0, 4) * ops.along(ops.Iota(kept), 2, 4)
    cosine, sine = _roots(exponents, length, inverse, x.dtype)
    rows = ops.Concat((cosine, sine), 3), ops.Concat((-sine, cosine), 3)
    matrix = ops.Reshape(
        ops.Concat(rows[:1] if parts == 1 else rows, 1), (points * parts, kept * 2)
    )
    y = ops.Reshape(wide @ matrix, (*batch, kept, 2))
    return y / ops.cast(ops.sizes([length]), y.dtype) if inverse else y


def fourier(x: Value, axis: int, length: Dim | None, inverse: bool, onesided: bool) -> Value:
    """Transforms one axis of [..., 1 or 2]. With `onesided`, the signal is real."""
    y = ops.move_axis(x, axis, -2)
    usual = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    size = usual if length is None else length
    half = size // 2 + 1
    y = ops.Slice(
        y, y.rank - 2, 0, dims.minimum(y.shape[-2], half if inverse and onesided else size)
    )
    if inverse and onesided:  # each term also stands for its mirror image
        term = ops.positions(y, -2)
        y *= ops.Where((term > 0) & (term * 2 < ops.sizes([size])), y.like(2), y.like(1))
        y = ops.Slice(_fourier(y, size, size, inverse=True), y.rank - 1, 0, 1)
    else:
        y = _fourier(y, size, half if onesided else size, inverse)
    return ops.cast(ops.move_axis(y, -2, axis), x.dtype)


def short_time_fourier(
    x: Value, size: Dim, hop: Dim, window: Value | None, onesided: bool
) -> Value:
    """Transforms each frame of [batch, samples, 1 or 2]."""
    count = (x.shape[1] - size) // hop + 1
    starts = ops.along(ops.Iota(count) * ops.sizes([hop]), 0, 2)
    frames: Value = ops.Gather(x, starts + ops.Iota(size), 1)
    frames = frames * ops.along(window, 0, 2) if window else frames
    return fourier(frames, 2, size, False, onesided)
