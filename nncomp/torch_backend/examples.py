"""What a node's example says: the tensor or number that tracing left in its `meta`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils._sympy.printers import PythonPrinter

from nncomp.frontend.torch.call import dtype_name
from nncomp.runtime.dtypes import DTYPE_NAMES
from nncomp.runtime.errors import ModelError

SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool


def example_of(node: Node) -> Any:
    return node.meta.get("val")


def check_plain(x: torch.Tensor) -> None:
    if x.layout != torch.strided or x.is_nested or x.device.type not in ("cpu", "cuda"):
        raise ModelError("only dense tensors on a CPU or a CUDA device are compiled")
    if dtype_name(x.dtype) not in DTYPE_NAMES:
        raise ModelError(f"{dtype_name(x.dtype)} is not compiled")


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
