"""Looks a model over before anything is translated: what is needed, and what is not supported."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import onnx

from nncomp.frontend.onnx.contrib_schemas import unknown_part
from nncomp.frontend.onnx.node import CONVERTERS
from nncomp.ir.limits import MAX_NESTING, MAX_NODES
from nncomp.runtime.errors import ModelError

OLDEST_OPSET, NEWEST_OPSET = 7, 29
# ONNX Runtime's optimisers write these into the standard's domain, whatever the opset.
FUSED = "LayerNormalization", "SimplifiedLayerNormalization"
WITHDRAWN = "Affine", "Crop", "ImageScaler", "ScaledTanh"
Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]


def label(node: onnx.NodeProto) -> str:
    return node.name or next(filter(None, node.output), "")


def qualified_name(node: onnx.NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def standard_opset(imports: Iterable[onnx.OperatorSetIdProto], default: int) -> int:
    opset = next((entry.version for entry in imports if entry.domain in ("", "ai.onnx")), default)
    if not 0 < opset <= min(NEWEST_OPSET, onnx.defs.onnx_opset_version()):
        raise ModelError(
            f"the model uses opset {opset}; nncomp reads {OLDEST_OPSET} to {NEWEST_OPSET}, and the "
            f"installed onnx package knows up to {onnx.defs.onnx_opset_version()}"
        )
    return opset


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from filter(None, node.input)
    for graph in subgraphs(node):  # these may read the enclosing graph's tensors
        yield from names_read_by(graph)


def names_read_by(graph: onnx.GraphProto) -> Iterator[str]:
    """Those that it does not define itself."""
    own = {*(x.name for x in graph.input), *stored_tensors(graph)}
    own.update(name for node in graph.node for name in node.output)
    read = (name for node in graph.node for name in names_read(node))
    return (name for name in (*read, *(x.name for x in graph.output)) if name not in own)


def stored_tensors(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    sparse = {x.values.name: x for x in graph.sparse_initializer}
    return {**{x.name: x for x in graph.initializer}, **sparse}


def needed_nodes(
    nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], given: Collection[str]
) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, each after those that it reads."""
    producers: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if producers.setdefault(name, position) != position or name in given:
                raise ModelError(f"tensor {name!r} is defined twice")
    order: dict[int, None] = {}
    started: set[int] = set()
    stack = [(-1, iter(outputs))]
    while stack:
        for name in stack[-1][1]:
            if name in producers and (position := producers[name]) not in order:
                if position in started:
                    raise ModelError(f"tensor {name!r} depends on itself")
                started.add(position)
                stack.append((position, names_read(nodes[position])))
                break
        else:
            order[stack.pop()[0]] = None
    return [nodes[position] for position in order if position >= 0]


def _obstacle(node: onnx.NodeProto, opset: int) -> str | None:
    """The name under which to report a node that cannot be translated."""
    if (name := qualified_name(node)) != node.op_type or name in FUSED + WITHDRAWN:
        if name not in CONVERTERS:
            return name
        return (unknown := unknown_part(node)) and f"{name} with {unknown}"
    if not isinstance(node.op_type, str) or not onnx.defs.has(node.op_type, opset):
        return f"{node.op_type}, which opset {opset} does not have"
    schema = onnx.defs.get_schema(node.op_type, opset)
    if schema.since_version != onnx.defs.get_schema(name, max(opset, OLDEST_OPSET)).since_version:
        return f"{name} of opset {opset}; convert the model to opset {OLDEST_OPSET} or later"
    has_body = schema.has_function or schema.has_context_dependent_function  # type: ignore[attr-defined]
    return None if node.op_type in CONVERTERS or has_body else node.op_type


def check_supported(nodes: Iterable[onnx.NodeProto], functions: Functions, opset: int) -> None:
    """Refuse a model past the limits, or list all of its unsupported ops at once."""
    unsupported: dict[str, list[str]] = {}
    sizes: dict[tuple[str, str, str], int] = {}

    def count(nodes: Iterable[onnx.NodeProto], opset: int, depth: int) -> int:
        if depth > MAX_NESTING:
            raise ModelError(f"functions call themselves, or nest more than {MAX_NESTING} deep")
        total = 0
        for node in nodes:
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in sizes:
                    inner = standard_opset(functions[key].opset_import, opset)
                    sizes[key] = count(functions[key].node, inner, depth + 1)
                total += sizes[key]
            elif obstacle := _obstacle(node, opset):
                unsupported.setdefault(obstacle, []).append(label(node))
            total += 1 + sum(count(graph.node, opset, depth + 1) for graph in subgraphs(node))
        check_node_count(total)
        return total

    count(nodes, opset, 0)
    if unsupported:
        lines = [
            f"  {op}: {', '.join(map(repr, names[:10]))}"
            + (f" and {len(names) - 10} more" if len(names) > 10 else "")
            for op, names in sorted(unsupported.items())
        ]
        advice = "To compile the part before them, name its tensors in outputs=."
        if any("." in op.split()[0] for op in unsupported):
            advice += " nncomp.custom_op defines an op of another domain."
        heading = "the model has unsupported ops, at these nodes:"
        raise ModelError("\n".join([heading, *lines, advice]))


def check_node_count(count: int) -> None:
    if count > MAX_NODES:
        raise ModelError(f"the model has more than {MAX_NODES:,} nodes, which is the limit")
