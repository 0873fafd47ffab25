"""Makes assertions on tensors of all that eager PyTorch would raise for, before it is lost.

Decomposing drops an op whose result is unused, forgets a `torch._check` once it has used it, and
writes ops that refuse a negative index in ops that count it from the end.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Node

from nncomp.frontend.torch import survey
from nncomp.frontend.torch.call import Call, converts
from nncomp.ir import ops
from nncomp.ir.value import Value

aten = torch.ops.aten


@converts("_assert_async")
def assertion(call: Call, holds: Value, message: str = "an assertion failed") -> None:
    call.onnx.check(ops.Not(ops.cast(holds, "bool")), message)


def require(holds: Any, message: str) -> None:
    """While a graph is traced, this adds an assertion on a tensor or on sizes."""
    if holds is not True:
        aten._assert_async.msg(_tensor_of(holds).all(), message)


def call_before(node: Node, function: Callable[..., Any], *arguments: Any) -> Node:
    """A new node, which takes the place in the model's source that `node` has."""
    with node.graph.inserting_before(node):
        new = node.graph.call_function(function, arguments)
    new.meta.update({x: node.meta[x] for x in ("stack_trace", "nn_module_stack") if x in node.meta})
    return new


def _tensor_of(x: Any) -> torch.Tensor:
    if isinstance(x, bool | torch.SymBool):
        return torch.scalar_tensor(x, dtype=torch.bool)
    if torch.is_tensor(x):
        return x
    is_whole = isinstance(x, int | torch.SymInt)
    return torch.scalar_tensor(x, dtype=torch.int64 if is_whole else torch.float64)


def _item_of(x: torch.Tensor) -> torch.Tensor:
    wide = torch.float64 if x.is_floating_point() else torch.int64
    return x.reshape(()).to(x.dtype if x.dtype == torch.bool else wide, copy=True)


_SAME_ON_TENSORS = "add sub mul floordiv mod neg abs eq ne lt le gt ge and_ or_"
_ON_TENSORS: dict[Any, Callable[..., Any]] = {
    **{getattr(operator, name): getattr(operator, name) for name in _SAME_ON_TENSORS.split()},
    operator.truediv: lambda a, b: a.double() / b,
    torch.sym_float: torch.Tensor.double,
    torch.sym_not: torch.logical_not,
    torch.sym_ite: torch.where,
    torch.sym_max: torch.maximum,
    torch.sym_min: torch.minimum,
}
_EXTREMES = ("max", "min", "amax", "amin", "argmax", "argmin", "aminmax")
_ITEMS = aten.item.default, aten._local_scalar_dense.default, aten.is_nonzero.default


def _apply(function: Callable[..., Any], *operands: Any) -> Any:
    return function(*map(_tensor_of, operands))


def _as_tensor(x: Any, made: dict[Node, Node]) -> Any:
    """A number from `item` is computed as a tensor instead, so that it need not become a size."""
    if not isinstance(x, Node) or (x.target not in _ON_TENSORS and x.target not in _ITEMS):
        return x
    if x not in made and x.target in _ITEMS:
        made[x] = call_before(x, _item_of, *x.args)
    elif x not in made:
        operands = [_as_tensor(operand, made) for operand in x.args]
        made[x] = call_before(x, _named(_apply, _ON_TENSORS[x.target]), *operands)
    return made[x]


def _named(function: Callable[..., Any], *first: Any) -> Callable[..., Any]:
    """A graph calls only what has a name."""
    return functools.wraps(function)(lambda *rest: function(*first, *rest))


def _is_from_data(x: Node) -> bool:
    """Strides and offsets can be too, but mean nothing here."""
    if x.target in _ON_TENSORS:
        return any(map(_is_from_data, x.all_input_nodes))
    is_layout = x.target in (aten.sym_stride.int, aten.sym_storage_offset.default)
    return x.target in _ITEMS or (bool(survey.symbols_of(x)) and not is_layout)


