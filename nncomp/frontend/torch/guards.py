"""The conditions on sizes under which an exported graph is the module that it came from.

Tracing follows one side of `if length % 2`, and records the condition. It records far more while it
works out strides, such as that no image shrinks to one pixel. nncomp lays tensors out for itself,
so those would only refuse sizes that it gets right. They are told apart by who raised them, or by
matching the strides of a tensor in the graph.
"""

import contextlib
import math
import operator
from collections.abc import Iterator, Mapping
from pathlib import Path
from traceback import FrameSummary
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.exported_program import _get_shape_env
from torch.fx.experimental.symbolic_shapes import statically_known_true

from nncomp.frontend.torch.saved_conditions import saved_conditions
from nncomp.frontend.torch.sizes import Sizes, floor_divide
from nncomp.frontend.torch.survey import all_nodes
from nncomp.frontend.torch.watching import TORCH_FOLDER
from nncomp.ir import dims
from nncomp.ir.guards import Guard
from nncomp.runtime.errors import ModelError

# Prefixes of "file:function" in torch.
_STRIDES = ("_prims/", "_prims_common/", "_refs/__init__.py:_reshape_view_helper")
_CALLS_TO_NATIVE_CODE = (
    "_ops.py:",
    "_export/",
    "_subclasses/functional_tensor.py:",
    "fx/experimental/proxy_tensor.py:",
)


def guards_of(exported: ExportedProgram, decomposed: ExportedProgram, sizes: Sizes) -> list[Guard]:
    if not sizes.symbols:
        return []
    traced = _get_shape_env(decomposed.graph_module)
    raised = [(traced.replace(guard.expr), guard.sloc.framework_loc) for guard in traced.guards]
    frames = {
        condition: frame for condition, frame in raised if not _is_about_strides(condition, frame)
    }
    if from_torch := {condition for condition, frame in frames.items() if _in_torch(frame)}:
        for condition in from_torch.intersection(map(traced.replace, _merging_tests(decomposed))):
            del frames[condition]
    frames |= dict.fromkeys(_axes_that_cross_passed(exported))
    # A file does not say who raised a condition, but decomposing raised those on strides again.
    stated, placed = [*saved_conditions(exported), *_asserted(decomposed.graph)], dict(raised)
    frames |= {condition: None for condition in stated if condition not in placed}
    return _guards(decomposed.graph, frames, sizes)


def inner_guards(graph: torch.fx.Graph, sizes: Sizes) -> list[Guard]:
    """Those of a branch or of a loop's body, which need hold only when it runs."""
    return _guards(graph, dict.fromkeys(_asserted(graph)), sizes)


def _merged_divisions(graph: torch.fx.Graph, sizes: Sizes) -> Iterator[Guard]:
    """PyTorch's formula for `a // b // c` is `a // (b * c)`, which may be wrong for c < 0."""
    reason = "PyTorch's export miscalculates a // b // c with c below 0; write -(a // b) // -c"
    for node in graph.find_nodes(op="call_function", target=operator.floordiv):
        if not isinstance(node.meta.get("val"), torch.SymInt):
            continue
        examples = torch.fx.node.map_arg((*node.args, node), lambda x: x.meta["val"])
        try:
            dividend, divisor, quotient = map(sizes.size, examples)
        except ModelError:  # then no output rests on it
            continue
        if not dims.at_most(0, divisor) and (right := floor_divide(dividend, divisor)) != quotient:
            yield Guard(right, "==", quotient, reason)


def _guards(
    graph: torch.fx.Graph, frames: Mapping[Any, FrameSummary | None], sizes: Sizes
) -> list[Guard]:
    guards = [
        _guard(condition, frame, sizes)
        for condition, frame in frames.items()
        if condition.free_symbols and condition.free_symbols <= sizes.symbols.keys()
    ]
    # Tracing takes every symbol to be 2 or more, and says so only when it decomposes a file.
    as_traced = {
        symbol: dims.symbol(symbol.name, max(symbol.lower, 2), symbol.upper)
        for symbol in sizes.of_inputs
    }
    unproved = [guard for guard in guards if not guard.substitute(as_traced).is_proved()]
    return [*unproved, *_merged_divisions(graph, sizes)]


def _in_torch(frame: FrameSummary) -> bool:
    return Path(frame.filename).is_relative_to(TORCH_FOLDER)


def _is_about_strides(condition: Any, frame: FrameSummary) -> bool:
    if not _in_torch(frame):
        return False
    place = f"{Path(frame.filename).relative_to(TORCH_FOLDER).as_posix()}:{frame.name}"
    if type(condition).__name__ == "Unequality":
        return place.startswith(_STRIDES + _CALLS_TO_NATIVE_CODE) or 1 in condition.args
    return place.startswith(_STRIDES)


def _merging_tests(program: ExportedProgram) -> Iterator[Any]:
    """Whether two axes of a slice can become one without a copy, as reshape and matmul ask."""
    values = (node.meta.get("val") for node in all_nodes(program))
    layouts = {str((x.shape, x.stride())): x for x in values if isinstance(x, torch.Tensor)}
    for x in layouts.values():
        for axis in range(1, x.ndim):
            for span in (x.size(axis) * x.stride(axis), math.prod(x.shape[axis:])):
                if isinstance(test := x.stride(axis - 1) == span, torch.SymBool):
                    yield from (test.node.expr, ~test.node.expr)


def _axes_that_cross_passed(program: ExportedProgram) -> Iterator[Any]:
    """Without `dim`, it takes the first axis of size 3. Its tests look like those on strides."""
    for node in all_nodes(program):
        if node.target is torch.ops.aten.cross.default and node.args[2:] in ((), (None,)):
            for size in node.all_input_nodes[0].meta["val"].shape:
                if statically_known_true(size == 3):
                    break
                if isinstance(size, torch.SymInt):
                    yield (size != 3).node.expr


def _asserted(graph: torch.fx.Graph) -> list[Any]:
    checks = graph.find_nodes(op="call_function", target=torch.ops.aten._assert_scalar.default)
    values = (node.meta["val"] for check in checks for node in check.all_input_nodes)
    return [value.node.expr for value in values if isinstance(value, torch.SymBool)]


def _guard(condition: Any, frame: FrameSummary | None, sizes: Sizes) -> Guard:
    place = (
        ""
        if frame is None or _in_torch(frame)
        else f" ({Path(frame.filename).name}:{frame.lineno})"
    )
    reason = f"the module was exported for sizes where {sizes.text(condition)}{place}"
    try:
        if type(condition).__name__ == "Equality" and all(x.is_integer for x in condition.args):
            return Guard(sizes.size(condition.lhs), "==", sizes.size(condition.rhs), reason)
        with contextlib.suppress(ModelError):
            return Guard(sizes.excess(condition, exact=True), "<=", 0, reason)
        excess = sizes.excess(condition, exact=False)
        return Guard(excess, "<=", 0, f"{reason}, and not in a tie, which rounding decides")
    except ModelError as error:
        raise ModelError(
            f"{reason}, which nncomp cannot check. Compare integers, or make these axes static"
        ) from error
