"""A radix sort, least significant digit first, for when much of a long row is wanted.

An entry has 32 bits of an element's key above its position. For each digit, threads count the
digits in their own parts of a row, and then move those parts' entries to their places.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Buffer, Expr, Mask, index, literal
from nncomp.ir.limits import MAX_SYMBOLIC_SIZE
from nncomp.ir.ops.sorting import LOW_WORD, sort_key
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType, bits
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices

_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_SHORTEST = 128  # row that repays four passes over all the digits
_MOST_PER_WANTED = 16  # elements, beyond which a heap turns most of them down more quickly
_PART, _MOST_PARTS = 4096, 32


class SortKey(ops.Elementwise):
    """`sort_key` of each element."""

    x: Value
    gives = "int64"

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (x,), signed = operands, np.iinfo(f"int{max(bits(self.x.dtype), 32)}")
        if x.dtype.kind == "f":
            size = np.abs(x).view(signed.dtype)
            return np.where(np.isnan(x), signed.max, np.where(x < 0, -size, size))
        return x.astype(np.int64) + (signed.min if x.dtype.kind == "u" else 0)

    def combine(self, kernel: KernelBuilder, mask: Mask, *elements: Expr) -> Expr:
        return sort_key(elements[0])


class _DigitPass(ops.Serial):
    """Has a task for each part of each row."""

    entries: Value  # [rows, length]
    shift: Value  # of the digit; not an attribute, so that passes share a kernel
    rereads = True

    @property
    def part_size(self) -> Dim:
        return dims.maximum(dims.ceildiv(self.entries.shape[1], _MOST_PARTS), _PART)

    @property
    def parts(self) -> Dim:
        return dims.minimum(dims.ceildiv(self.entries.shape[1], _PART), _MOST_PARTS)

    def _tasks(self, kernel: KernelBuilder) -> AbstractContextManager[Shape]:
        rows, length = self.entries.shape
        return kernel.parallel((rows, self.parts), 3 * rows * (length + _DIGITS))

    def _each_entry(self, kernel: KernelBuilder, row: Dim, part: Dim) -> Iterator[tuple[Expr, Dim]]:
        """Each entry of the part in turn, with its digit."""
        length, shift = self.entries.shape[1], kernel.let(kernel.load(self.shift, ()))
        first = kernel.bind(part * self.part_size, length)
        count = kernel.bind(dims.minimum(self.part_size, length - first), length + 1)
        for step in kernel.unrolled(count, 4):
            entry = kernel.let(kernel.load(self.entries, (row, first + step)))
            yield entry, kernel.bind(entry >> shift & _DIGITS - 1, _DIGITS)


class CountDigits(_DigitPass):
    """How often each digit occurs in each part."""

    def infer(self) -> TensorType:
        return TensorType("int32", (self.entries.shape[0], self.parts, _DIGITS))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        (entries, shift), counts = operands, np.zeros(dims.static(self.shape), np.int32)
        rows, places = np.indices(entries.shape)
        parts = places // dims.static([self.part_size])[0]
        np.add.at(counts, (rows, parts, entries >> shift & _DIGITS - 1), 1)
        return counts

    def emit(self, kernel: KernelBuilder) -> None:
        with self._tasks(kernel) as (row, part):
            counts = kernel.allocate(_DIGITS, "int32")
            for digits, _ in kernel.vectors(_DIGITS, kernel.target.lanes):
                kernel.write(counts, digits, literal(0, "int32"))
            for _, digit in self._each_entry(kernel, row, part):
                kernel.write(counts, digit, kernel.read(counts, digit) + 1)
            for digits, _ in kernel.vectors(_DIGITS, kernel.target.lanes):
                kernel.store((row, part, digits), kernel.read(counts, digits))


class SortByDigit(_DigitPass):
    """The entries of each row, in a stable order of one digit."""

    counts: Value

    def infer(self) -> TensorType:
        return TensorType("int64", self.entries.shape)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        entries, shift, _ = operands
        order = np.argsort(entries >> shift & _DIGITS - 1, kind="stable")
        return np.take_along_axis(entries, order, 1)

    def emit(self, kernel: KernelBuilder) -> None:
        with self._tasks(kernel) as (row, part):
            places = self._first_places(kernel, row, part)
            for entry, digit in self._each_entry(kernel, row, part):
                place = kernel.let(kernel.read(places, digit))
                kernel.write(places, digit, place + 1)
                kernel.store((row, kernel.bind(place.cast("int64"), self.shape[1])), entry)

    def _first_places(self, kernel: KernelBuilder, row: Dim, part: Dim) -> Buffer:
        """A part's entries follow those of all lower digits, and their equals in earlier parts."""
        places, totals = (kernel.allocate(_DIGITS, "int32") for _ in range(2))
        lanes, zero = kernel.target.lanes, literal(0, "int32")
        for digits, _ in kernel.vectors(_DIGITS, lanes):
            total = kernel.variable(zero, lanes)
            with kernel.loop(self.parts) as other:
                with kernel.when(index(other).equals(index(part))):
                    kernel.write(places, digits, total)
                kernel.assign(total, total + kernel.load(self.counts, (row, other, digits)))
            kernel.write(totals, digits, total)
        lower = kernel.variable(zero)
        with kernel.loop(_DIGITS) as digit:
            kernel.write(places, digit, kernel.read(places, digit) + lower)
            kernel.assign(lower, lower + kernel.read(totals, digit))
        return places


def radix_sort(node: ops.TopPositions, target: Target, choices: Choices) -> Value | None:
    length = node.x.shape[-1]
    is_long = not dims.at_most(length, _SHORTEST - 1) and dims.at_most(length, MAX_SYMBOLIC_SIZE)
    if not is_long or not dims.at_most(length, _MOST_PER_WANTED * node.count):
        return None
    x = ops.reshape(node.x, (dims.product(node.x.shape[:-1]), length))
    width = max(bits(x.dtype), 32)
    # Flipping the sign bit makes the digits rise with the elements, and flipping the others fall.
    flipped = (1 << width - 1) - 1 if node.largest else -1 << width - 1
    keys = ops.Xor(SortKey(x), ops.sizes([flipped]))
    order = ops.broadcast(ops.Iota(length), x.shape)
    for low in range(0, width, 32):
        word = ops.ShiftRight(ops.GatherElements(keys, order, 1), keys.like(low)) if low else keys
        entries: Value = ops.ShiftLeft(word, word.like(32)) | order
        for shift in map(entries.like, range(32, 64, _DIGIT_BITS)):
            entries = SortByDigit(entries, shift, CountDigits(entries, shift))
        order = entries & LOW_WORD
    return ops.reshape(ops.Slice(order, 1, 0, node.count), node.shape)
