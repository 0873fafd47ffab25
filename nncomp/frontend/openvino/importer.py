"""Reads the XML, puts the layers in order, and calls a converter for each."""

import graphlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from nncomp.frontend.files import read_bytes
from nncomp.frontend.onnx import Vocabulary, survey
from nncomp.frontend.openvino.layer import CONVERTERS, Layer
from nncomp.frontend.openvino.weights import has_four_bits
from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.graph import Graph
from nncomp.ir.inputs import Shapes, specialize_inputs
from nncomp.ir.value import Value, named
from nncomp.runtime.errors import ModelError, NncompError, unknown_name

LARGEST_XML = 1 << 28
Port = tuple[int, int]  # a layer's id, and the position of one of its outputs


@dataclass
class _Entry:
    """A layer as the file has it."""

    element: ElementTree.Element
    name: str
    layer: Layer
    outputs: list[ElementTree.Element]
    sources: list[Port]

    def names(self, position: int) -> list[str]:
        return _aliases(self.outputs[position].get("names", ""))

    def describe(self) -> str:
        return f"layer {self.name!r} ({self.layer.type}-{self.layer.opset})"


def _aliases(text: str) -> list[str]:
    return [name.replace("\\,", ",") for name in re.split(r"(?<!\\),", text) if name]


def import_file(
    path: Path, shapes: Shapes, outputs: Sequence[str] | None, constants: Mapping[str, Any]
) -> Graph:
    xml, beside = read_bytes(path, LARGEST_XML), path.with_suffix(".bin")
    try:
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
    onnx = Vocabulary()
    try:
        entries = _read_entries(xml, weights, onnx)
        declared = {at: _declare(x) for at, x in entries.items() if x.layer.type == "Parameter"}
        wanted = _wanted_ports(entries, outputs)
    except (LookupError, ValueError) as error:
        if isinstance(error, NncompError):
            raise
        raise ModelError(f"its layers, ports or edges are malformed ({error!r})") from None
    inputs, _ = specialize_inputs(list(declared.values()), shapes, constants)
    tensors: dict[Port, Value] = {(at, 0): inputs[x] for at, x in declared.items()}

    def look_up(port: Port, reader: str = "Result") -> Value:
        if has_four_bits(entries[port[0]].layer) and reader != "Convert":
            raise ModelError(f"{entries[port[0]].describe()} has 4 bits, so it must be converted")
        if port not in tensors:
            raise ModelError(f"output {port[1]} of {entries[port[0]].describe()} is not supported")
        return tensors[port]

    for at in _needed_layers(entries, list(wanted.values())):
        entry = entries[at]
        results = _translate(entry, [look_up(port, entry.layer.type) for port in entry.sources])
        tensors.update(((at, position), value) for position, value in enumerate(results))
        onnx.made += results
    return onnx.graph(inputs.values(), {name: look_up(port) for name, port in wanted.items()})


def _read_entries(xml: bytes, weights: bytes, onnx: Vocabulary) -> dict[int, _Entry]:
    try:
        root = ElementTree.fromstring(xml)
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        raise ModelError(f"it is not well-formed XML: {error}") from None
    if root.tag != "net" or root.get("version") not in ("10", "11"):
        raise ModelError("it is not OpenVINO IR of version 10 or 11")
    elements = root.findall("layers/layer")
    survey.check_node_count(len(elements))
    entries: dict[int, _Entry] = {}
    ports: dict[tuple[int, int], Port] = {}
    for element in elements:
        at, data, outputs = (
            int(element.attrib["id"]),
            element.find("data"),
            element.findall("output/port"),
        )
        if at in entries:
            raise ModelError(f"two layers have the id {at}")
        opset = re.fullmatch("opset([0-9]+)", element.get("version", ""))
        kind = element.attrib["type"], int(opset[1]) if opset else 0
        layer = Layer(*kind, {} if data is None else data.attrib, len(outputs), onnx, weights)
        entries[at] = _Entry(element, element.get("name") or str(at), layer, outputs, [])
        ports |= {(at, int(port.attrib["id"])): (at, n) for n, port in enumerate(outputs)}
    feeds = {}
    for edge in root.findall("edges/edge"):
        start, end = (
            (int(edge.attrib[f"{x}-layer"]), int(edge.attrib[f"{x}-port"])) for x in ("from", "to")
        )
        feeds[end] = ports[start]
    for at, entry in entries.items():
        entry.sources = [
            feeds[at, int(x.attrib["id"])] for x in entry.element.findall("input/port")
        ]
    return entries


def _declare(entry: _Entry) -> ops.Input:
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
            raise ModelError("its rank is not declared; convert the model with a shape for it")
        shape = tuple(size(*axis) for axis in enumerate(sizes))
        return ops.Input(name, entry.layer.dtype("element_type"), shape)
    except ValueError as error:
        raise ModelError(f"input {name!r}: {error}") from None


def _wanted_ports(entries: Mapping[int, _Entry], outputs: Sequence[str] | None) -> dict[str, Port]:
    results: dict[str, Port] = {}
    for entry in entries.values():
        if entry.layer.type == "Result":
            ((at, position),) = entry.sources
            source = entries[at]
            names = _aliases(entry.element.get("output_names", "")) + source.names(position)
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


def _needed_layers(entries: Mapping[int, _Entry], ports: list[Port]) -> list[int]:
    needs: dict[int, list[int]] = {}
    while ports:
        if (at := ports.pop()[0]) not in needs:
            needs[at] = [source for source, _ in entries[at].sources]
            ports += entries[at].sources
    try:
        order = list(graphlib.TopologicalSorter(needs).static_order())
    except graphlib.CycleError as error:
        raise ModelError(f"{entries[error.args[1][0]].describe()} depends on itself") from None
    order = [at for at in order if entries[at].layer.type != "Parameter"]
    lacking = {
        (x.layer.type, x.layer.opset): x.describe()
        for x in map(entries.__getitem__, order)
        if (x.layer.type, x.layer.opset) not in CONVERTERS
    }
    if lacking:
        raise ModelError(f"these are not supported: {', '.join(list(lacking.values())[:20])}")
    return order


def _translate(entry: _Entry, inputs: Sequence[Value]) -> list[Value]:
    layer = entry.layer
    try:
        layer.choose("auto_broadcast", {"numpy": 0, "none": 0}, "numpy")
        with named(entry.name):
            made = CONVERTERS[layer.type, layer.opset](layer, *inputs)
        results = [made] if isinstance(made, Value) else list(made)
        for port, value in zip(entry.outputs, results):
            _check_shape([int(size.text or "") for size in port.findall("dim")], value)
    except NncompError as error:
        raise ModelError(f"{entry.describe()}: {error}") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        problem = f"its inputs or attributes are not valid ({error})"
        raise ModelError(f"{entry.describe()}: {problem}") from error
    return results


def _check_shape(declared: Sequence[int], value: Value) -> None:
    """OpenVINO wrote down each shape, so a layer that was read wrongly shows here."""
    differs = (
        isinstance(found, int) and -1 < size != found for size, found in zip(declared, value.shape)
    )
    if declared and (len(declared) != value.rank or any(differs)):
        raise ModelError(f"the file gives it the shape {list(declared)}, but it makes {value.type}")
