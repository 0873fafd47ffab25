"""Walks an ONNX graph, inlining functions, and calls a converter for each node."""

import functools
import itertools
from collections import ChainMap, deque
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx

from nncomp.frontend.common.branches import RanksDifferError
from nncomp.frontend.common.broadcasting import with_own_symbols
from nncomp.frontend.common.imported import Imported
from nncomp.frontend.common.translation import Subgraph, Translation
from nncomp.frontend.onnx import narrow, optionals, sequences, survey
from nncomp.frontend.onnx.files import dtype_name, read_model, read_tensor
from nncomp.frontend.onnx.functions import standard_body, with_attributes, without_inputs
from nncomp.frontend.onnx.lists import List
from nncomp.frontend.onnx.node import CONVERTERS, Node, Tensors
from nncomp.frontend.onnx.ranks import RankMender
from nncomp.frontend.onnx.scope import Scope
from nncomp.ir import dims, ops
from nncomp.ir.graph import Graph
from nncomp.ir.inputs import Shapes, specialize_inputs
from nncomp.ir.limits import MAX_NESTING
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError, unknown_name


def import_model(
    source: Path | bytes | onnx.ModelProto,
    shapes: Shapes,
    outputs: Sequence[str] | None,
    constants: Mapping[str, Any],
) -> Graph:
    path = source if isinstance(source, Path) else None
    model = source if isinstance(source, onnx.ModelProto) else read_model(source)
    try:
        return _import(model, path, shapes, outputs, constants, is_strict=False)
    except ModelError:  # a rank or a static size may rest on axes being equal
        return _import(model, path, shapes, outputs, constants, is_strict=True)


def _import(
    model: onnx.ModelProto,
    path: Path | None,
    shapes: Shapes,
    outputs: Sequence[str] | None,
    constants: Mapping[str, Any],
    is_strict: bool,
) -> Graph:
    """If it `is_strict`, axes that have one name or that meet must be equal."""
    graph = model.graph
    survey.check_node_count(len(graph.node))
    # An input with an initializer is a constant, unless the user gives it another value.
    stored = survey.stored_tensors(graph).keys() - {*constants, *shapes}
    optional = [entry.name for entry in graph.input if entry.type.HasField("optional_type")]
    absent = {name: optionals.EMPTY for name in optional if constants.get(name, 0) is None}
    constants = {name: data for name, data in constants.items() if name not in absent}
    stored |= set(absent)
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
    importer = Importer(path, functions)
    if not is_strict:
        given = with_own_symbols(given, {size for shape in shapes.values() for size in shape})
        importer.broadcasting.start(given.values())
    maybe = {x: optionals.Maybe(given[x], ops.IsGiven(given[x])) for x in optional if x in given}
    tensors = ChainMap(importer.read_initializers(graph) | given | absent | maybe)
    types = {entry.name: entry.type.tensor_type for entry in graph.output}
    ranks = {name: len(x.shape.dim) for name, x in types.items() if x.HasField("shape")}
    scope = Scope(tensors, opset, {}, "", 0, ranks)
    results = dict(zip(wanted, importer.translate(nodes, wanted, scope)))
    if not all(isinstance(name, str) for name in [*given, *results]):
        raise ModelError("the name of an input or output is not valid UTF-8")
    narrow.refuse_outputs(importer, results)
    pairs = ((entry.key, entry.value) for entry in model.metadata_props)
    metadata = {key: text for key, text in pairs if isinstance(key, str) and isinstance(text, str)}
    return Imported(importer.broadcasting.finish(importer.graph(given.values(), results)), metadata)


def _declare(entry: onnx.ValueInfoProto, shapes: Shapes) -> ops.Input:
    try:
        is_optional = entry.type.HasField("optional_type")
        kind = entry.type.optional_type.elem_type if is_optional else entry.type
        if not kind.HasField("tensor_type"):
            raise ModelError("only tensors are supported, not sequences or maps")
        tensor = kind.tensor_type
        axes = list(tensor.shape.dim)
        if not tensor.HasField("shape"):
            if entry.name not in shapes:
                raise ModelError("its rank is not declared; give it with shapes=")
            axes = [onnx.TensorShapeProto.Dimension() for _ in shapes[entry.name]]
        if is_optional:  # it may be left out, so it shares no size with another input
            axes = [
                x if x.HasField("dim_value") else onnx.TensorShapeProto.Dimension() for x in axes
            ]
        shape = tuple(
            axis.dim_value
            if axis.HasField("dim_value") and axis.dim_value >= 0
            else dims.symbol(str(axis.dim_param).strip("?") or f"{entry.name}.shape[{position}]")
            for position, axis in enumerate(axes)
        )
        return ops.Input(entry.name, dtype_name(tensor.elem_type), shape)
    except ModelError as error:
        raise ModelError(f"input {entry.name!r}: {error}") from None


