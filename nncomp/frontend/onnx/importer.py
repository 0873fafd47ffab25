"""Walks an ONNX graph, inlining functions, and calls a converter for each node."""

import functools
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from nncomp.frontend.common.imported import Imported
from nncomp.frontend.common.translation import Subgraph, Translation
from nncomp.frontend.onnx import sequences, survey
from nncomp.frontend.onnx.files import dtype_name, read_model, read_tensor
from nncomp.frontend.onnx.functions import standard_body, with_attributes, without_inputs
from nncomp.frontend.onnx.node import CONVERTERS, Node, Tensors
from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph
from nncomp.ir.inputs import Shapes, specialize_inputs
from nncomp.ir.limits import MAX_NESTING
from nncomp.ir.value import Value, named
from nncomp.runtime.errors import ModelError, NncompError, unknown_name


def import_model(
    source: Path | bytes | onnx.ModelProto,
    shapes: Shapes,
    outputs: Sequence[str] | None,
    constants: Mapping[str, Any],
) -> Graph:
    path = source if isinstance(source, Path) else None
    model = source if isinstance(source, onnx.ModelProto) else read_model(source)
    graph = model.graph
    survey.check_node_count(len(graph.node))
    if graph.sparse_initializer:
        raise ModelError("sparse initializers are not supported")
    # An input with an initializer is a constant, unless the user gives it another value.
    stored = {tensor.name for tensor in graph.initializer} - {*constants, *shapes}
    declared = [_declare(entry, shapes) for entry in graph.input if entry.name not in stored]
    inputs, _ = specialize_inputs(declared, shapes, constants)
    given = {value.label: inputs[value] for value in declared}
    available = {*given, *stored, *(name for node in graph.node for name in node.output if name)}
    for name in outputs or ():
        if name not in available:
            raise unknown_name(
                "tensor", name, [entry.name for entry in graph.output] + sorted(available)
            )
    wanted = [entry.name for entry in graph.output] if outputs is None else outputs

    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    opset = survey.standard_opset(model.opset_import, 1)
    nodes = survey.needed_nodes(graph.node, wanted, stored | set(given))
    survey.check_supported(nodes, functions, opset)
    importer = _Importer(path, functions)
    scope = _Scope(ChainMap(importer.read_initializers(graph) | given), opset, {}, "", 0)
    results = dict(zip(wanted, importer.translate(nodes, wanted, scope)))
    if not all(isinstance(name, str) for name in [*given, *results]):
        raise ModelError("the name of an input or output is not valid UTF-8")
    pairs = ((entry.key, entry.value) for entry in model.metadata_props)
    metadata = {key: text for key, text in pairs if isinstance(key, str) and isinstance(text, str)}
    return Imported(importer.graph(given.values(), results), metadata)


def _declare(entry: onnx.ValueInfoProto, shapes: Shapes) -> ops.Input:
    try:
        if not entry.type.HasField("tensor_type"):
            raise ModelError("only tensors are supported, not sequences, maps or optionals")
        tensor = entry.type.tensor_type
        axes = list(tensor.shape.dim)
        if not tensor.HasField("shape"):
            if entry.name not in shapes:
                raise ModelError("its rank is not declared; give it with shapes=")
            axes = [onnx.TensorShapeProto.Dimension() for _ in shapes[entry.name]]
        shape = tuple(
            axis.dim_value
            if axis.HasField("dim_value") and axis.dim_value >= 0
            else dims.symbol(str(axis.dim_param).strip("?") or f"{entry.name}.shape[{position}]")
            for position, axis in enumerate(axes)
        )
        return ops.Input(entry.name, dtype_name(tensor.elem_type), shape)
    except ModelError as error:
        raise ModelError(f"input {entry.name!r}: {error}") from None


@dataclass(frozen=True)
class _Scope:
    """A graph or one call of a function."""

    tensors: MutableMapping[str, Value | Tensors]
    opset: int
    attributes: Mapping[str, onnx.AttributeProto]  # of the calling node
    prefix: str
    depth: int

    def look_up(self, name: str) -> Value:
        if name not in self.tensors:
            raise ModelError(
                f"tensor {name!r} is never defined, or is an output that is not supported"
            )
        if isinstance(found := self.tensors[name], Tensors):
            raise ModelError(
                f"{name!r} is a sequence, which only the sequence ops of its own graph may read"
            )
        return found

    def sequence(self, name: str) -> Tensors:
        if not isinstance(found := self.tensors.get(name), Tensors):
            raise ModelError(f"{name!r} is not a sequence")
        return found