def _check_divisor(_: Any, divisor: Any) -> None:
    require(_tensor_of(divisor) != 0, "division by zero")


def _check_power(base: Any, exponent: Any) -> None:
    require((_tensor_of(base) != 0) | (_tensor_of(exponent) >= 0), "zero to a negative power")


def _check_root(x: Any) -> None:
    require(~(_tensor_of(x) < 0), "the square root of a negative number")


def _python_check(node: Node) -> Callable[..., None] | None:
    """Python raises for arithmetic that gives an infinity or a NaN in a tensor."""
    if not isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat):
        return None
    if node.target in (operator.truediv, operator.floordiv, operator.mod):
        return _check_divisor if isinstance(node.args[1], Node) else None
    if node.target is operator.pow:
        return _check_power if isinstance(node.args[1], Node) or node.args[1] < 0 else None
    return _check_root if node.target is torch._sym_sqrt else None


def _check_filled(x: torch.Tensor, axis: int) -> None:
    require(x.size(axis) != 0, "an empty axis has no maximum or minimum")


def _axes_to_fill(node: Node) -> list[int]:
    """Those of a maximum or minimum that are dynamic."""
    asked = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim")
    if getattr(node.target, "_opname", "") not in _EXTREMES or isinstance(asked, Node):
        return []
    shape = node.args[0].meta["val"].shape
    axes = [asked] if isinstance(asked, int) else asked or range(len(shape))
    return [axis for axis in axes if shape and isinstance(shape[axis], torch.SymInt)]


def add_assertions(graph: torch.fx.Graph) -> None:
    made: dict[Node, Node] = {}
    for node in list(graph.nodes):
        for axis in _axes_to_fill(node):
            call_before(node, _check_filled, node.args[0], axis)
        if check := _python_check(node):
            call_before(node, check, *(_as_tensor(x, made) for x in node.args))
        elif node.target is aten._assert_scalar.default:
            if any(map(_is_from_data, node.all_input_nodes)):
                text = node.args[1].rpartition(" on node ")[0].rpartition("expression ")[2]
                message = f"a check on data failed ({text or node.args[1]})"
                call_before(node, require, _as_tensor(node.args[0], made), message)
        elif _is_unused(node):  # this assertion always holds, and keeps the node
            call_before(node.next, aten._assert_tensor_metadata.default, node)


def _is_unused(node: Node) -> bool:
    return node.op == "call_function" and not node.users and torch.is_tensor(node.meta.get("val"))


def _indices_at(position: int) -> Callable[..., None]:
    return lambda *arguments: require(arguments[position] >= 0, "an index is negative")


def _check_probabilities(*arguments: Any) -> None:
    for x in arguments[:2]:
        require((x >= 0) & (x <= 1), "a probability is not between 0 and 1")


_BEFORE_DECOMPOSING: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("index_add", "index_copy"), _indices_at(2)),
    "binary_cross_entropy": _check_probabilities,
}


def _fill_from_start(rule: Callable[..., Any], x: Any, dim: int, index: Any, value: Any) -> Any:
    """`index_fill` takes a negative index, and is written with `index_copy`, which does not."""
    return rule(
        x, dim, torch.where(index < 0, index + (x.size(dim) if x.ndim else 1), index), value
    )


def _checked_first(
    check: Callable[..., None], rule: Callable[..., Any], *given: Any, **named: Any
) -> Any:
    check(*given)
    return rule(*given, **named)


def with_assertions(rules: Mapping[Any, Callable[..., Any]]) -> dict[Any, Callable[..., Any]]:
    """Decompositions that refuse what the ops' own kernels do."""
    checked = dict(rules)
    for op, rule in rules.items():
        if op._opname in _BEFORE_DECOMPOSING:
            checked[op] = functools.partial(_checked_first, _BEFORE_DECOMPOSING[op._opname], rule)
        elif op._opname == "index_fill":
            checked[op] = functools.partial(_fill_from_start, rule)
    return checked
