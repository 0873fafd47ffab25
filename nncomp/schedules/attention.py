"""What the attention schedules of all targets share."""

from collections.abc import Sequence

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask, below, fma, masked, select
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.target import Target
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value
from nncomp.schedules.products import narrowest

# The first peak of an online softmax. Not -inf, so that scores of -inf weigh 0 rather than NaN.
LOWEST = float(np.finfo(np.float32).min)
HIDDEN = -1e30  # a mask at or below this leaves no weight beside any ordinary score


def is_gathered(x: Value) -> bool:
    while isinstance(x, ops.View):
        x = x.x
    return isinstance(x, ops.GatherRows)


class ScheduledAttention(ops.Scheduled, ops.Attention):
    """Queries, keys and values may have 16 bits, while the bias and the result are float32."""

    def infer(self) -> TensorType:
        queries, keys, values = map(ops.widened, self.operands[:3])
        return ops.Attention(queries, keys, values, self.bias, self.visible, self.scale).type

    def inlined_operands(self) -> Sequence[Value]:
        return self.bias, self.visible, *filter(is_gathered, (self.keys, self.values))

    def arithmetic(self) -> str:
        return self.queries.dtype

    def flops(self) -> Dim:
        pairs = dims.product(self.shape[:-1]) * self.keys.shape[-2]
        return 2 * pairs * (self.keys.shape[-1] + self.shape[-1])

    @property
    def is_masked(self) -> bool:
        return ops.scalar(self.bias) is None or ops.scalar(self.visible) is None

    def masked_score(self, kernel: KernelBuilder, product: Expr, index: Shape, real: Mask) -> Expr:
        """The score that softmax sees, from the product of a query and a key."""

        def load(x: Value) -> Expr:
            return kernel.load(x, broadcast_index(x.shape, index), real)

        plain = ops.scalar(self.bias) == 0
        score = product * self.scale if plain else fma(product, self.scale, load(self.bias))
        if ops.scalar(self.visible) is not True:
            score = select(load(self.visible), score, self.hidden_score)
        return kernel.let(score)

    def normalized(self, kernel: KernelBuilder, weighted: Expr, total: Expr) -> Expr:
        return normalized(weighted, total, self.keys.shape[-2], self.zero_nan, self.zero_hidden)


def normalized(weighted: Expr, total: Expr, keys: Dim, zero_nan: bool, zero_hidden: bool) -> Expr:
    """The result, from a weighted sum of values and the sum of the weights."""
    defined = ~total.equals(0.0) if zero_hidden else below(0, keys)
    defined = total > 0.0 if zero_nan else defined
    return masked(defined, weighted * (1.0 / total), 0)


def scheduled(
    op: type[ScheduledAttention], node: ops.Attention, target: Target, largest_head: int
) -> Value | None:
    heads = node.keys.shape[-1], node.shape[-1]
    if not all(isinstance(size, int) and 0 < size <= largest_head for size in heads):
        return None
    narrow = {name: narrowest(getattr(node, name)) for name in ("queries", "keys", "values")}
    (dtype, *others), arguments = {x.dtype for x in narrow.values()}, node.arguments()
    if not others and target.dot_extension(dtype) and heads[0] % 2 == 0:
        arguments.update(narrow)
    elif not target.is_gpu:  # its loads widen them
        arguments.update(keys=narrow["keys"], values=narrow["values"])
    if (number := ops.scalar(narrowest(node.bias))) is not None:  # a widened 0 is still no mask
        arguments["bias"] = node.bias.like(number)
    return op(**arguments)
