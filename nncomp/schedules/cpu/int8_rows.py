"""Dynamic quantisation: rounds rows of floats to int8, with a scale for each block.

A row of the result is 32-bit words, and is filled up to whole cache lines:

    [ the integers, four to a word | each block's scale | each block's first sum ]

Weights are stored plus an `offset`, since x86 multiplies unsigned bytes by signed ones. A block's
sum starts at `-offset * sum(integers)`, which takes that off again.
"""

from collections.abc import Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, across_lanes, apply, fma, lane, maximum, pick
from nncomp.ir.ops.quantized import half_norms
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value
from nncomp.schedules.cpu.tiles import LINE_BITS

_TINY = float(np.finfo(np.float32).tiny)
_ROUNDER, _ROUNDER_BITS = 1.5 * 2**23, 0x4B400000  # adding it leaves an integer in the low bits
_TASK_ELEMENTS = 2048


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
        x = x * (1 / np.maximum(scales, _TINY))
        if self.norm:
            norms = half_norms(x.T, self.block).max(1).T
            growth = np.maximum(norms * np.float32(1 / (self.norm - 3)), 1)
            x, scales = x * (1 / growth), scales * growth
        integers = np.rint(np.nan_to_num(x)).astype(np.int8)
        halves = -self.offset * integers.reshape(*x.shape[:2], self.block // 4, 2, 2).sum((2, 4))
        firsts = halves.astype(np.int16) if self.halved else halves.sum(-1).astype(np.int32)
        parts = (
            np.ascontiguousarray(y).reshape(len(x), dims.product(y.shape[1:])).view(np.int32)
            for y in (integers, scales, firsts)
        )
        words = np.concatenate(list(parts), 1)
        return np.pad(words, [(0, 0), (0, self.shape[1] - words.shape[1])])

    def emit(self, kernel: KernelBuilder) -> None:
        (rows, depth), words = self.x.shape, self.block // 4
        per_task = max(_TASK_ELEMENTS // (self.blocks * self.block), 1)
        cycles = 4 * rows * depth // kernel.target.lanes
        with (
            kernel.parallel([dims.ceildiv(rows, per_task)], cycles) as (task,),
            kernel.loop(dims.minimum(per_task, rows - task * per_task)) as number,
            kernel.loop(self.blocks) as block,
        ):
            row = kernel.bind(task * per_task + number, rows)
            scale, rounded = self._round(kernel, row, block)
            kernel.store((row, block * words + lane(words)), rounded.cast("int8").bitcast("int32"))
            kernel.store((row, self.blocks * words + block), scale.bitcast("int32"))
            kernel.store((row, self.blocks * (words + 1) + block), self._first_sum(kernel, rounded))

    def _round(self, kernel: KernelBuilder, row: Dim, block: Dim) -> tuple[Expr, Expr]:
        """The scale, and the integers plus `_ROUNDER_BITS`."""
        loaded = kernel.load(self.x, (row, block * self.block + lane(self.block)))
        x = kernel.let(kernel.spread(loaded, self.block))
        sizes = kernel.let(abs(x))
        if self.norm:  # in the order that one `shufps` gives
            lanes, places = kernel.target.lanes, range(self.block)
            evens = sorted(places[::2], key=lambda n: (n // (2 * lanes), n % lanes // 4))
            sizes = _lanes(sizes, evens) + _lanes(sizes, [n + 1 for n in evens])
        # As integers, magnitudes keep their order, and a NaN is the largest.
        peak = kernel.let(across_lanes("max", sizes.bitcast("int32")).bitcast("float32"))
        scale = kernel.let(peak * (1 / 127) + (peak - peak))
        factor = kernel.let(1.0 / maximum(scale, _TINY))
        if self.norm:  # scaled first, so that no square overflows or vanishes
            x = kernel.let(x * factor)
            low, high = _halves(kernel, x * x)
            norm = apply("sqrt", maximum(maximum(low, (self.norm - 3) ** 2), high))
            factor, scale = (self.norm - 3) / norm, scale * norm * (1 / (self.norm - 3))
        return scale, kernel.let(fma(x, factor, _ROUNDER).bitcast("int32"))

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
