"""Calls a converter for each node of a graph, and of the graphs inside it."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils import _pytree as pytree

from nncomp.frontend.common.op_builder import OpBuilder
from nncomp.frontend.torch import halves, strides, survey
from nncomp.frontend.torch.call import Call, as_tensor, dtype_name
from nncomp.frontend.torch.complex_numbers import Complex
from nncomp.frontend.torch.guards import inner_guards
from nncomp.frontend.torch.scalars import scalar_of
from nncomp.frontend.torch.sizes import Sizes
from nncomp.ir import dims, ops
from nncomp.ir.types import computed_as
from nncomp.ir.value import Value, named
from nncomp.runtime.errors import ModelError, NncompError

_FIND_SIZES = """nonzero masked_select index repeat_interleave slice _unique2 unique_dim
    unique_consecutive"""
_ORDER_BOOLS = ("maximum", "minimum", "fmax", "fmin", "clamp", "sort", "cummax", "cummin")


def _as_a_number(x: Any) -> Any:
    return ops.cast(x, "uint8") if isinstance(x, Value) and x.dtype == "bool" else x


def _with_an_axis(x: Any) -> Any:
    return ops.Reshape(x, (1,)) if isinstance(x, Value) and not x.rank else x


class Translator(OpBuilder):
    """`draws` says whether random ops may use nncomp's generator."""

    def __init__(self, sizes: Sizes, draws: bool = False) -> None:
        super().__init__()
        self.values: dict[Any, Any] = {}
        self._formulas, self._draws = sizes, draws
        self._nodes: list[torch.fx.Node] = []  # those being translated, the innermost last

    def check(self, flags: Value, message: str) -> None:
        super().check(flags, f"{message}, at {survey.line_of(*self._nodes)}")

    def translate(self, graph: torch.fx.Graph) -> None:
        for node in survey.needed_nodes(graph):
            if node not in self.values:
                self.translate_node(node)

    def translate_node(self, node: torch.fx.Node) -> None:
        modules = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
        self._nodes.append(node)
        try:
            with named("/".join(filter(None, [*modules[-1:], node.name]))):
                self.values[node] = halves.rounded_result(node, self._convert(node))
        except (
            NncompError,
            ArithmeticError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            raise ModelError(f"{node.target} at {survey.source_of(node)}: {error}") from error
        finally:
            self._nodes.pop()

    def _inline(self, graph: torch.fx.Graph, operands: Sequence[Value]) -> list[Value]:
        """The symbols that it finds, and what it asserts of them, stay inside it."""
        enclosing = self.values, self._formulas
        self.values, self._formulas = {}, self._formulas.nested()
        for node, x in zip(graph.find_nodes(op="placeholder"), operands, strict=True):
            if not survey.is_formula(node):
                self.values[node] = x
            elif carried := survey.symbols_of(node) - self._formulas.symbols.keys():
                self._define(carried.pop(), x)
        self.translate(graph)
        returned = pytree.tree_leaves(graph.output_node().args)
        results = [as_tensor(self.values.get(x, x)) for x in returned]
        self.made.append(witness := ops.sizes([0]))  # a region collects its guards from values
        witness.guards.extend(inner_guards(graph, self._formulas))
        self.values, self._formulas = enclosing
        return results

    def _convert(self, node: torch.fx.Node) -> Any:
        if node.op == "get_attr":
            return functools.partial(self._inline, survey.inner_graph(node))
        example = node.meta.get("val")
        if survey.is_formula(node):
            return self._number(example)
        given, keywords = torch.fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        if node.target is operator.getitem:
            results, position = given
            if position >= len(results) or results[position] is None:
                source = node.all_input_nodes[0].target
                raise ModelError(f"result {position} of {source} is not supported")
            result = results[position]
        else:
            result = self._call(node, given, keywords)
        for symbol, path in survey.found_symbols(node).items():
            x = result[path[0].idx] if isinstance(result, list) else result
            if any(getattr(step, "name", "") == "size" for step in path):
                x = x.real if isinstance(x, Complex) else x
                self._formulas.symbols[symbol] = x.shape[path[-1].idx]
            else:
                self._define(symbol, x)
        if isinstance(example, torch.Tensor):
            return self._fitted(result, example)
        return result if isinstance(example, tuple | list | None) else self._number(example)

    def _call(self, node: torch.fx.Node, given: Sequence[Any], keywords: Any) -> Any:
        converter, example = survey.converter_of(node), node.meta.get("val")
        assert converter
        if survey.is_random(node) and not self._draws:
            raise ModelError("it draws from PyTorch's generator")
        first = example[0] if isinstance(example, tuple | list) else example
        if isinstance(node.target, torch._ops.HigherOrderOperator) or not torch.is_tensor(first):
            return converter(Call("int64", (), self), *given)  # it has no one type of result
        if (found := survey.found_symbols(node)) and node.target._opname not in _FIND_SIZES.split():
            raise ModelError("its size depends on data in a way that is not supported")
        shape = () if found else self._formulas.shape(first)
        stored = dtype_name(first.dtype.to_real())
        is_all_read = self._nodes == [node] and survey.is_all_read(node)
        call = Call(computed_as(stored), shape, self, stored, is_all_read)
        given = halves.rounded_operands(node, list(given), is_outermost=node is self._nodes[-1])
        if survey.divides_integers(node):  # Div checks only the elements that are read
            zeros = ops.Equal(call.value(given[1]), call.value(0))
            self.check(zeros & (ops.sizes([dims.product(shape)]) > 0), "division by zero")
        if call.dtype == "bool" and node.target._opname in _ORDER_BOOLS:
            call, given = replace(call, dtype="uint8"), [*map(_as_a_number, given)]
        if strides.goes_by_strides(node):
            given = [strides.strided(node, self.values, self._formulas.size), *given[1:]]
        arguments = node.target._schema.arguments
        if any(x.name in ("dim", "dimension") for x in arguments):  # a scalar may have one too
            given = [
                _with_an_axis(x) if "Tensor" in str(argument.type) else x
                for x, argument in zip(given, arguments)
            ]
        rest = arguments[len(given) :]
        return converter(call, *given, *(keywords.get(x.name, x.default_value) for x in rest))

    def _number(self, example: Any) -> Any:
        if isinstance(example, int | torch.SymInt):
            return self._formulas.size(example)
        return scalar_of(example.node.expr, self._formulas)

    def _define(self, symbol: Any, x: Value) -> None:
        """Say which tensor of one element holds a number. An integer may be used as a size."""
        x = ops.reshape(ops.cast(x, "int64" if symbol.is_integer else "float64"), ())
        if not symbol.is_integer:
            self._formulas.floats[symbol] = x
        elif isinstance(known := self.entries(x)[0], int | dims.Polynomial):
            self._formulas.symbols[symbol] = known
        else:
            self._formulas.symbols[symbol] = self.bind(x, self._formulas.lowest(symbol))

    def _fitted(self, result: Value | Complex, example: torch.Tensor) -> Value | Complex:
        """A converter may leave axes of size 1, or a wider type. Other differences are refused."""
        parts = [result] if isinstance(result, Value) else [result.real, result.imag]
        if isinstance(result, Complex) != example.is_complex():
            raise ModelError("it drops an imaginary part; take .real first")
        dtype = computed_as(dtype_name(example.dtype.to_real()))
        parts = [ops.reshape(ops.cast(x, dtype), self._formulas.shape(example)) for x in parts]
        self.made += parts
        return Complex(*parts) if example.is_complex() else parts[0]