class _Importer(Translation):
    def __init__(self, path: Path | None, functions: survey.Functions) -> None:
        super().__init__()
        self._path, self._functions = path, functions

    def read_initializers(self, graph: onnx.GraphProto) -> dict[str, Value | Tensors]:
        typed = survey.names_whose_type_matters(graph)
        return {
            tensor.name: ops.Constant(read_tensor(tensor, self._path, tensor.name not in typed))
            for tensor in graph.initializer
        }

    def translate(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: _Scope
    ) -> list[Value]:
        if scope.depth > MAX_NESTING:
            raise ModelError(f"functions nest more than {MAX_NESTING} deep")
        for node in nodes:
            name = f"{scope.prefix}{survey.label(node)}"
            try:
                with named(name):
                    resolved = with_attributes(node, scope.attributes)
                    results = self._translate_node(resolved, name, scope)
            except (NncompError, onnx.checker.ValidationError) as error:
                cause = str(error).split("\n\n==>")[0]
                raise ModelError(f"node {name!r} ({node.op_type}): {cause}") from None
            except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
                problem = f"its inputs or attributes are not valid ({error})"
                raise ModelError(f"node {name!r} ({node.op_type}): {problem}") from error
            scope.tensors.update((out, value) for out, value in zip(node.output, results) if value)
            self.made += (value for value in results if isinstance(value, Value))
        return [scope.look_up(name) for name in outputs]

    def _translate_node(
        self, node: onnx.NodeProto, name: str, scope: _Scope
    ) -> Sequence[Value | Tensors | None]:
        op = survey.qualified_name(node)
        for state, given in enumerate(node.input[2:] if op == "Loop" else []):
            if isinstance(sequence := scope.tensors.get(given), Tensors):
                *others, rows = self._translate_node(sequences.stacking(node, state), name, scope)
                assert isinstance(rows, Value)
                return [*others[:state], sequences.extended(sequence, rows), *others[state:]]
        read = [scope.sequence(node.input[0])] if op in sequences.READERS else []
        inputs = [scope.look_up(x) if x else None for x in node.input[len(read) :]]
        inner = replace(scope, prefix=f"{name}/", depth=scope.depth + 1)
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, node, inputs, inner)
        # Before the checker, which would look for any file that a tensor among them names.
        attributes = {entry.name: self._read_attribute(entry, inner) for entry in node.attribute}
        # The checker knows only the standard's ops, and needs the graph around some of those.
        standard = op == node.op_type and onnx.defs.has(op, scope.opset)
        if standard and op != "Constant" and not survey.subgraphs(node):
            onnx.checker.check_node(node, _checker_context(scope.opset))
        view = Node(node.op_type, scope.opset, inputs, attributes, len(node.output), name, self)
        if op not in CONVERTERS:
            return self._call(standard_body(node, inputs, scope.opset), node, inputs, inner)
        results = CONVERTERS[op](view, *read, *inputs)
        return [results] if isinstance(results, Value | Tensors) else results

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Value | None],
        scope: _Scope,
    ) -> list[Value | Tensors | None]:
        tensors: dict[str, Value | Tensors] = {
            name: value for name, value in zip(function.input, inputs) if value
        }
        attributes = {entry.name: entry for entry in [*function.attribute_proto, *node.attribute]}
        opset = survey.standard_opset(function.opset_import, scope.opset)
        wanted = [inner for inner, outer in zip(function.output, node.output) if outer]
        absent = set(function.input) - set(tensors)
        needed = survey.needed_nodes(function.node, wanted, tensors)
        nodes = [without_inputs(x, absent) for x in needed]
        self.translate(
            nodes, wanted, replace(scope, tensors=tensors, opset=opset, attributes=attributes)
        )
        return [tensors.get(name) for name in function.output]

    def _subgraph(self, graph: onnx.GraphProto, scope: _Scope) -> Subgraph:
        read = (x for x in survey.names_read_by(graph) if isinstance(scope.tensors.get(x), Value))
        outer = {name: scope.look_up(name) for name in read}
        names, wanted = ([entry.name for entry in listed] for listed in (graph.input, graph.output))

        def translate(own: Sequence[Value], visible: Sequence[Value]) -> list[Value]:
            tensors = self.read_initializers(graph) | dict(zip(names, own, strict=True))
            # Only a branch that is inlined sees the sequences around it.
            around: Any = scope.tensors if visible is subgraph.outer else dict(zip(outer, visible))
            nodes = survey.needed_nodes(graph.node, wanted, ())
            return self.translate(nodes, wanted, replace(scope, tensors=ChainMap(tensors, around)))

        subgraph = Subgraph(list(outer.values()), translate)
        return subgraph

    def _read_attribute(self, attribute: onnx.AttributeProto, scope: _Scope) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return self._subgraph(value, scope)
        if isinstance(value, onnx.TensorProto):
            return read_tensor(value, self._path)
        return value.decode() if isinstance(value, bytes) else value


@functools.cache
def _checker_context(opset: int) -> Any:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset, "ai.onnx": opset}
    return context
