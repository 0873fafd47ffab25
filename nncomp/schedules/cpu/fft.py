"""Stockham's mixed-radix FFT for short signals, with one signal in each lane.

A task copies its signals into local memory and transposes them, so that every butterfly is plain
arithmetic on whole vectors. A real signal is read as a complex one of half the length.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer, Expr, fma, lane, literal
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType, bits, unflatten
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu.transposing import transposed

_RADICES = 4, 2, 3, 5, 7, 11, 13
_LOCAL_BYTES = 1 << 17  # of each of a task's two buffers, which the second-level cache holds
_LONGEST_ALONE = 256  # a longer signal with no others beside it fills the lanes with its own parts


@dataclass(frozen=True)
class Complex:
    real: Expr
    imaginary: Expr

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imaginary + other.imaginary)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imaginary - other.imaginary)

    def __mul__(self, other: "Complex") -> "Complex":
        real = fma(self.real, other.real, -(self.imaginary * other.imaginary))
        return Complex(real, fma(self.real, other.imaginary, self.imaginary * other.real))

    def conjugate(self) -> "Complex":
        return Complex(self.real, -self.imaginary)

    def times_i(self) -> "Complex":
        return Complex(-self.imaginary, self.real)

    def scaled(self, factor: float) -> "Complex":
        return Complex(self.real * factor, self.imaginary * factor)

    def plus(self, factor: float, other: "Complex") -> "Complex":
        real = fma(other.real, factor, self.real)
        return Complex(real, fma(other.imaginary, factor, self.imaginary))

    def let(self, kernel: KernelBuilder) -> "Complex":
        return Complex(kernel.let(self.real), kernel.let(self.imaginary))


def _butterfly(kernel: KernelBuilder, x: Sequence[Complex], inverse: bool) -> list[Complex]:
    """Gives the transform of 2, 4 or an odd number of points."""
    if (radix := len(x)) == 2:
        return [(x[0] + x[1]).let(kernel), (x[0] - x[1]).let(kernel)]
    if radix == 4:
        (a, b), (c, d) = (_butterfly(kernel, x[first::2], inverse) for first in range(2))
        forward, backward = b - d.times_i(), b + d.times_i()
        return [a + c, backward, a - c, forward] if inverse else [a + c, forward, a - c, backward]
    pairs = [_butterfly(kernel, [x[n], x[-n]], inverse) for n in range(1, radix // 2 + 1)]
    terms, turn = [sum((pair[0] for pair in pairs), x[0])] * radix, math.tau / radix
    for k in range(1, len(pairs) + 1):
        even, odd = x[0], pairs[0][1].scaled(math.sin(turn * k))
        for n, (total, difference) in enumerate(pairs, 1):
            even = even.plus(math.cos(turn * k * n), total)
            odd = odd.plus(math.sin(turn * k * n), difference) if n > 1 else odd
        place = k if inverse else -k
        terms[place], terms[-place] = _butterfly(kernel, [even, odd.times_i()], inverse)
    return terms


def _radices(points: int) -> list[int] | None:
    found = []
    for radix in _RADICES:
        while points % radix == 0:
            found.append(radix)
            points //= radix
    return found if points == 1 else None


class StockhamFourier(ops.Scheduled):
    """The signals of `x` are its rows. Their numbers lie in pairs, unless they are real."""

    x: Value
    twiddles: Value  # [length, 2]
    kept: int
    inverse: bool
    rereads = False

    @property
    def length(self) -> int:
        return dims.static(self.twiddles.shape)[0]

    @property
    def is_real(self) -> bool:
        return self.x.shape[-1] == self.length

    @property
    def points(self) -> int:
        halves = self.is_real and self.length % 2 == 0 and self.kept <= self.length // 2 + 1
        return self.length // 2 if halves else self.length

    def infer(self) -> TensorType:
        return TensorType(self.x.dtype, (*self.x.shape[:-1], 2 * self.kept))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        pairs = ops.Reshape(self.x, (*self.shape[:-1], self.length, 1 if self.is_real else 2))
        whole = ops.Fourier(pairs, self.kept, self.inverse)
        return whole.evaluate(pairs.evaluate(operands[0])).reshape(dims.static(self.shape))

    def contiguous_axes(self) -> Sequence[int | None]:
        return [None, None]

    def flops(self) -> Dim:
        return dims.product(self.shape[:-1]) * 5 * self.points * self.points.bit_length()

    def emit(self, kernel: KernelBuilder) -> None:
        lanes, batch = kernel.target.lanes, self.shape[:-1]
        rows, pitch = dims.product(batch), dims.ceildiv(2 * self.points + 2, lanes) * lanes
        with kernel.parallel([dims.ceildiv(rows, lanes)], self.flops() // 8) as (task,):
            first, second = (kernel.allocate(pitch * lanes, self.dtype) for _ in range(2))

            def signal(row: Dim) -> list[Dim]:
                return list(map(kernel.bind, unflatten(task * lanes + row, batch), batch))

            # Spare lanes repeat the last signal, since stale bits could be slow subnormals.
            count = dims.minimum(lanes, rows - task * lanes)
            with kernel.loop(lanes) as row:
                index = signal(dims.minimum(row, count - 1))
                for at, mask in kernel.vectors(self.x.shape[-1], lanes):
                    kernel.write(first, row * pitch + at, kernel.load(self.x, (*index, at), mask))
            widens = self.is_real and self.points == self.length
            with kernel.loop(dims.ceildiv(self.x.shape[-1], lanes)) as block:
                places = (row * pitch + block * lanes + lane(lanes) for row in range(lanes))
                vectors = transposed(kernel, [kernel.read(first, place) for place in places])
                for at, vector in enumerate(vectors):
                    kernel.write(second, (block * lanes + at) * lanes + lane(lanes), vector)
            result, spare = self._transform(kernel, second, first, widens)
            with kernel.loop(dims.ceildiv(2 * self.kept, lanes)) as block:
                places = ((block * lanes + at) * lanes + lane(lanes) for at in range(lanes))
                vectors = transposed(kernel, [kernel.read(result, place) for place in places])
                for row, vector in enumerate(vectors):
                    kernel.write(spare, row * pitch + block * lanes + lane(lanes), vector)
            with kernel.loop(count) as row:
                index = signal(row)
                for at, mask in kernel.vectors(2 * self.kept, lanes):
                    kernel.store((*index, at), kernel.read(spare, row * pitch + at), mask)

    def _transform(
        self, kernel: KernelBuilder, source: Buffer, result: Buffer, widens: bool
    ) -> tuple[Buffer, Buffer]:
        """Goes back and forth between the buffers, and gives first the one that has the terms."""
        lanes, points, stride = kernel.target.lanes, self.points, 1

        def read(at: Dim) -> Complex:
            if widens and stride == 1:
                real = kernel.let(kernel.read(source, at * lanes + lane(lanes)))
                return Complex(real, kernel.spread(literal(0.0, self.dtype), lanes))
            places = ((2 * at + part) * lanes + lane(lanes) for part in range(2))
            return Complex(*(kernel.read(source, place) for place in places)).let(kernel)

        def write(at: Dim, number: Complex) -> None:
            for part, vector in enumerate((number.real, number.imaginary)):
                kernel.write(result, (2 * at + part) * lanes + lane(lanes), vector)

        def twiddle(exponent: Dim) -> Complex:
            return Complex(*(kernel.load(self.twiddles, (exponent, part)) for part in range(2)))

        for radix in _radices(points) or ():
            groups, unit = points // (stride * radix), stride * self.length // points
            with kernel.loops([groups, stride]) as (group, at):
                x = [read(at + stride * (group + groups * n)) for n in range(radix)]
                for n, term in enumerate(_butterfly(kernel, x, self.inverse)):
                    if n and groups > 1:
                        term = term.let(kernel) * twiddle(group * n * unit)
                    write(at + stride * (radix * group + n), term)
            source, result, stride = result, source, stride * radix
        if points == self.length:
            return source, result
        # The even samples were the real parts, and the odd ones the imaginary.
        with kernel.loop(points // 2 + 1) as k:
            mirrored = read((points - k) * dims.minimum(k, 1)).conjugate()
            even, odd = _butterfly(kernel, [read(k), mirrored], self.inverse)
            terms = _butterfly(kernel, [even, odd.times_i() * twiddle(k)], self.inverse)
            write(points - k, terms[0].conjugate().scaled(0.5))
            write(k, terms[1].scaled(0.5))
        return result, source


def mixed_radix(node: ops.Fourier, target: Target, choices: Choices) -> Value | None:
    *batch, length, parts = node.x.shape
    if not isinstance(length, int) or length == 1 or not _radices(length):
        return None
    kept = node.kept if isinstance(node.kept, int) else length
    longest = _LOCAL_BYTES * 8 // (target.lanes * bits(node.dtype))
    is_alone = dims.at_most(dims.product(batch), target.lanes // 4)
    if length > (_LONGEST_ALONE if is_alone else longest if parts == 1 else longest // 2):
        return node.in_two_stages()
    rows, twiddles = ops.Reshape(node.x, (*batch, length * parts)), node.twiddles(np.arange(length))
    terms = ops.Reshape(StockhamFourier(rows, twiddles, kept, node.inverse), (*batch, kept, 2))
    return terms if kept == node.kept else ops.Slice(terms, node.rank - 2, 0, node.kept)
