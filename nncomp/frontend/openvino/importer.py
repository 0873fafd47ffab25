"""Reads the XML, and finds the inputs and outputs of its model."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from nncomp.frontend.common.files import file_beside, read_bytes
from nncomp.frontend.common.imported import Imported
from nncomp.frontend.common.op_builder import OpBuilder
from nncomp.frontend.onnx import survey
from nncomp.frontend.openvino.graph import Entry, Port, aliases, read_entries, translate
from nncomp.frontend.openvino.variables import Variables
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.graph import Graph
from nncomp.ir.inputs import Shapes, specialize_inputs
from nncomp.ir.limits import MAX_NESTING
from nncomp.runtime.errors import ModelError, NncompError, unknown_name

LARGEST_XML = 1 << 28


def import_file(
    path: Path, shapes: Shapes, outputs: Sequence[str] | None, constants: Mapping[str, Any]
) -> Graph:
    xml = read_bytes(path, LARGEST_XML)
    try:
        beside = file_beside(path, f"{path.stem}.bin")
        weights = read_bytes(beside) if beside.exists() or b'"Const"' in xml else b""
        return import_ir(xml, weights, shapes, outputs, constants)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


def import_ir(
    xml: bytes,
    weights: bytes,
    shapes: Shapes,
    outputs: Sequence[str] | None,
    constants: Mapping[str, Any],
) -> Graph:
    onnx = OpBuilder()
    try:
        entries = read_entries(root := _parse(xml), weights, onnx)
        declared = {
            at: _declare(x, shapes) for at, x in entries.items() if x.layer.type == "Parameter"
        }
        wanted = _wanted_ports(entries, outputs)
        assigns = {at: x for at, x in entries.items() if x.layer.type == "Assign"}
        variables = Variables({x.layer.attributes["variable_id"] for x in assigns.values()})
    except (LookupError, ValueError) as error:
        if isinstance(error, NncompError):
            raise
        raise ModelError(f"its layers, ports or edges are malformed ({error!r})") from None
    inputs, _ = specialize_inputs(list(declared.values()), shapes, constants)
    parameters = {at: inputs[x] for at, x in declared.items()}
    ports = [*wanted.values(), *(x.sources[0] for x in assigns.values())]
    results = translate(entries, parameters, ports, {"ReadValue": variables.read})
    for entry, result in zip(assigns.values(), results[len(wanted) :]):
        variables.assign(entry.layer, result)
    given = [*inputs.values(), *variables.states.values()]
    graph = onnx.graph(given, dict(zip(wanted, results)) | variables.outputs)
    described = root.iterfind("rt_info/model_info/*[@value]")
    return Imported(graph, {x.tag: x.attrib["value"] for x in described})


def _parse(xml: bytes) -> ElementTree.Element:
    try:
        root = ElementTree.fromstring(xml)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise ModelError(f"it is not well-formed XML: {error}") from None
    if root.tag != "net" or root.get("version") not in ("10", "11"):
        raise ModelError("it is not OpenVINO IR of version 10 or 11")
    survey.check_node_count(len(root.findall(".//layer")))
    if root.find("/".join(["layers/layer/*"] * (MAX_NESTING + 1)) + "/layers") is not None:
        raise ModelError(f"bodies nest more than {MAX_NESTING} deep")
    return root


def _declare(entry: Entry, shapes: Shapes) -> ops.Input:
    name = (*entry.names(0), entry.name)[0]
    name = entry.name if entry.name in entry.names(0) else name

    def size(axis: int, text: str) -> Dim:
        low, dots, high = text.partition("..")
        if not dots and text not in ("?", "-1"):
            return int(text)
        limit = dims.MAX_SYMBOLIC_SIZE
        bounds = (int(low or 0), min(int(high.strip("?") or limit), limit)) if dots else (0, limit)
        return dims.symbol(f"{name}.shape[{axis}]", *bounds)

    try:
        if (sizes := entry.layer.words("shape")) == ["..."]:
            if name not in shapes:
                raise ModelError("its rank is not declared; give it with shapes=")
            sizes = ["?"] * len(shapes[name])
        shape = tuple(size(*axis) for axis in enumerate(sizes))
        return ops.Input(name, entry.layer.dtype("element_type"), shape)
    except ValueError as error:
        raise ModelError(f"input {name!r}: {error}") from None


def _wanted_ports(entries: Mapping[int, Entry], outputs: Sequence[str] | None) -> dict[str, Port]:
    results: dict[str, Port] = {}
    for entry in entries.values():
        if entry.layer.type == "Result":
            ((at, position),) = entry.sources
            source = entries[at]
            names = aliases(entry.layer.element.get("output_names", "")) + source.names(position)
            names += [f"{source.name}.{position}" if len(source.outputs) > 1 else source.name]
            fresh = (name for name in [*names, entry.name] if name not in results)
            results[next(fresh, f"{entry.name}.{len(results)}")] = at, position
    known = {x.name: (at, 0) for at, x in entries.items() if x.outputs}
    for at, entry in entries.items():
        known |= {name: (at, n) for n in range(len(entry.outputs)) for name in entry.names(n)}
    known |= results
    for name in outputs or ():
        if name not in known:
            raise unknown_name("tensor", name, [*results, *known])
    return {name: known[name] for name in outputs} if outputs else results
