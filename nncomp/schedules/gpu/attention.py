"""FlashAttention's grid: which queries and keys each block takes, and in what tiles."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.ops.kinds import broadcast_shapes
from nncomp.ir.target import Target
from nncomp.ir.types import bits, unflatten
from nncomp.ir.value import Value
from nncomp.schedules import attention
from nncomp.schedules.choices import Choices
from nncomp.schedules.gpu import flash
from nncomp.schedules.gpu.accumulators import accumulator_for
from nncomp.schedules.gpu.masks import KeySpans
from nncomp.schedules.gpu.tiles import Tile

_LARGEST_HEAD = 256
FEW_KEYS = 256  # are worth neither a search for hidden ones, nor splitting
_LONG = 512  # keys, beyond which a deep pipeline pays for its start
_CACHED_BYTES = 16 << 20  # of the keys and values of the heads that run together
_BLOCKS = {"plain": flash.Block, "overlap": flash.OverlappedBlock, "stagger": flash.StaggeredBlock}


class BlockAttention(attention.ScheduledAttention):
    spans: tuple[Value, ...] = ()  # the mask's `KeySpans`, if they are worth finding
    tile: tuple[int, int] = 64, 64  # queries and keys
    stages: int = 2
    pipeline: str = "plain"  # a key of `_BLOCKS`

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return super().evaluate(*operands[:5])

    def contiguous_axes(self) -> Sequence[int | None]:
        return [None if at in (3, 4) else x.rank - 1 for at, x in enumerate(self.operands)]

    def emit(self, kernel: KernelBuilder) -> None:
        *batch, queries, _ = self.shape
        heads, tiles = dims.product(batch), dims.ceildiv(queries, self.tile[0])
        together = self._heads_together(heads)
        extents = heads // together, tiles, together
        with kernel.blocks(extents, self.threads(kernel.target)) as ((outer, tile, inner), thread):
            head = map(kernel.bind, unflatten(outer * together + inner, batch), batch)
            corner = (*head, kernel.bind(tiles - 1 - tile, tiles) * self.tile[0])
            block = _BLOCKS[self.pipeline](self, kernel, corner, thread)
            totals = block.attend(0, 1)
            rows = [self.normalized(kernel, *x) for x in zip(block.outputs.by_row(), totals)]
            block.outputs.store(corner, self.shape, rows)

    def threads(self, target: Target) -> int:
        return accumulator_for(target, self.arithmetic(), self.tile).threads(self.tile[0])

    def _heads_together(self, heads: Dim) -> int:
        """Under a causal mask the last queries take longest. They go first, of as many heads as the
        cache holds, so that the short blocks come at the end."""
        if not self.spans or self.spans[0].shape[-2] == 1:
            return 1
        each = sum(dims.typical(dims.product(x.shape[-2:])) for x in (self.keys, self.values))
        most = _CACHED_BYTES * 8 // bits(self.keys.dtype) // max(each, 1)
        return max(n for n in range(1, min(max(most, 1), 256) + 1) if heads % n == 0)


def with_spans(node: BlockAttention) -> BlockAttention:
    """Not for a bias that each head has to itself, which would be read twice."""
    keys, masks = node.keys.shape[-2], broadcast_shapes(node, node.bias.shape, node.visible.shape)
    heads = dims.product(node.shape[:-2])
    own_bias = heads != 1 and dims.product(node.bias.shape[:-2]) == heads
    if not node.is_masked or dims.at_most(keys, FEW_KEYS) or own_bias or masks[-1:] != (keys,):
        return node
    spans = KeySpans(node.bias, node.visible, keys, node.hidden_score)
    return dataclasses.replace(node, spans=(spans,))


def shared_bytes(node: BlockAttention, target: Target) -> int:
    (rows, keys), dtype = node.tile, node.arithmetic()
    kind = accumulator_for(target, dtype, node.tile)
    heads = flash.padded_heads(kind, *dims.static((node.keys.shape[-1], node.values.shape[-1])))
    tiles = [(rows, heads[0])] + [(keys, size) for size in heads] * node.stages
    tiles += [node.tile] if dtype == "float32" else []
    operands = sum(Tile.size(dtype, *sides, kind.swizzled) for sides in tiles) * bits(dtype) // 8
    return max(operands, Tile.results_bytes(rows, heads[1]))


def layouts(node: BlockAttention, target: Target, short: bool) -> list[dict[str, Any]]:
    """The best first. A symbolic length that may be long is taken to be so."""
    if node.arithmetic() == "float32":
        return [{"tile": (32, 32)}, {"tile": (16, 32)}]
    small = [{"tile": (64, keys)} for keys in (64, 32, 16)]
    blocks = dims.bounds(dims.product(node.shape[:-1]))[1] // 128
    is_long = not short and not dims.at_most(node.keys.shape[-2], _LONG)
    if not is_long or 2 * blocks < target.multiprocessors or "wgmma" not in target.extensions:
        return small
    if dims.at_most(node.keys.shape[-1], 64):  # more blocks hide the softmax better than a pipeline
        return [{"tile": (64, 128)}, *small]
    return [
        {"tile": (128, 128), "stages": 3, "pipeline": "stagger"},
        {"tile": (128, 64), "stages": 2, "pipeline": "overlap"},
    ]


def laid_out(node: BlockAttention, target: Target, short: bool) -> BlockAttention | None:
    candidates = (dataclasses.replace(node, **x) for x in layouts(node, target, short))
    fitting = (x for x in candidates if shared_bytes(x, target) <= target.block_shared_bytes)
    return next(map(with_spans, fitting), None)


def narrowed(node: ops.Attention, target: Target) -> BlockAttention | None:
    """On its operands in the type that it multiplies in."""
    scheduled = attention.scheduled(BlockAttention, node, target, _LARGEST_HEAD)
    return scheduled if isinstance(scheduled, BlockAttention) else None


def block_attention(node: ops.Attention, target: Target, choices: Choices) -> Value | None:
    whole = narrowed(node, target)
    return whole and laid_out(whole, target, short=False)
