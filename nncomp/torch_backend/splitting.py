"""Cuts a graph of ATen ops into regions that nncomp compiles, and eager ops between them.

Ops join the open region in order. One that cannot runs eagerly: before the region if it needs
nothing from it, and otherwise after it. So eager ops keep their order, as random ones must.
"""

import operator
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from nncomp.frontend.torch import survey
from nncomp.frontend.torch.sizes import Sizes
from nncomp.frontend.torch.strides import is_view
from nncomp.frontend.torch.writes import writes
from nncomp.ir import dims
from nncomp.torch_backend.calls import CompiledRegion
from nncomp.torch_backend.decomposing import Traces
from nncomp.torch_backend.examples import SYMBOLIC, example_of, python_function
from nncomp.torch_backend.freezing import FrozenRegion
from nncomp.torch_backend.regions import Region, check_fresh, device_of, results_of

aten = torch.ops.aten
_warned: set[tuple[str, str]] = set()  # each op with its line, since a line is traced many times


def split(source: GraphModule, freeze: bool, options: Mapping[str, Any]) -> GraphModule:
    splitter = _Splitter(source, freeze, options)
    for node in source.graph.nodes:
        splitter.add(node)
    fresh = {key: reason for key, reason in splitter.eager.items() if key not in _warned}
    _warned.update(fresh)
    if lines := {op: f"  {op} ({where}): {reason}" for (op, where), reason in fresh.items()}:
        heading = "nncomp leaves these ops to eager PyTorch, and compiles the rest:"
        warnings.warn("\n".join([heading, *lines.values()]), stacklevel=1)
    return GraphModule(source, splitter.graph)


def _is_bookkeeping(node: Node) -> bool:
    """Whether it is no computation that a user would want compiled, such as `item` or a check."""
    if node.target is torch.ops.higher_order.with_effects:  # its first result is only a token
        return not node.args[1]._schema.returns
    gives_tensors = any(map(torch.is_tensor, pytree.tree_leaves(example_of(node))))
    return writes(node) or is_view(node) or node.target is operator.getitem or not gives_tensors


class _Splitter:
    def __init__(self, source: GraphModule, freeze: bool, options: Mapping[str, Any]) -> None:
        self.graph = torch.fx.Graph()
        self.eager: dict[tuple[str, str], str] = {}  # why each op is, by its name and its line
        self._source, self._freeze, self._options = source, freeze, options
        context = torch._guards.TracingContext.get()
        self._ranges = context.fake_mode.shape_env.var_to_range
        placeholders = source.graph.find_nodes(op="placeholder")
        self._weights = {placeholders[at] for at in context.fw_metadata.static_input_indices}
        self._weights -= {x.args[0] for x in source.graph.nodes if writes(x) and x.args}
        self._sizes = Sizes({}, {})
        self._symbols: dict[Any, torch.SymInt] = {}
        self._copies: dict[Any, Node] = {}  # in the new graph, of each node and each symbol
        self._borrowed: set[Node] = set()
        self._compiled: set[Node] = set()
        self._traces: Traces = {}
        self._region = self._new_region()

    def _new_region(self) -> Region:
        return Region(self._sizes, self._borrowed, self._traces)

    def add(self, node: Node) -> None:
        if node in self._region.members or node in self._borrowed or self._is_formula(node):
            return
        if node.op == "get_attr" and self._is_literal(node):
            self._borrowed.add(node)
        elif node.op == "call_function" and (reason := self._try_to_compile(node)):
            if writes(node):
                self._close()
            if not _is_bookkeeping(node):
                self.eager.setdefault((str(node.target), survey.source_of(node)), reason)
            self._copy(node)
        elif node.op != "call_function":
            self._copy(node)

    def _is_formula(self, node: Node) -> bool:
        """Whether it is a number that follows from known symbols, and so needs no tensor."""
        x = example_of(node)
        is_number = node.op == "call_function" and isinstance(x, SYMBOLIC)
        return is_number and x.node.expr.free_symbols <= self._symbols.keys()

    def _is_literal(self, node: Node) -> bool:
        """A branch's graph, or what `torch.tensor` was given, which nothing can change."""
        held = operator.attrgetter(node.target)(self._source)
        lifted = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        return isinstance(held, GraphModule) or lifted

    def _try_to_compile(self, node: Node) -> str | None:
        """Gives the reason if it cannot."""
        if survey.is_random(node):
            return "it draws from PyTorch's generator"
        if writes(node) or node.target is operator.getitem:
            return "it follows an eager op"
        try:
            device = device_of(node)
            if is_view(node):
                Region(self._sizes, (), self._traces).add(node)
                self._borrowed.update([node, *results_of(node)])
                return None
            check_fresh(node)
            if self._region.device in (None, device):
                self._region.add(node)
                self._region.device = device
                return None
        except Exception as error:  # whatever the cause, eager PyTorch has the right result
            return str(error.__cause__ or error)
        self._close()  # a failure to compile the other device's region is not this node's
        return self._try_to_compile(node)

    def _copy(self, node: Node) -> Node:
        """The node in the new graph. Views and formulas are put there when they are first read."""
        if node in self._region.members:
            self._close()
        if node not in self._copies:
            if self._is_formula(node):
                self._copies[node] = self._compute(example_of(node))
            else:
                self._copies[node] = self.graph.node_copy(node, self._copy)
                self._learn_symbols(node)
        return self._copies[node]

    def _compute(self, number: Any) -> Node:
        symbols = sorted(number.node.expr.free_symbols, key=str)
        formula = python_function(symbols, number)

        def compute(*values: int) -> Any:  # a graph calls only what has a name
            return formula(*values)

        return self._call(compute, *map(self._copies.get, symbols))

    def _call(self, function: Any, *arguments: Any) -> Node:
        return self.graph.call_function(function, arguments)

    def _learn_symbols(self, node: Node) -> None:
        x = example_of(node)
        dense = torch.is_tensor(x) and not x.is_nested
        for axis, size in enumerate(x.shape) if dense else [(None, x)]:
            symbol = size.node.expr if isinstance(size, torch.SymInt) else None
            if symbol is None or not symbol.is_Symbol or symbol in self._symbols:
                continue
            copy = self._copies[node]
            self._symbols[symbol] = size
            self._copies[symbol] = self.graph.call_method("size", (copy, axis)) if dense else copy
            # A plain number may be negative. Native code refuses that, and eager PyTorch takes it.
            limits = self._ranges[symbol]
            lower = int(max(limits.lower, 0))
            upper = int(min(limits.upper, dims.MAX_SYMBOLIC_SIZE))
            self._sizes.symbols[symbol] = dims.symbol(symbol.name, lower, max(upper, lower))

    def _close(self) -> None:
        region, self._region = self._region, self._new_region()
        if not region.members or not (translated := region.finish(self._symbols)).outputs:
            return
        # Dynamo has checked the weights' strides, and regions give the strides that they promise.
        trusted = self._weights | self._compiled
        run: CompiledRegion | FrozenRegion
        if self._freeze and not self._weights.isdisjoint(x.node for x in translated.inputs):
            run = FrozenRegion(translated, trusted, self._options, self._weights)
        else:
            run = CompiledRegion(translated, trusted, self._options)

        def run_region(symbols: tuple[int, ...], *operands: Any) -> Any:
            return run(symbols, operands)

        symbols = tuple(self._copies[symbol] for symbol in translated.symbols)
        results = self._call(run_region, symbols, *map(self._copy, translated.operands))
        for number, port in enumerate(translated.outputs):
            self._copies[port.node] = self._call(operator.getitem, results, number)
            self._compiled.add(port.node)
