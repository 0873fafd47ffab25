"""Writes in place. PyTorch turns them into pure ops, and loses or misplaces a few on the way.

So the ops that it gets wrong are first replaced by views that it gets right. Each rule takes the
arguments of the Python function or of the ATen op, and gives None to leave the call as it is.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nncomp.frontend.torch.layouts import with_eager_strides

aten = torch.ops.aten
_MODULES = "torch", "torch.nn.functional", "torch._C._nn", "_operator"


def _dropout(input: Any, p: Any = 0.5, training: Any = True, *_: Any, **named: Any) -> Any:
    """One that drops nothing gives its operand's own memory, where PyTorch would put a copy."""
    return None if p and named.get("train", training) else input


def _conjugate(input: torch.Tensor, **named: Any) -> Any:
    return None if input.is_complex() or named else input


def _fill_diagonal(input: torch.Tensor, fill_value: Any, wrap: bool = False) -> Any:
    """PyTorch's own goes by strides."""
    if input.ndim != 2 or wrap:
        return None
    input.diagonal().fill_(fill_value)
    return input


def _windows(input: torch.Tensor, dimension: int, size: int, step: int) -> Any:
    """A write through `unfold` would clear whatever no window covers."""
    if not input.ndim or statically_known_true(size > step):
        return None
    if statically_known_true(size == step):
        covered = aten.slice(input, dimension, 0, input.shape[dimension] // step * step)
        return covered.unfold(dimension, size, step)
    # With a step of one the windows overlap, so PyTorch refuses a write through them.
    return aten.slice(input.unfold(dimension, size, 1), dimension % input.ndim, None, None, step)


_RULES: dict[str, Callable[..., Any]] = {
    **{f"{kind}dropout": _dropout for kind in ("", "alpha_", "feature_", "feature_alpha_")},
    **{f"unsafe_{x}": getattr(aten, x) for x in ("chunk", "split", "split_with_sizes")},
    "conj_physical": _conjugate,
    "fill_diagonal_": _fill_diagonal,
    "unfold": _windows,
}


def _name_of(node: torch.fx.Node) -> str:
    """That of the method, function or op of PyTorch's that it calls, if any."""
    if node.op == "call_method":
        return node.target
    if node.op != "call_function" or node.target is torch.nn.functional.unfold:  # that is im2col
        return ""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target._opname if node.target.namespace == "aten" else ""
    return node.target.__name__ if getattr(node.target, "__module__", None) in _MODULES else ""


def _call_method(name: str, x: Any, *arguments: Any, **keywords: Any) -> Any:
    return getattr(x, name)(*arguments, **keywords)


def _by_rule(rule: Callable[..., Any], op: Callable[..., Any]) -> Callable[..., Any]:
    def replacement(*arguments: Any, **keywords: Any) -> Any:
        result = rule(*arguments, **keywords)
        return op(*arguments, **keywords) if result is None else result

    return replacement


def use_plain_views(root: torch.fx.GraphModule) -> None:
    """This changes the module's graph, and those inside it."""
    for module in (x for x in root.modules() if isinstance(x, torch.fx.GraphModule)):
        for node in module.graph.nodes:
            is_method, name = node.op == "call_method", _name_of(node)
            own = functools.partial(_call_method, name) if is_method else node.target
            op = with_eager_strides(name, own)
            if (op := _by_rule(_RULES[name], op) if name in _RULES else op) is not own:
                node.op, node.target = "call_function", op
        module.recompile()


def writes(node: torch.fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
