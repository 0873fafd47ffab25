"""`squeeze` drops a dynamic axis whose size is 1, and an export always keeps that axis."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from nncomp.frontend.torch.assertions import call_before, require

aten = torch.ops.aten
_BLIND_TO_AXES = [
    getattr(aten, name).default
    for name in ("view", "reshape", "sum", "mean", "max", "min", "any", "all", "numel", "sym_numel")
]


def is_squeeze(node: Node) -> bool:
    return getattr(node.target, "_opname", "") in ("squeeze", "squeeze_", "squeeze_copy")


def squeezed_axes(node: Node) -> dict[int, Any]:
    """The axes that it would drop at size 1, each with its size in the export."""
    shape, asked = node.all_input_nodes[0].meta["val"].shape, (*node.args[1:], None)[0]
    axes = range(len(shape)) if asked is None else [asked] if isinstance(asked, int) else asked
    return {axis % len(shape): shape[axis] for axis in axes if shape}


def _hides_axes(user: Node, x: Node) -> bool:
    if user.target in (aten.index_put.default, aten.index_put_.default):
        return x not in (user.args[0], user.args[2]) and not user.args[2].meta["val"].ndim
    is_index = user.target is aten.index_select.default and x is not user.args[0]
    return is_index or user.target in _BLIND_TO_AXES or user.meta.get("val", 0) is None


def doubtful_axes(node: Node) -> dict[int, torch.SymInt]:
    """Those of a squeeze that are dynamic, unless its readers cannot tell."""
    if not is_squeeze(node) or (node.users and all(_hides_axes(x, node) for x in node.users)):
        return {}
    sizes = squeezed_axes(node).items()
    return {
        axis: n for axis, n in sizes if isinstance(n, torch.SymInt) and n.node.expr.free_symbols
    }


def is_input_size(size: torch.SymInt) -> bool:
    return size.node.expr.is_Symbol and not free_unbacked_symbols(size)


def _check(x: torch.Tensor, axis: int) -> None:
    require(x.size(axis) != 1, f"`squeeze` meets a size of 1 on axis {axis}; name the axes to drop")


def check_squeezes(graph: torch.fx.Graph, is_outermost: bool) -> None:
    """A size of 1 is refused here where `small_sizes` cannot try it."""
    for node in list(graph.nodes):
        for axis, size in doubtful_axes(node).items():
            if not (is_outermost and is_input_size(size)):
                call_before(node, _check, node.args[0], axis)
