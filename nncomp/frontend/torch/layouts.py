"""Gives a result eager's strides, for the ops where tracing would give it others.

A caller of `torch.compile` sees those strides, and so does `as_strided`. They differ only if the
first operand is not contiguous. Each rule takes the op, and then the arguments of its call.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

from nncomp.frontend.torch.strides import memory_order

Op = Callable[..., Any]
_KEEP_THEIR_PLACE = {torch.Tag.inplace_view, torch.Tag.nondeterministic_seeded}


def _is_permuted(x: Any) -> bool:
    is_dense = torch.is_tensor(x) and x.layout == torch.strided and not x.is_nested
    return is_dense and memory_order(x) not in (None, tuple(range(x.ndim)))


def _in_place(op: Op, x: torch.Tensor, *arguments: Any, **named: Any) -> Any:
    """Tracing gives the tensor the strides of the op's pure form, unless that form is a copy."""
    return x.copy_(op(x.clone(), *arguments, **named))


def _contiguous(op: Op, x: torch.Tensor, *arguments: Any, **named: Any) -> Any:
    y = op(x, *arguments, **named)
    return y.contiguous() if x.is_cpu else y


def _in_its_format(op: Op, x: torch.Tensor, *arguments: Any, **named: Any) -> Any:
    y = op(x, *arguments, **named)
    return y.contiguous(memory_format=suggest_memory_format(x)) if x.is_cpu else y


def _roll(op: Op, x: torch.Tensor, *arguments: Any, **named: Any) -> Any:
    has_axes = [*arguments[1:], named.get("dims")][0] not in (None, [], ())
    return (_in_its_format if has_axes else _contiguous)(op, x, *arguments, **named)


def _elementwise(op: Op, x: torch.Tensor, *arguments: Any, **named: Any) -> Any:
    y = op(x, *arguments, **named)
    has_scalar = arguments and not getattr(arguments[0], "ndim", 0)
    return torch.empty_like(x, dtype=y.dtype).copy_(y) if has_scalar else y


_RULES: dict[str, Op] = {
    **dict.fromkeys(("batch_norm", "channel_shuffle"), _in_its_format),
    **dict.fromkeys(("copysign", "div", "floor_divide", "floordiv"), _elementwise),
    "log_sigmoid": _contiguous,
    "roll": _roll,
}


def _writes_elements(name: str) -> bool:
    if not name.endswith("_") or name.endswith("__") or name in ("copy_", "requires_grad_"):
        return False
    op = getattr(torch.ops.aten, name, None)
    return op is not None and all(_KEEP_THEIR_PLACE.isdisjoint(x.tags) for x in op.op_overloads())


def with_eager_strides(name: str, op: Op) -> Op:
    """The op itself, unless one of its name needs a rule."""
    if not (rule := _in_place if _writes_elements(name) else _RULES.get(name)):
        return op

    def replacement(*arguments: Any, **named: Any) -> Any:
        needs_rule = arguments and _is_permuted(arguments[0]) and "out" not in named
        return rule(op, *arguments, **named) if needs_rule else op(*arguments, **named)

    return replacement
