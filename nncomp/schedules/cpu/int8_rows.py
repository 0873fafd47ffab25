"""Dynamic quantisation: rounds rows of floats to int8, with a scale for each block.

A row of the result is 32-bit words, and is filled up to whole cache lines:

    [ the integers, four to a word | each block's scale | each block's first sum ]

Weights are stored plus an `offset`, since x86 multiplies unsigned bytes by signed ones. A block's
sum starts at `-offset * sum(integers)`, which takes that off again.
"""

import math
import operator
from collections.abc import Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import (
    Expr,
    across_lanes,
    apply,
    fma,
    lane,
    literal,
    maximum,
    pick,
)
from nncomp.ir.ops.quantized import half_norms
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value
from nncomp.schedules.cpu.tiles import LINE_BITS, Partition

_TINY = float(np.finfo(np.float32).tiny)
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # adding it leaves an integer in the low bits
_TASK_ELEMENTS = 2048
_RUN = 16  # blocks


class Int8Rows(ops.Scheduled):
    """A block with a NaN or an infinity has a scale of NaN, and a block of zeros a scale of 0."""

    x: Value  # [rows, blocks * block]
    block: int
    offset: int
    halved: bool  # whether a sum is two of 16 bits, of the even pairs and of the odd ones
    norm: float  # if not 0, a bound on `half_norms`; each pair's magnitudes then add up to 128
    rereads = False

    @property
    def blocks(self) -> int:
        return dims.static(self.x.shape[1:])[0] // self.block

    def infer(self) -> TensorType:
        line, words = LINE_BITS // 32, self.blocks * (self.block // 4 + 2)
        return TensorType("int32", (self.x.shape[0], dims.ceildiv(words, line) * line))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        x = operands[0].reshape(-1, self.blocks, self.block)
        sizes = np.abs(x[..., ::2]) + np.abs(x[..., 1::2]) if self.norm else np.abs(x)
        peaks = sizes.max(-1, keepdims=True)
        scales = peaks * np.float32(1 / 127) + (peaks - peaks)
        factors = 1 / np.maximum(scales, _TINY)
        if self.norm:
            norms = half_norms((x * factors).T, self.block).max(1).T
            growth = np.maximum(norms * np.float32(1 / (self.norm - 3)), 1)
            factors, scales = factors / growth, scales * growth
        integers = np.rint(np.nan_to_num(x.astype(np.float64) * factors)).astype(np.int8)
        halves = -self.offset * integers.reshape(*x.shape[:2], self.block // 4, 2, 2).sum((2, 4))
        firsts = halves.astype(np.int16) if self.halved else halves.sum(-1).astype(np.int32)
        parts = (
            np.ascontiguousarray(y).reshape(len(x), math.prod(y.shape[1:])).view(np.int32)
            for y in (integers, scales, firsts)
        )
        words = np.concatenate(list(parts), 1)
        return np.pad(words, [(0, 0), (0, self.shape[1] - words.shape[1])])

    def emit(self, kernel: KernelBuilder) -> None:
        (rows, depth), runs = self.x.shape, Partition(self.blocks, _RUN)
        per_task = max(_TASK_ELEMENTS // (self.blocks * self.block), 1)
        cycles = 4 * rows * depth // kernel.target.lanes
        with (
            kernel.parallel([dims.ceildiv(rows, per_task)], cycles) as (task,),
            kernel.loop(dims.minimum(per_task, rows - task * per_task)) as number,
            kernel.loop(runs.count) as run,
        ):
            first, count = runs.locate(run)
            row = kernel.bind(task * per_task + number, rows)
            self._round(kernel, row, kernel.bind(first, self.blocks), kernel.bind(count, _RUN + 1))

    def _round(self, kernel: KernelBuilder, row: Dim, first: Dim, count: Dim) -> None:
        """Each stage takes a run of blocks, so that their sums across lanes overlap, and one
        vector has all their divisions."""
        kept, scales, factors = (kernel.allocate(n * _RUN) for n in (self.block, 1, 1))
        each, words = lane(_RUN), self.block // 4

        def scaled(block: Dim) -> tuple[Expr, Expr]:
            x = kernel.read(kept, block * self.block + lane(self.block))
            return x, kernel.read(factors, block)

        kernel.write(scales, each, literal(0.0))
        with kernel.loop(count) as block:
            x = kernel.load(self.x, (row, (first + block) * self.block + lane(self.block)))
            kernel.write(kept, block * self.block + lane(self.block), x)
            kernel.write(scales, block, self._peak(kernel, kernel.spread(x, self.block)))
        peaks = kernel.let(kernel.read(scales, each))
        scale = kernel.let(peaks * (1 / 127) + (peaks - peaks))
        kernel.write(factors, each, factor := kernel.let(1.0 / maximum(scale, _TINY)))
        if self.norm:
            with kernel.loop(count) as block:  # scaled, so that no square overflows or vanishes
                x = kernel.let(operator.mul(*scaled(block)))
                kernel.write(scales, block, maximum(*_halves(kernel, x * x)))
            norms = apply("sqrt", kernel.read(scales, each))
            growth = kernel.let(maximum(norms * (1 / (self.norm - 3)), 1.0))
            kernel.write(factors, each, factor / growth)
            scale *= growth
        kernel.write(scales, each, scale)
        with kernel.loop(count) as block:
            rounded, at = kernel.let(fma(*scaled(block), _ROUNDER).bitcast("int32")), first + block
            kernel.store((row, at * words + lane(words)), rounded.cast("int8").bitcast("int32"))
            kernel.store(
                (row, self.blocks * words + at), kernel.read(scales, block).bitcast("int32")
            )
            kernel.store((row, self.blocks * (words + 1) + at), self._first_sum(kernel, rounded))

    def _peak(self, kernel: KernelBuilder, x: Expr) -> Expr:
        sizes = kernel.let(abs(x))
        if self.norm:  # in the order that one `shufps` gives
            lanes, places = kernel.target.lanes, range(self.block)
            evens = sorted(places[::2], key=lambda n: (n // (2 * lanes), n % lanes // 4))
            sizes = _lanes(sizes, evens) + _lanes(sizes, [n + 1 for n in evens])
        # As integers, magnitudes keep their order, and a NaN is the largest.
        return across_lanes("max", sizes.bitcast("int32")).bitcast("float32")

    def _first_sum(self, kernel: KernelBuilder, rounded: Expr) -> Expr:
        low, high = _halves(kernel, rounded)
        if self.halved:  # the rounder's low 16 bits are 0
            return (low * -self.offset & 0xFFFF) | (high * -self.offset << 16)
        return (self.block * _ROUNDER_BITS % 2**32 - (low + high)) * self.offset


def _lanes(vector: Expr, chosen: Sequence[int]) -> Expr:
    return pick([(vector, n) for n in chosen])


def _halves(kernel: KernelBuilder, vector: Expr) -> tuple[Expr, Expr]:
    """The sums of its even pairs and of its odd pairs."""
    vector = kernel.let(vector)
    while (half := vector.lanes // 2) >= 4:
        vector = kernel.let(_lanes(vector, range(half)) + _lanes(vector, range(half, 2 * half)))
    low, high = (kernel.let(across_lanes("sum", _lanes(vector, x))) for x in ([0, 1], [2, 3]))
    return low, high
