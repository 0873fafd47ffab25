"""What a node's example says: the tensor or number that tracing left in its `meta`."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true
from torch.utils._sympy.printers import PythonPrinter

from nncomp.frontend.torch.call import dtype_name
from nncomp.runtime.dtypes import DTYPE_NAMES
from nncomp.runtime.errors import ModelError

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def example_of(node: Node) -> Any:
    return node.meta.get("val")


def is_view(node: Node) -> bool:
    """Whether it only names another node's memory."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, torch._ops.OpOverload) and node.target.is_view


def check_plain(x: torch.Tensor) -> None:
    if x.layout != torch.strided or x.is_nested or x.device.type not in ("cpu", "cuda"):
        raise ModelError("only dense tensors on a CPU or a CUDA device are compiled")
    if dtype_name(x.dtype) not in DTYPE_NAMES:
        raise ModelError(f"{dtype_name(x.dtype)} is not compiled")


def memory_order(x: torch.Tensor) -> tuple[int, ...] | None:
    """The axes from the outermost to the innermost, if the elements leave no gap and never meet."""
    if statically_known_true(x.numel() == 0):
        return tuple(range(x.ndim))
    long = [axis for axis in range(x.ndim) if not statically_known_true(x.size(axis) == 1)]
    ordered = sorted(long, key=lambda axis: -optimization_hint(x.stride(axis), fallback=64))
    span = padded_span = 1
    for axis in reversed(ordered):
        if not any(statically_known_true(x.stride(axis) == n) for n in (span, padded_span)):
            return None
        span, padded_span = span * x.size(axis), padded_span * torch.sym_max(x.size(axis), 1)
    places = dict(zip(long, ordered))  # an axis of size 1 stays where it is
    return tuple(places.get(axis, axis) for axis in range(x.ndim))


def python_function(symbols: Sequence[Any], result: Any) -> Callable[..., Any]:
    """A function of the symbols' values. `result` is a number, or lists and tuples of numbers."""

    def text(item: Any) -> str:
        if isinstance(item, SYMBOLIC):
            return PythonPrinter().doprint(item.node.expr)
        if not isinstance(item, list | tuple):
            return repr(item)
        items = "".join(f"{text(each)}, " for each in item)
        return f"[{items}]" if isinstance(item, list) else f"({items})"

    source = f"lambda {', '.join(map(str, symbols))}: {text(result)}"
    return eval(source, {"math": math, "torch": torch})
