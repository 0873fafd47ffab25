"""Joins very many pieces in stages, as a kernel has code for each. Equal groups share theirs."""

from nncomp.ir import ops
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.schedules.choices import Choices

# A stage copies everything again, so it is only for a kernel that would be slow to compile.
_MOST_ON_A_CPU, _MOST_ON_A_GPU = 512, 32
_GROUP = 16


def in_groups(node: ops.Concat, target: Target, choices: Choices) -> Value | None:
    if len(node.pieces) <= (_MOST_ON_A_GPU if target.is_gpu else _MOST_ON_A_CPU):
        return None
    groups = (node.pieces[at : at + _GROUP] for at in range(0, len(node.pieces), _GROUP))
    return ops.Concat(tuple(ops.Store(ops.Concat(x, node.axis)) for x in groups), node.axis)
