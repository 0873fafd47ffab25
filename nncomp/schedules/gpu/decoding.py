"""Attention of a few queries to many keys, as in Flash-Decoding.

Query heads that share their keys become rows of one tile, so that those keys are read once. Blocks
split the keys, and a second kernel merges their parts.
"""

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.kernel import maths
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import below, both, fma, lane, literal, maximum, pick
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.ops.views import behind_views
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType, unflatten
from nncomp.ir.value import Value
from nncomp.schedules import attention
from nncomp.schedules.choices import Choices
from nncomp.schedules.gpu import flash
from nncomp.schedules.gpu.attention import FEW_KEYS, BlockAttention, laid_out, narrowed
from nncomp.schedules.gpu.loops import each_thread

_EXTRA = 4  # columns after a part's sums: its peak, its total weight, and two that keep alignment
_FEW_QUERIES = 16
_MOST_SPLITS, _BUSY_BLOCKS = 32, 2  # the second for each multiprocessor


class SplitAttention(BlockAttention):
    """[splits, batch..., queries, width + 4]: the weighted sums of each share of the keys."""

    splits: Dim = 1

    @property
    def rereads(self) -> bool:  # type: ignore[override]
        """One tile of queries reads each key once, so it may as well rotate or round it."""
        return not dims.at_most(self.shape[-2], self.tile[0])

    def infer(self) -> TensorType:
        *rows, width = super().infer().shape
        return TensorType("float32", (self.splits, *rows, width + _EXTRA))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        """Other parts than the kernel's, with the same merge: the first has it all."""
        parts = np.zeros(dims.static(self.shape), np.float32)
        parts[0, ..., :-_EXTRA], parts[0, ..., -3] = super().evaluate(*operands), 1
        return parts

    def flops(self) -> Dim:
        pairs = dims.product(self.shape[1:-1]) * self.keys.shape[-2]
        return 2 * pairs * (self.keys.shape[-1] + self.values.shape[-1])

    def emit(self, kernel: KernelBuilder) -> None:
        *outer, queries, _ = self.shape
        extents = *outer, dims.ceildiv(queries, self.tile[0])
        with kernel.blocks(extents, self.threads(kernel.target)) as ((split, *head, tile), thread):
            top, width = tile * self.tile[0], self.values.shape[-1]
            block = flash.Block(self, kernel, (*head, top), thread)
            totals, outputs = block.attend(split, self.splits), block.outputs
            for row, peak, total in zip(outputs.rows, block.softmax.peaks, totals):
                with kernel.when(
                    both(below(top + row, queries), below(thread % outputs.sharing, 1))
                ):
                    extra = pick([(peak, 0), (total, 0)] * (_EXTRA // 2))
                    kernel.store((split, *head, top + row, width + lane(_EXTRA)), extra)
            outputs.store((split, *head, top), (*outer, queries, width), outputs.by_row())


class MergeAttention(ops.Scheduled):
    """The result of a `SplitAttention`, whose attributes these are."""

    parts: Value
    keys: Dim
    zero_nan: bool
    zero_hidden: bool

    def infer(self) -> TensorType:
        _, *rows, columns = self.parts.shape
        return TensorType("float32", (*rows, columns - _EXTRA))

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        sums, peaks, totals, _ = np.split(operands[0], [-4, -3, -2], -1)
        factors = np.exp(peaks - peaks.max(0))
        return (sums * factors).sum(0) / (totals * factors).sum(0)

    def emit(self, kernel: KernelBuilder) -> None:
        (*rows, width), splits = self.shape, self.parts.shape[0]
        lanes = kernel.target.lanes if width % kernel.target.lanes == 0 else 1
        with each_thread(kernel, self.type.size // lanes) as number:
            *row, vector = unflatten(number, (*rows, width // lanes))
            column, peak = vector * lanes + lane(lanes), kernel.variable(literal(attention.LOWEST))
            with kernel.loop(splits) as split:
                kernel.assign(peak, maximum(peak, kernel.load(self.parts, (split, *row, width))))
            sums, total = kernel.variable(literal(0.0), lanes), kernel.variable(literal(0.0))
            with kernel.loop(splits) as split:
                own_sums, own_peak, own_total = (
                    kernel.load(self.parts, (split, *row, at)) for at in (column, width, width + 1)
                )
                factor = kernel.let(maths.exp_of_nonpositive(own_peak - peak))
                kernel.assign(sums, fma(own_sums, factor, sums))
                kernel.assign(total, fma(own_total, factor, total))
            result = attention.normalized(sums, total, self.keys, self.zero_nan, self.zero_hidden)
            kernel.store((*row, column), result)


def _group_size(node: ops.Attention) -> int:
    """How many neighbouring heads have the same keys and values, by broadcast or by repetition."""
    heads = node.shape[-3] if node.rank > 2 else 1
    if not isinstance(heads, int) or node.queries.rank < 3 or node.queries.shape[-3] != heads:
        return 1

    def is_shared(x: Value, size: int) -> bool:
        group, member = dims.symbol("group", 0, heads // size - 1), dims.symbol("at", 0, size - 1)
        index = [dims.symbol(f"axis{n}", 0, length - 1) for n, length in enumerate(x.shape)]
        index = [*index[:-3], group * size + member, *index[-2:]]
        _, source = behind_views(x, broadcast_index(x.shape, index))
        return dims.as_atom(member) not in dims.symbols(*source)

    sizes = (size for size in range(heads, 1, -1) if heads % size == 0)
    return next((n for n in sizes if is_shared(node.keys, n) and is_shared(node.values, n)), 1)


def _grouped(node: BlockAttention, size: int) -> BlockAttention:
    """With each query of a group's heads as `size` neighbouring rows."""
    heads, queries = node.shape[-3:-1]

    def as_rows(x: Value) -> Value:
        x = ops.reshape(x, (1,) * (3 - x.rank) + x.shape)
        *outer, own_heads, own_queries, columns = x.shape
        if own_heads == own_queries == 1:
            return x
        groups = dims.maximum(own_heads // size, 1)
        x = ops.broadcast(x, (*outer, groups * size, queries, columns))
        x = _swap_rows(ops.Reshape(x, (*outer, groups, size, queries, columns)))
        return ops.Reshape(x, (*outer, groups, queries * size, columns))

    def once(x: Value) -> Value:
        repeated = x.rank > 2 and x.shape[-3] != 1
        return ops.Slice(x, x.rank - 3, 0, heads // size, size) if repeated else x

    masks = (x if ops.scalar(x) is not None else as_rows(x) for x in (node.bias, node.visible))
    return node.rebuilt([as_rows(node.queries), once(node.keys), once(node.values), *masks])


def _swap_rows(x: Value) -> Value:
    return ops.Transpose(x, (*range(x.rank - 3), x.rank - 2, x.rank - 3, x.rank - 1))


def _split(node: BlockAttention, target: Target) -> Value:
    (*batch, queries, _), keys = node.shape, node.keys.shape[-2]
    blocks = dims.product(batch) * dims.ceildiv(queries, node.tile[0])
    most = dims.minimum(dims.ceildiv(keys, node.tile[1]), _MOST_SPLITS)
    splits = dims.maximum(dims.minimum(_BUSY_BLOCKS * target.multiprocessors // blocks, most), 1)
    if dims.at_most(splits, 2) or dims.at_most(keys, FEW_KEYS):
        return node
    parts = SplitAttention(**node.arguments(), splits=splits)
    return MergeAttention(parts, keys, node.zero_nan, node.zero_hidden)


def decoding_attention(node: ops.Attention, target: Target, choices: Choices) -> Value | None:
    """Also for a symbolic number of queries, unless they are as many as the keys."""
    queries, keys = node.shape[-2], node.keys.shape[-2]
    if dims.bounds(queries)[0] > _FEW_QUERIES or (queries == keys and dims.symbols(keys)):
        return None
    if not (whole := narrowed(node, target)):
        return None
    size = _group_size(whole)
    if not (grouped := laid_out(_grouped(whole, size) if size > 1 else whole, target, short=True)):
        return None
    result = _split(grouped, target)
    if size > 1:
        result = _swap_rows(
            ops.Reshape(result, (*result.shape[:-2], queries, size, node.shape[-1]))
        )
    return ops.reshape(result, node.shape)
