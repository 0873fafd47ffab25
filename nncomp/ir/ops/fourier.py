"""The discrete Fourier transform. Complex numbers are pairs along a last axis."""

import math

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.ops.compositions import flip, move_axis
from nncomp.ir.ops.elementwise import LibraryFunction, Mod, cast
from nncomp.ir.ops.indexing import Concat, Gather
from nncomp.ir.ops.kinds import Composite, common_dtype
from nncomp.ir.ops.sources import Constant, Iota, constant, sizes
from nncomp.ir.ops.views import Reshape, Slice, along
from nncomp.ir.ops.windows import crop_or_pad
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value

_LONGEST_DIRECT = 200  # of a transform, where two stages do not yet pay


class Fourier(Composite):
    """Fourier gives the first `kept` terms of the transform of [..., length, 1 or 2].

    The inverse is not divided by the length.
    """

    x: Value
    kept: Dim
    inverse: bool = False

    @property
    def length(self) -> Dim:
        return self.x.shape[-2]

    @property
    def turn(self) -> float:
        return math.tau if self.inverse else -math.tau

    def infer(self) -> TensorType:
        self.require(self.x.rank > 1 and self.x.shape[-1] in (1, 2), "the last axis must be 1 or 2")
        self.require_at_most(self.kept, self.length, "the signal is empty")
        return TensorType(common_dtype(self, self.operands), (*self.x.shape[:-2], self.kept, 2))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        if 0 in self.shape:
            return np.zeros(dims.static(self.shape))
        signal = operands[0] @ np.array([1, 1j])[: operands[0].shape[-1]]
        terms = np.fft.ifft(signal, norm="forward") if self.inverse else np.fft.fft(signal)
        return _as_pairs(terms[..., : self.kept])

    def decompose(self) -> Value:
        if not isinstance(self.length, int) or self.length <= _LONGEST_DIRECT:
            return self._as_one_product()
        return self.in_two_stages() if self._middle_factor() > 1 else self._as_convolution()

    def _as_convolution(self) -> Value:
        """Bluestein's way for a prime: jk = (j^2 + k^2 - (k - j)^2) / 2 makes it a convolution."""
        (length,) = dims.static([self.length])
        size = 1 << (2 * length - 2).bit_length()
        powers = np.exp(0.5j * self.turn / length * (np.arange(length) ** 2 % (2 * length)))
        wrapped = np.concatenate([powers, np.zeros(size - 2 * length + 1), powers[:0:-1]])
        spectrum = constant(_as_pairs(np.fft.fft(wrapped.conj()) / size), self.dtype)
        chirp = constant(_as_pairs(powers), self.dtype)
        y = Fourier(crop_or_pad(complex_product(self.x, chirp), self.rank - 2, 0, size), size)
        y = Fourier(complex_product(y, spectrum), self.kept, inverse=True)
        return complex_product(y, Slice(chirp, 0, 0, self.kept))

    def _middle_factor(self) -> int:
        (length,) = dims.static([self.length])
        return max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)

    def twiddles(self, exponents: np.ndarray) -> Value:
        """Gives these powers of the root of unity, for a length that is static."""
        (length,) = dims.static([self.length])
        return constant(_as_pairs(np.exp(1j * self.turn / length * exponents)), self.dtype)

    def in_two_stages(self) -> Value:
        """Cooley and Tukey fold the signal into a matrix, and transform its columns, then rows."""
        (*batch, length, parts), first = self.x.shape, self._middle_factor()
        (second,), rows = dims.static([length // first]), dims.ceildiv(self.kept, first)
        columns = move_axis(Reshape(self.x, (*batch, first, second, parts)), -3, -2)
        twiddles = self.twiddles(np.outer(np.arange(second), np.arange(first)))
        y = complex_product(Fourier(columns, first, self.inverse), twiddles)
        y = move_axis(Fourier(move_axis(y, -3, -2), rows, self.inverse), -3, -2)
        return Slice(Reshape(y, (*batch, rows * first, 2)), self.rank - 2, 0, self.kept)

    def _as_one_product(self) -> Value:
        *batch, length, parts = self.x.shape
        angles = cast(Iota(length), "float64") * self.turn / cast(sizes([length]), "float64")
        # A large matrix is made in every run, so it only looks up its angles.
        exponents = Mod(along(Iota(length), 0, 4) * along(Iota(self.kept), 2, 4), sizes([length]))
        cosine, sine = (
            Gather(cast(LibraryFunction(angles, name), self.dtype), exponents, 0)
            for name in ("cos", "sin")
        )
        rows: Value = Concat((cosine, sine), 3)
        rows = rows if parts == 1 else Concat((rows, Concat((-sine, cosine), 3)), 1)
        matrix = Reshape(rows, (length * parts, self.kept * 2))
        return Reshape(Reshape(self.x, (*batch, 1, length * parts)) @ matrix, self.shape)


def _as_pairs(numbers: np.ndarray) -> np.ndarray:
    return np.stack([numbers.real, numbers.imag], -1)


def complex_product(x: Value, y: Value) -> Value:
    """`x` may be real, with a last axis of 1."""
    if x.shape[-1] == 1:
        return x * y
    flipped = flip(x, x.rank - 1)
    if isinstance(y, Constant):  # each factor is then read in whole vectors
        return x * y.like(y.data[..., [0, 0]]) + flipped * y.like(y.data[..., 1:] * [-1, 1])
    real, imaginary = (Slice(y, y.rank - 1, part, 1) for part in range(2))
    return x * real + flipped * imaginary * x.like([-1, 1])
