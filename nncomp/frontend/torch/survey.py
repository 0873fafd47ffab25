"""What an exported graph needs: which nodes, which converters, and which numbers from data."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from nncomp.frontend.torch.call import CONVERTERS, converter_in
from nncomp.frontend.torch.complex_numbers import COMPLEX_CONVERTERS
from nncomp.runtime.errors import ModelError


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
    """The nodes that outputs depend on. A number is read from its formula, not computed."""
    wanted = set(graph.output_node().all_input_nodes)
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
