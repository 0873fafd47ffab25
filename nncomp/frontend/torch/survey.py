"""What an exported graph needs: which nodes, which converters, and which numbers from data."""

import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from nncomp.frontend.torch.call import CONVERTERS, converter_in
from nncomp.frontend.torch.complex_numbers import COMPLEX_CONVERTERS
from nncomp.frontend.torch.watching import TORCH_FOLDER
from nncomp.runtime.errors import ModelError

_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")
_READING_ALL = """view _unsafe_view permute squeeze unsqueeze _to_copy cat sum mean amax amin
    _softmax linear matmul mm addmm bmm"""
_INDEXING = """embedding index_select gather index index_put index_reduce scatter scatter_add
    scatter_reduce"""


def all_nodes(program: ExportedProgram) -> Iterator[torch.fx.Node]:
    for module in program.graph_module.modules():
        yield from module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ()


def has_complex(nodes: Iterable[torch.fx.Node]) -> bool:
    examples = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in examples)


def _is_complex_op(node: torch.fx.Node) -> bool:
    return has_complex([node, *node.all_input_nodes])


def converter_of(node: torch.fx.Node) -> Callable[..., Any] | None:
    return converter_in(COMPLEX_CONVERTERS if _is_complex_op(node) else CONVERTERS, node.target)


def source_of(node: torch.fx.Node) -> str:
    modules = [name for name, _ in node.meta.get("nn_module_stack", {}).values() if name]
    lines = [x.strip() for x in (node.meta.get("stack_trace") or "").splitlines() if "File " in x]
    return ", ".join([f"module {name!r}" for name in modules[-1:]] + lines[-1:]) or node.name


def line_of(*nested: torch.fx.Node) -> str:
    """The model's innermost file and line. It has no folders, since an artifact keeps it."""
    traces = "".join(node.meta.get("stack_trace") or "" for node in nested)
    frames = re.findall(r'File "(?!<eval_with_key)(.*?)", line (\d+)', traces)
    own = [x for x in frames if not Path(x[0]).is_relative_to(TORCH_FOLDER)] or frames
    return f"{Path(own[-1][0]).name}:{own[-1][1]}" if own else nested[-1].name


def is_random(node: torch.fx.Node) -> bool:
    """Attention has the tag for its dropout, which its converter refuses."""
    tags = getattr(node.target, "tags", ())
    return torch.Tag.nondeterministic_seeded in tags and "attention" not in str(node.target)


def divides_integers(node: torch.fx.Node) -> bool:
    x, name = node.meta.get("val"), getattr(node.target, "_opname", "")
    return name in _DIVISIONS and not (x.is_floating_point() or x.is_complex())


def _may_fail(node: torch.fx.Node) -> bool:
    """Whether its data can make eager PyTorch raise."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        inner = (inner_graph(x) for x in node.all_input_nodes if x.op == "get_attr")
        return any(_may_fail(x) for graph in inner for x in graph.nodes)
    if not isinstance(node.target, torch._ops.OpOverload) or not converter_of(node):
        return False
    only_checks = not node.target._schema.returns
    return only_checks or node.target._opname in _INDEXING.split() or divides_integers(node)


def is_all_read(node: torch.fx.Node) -> bool:
    """Whether a lookup reaches an output through ops that read all of their operands."""
    pending = [node] if getattr(node.target, "_opname", "") in ("gather", "index") else []
    seen: set[torch.fx.Node] = set()
    while pending:
        for user in pending.pop().users.keys() - seen:
            if user.op == "output":
                return True
            seen.add(user)
            is_pointwise = torch.Tag.pointwise in getattr(user.target, "tags", ())
            if is_pointwise or getattr(user.target, "_opname", "") in _READING_ALL.split():
                pending.append(user)
    return False


def inner_graph(node: torch.fx.Node) -> torch.fx.Graph:
    """A branch or a loop's body, from the node that names it."""
    return node.graph.owning_module.get_submodule(node.target).graph


def found_symbols(node: torch.fx.Node) -> Mapping[Any, Any]:
    """The symbols for its numbers and sizes that depend on data, each with the path to it."""
    paths = node.meta.get("unbacked_bindings") or {}
    # A torch._check may have replaced one with a size that is known.
    return {x: paths[x] for x in paths if x in symbols_of(node)}


def symbols_of(node: torch.fx.Node) -> set[Any]:
    """Those that depend on data. Strides and offsets have them too, but mean nothing here."""
    examples = pytree.tree_leaves(node.meta.get("val"))
    sizes = [tuple(x.shape) if isinstance(x, torch.Tensor) else x for x in examples]
    return set(free_unbacked_symbols(sizes))


def is_formula(node: torch.fx.Node) -> bool:
    """Whether it is a number that follows from symbols which are defined already."""
    numbers = int | torch.SymInt | torch.SymFloat | torch.SymBool
    return isinstance(node.meta.get("val"), numbers) and not found_symbols(node)


def needed_nodes(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """Those that outputs and checks depend on. A number is read from its formula, not computed."""
    wanted = {*graph.output_node().all_input_nodes, *filter(_may_fail, graph.nodes)}
    symbols: set[Any] = set()
    for node in reversed(graph.nodes):
        if node in wanted or not symbols.isdisjoint(found_symbols(node)):
            wanted.update([node] if is_formula(node) else [node, *node.all_input_nodes])
            symbols.update(symbols_of(node))
    return [node for node in graph.nodes if node in wanted]


def _calls(graph: torch.fx.Graph) -> Iterator[torch.fx.Node]:
    for node in needed_nodes(graph):
        if node.op == "get_attr":
            yield from _calls(inner_graph(node))
        elif node.op == "call_function" and node.target is not operator.getitem:
            yield node


def check_supported(graph: torch.fx.Graph) -> None:
    unsupported = {
        str(node.target) + " of complex numbers" * _is_complex_op(node): source_of(node)
        for node in _calls(graph)
        if not is_formula(node) and not converter_of(node)
    }
    if unsupported:
        lines = (f"  {op}: {where}" for op, where in sorted(unsupported.items()))
        raise ModelError("\n".join(["the model has unsupported ops:", *lines]))
