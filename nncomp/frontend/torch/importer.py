"""Walks an exported graph, and calls a converter for each node."""

import copy
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils import _pytree as pytree

from nncomp.frontend.torch.call import CONVERTERS, Call, converter_in, dtype_name
from nncomp.frontend.torch.complex_numbers import COMPLEX_CONVERTERS, Complex
from nncomp.frontend.torch.floats import float_of_sizes
from nncomp.frontend.torch.guards import guards_of
from nncomp.frontend.torch.sizes import Sizes
from nncomp.frontend.translation import Translation
from nncomp.ir import ops
from nncomp.ir.graph import Graph
from nncomp.ir.types import computed_as
from nncomp.ir.value import Value, named
from nncomp.runtime.errors import ModelError, NncompError

# An export keeps these whole, and PyTorch can write them in ops that have converters.
_ALSO_DECOMPOSED = (
    *(
        f"upsample_{kind}"
        for kind in ("nearest1d", "nearest2d", "linear1d", "bilinear2d", "bicubic2d")
    ),
    *(f"{kind}_pad{rank}d" for kind in ("reflection", "replication") for rank in (1, 2, 3)),
    *("grid_sampler_2d", "addmv", "dist"),
)
_FIND_SIZES = ("nonzero", "masked_select", "index", "repeat_interleave")


def _has_complex(nodes: Iterable[torch.fx.Node]) -> bool:
    examples = pytree.tree_leaves([node.meta.get("val") for node in nodes])
    return any(isinstance(x, torch.Tensor) and x.is_complex() for x in examples)


def _is_complex_op(node: torch.fx.Node) -> bool:
    return _has_complex([node, *node.all_input_nodes])


def _converter(node: torch.fx.Node) -> Callable[..., Any] | None:
    return converter_in(COMPLEX_CONVERTERS if _is_complex_op(node) else CONVERTERS, node.target)


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    """What has a converter stays whole."""
    further = [getattr(torch.ops.aten, name) for name in _ALSO_DECOMPOSED]
    rules = [
        *torch.export.default_decompositions().items(),
        *torch._decomp.get_decompositions(further).items(),
    ]
    table = {op: rule for op, rule in rules if not converter_in(CONVERTERS, op)}
    program = copy.copy(program)
    program._guards_code = []  # torch would run this text, and hide who raises each condition
    try:
        with warnings.catch_warnings(action="ignore"):
            return program.run_decompositions(table)
    except Exception as error:
        raise ModelError(
            f"torch cannot reduce the graph to Core ATen ops: {str(error)[:600]}"
        ) from error


def _source(node: torch.fx.Node) -> str:
    modules = [name for name, _ in node.meta.get("nn_module_stack", {}).values() if name]
    lines = [x.strip() for x in (node.meta.get("stack_trace") or "").splitlines() if "File " in x]
    return ", ".join([f"module {name!r}" for name in modules[-1:]] + lines[-1:]) or node.name


def _is_formula(node: torch.fx.Node) -> bool:
    return isinstance(node.meta.get("val"), int | torch.SymInt | torch.SymFloat)


def _needed(graph: torch.fx.Graph) -> list[torch.fx.Node]:
    """The nodes that outputs depend on. A size is read from its formula, not computed."""
    wanted = set(graph.output_node().all_input_nodes)
    symbols: set[Any] = set()
    for node in reversed(graph.nodes):
        if node in wanted or not symbols.isdisjoint(_found_sizes(node)):
            wanted.update([node] if _is_formula(node) else [node, *node.all_input_nodes])
            symbols.update(free_unbacked_symbols(node.meta.get("val")))
    return [node for node in graph.nodes if node in wanted]


def _check_supported(nodes: list[torch.fx.Node]) -> None:
    unsupported = {
        str(node.target) + " of complex numbers" * _is_complex_op(node): _source(node)
        for node in nodes
        if node.op == "call_function" and node.target is not operator.getitem
        if not _is_formula(node) and not _converter(node)
    }
    if unsupported:
        lines = (f"  {op}: {where}" for op, where in sorted(unsupported.items()))
        raise ModelError("\n".join(["the model has unsupported ops:", *lines]))


def _output_names(program: ExportedProgram) -> list[str]:
    """From the structure that the module returns: "logits", or "output" and then "output_1"."""
    structure = program.call_spec.out_spec
    leaves = pytree.tree_flatten_with_path(structure.unflatten(range(structure.num_leaves)))[0]
    paths = (
        [getattr(k, "key", getattr(k, "name", getattr(k, "idx", k))) for k in path]
        for path, _ in leaves
    )
    return [
        "_".join(map(str, path if path and isinstance(path[0], str) else ["output", *path]))
        for path in paths
    ]


