"""Where a 16-bit float is rounded. Arithmetic on them is done in float32, and rounds nowhere.

A cast that the model asks for rounds. The exception is the way back from float32 within a 16-bit
model, as after a softmax or a norm: that is only how it keeps its own arithmetic precise, and a
rounding there would keep attention from being recognised.
"""

from typing import Any

import torch
from torch.fx import Node

from nncomp.frontend.torch.call import dtype_name
from nncomp.ir import dims, ops
from nncomp.ir.types import HALVES
from nncomp.ir.value import Value

_CASTS = ("_to_copy", "convert_element_type", "copy", "slice_scatter", "select_scatter")
_RANGES = ("arange", "linspace")
_FILLS = {"full": 1, "full_like": 1, "scalar_tensor": 0}  # with the number's position
_COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge", "isinf")


def _half_type(x: Any) -> str | None:
    example = x.meta.get("val") if isinstance(x, Node) else x
    name = dtype_name(example.dtype) if torch.is_tensor(example) else None
    return name if name in HALVES else None


def _name(node: Node) -> str:
    return getattr(node.target, "_opname", "")


def _is_explicit_cast(node: Node) -> bool:
    """Decompositions cast too, on the way in and out of their arithmetic."""
    origin = getattr(node.meta.get("original_aten", node.target), "_opname", "")
    return _name(node) in _CASTS and origin in (*_CASTS, "to")


def _comes_from(node: Node, dtype: str) -> bool:
    """Whether an input or a weight of this type leads to the node."""
    pending, seen = [node], {node}
    while pending:
        if (x := pending.pop()).op == "placeholder" and _half_type(x) == dtype:
            return True
        fresh = [y for y in x.all_input_nodes if y not in seen and not _is_size(y)]
        seen.update(fresh)
        pending += fresh
    return False


def _is_size(node: Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt)


def _rounded(x: Any, dtype: str) -> Any:
    if isinstance(x, dims.Polynomial):
        x = ops.sizes([x])
    if isinstance(x, Value):
        return ops.widened(ops.cast(ops.cast(x, "float32"), dtype))
    return ops.scalar(ops.constant(0, dtype).like(x)) if isinstance(x, int | float) else x


def rounded_operands(node: Node, given: list[Any], is_outermost: bool) -> list[Any]:
    """A comparison sees both sides in their common type, and a fill its number in the result's.
    A node that is not outermost belongs to a decomposition."""
    if _name(node) in _COMPARISONS and any(map(_half_type, node.all_input_nodes)):
        examples = [x.meta["val"] if isinstance(x, Node) else x for x in node.args]
        kinds = [x if torch.is_tensor(x) else 0.0 for x in (examples[0], examples[-1])]
        if (dtype := dtype_name(torch.result_type(*kinds))) in HALVES:
            return [_rounded(x, dtype) for x in given]
    if _name(node) in _FILLS and (own := _half_type(node)):
        return [_rounded(x, own) if at == _FILLS[_name(node)] else x for at, x in enumerate(given)]
    widens = is_outermost and _name(node) == "_to_copy" and _is_explicit_cast(node)
    if widens and (own := _half_type(node.args[0])) and not _comes_from(node, own):
        return [_rounded(given[0], own), *given[1:]]
    return given


def rounded_result(node: Node, result: Any) -> Any:
    if not (dtype := _half_type(node)):
        return result
    if _name(node) in _RANGES:
        return _rounded(result, dtype)
    if not _is_explicit_cast(node):
        return result
    source = node.args[1 if len(node.args) > 1 and isinstance(node.args[1], Node) else 0]
    if _half_type(source) == dtype:
        return result
    is_read_back = any(_is_explicit_cast(x) and _half_type(x) != dtype for x in node.users)
    return result if not is_read_back and _comes_from(source, dtype) else _rounded(result, dtype)
