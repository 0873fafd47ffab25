"""Chooses the convolutions that get static scales, and the images that are kept as bytes."""

from collections.abc import Callable, Collection

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph, walk
from nncomp.ir.value import Value
from nncomp.passes.weight_only_quantization import FEWEST_WEIGHTS

_DEEPEST = 1 << 15  # 255 * 128 times this fits in int32
_FEWEST_FILTERS, _SMALLEST = 8, 256  # less is mostly a model's last layer, and costs little
_MOST_MEMBERS = 8  # of a group that is too narrow for the dot instructions


def has_narrow_groups(conv: ops.Conv) -> bool:
    """Such a convolution, depthwise for instance, reads bytes and keeps its weights in float."""
    return conv.groups > 1 and dims.at_most(conv.weights.shape[1], _MOST_MEMBERS)


def _is_worth_rounding(conv: ops.Conv) -> bool:
    if conv.dtype != "float32" or not isinstance(conv.weights, ops.Constant):
        return False
    weights = conv.weights.data
    least = FEWEST_WEIGHTS if dims.product(conv.shape[2:]) == 1 else _SMALLEST
    large = len(weights) >= _FEWEST_FILTERS and (weights.size >= least or has_narrow_groups(conv))
    fixed = isinstance(conv.x.shape[1], int) and not conv.x.follows_from_constants
    return large and fixed and weights[0].size <= _DEEPEST and bool(np.isfinite(weights).all())


def selects(value: Value) -> bool:
    """Whether it only picks elements of their own channels, or zeros. So it can pick bytes."""
    if isinstance(value, ops.Pad):
        return ops.scalar(value.fill) == 0 and value.shape[1] == value.x.shape[1]
    return isinstance(value, ops.Pool) and value.kind == "max"


class Images:
    """`convs` read bytes. `derived` are their results and what follows from those, channel by
    channel; all readers of such a value share its bytes, if it is among the `narrow` ones."""

    def __init__(self, graph: Graph, may_round: Callable[[ops.Conv], bool]) -> None:
        self.convs: dict[ops.Conv, None] = {}
        self.derived: dict[Value, int] = {}  # with the position of the kernel that ends in each
        for position, value in enumerate(graph.values):
            sources = [x for x in value.operands if x in self.derived]
            if isinstance(value, ops.Conv):
                gains = bool(sources) or not has_narrow_groups(value)
                if gains and _is_worth_rounding(value) and may_round(value):
                    self.convs[value], self.derived[value] = None, position
            elif not sources or value.dtype != "float32" or dims.symbols(*value.shape[1:2]):
                continue
            elif isinstance(value, ops.Pool | ops.Concat) or selects(value):
                self.derived[value] = position
            elif isinstance(value, ops.Elementwise) and value.shape in (x.shape for x in sources):
                self.derived[value] = max(self.derived[x] for x in sources)
        read = [conv.x for conv in self.convs]
        self.narrow = dict.fromkeys(read)
        for value in reversed(walk(read)):  # what follows the last convolution keeps its digits
            self.narrow |= dict.fromkeys(
                x for x in self._waiting(value, graph) if x in self.derived
            )

    def _waiting(self, value: Value, graph: Graph) -> Collection[Value]:
        """The operands that go to memory for this value's sake."""
        if isinstance(value, ops.Add) and value.left.shape == value.right.shape:
            first, last = sorted(value.operands, key=lambda x: self.derived.get(x, -1))
            apart = self.derived.get(first) != self.derived.get(last)
            return [first] if apart and len(graph.users[last]) == 1 else []
        if isinstance(value, ops.Mean):
            return value.operands if len(graph.users[value.x]) > 1 else []
        if isinstance(value, ops.Pool | ops.Concat):
            return value.operands
        return (
            value.operands
            if value in self.narrow and value in self.derived and selects(value)
            else []
        )
