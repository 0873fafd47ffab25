"""Reads the layers of a model or of a body, puts them in order, and calls a converter for each."""

import graphlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from xml.etree import ElementTree

from nncomp.frontend.common.op_builder import OpBuilder
from nncomp.frontend.openvino.layer import CONVERTERS, Layer
from nncomp.frontend.openvino.weights import has_four_bits
from nncomp.ir.ops.stretching import all_stretchable
from nncomp.ir.value import Value, named
from nncomp.runtime.errors import ModelError, NncompError

Port = tuple[int, int]  # a layer's id, and the position of one of its outputs


@dataclass
class Entry:
    """A layer as the file has it."""

    name: str
    layer: Layer
    outputs: list[ElementTree.Element]
    sources: list[Port]

    def names(self, position: int) -> list[str]:
        return aliases(self.outputs[position].get("names", ""))

    def describe(self) -> str:
        return f"layer {self.name!r} ({self.layer.type}-{self.layer.opset})"


def aliases(text: str) -> list[str]:
    return [name.replace("\\,", ",") for name in re.split(r"(?<!\\),", text) if name]


def read_entries(root: ElementTree.Element, weights: bytes, onnx: OpBuilder) -> dict[int, Entry]:
    entries: dict[int, Entry] = {}
    ports: dict[tuple[int, int], Port] = {}
    for element in root.findall("layers/layer"):
        at, data, outputs = (
            int(element.attrib["id"]),
            element.find("data"),
            element.findall("output/port"),
        )
        if at in entries:
            raise ModelError(f"two layers have the id {at}")
        opset = re.fullmatch("opset([0-9]+)", element.get("version", ""))
        kind = element.attrib["type"], int(opset[1]) if opset else 0
        layer = Layer(
            *kind, {} if data is None else data.attrib, len(outputs), onnx, weights, element
        )
        entries[at] = Entry(element.get("name") or str(at), layer, outputs, [])
        ports |= {(at, int(port.attrib["id"])): (at, n) for n, port in enumerate(outputs)}
    feeds = {}
    for edge in root.findall("edges/edge"):
        start, end = (
            (int(edge.attrib[f"{x}-layer"]), int(edge.attrib[f"{x}-port"])) for x in ("from", "to")
        )
        feeds[end] = ports[start]
    for at, entry in entries.items():
        entry.sources = [
            feeds[at, int(x.attrib["id"])] for x in entry.layer.element.findall("input/port")
        ]
    return entries


def translate(
    entries: Mapping[int, Entry],
    parameters: Mapping[int, Value],
    wanted: Sequence[Port],
    own: Mapping[str, Any] = {},
) -> list[Value]:
    """`own` has converters, by type, for the layers that only this graph may have."""
    tensors: dict[Port, Value] = {(at, 0): x for at, x in parameters.items()}

    def look_up(port: Port, reader: str = "Result") -> Value:
        if has_four_bits(entries[port[0]].layer) and reader != "Convert":
            raise ModelError(f"{entries[port[0]].describe()} has 4 bits, so it must be converted")
        if port not in tensors:
            raise ModelError(f"output {port[1]} of {entries[port[0]].describe()} is not supported")
        return tensors[port]

    for at in _needed_layers(entries, list(wanted), own):
        entry = entries[at]
        results = _translate(
            entry, [look_up(port, entry.layer.type) for port in entry.sources], own
        )
        tensors.update(((at, position), value) for position, value in enumerate(results))
        entry.layer.onnx.made.extend(results)
    return [look_up(port) for port in wanted]


def _needed_layers(
    entries: Mapping[int, Entry], ports: list[Port], own: Mapping[str, Any]
) -> list[int]:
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
        if (x.layer.type, x.layer.opset) not in CONVERTERS and x.layer.type not in own
    }
    if lacking:
        raise ModelError(f"these are not supported: {', '.join(list(lacking.values())[:20])}")
    return order


def _translate(entry: Entry, inputs: Sequence[Value], own: Mapping[str, Any]) -> list[Value]:
    layer = entry.layer
    try:
        layer.choose("auto_broadcast", {"numpy": 0, "none": 0}, "numpy")
        with named(entry.name):
            inputs = all_stretchable(inputs) if "auto_broadcast" in layer.attributes else inputs
            made = (own.get(layer.type) or CONVERTERS[layer.type, layer.opset])(layer, *inputs)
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
