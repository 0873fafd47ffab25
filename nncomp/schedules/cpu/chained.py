"""A convolution of bytes for x86 without VNNI, on weights that keep a few steps' sums in 16 bits.

There `pmaddubsw` multiplies 32 bytes into 16-bit sums, and `pmaddwd` widens those on the same two
pipes. A chain of four steps widens once, so 128 products take five such instructions, not eight.
The quantiser scales each filter so that no chain can overflow, whatever the bytes.
"""

from typing import Any

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.evaluator import evaluate
from nncomp.ir.graph import Graph
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import dot, lane, literal
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules import products
from nncomp.schedules.choices import Choices
from nncomp.schedules.cpu import matmul
from nncomp.schedules.cpu.conv import as_product
from nncomp.schedules.cpu.microkernels import MicroKernel, saturates
from nncomp.schedules.cpu.tiles import Product

_STEPS = 4
CHAIN_WEIGHTS = 2 * _STEPS  # that meet in one 16-bit sum
LARGEST_REACH = 128  # 255 times this fits in 16 bits
_POSITIONS_PER_CHANNEL, _FEWEST_CHANNELS = 4, 32  # from which Winograd is better
# With more rows, LLVM spills the totals in bursts, which is a tenth slower.
_PAIRS = MicroKernel("chained", "uint8", "pairs", temporaries=4, unroll=_STEPS)


class _Chains(Product):
    """The registers hold one chain's sums, and the totals stay in the first-level cache."""

    def emit_tile(self, kernel: KernelBuilder, first: Dim, rows: int) -> None:
        lanes, results, zero = kernel.target.lanes, self.results, literal(0, "int32")
        starts = [results.offset + (first + row) * results.pitch for row in range(rows)]
        places = [[at + n * lanes + lane(lanes) for n in range(self.vectors)] for at in starts]
        for place in (place for row in places for place in row):
            kernel.write(results.buffer, place, zero)

        def chain(outer: Shape, start: Dim, steps: int) -> None:
            sums = [[kernel.variable(zero, lanes) for _ in row] for row in places]
            for step in range(steps):
                self.micro.step(
                    kernel,
                    sums,
                    lambda row, at: self.left(first + row, (*outer, at)),
                    lambda at, vector: self.right((*outer, at), vector),
                    start + step,
                )
            for halves, own in zip(sums, places):
                for half, place in zip(halves, own):
                    earlier = kernel.read(results.buffer, place)
                    total = dot("int16", half, literal(0x00010001, "int32"), earlier)
                    kernel.write(results.buffer, place, total)

        whole, rest = divmod(dims.static(self.depth[-1:])[0], _STEPS)
        with kernel.loops(self.depth[:-1]) as outer:
            if whole:
                with kernel.loop(whole) as number:
                    chain(outer, number * _STEPS, _STEPS)
            if rest:
                chain(outer, whole * _STEPS, rest)


class ChainedMatMul(matmul.TiledMatMul):
    @property
    def micro(self) -> MicroKernel:
        return _PAIRS

    def _product(self, *arguments: Any) -> Product:
        return _Chains(**vars(super()._product(*arguments)))


def wants_chains(node: ops.Conv, target: Target) -> bool:
    """On a large image, Winograd is faster still, and worth its much larger weights."""
    channels = dims.typical(node.weights.shape[1])
    positions = dims.typical(node.type.size) // dims.typical(node.shape[1])
    square = (node.window.taps, node.strides, node.dilations) == ((3, 3), (1, 1), (1, 1))
    large = _FEWEST_CHANNELS <= channels <= positions // _POSITIONS_PER_CHANNEL
    return saturates("uint8", target) and not (square and large)


def reaches(node: ops.Conv, x: Value, weights: Value) -> np.ndarray:
    """For each filter, the largest sum of the weights of one sign that meet in a chain."""
    patches, right = as_product(node, x, weights, lambda _: 4)
    matrix, (run,) = evaluate(Graph([], {"": right}), {})[""], dims.static(patches.shape[-1:])
    groups, _, filters = matrix.shape
    runs = matrix.reshape(groups, -1, run, filters)
    runs = np.pad(runs, [(0, 0), (0, 0), (0, -run % (4 * _STEPS)), (0, 0)])
    chains = runs.reshape(groups, -1, _STEPS, 2, 2, filters)
    totals, positive = (x.sum((2, 4), np.float32) for x in (chains, np.maximum(chains, 0)))
    return np.maximum(positive, positive - totals).max((1, 2)).ravel()


def chained_conv(node: ops.Conv, target: Target, choices: Choices) -> Value | None:
    fixed = node.x.dtype == "uint8" and isinstance(node.weights, ops.Constant)
    if not (fixed and wants_chains(node, target)):
        return None
    if reaches(node, node.x, node.weights).max() > LARGEST_REACH:
        return None
    patches, right = as_product(node, node.x, node.weights, lambda _: 4)
    height, columns = patches.shape[1], right.shape[-1]
    rows, vectors = _PAIRS.tile(target, height, columns, choices)
    panels = matmul.pack_panels(right, 4, vectors * target.lanes)
    tiles = max((choices.block_rows or matmul.cached_rows(panels, target)) // rows, 1)
    return products.as_image(
        node, ChainedMatMul(patches, panels, columns, rows, tiles, _PAIRS.name)
    )