class Importer(Translation):
    def __init__(self, path: Path | None, functions: survey.Functions) -> None:
        super().__init__()
        self._path, self._functions = path, functions
        self._rank_mender = RankMender(self)

    def read_initializers(self, graph: onnx.GraphProto) -> dict[str, Value | Tensors]:
        stored = survey.stored_tensors(graph).items()
        return {name: narrow.constant(self, read_tensor(x, self._path)) for name, x in stored}

    def translate(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: Scope
    ) -> list[Value]:
        self.define_all(nodes, outputs, scope)
        return [scope.look_up(name) for name in outputs]

    def define_all(
        self, nodes: Sequence[onnx.NodeProto], outputs: Sequence[str], scope: Scope
    ) -> None:
        if scope.depth > MAX_NESTING:
            raise ModelError(f"functions nest more than {MAX_NESTING} deep")
        pending = deque(nodes)
        while pending:
            node = pending.popleft()
            try:
                with scope.blaming(node) as name:
                    node = with_attributes(node, scope.attributes)
                    self.define(node.output, self._translate_node(node, name, scope), scope)
            except RanksDifferError:
                if node.op_type != "If":
                    raise
                pending = deque(self._rank_mender.mend(node, pending, outputs, scope))

    def define(
        self, names: Sequence[str], results: Sequence[Value | Tensors | None], scope: Scope
    ) -> None:
        scope.tensors.update((name, value) for name, value in zip(names, results) if value)
        self.made += (value for value in results if isinstance(value, Value))

    def _translate_node(
        self, node: onnx.NodeProto, name: str, scope: Scope
    ) -> Sequence[Value | Tensors | None]:
        op = survey.qualified_name(node)
        states = enumerate(map(scope.tensors.get, node.input[2:] if op == "Loop" else []))
        lists = {state: x for state, x in states if isinstance(x, List)}
        node = functools.reduce(sequences.stacking, reversed(lists), node)
        if op == "Identity" and isinstance(same := scope.tensors.get(node.input[0]), Tensors):
            return [same]
        read: list[Value | Tensors | None] = []
        if op in sequences.READERS:
            read = [scope.sequence(node.input[0])]
        elif op in optionals.READERS:
            read = [scope.tensors[x] if x else None for x in node.input]
        inputs = [scope.look_up(x) if x else None for x in node.input[len(read) :]]
        inner = replace(scope, prefix=f"{name}/", depth=scope.depth + 1, ranks={})
        if function := self._functions.get((node.domain, node.op_type, node.overload)):
            return self._call(function, node, inputs, inner)
        # Before the checker, which would look for any file that a tensor among them names.
        attributes = {entry.name: self._read_attribute(entry, inner) for entry in node.attribute}
        # The checker knows only the standard's ops, and needs the graph around some of those.
        standard = op == node.op_type and onnx.defs.has(op, scope.opset)
        if standard and op not in ("Constant", "GroupNormalization") and not survey.subgraphs(node):
            onnx.checker.check_node(node, _checker_context(scope.opset))
        view = Node(node.op_type, scope.opset, inputs, attributes, len(node.output), name, self)
        if lists:
            return sequences.appending(view, lists)
        if op not in CONVERTERS:
            return self._call(standard_body(node, inputs, scope.opset), node, inputs, inner)
        made = CONVERTERS[op](view, *read, *inputs)
        results = narrow.passed_on(view, [made] if isinstance(made, Value | Tensors) else made)
        for output in (x for x, y in itertools.zip_longest(node.output, results) if not y):
            problem = f"node {name!r} ({node.op_type}): its output {output!r} {view.omission}"
            scope.omitted[output] = f"{problem}; ask for outputs= that do not need it"
        return [self.broadcasting.reviewed(x) if isinstance(x, Value) else x for x in results]

    def _call(
        self,
        function: onnx.FunctionProto,
        node: onnx.NodeProto,
        inputs: Sequence[Value | None],
        scope: Scope,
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

    def subgraph(self, graph: onnx.GraphProto, scope: Scope) -> Subgraph:
        names, wanted = ([entry.name for entry in listed] for listed in (graph.input, graph.output))

        def translate(own: Sequence[Value], inside: Scope) -> list[Value]:
            inside.tensors.update(self.read_initializers(graph))
            inside.tensors.update(zip(names, own, strict=True))
            return self.translate(survey.needed_nodes(graph.node, wanted, ()), wanted, inside)

        return scope.subgraph(survey.names_read_by(graph), translate)

    def _read_attribute(self, attribute: onnx.AttributeProto, scope: Scope) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return self.subgraph(value, scope)
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return read_tensor(value, self._path)
        return value.decode() if isinstance(value, bytes) else value


@functools.cache
def _checker_context(opset: int) -> Any:
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {"": opset, "ai.onnx": opset}
    return context