def import_program(exported: ExportedProgram, symbol_names: Mapping[str, str]) -> Graph:
    program = _decomposed(exported)
    signature, nodes = program.graph_signature, _needed(program.graph)
    if changed := [spec.target for spec in signature.output_specs if spec.target]:
        raise ModelError(f"the model changes {changed[0]!r} in place; return the new value instead")
    _check_supported(nodes)
    if _has_complex(program.graph.output_node().all_input_nodes):
        raise ModelError("an output is complex; return torch.view_as_real of it")
    sizes = Sizes(program, symbol_names)
    importer, inputs = _Importer(sizes), []
    tensors = {**program.state_dict, **program.constants}
    constants: dict[Any, Value | Complex] = {}
    for spec, node in zip(signature.input_specs, program.graph.find_nodes(op="placeholder")):
        example = node.meta.get("val")
        if spec.kind.name != "USER_INPUT":
            tensor = tensors[spec.target]  # tied weights are one tensor under two names
            key = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj()
            importer.values[node] = constants[key] = constants.get(key) or _constant(tensor)
        elif _has_complex([node]):
            raise ModelError(f"input {node.name!r} is complex; take pairs, as view_as_complex does")
        elif isinstance(example, torch.Tensor):
            inputs.append(ops.Input(node.name, dtype_name(example.dtype), sizes.shape(example)))
            importer.values[node] = ops.widened(inputs[-1])
        else:
            importer.values[node] = example
    for node in nodes:
        if node not in importer.values:
            importer.translate(node)
    outputs = {
        name: ops.cast(value, dtype_name(node.meta["val"].dtype))
        for name, node in zip(_output_names(program), program.graph.output_node().args[0])
        if isinstance(value := importer.values.get(node), Value) and not _is_formula(node)
    }
    graph = importer.graph(inputs, outputs)
    guards = [*graph.guards, *guards_of(exported, program, sizes)]
    return Graph(inputs, outputs, guards, graph.binds)


def _constant(tensor: torch.Tensor) -> Any:
    """A copy, so that later training does not change the graph."""
    if tensor.is_complex():
        return Complex(_constant(tensor.real), _constant(tensor.imag))
    dtype = getattr(torch, computed_as(dtype_name(tensor.dtype)))
    return ops.Constant(np.asarray(tensor.detach().to("cpu", dtype, copy=True).numpy()))


def _with_an_axis(x: Any) -> Any:
    return ops.Reshape(x, (1,)) if isinstance(x, Value) and not x.rank else x


def _found_sizes(node: torch.fx.Node) -> Mapping[Any, Any]:
    """The symbols for sizes of its result that depend on data, each with the path to it."""
    paths = {} if _is_formula(node) else node.meta.get("unbacked_bindings") or {}
    # A torch._check may have replaced one with a size that is known.
    return {x: paths[x] for x in paths if x in free_unbacked_symbols(node.meta["val"])}


class _Importer(Translation):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.values: dict[Any, Any] = {}
        self._formulas = sizes

    def translate(self, node: torch.fx.Node) -> None:
        modules = [name for name, _ in node.meta.get("nn_module_stack", {}).values()]
        try:
            with named("/".join(filter(None, [*modules[-1:], node.name]))):
                self.values[node] = self._convert(node)
        except (
            NncompError,
            ArithmeticError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            raise ModelError(f"{node.target} at {_source(node)}: {error}") from error

    def _convert(self, node: torch.fx.Node) -> Any:
        example = node.meta["val"]
        if isinstance(example, int | torch.SymInt):
            return self._formulas.size(example)
        if isinstance(example, torch.SymFloat):
            return float_of_sizes(example.node.expr, self._formulas)
        given, keywords = torch.fx.node.map_arg((node.args, node.kwargs), self.values.__getitem__)
        first = example[0] if isinstance(example, tuple | list) else example
        if (found := _found_sizes(node)) and str(node.target).split(".")[1] not in _FIND_SIZES:
            raise ModelError("its size depends on data in a way that is not supported")
        shape = () if found else self._formulas.shape(first)
        call = Call(computed_as(dtype_name(first.dtype.to_real())), shape, self.bind)
        if node.target is operator.getitem:
            results, position = given
            if position >= len(results):
                source = node.all_input_nodes[0].target
                raise ModelError(f"only the first result of {source} is supported")
            result = results[position]
        else:
            arguments = node.target._schema.arguments
            if any(x.name in ("dim", "dimension") for x in arguments):  # a scalar may have one too
                given = [_with_an_axis(x) for x in given]
            rest = arguments[len(given) :]
            converter = _converter(node)
            assert converter
            result = converter(call, *given, *(keywords.get(x.name, x.default_value) for x in rest))
        return self._fitted(result, node, call) if isinstance(result, Value | Complex) else result

    def _fitted(self, result: Value | Complex, node: torch.fx.Node, call: Call) -> Value | Complex:
        """A converter may leave axes of size 1, or a wider type. Other differences are refused."""
        example = node.meta["val"]
        parts = [result] if isinstance(result, Value) else [result.real, result.imag]
        if isinstance(result, Complex) != example.is_complex():
            raise ModelError("it drops an imaginary part; take .real first")
        for symbol, path in _found_sizes(node).items():
            self._formulas.symbols[symbol] = parts[0].shape[path[-1].idx]
        parts = [ops.reshape(ops.cast(x, call.dtype), self._formulas.shape(example)) for x in parts]
        self.made += parts
        return Complex(*parts) if example.is_complex() else parts[0]
