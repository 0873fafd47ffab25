"""A region is a stretch of pure ATen ops, which becomes one graph of the IR.

A view belongs to no region. Each region that reads one computes it again, and outside them it is an
eager view of the same base. So regions pass only whole tensors, and aliases stay aliases.
"""

import operator
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.utils import _pytree as pytree

from nncomp.frontend.torch import survey
from nncomp.frontend.torch.call import dtype_name
from nncomp.frontend.torch.sizes import Sizes
from nncomp.frontend.torch.strides import memory_order
from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError
from nncomp.torch_backend.decomposing import DecomposingTranslator, Traces
from nncomp.torch_backend.examples import SYMBOLIC, check_plain, example_of

_NUMBER_TYPES = {torch.SymFloat: torch.float64, torch.SymBool: torch.bool}


@dataclass(frozen=True)
class Port:
    """How a tensor, or a number that is no size, crosses the edge of a region."""

    node: Node
    dtype: torch.dtype
    shape: tuple[Any, ...]
    order: tuple[int, ...]  # of its axes in the memory that native code sees

    @property
    def axes(self) -> tuple[int, ...]:
        """The permutation that undoes `order`."""
        return tuple(map(self.order.index, range(len(self.order))))

    @property
    def memory_shape(self) -> tuple[Any, ...]:
        return tuple(self.shape[axis] for axis in self.order)


@dataclass(frozen=True)
class Translated:
    """The graph's inputs are `inputs`, and then an empty tensor [0, symbol] for each of `sizes`."""

    graph: Graph
    device: torch.device
    symbols: list[Any]  # all that were known, in the order in which a call gives their values
    operands: list[Node]  # a call gives these next; the inputs' nodes come first
    inputs: list[Port]
    sizes: list[torch.SymInt]
    outputs: list[Port]
    nodes: list[Node]  # what eager PyTorch would run in its place


def _port(node: Node) -> Port:
    if isinstance(x := example_of(node), SYMBOLIC):
        return Port(node, _NUMBER_TYPES[type(x)], (), ())
    return Port(node, x.dtype, tuple(x.shape), memory_order(x) or tuple(range(x.ndim)))


def results_of(node: Node) -> list[Node]:
    """The nodes that hold its tensors: itself, or those that take its tuple apart."""
    if isinstance(example_of(node), list | tuple):
        return [user for user in node.users if user.target is operator.getitem]
    return [node]


class Region:
    """`borrowed` has the nodes that cost nothing to compute again: views, and literal tensors."""

    def __init__(self, sizes: Sizes, borrowed: Collection[Node], traces: Traces) -> None:
        self.members: dict[Node, None] = {}
        self.device: torch.device | None = None
        self._sizes, self._borrowed = sizes, borrowed
        self._translator = DecomposingTranslator(sizes, traces)
        self._inputs: dict[Node, ops.Input] = {}

    def add(self, node: Node) -> None:
        """This changes nothing if it raises, as it does if it cannot compile the node."""
        made = self._translator.made
        tables: list[dict[Any, Any]] = [
            self._translator.values,
            self._translator.binds,
            self._inputs,
        ]
        count, lengths = len(made), list(map(len, tables))
        try:
            for each in (node, *results_of(node)):
                self._translate(each)
        except Exception:
            del made[count:]
            for table, length in zip(tables, lengths):
                while len(table) > length:
                    table.popitem()
            raise
        self.members.update(dict.fromkeys([node, *results_of(node)]))

    def _translate(self, node: Node) -> None:
        if node in self._translator.values:
            return
        for operand in () if survey.is_formula(node) else node.all_input_nodes:
            if operand in self._translator.values:
                continue
            if operand in self._borrowed or isinstance(example_of(operand), int | torch.SymInt):
                self._translate(operand)
            else:
                self._take_input(operand)
        if isinstance(example_of(node), int | torch.SymInt):
            self._translator.values[node] = self._sizes.size(example_of(node))
        else:
            self._translator.translate_node(node)

    def _take_input(self, node: Node) -> None:
        if not isinstance(x := example_of(node), (torch.Tensor, *SYMBOLIC)):
            raise ModelError(f"it takes a {type(x).__name__}")
        if isinstance(x, torch.Tensor):
            check_plain(x)
        port = _port(node)
        shape = tuple(map(self._sizes.size, port.memory_shape))
        value = self._inputs[node] = ops.Input(node.name, dtype_name(port.dtype), shape)
        self._translator.values[node] = ops.widened(_transposed(value, port.axes))

    def _readers(self, node: Node) -> Iterator[Node]:
        for user in node.users:
            if user in self._borrowed:
                yield from self._readers(user)
            elif not (isinstance(example_of(user), SYMBOLIC) and survey.is_formula(user)):
                yield user

    def finish(self, known: dict[Any, torch.SymInt]) -> Translated:
        """`known` has the symbols whose values a call can be given."""
        values = self._translator.values
        outputs = [
            _port(node)
            for node in self.members
            if any(reader not in self.members for reader in self._readers(node))
        ]
        results = {
            x.node.name: _transposed(ops.cast(values[x.node], dtype_name(x.dtype)), x.order)
            for x in outputs
        }
        graph = self._translator.graph([], results)
        used = set(graph.values)
        inputs = {node: value for node, value in self._inputs.items() if value in used}
        axes = {size for value in inputs.values() for size in value.shape}
        mentioned = set(map(dims.of, graph.mentioned_symbols())) - axes
        sizes = [symbol for symbol in known if self._sizes.symbols[symbol] in mentioned]
        carriers = (ops.Input(f"size {x}", "uint8", (0, self._sizes.symbols[x])) for x in sizes)
        own = next(iter(self.members)).graph  # decompositions have graphs of their own
        assert self.device
        return Translated(
            Graph([*inputs.values(), *carriers], results, graph.guards, graph.binds),
            self.device,
            list(known),
            list(inputs | self._inputs),
            list(map(_port, inputs)),
            [known[symbol] for symbol in sizes],
            outputs,
            [node for node in values if node.graph is own and node not in self._inputs],
        )


def _transposed(x: Value, axes: tuple[int, ...]) -> Value:
    return x if axes == tuple(range(x.rank)) else ops.Transpose(x, axes)


def device_of(node: Node) -> torch.device:
    """Where a region would run the node. A ModelError says why none can."""
    results = pytree.tree_leaves([example_of(x) for x in results_of(node)])
    if node.meta.get("unbacked_bindings") or not results or not all(map(torch.is_tensor, results)):
        raise ModelError("its result is a number, or has a size that depends on data")
    operands = [x for x in map(example_of, node.all_input_nodes) if torch.is_tensor(x)]
    for x in (*results, *operands):
        check_plain(x)
        if x.device != results[0].device and (x.ndim or x.is_cuda):
            raise ModelError("it spans devices")
    return results[0].device


def check_fresh(node: Node) -> None:
    """A region gives each result memory of its own, with nothing before or between the elements."""
    for x in map(example_of, results_of(node)):
        if memory_order(x) is None or not statically_known_true(x.storage_offset() == 0):
            raise ModelError("its result has gaps in memory")
