"""Writes in place. PyTorch turns them into pure ops, and loses or misplaces a few on the way.

So the ops that it gets wrong are first replaced by views that it gets right.
"""

import copy
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nncomp.frontend.torch.survey import all_nodes, has_complex

aten = torch.ops.aten
# In the module these give their operand's own memory, where PyTorch would put a copy.
_DROPOUTS = (
    aten.dropout.default,
    aten.alpha_dropout.default,
    aten.feature_dropout.default,
    aten.feature_alpha_dropout.default,
)
_SPLITS = {
    aten.unsafe_chunk.default: aten.chunk.default,
    aten.unsafe_split.Tensor: aten.split.Tensor,
    aten.unsafe_split_with_sizes.default: aten.split_with_sizes.default,
}


def _fill_diagonal(x: torch.Tensor, value: Any) -> torch.Tensor:
    """PyTorch's own goes by strides."""
    x.diagonal().fill_(value)
    return x


def _windows(x: torch.Tensor, axis: int, size: int, step: int) -> torch.Tensor:
    """A write through `unfold` would clear whatever no window covers."""
    if statically_known_true(size == step):
        return aten.slice(x, axis, 0, x.shape[axis] // step * step).unfold(axis, size, step)
    # With a step of one the windows overlap, so PyTorch refuses a write through them.
    return aten.slice(x.unfold(axis, size, 1), axis % x.ndim, None, None, step)


def _replacement(node: torch.fx.Node) -> tuple[Any, tuple[Any, ...]] | None:
    """Another op and its arguments."""
    arguments: tuple[Any, ...] = node.args
    match arguments:
        case (x, chance, training) if node.target in _DROPOUTS and not (chance and training):
            return aten.alias.default, (x,)
        case (x,) if node.target is aten.conj_physical.default and not has_complex([x]):
            return aten.alias.default, (x,)
        case (x, _) if node.target is aten.fill_diagonal_.default and x.meta["val"].ndim == 2:
            return _fill_diagonal, arguments
        case (x, _, size, step) if node.target is aten.unfold.default and x.meta["val"].ndim:
            overlap = isinstance(size, int) and isinstance(step, int) and size > step
            return None if overlap else (_windows, arguments)
    return (_SPLITS[node.target], arguments) if node.target in _SPLITS else None


def _writes(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def with_plain_views(exported: ExportedProgram) -> ExportedProgram:
    nodes = list(all_nodes(exported))
    if not (any(map(_writes, nodes)) and any(map(_replacement, nodes))):
        return exported
    program = copy.copy(exported)
    program._graph_module = copy.deepcopy(exported.graph_module)
    for node in all_nodes(program):
        node.target, node.args = _replacement(node) or (node.target, node.args)
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            module.recompile()
    return program
