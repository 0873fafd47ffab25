"""Converters for If, Loop and TensorIterator, whose port maps say what meets which body layer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from nncomp.frontend.common import branches
from nncomp.frontend.common.sizes import checked_axis
from nncomp.frontend.common.translation import Subgraph
from nncomp.frontend.openvino.graph import read_entries, translate
from nncomp.frontend.openvino.layer import Layer, converts
from nncomp.ir import dims, ops
from nncomp.ir.types import replaced
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


def _inner(link: Layer) -> int:
    return link.integer("internal_layer_id")


def _outer(link: Layer) -> int:
    return link.integer("external_port_id")


class _Body:
    def __init__(self, layer: Layer, prefix: str = "") -> None:
        (element,) = layer.element.findall(f"{prefix}body")
        self.entries = read_entries(element, layer.weights, layer.onnx)
        self.special: dict[str, int] = {}
        self.inputs: list[Layer] = []  # as Layers, for their attributes
        self.outputs: list[Layer] = []
        for entry in layer.element.findall(f"{prefix}port_map/*"):
            if _outer(link := replace(layer, attributes=entry.attrib)) < 0:
                self.special[link.word("purpose")] = _inner(link)
            else:
                {"input": self.inputs, "output": self.outputs}[entry.tag].append(link)
        self.outputs.sort(key=_outer)

    def translate(self, parameters: Mapping[int, Value], results: Sequence[int]) -> list[Value]:
        return translate(self.entries, parameters, [self.entries[at].sources[0] for at in results])


@converts("If-8")
def branch(layer: Layer, *inputs: Value) -> list[Value]:
    def subgraph(body: _Body) -> Subgraph:
        parameters, results = list(map(_inner, body.inputs)), list(map(_inner, body.outputs))
        return Subgraph(
            [inputs[_outer(link)] for link in body.inputs],
            lambda _, outer: body.translate(dict(zip(parameters, outer)), results),
        )

    then, otherwise = (subgraph(_Body(layer, prefix)) for prefix in ("then_", "else_"))
    return branches.branch(layer.onnx, inputs[0], then, otherwise)


@converts("Loop-5 TensorIterator")
def loop(layer: Layer, *inputs: Value) -> list[Value]:
    body = _Body(layer)
    edges = layer.element.findall("back_edges/edge")
    back = {int(edge.attrib["to-layer"]): int(edge.attrib["from-layer"]) for edge in edges}
    sources = {_inner(link): inputs[_outer(link)] for link in body.inputs}
    fixed = [link for link in body.inputs if _inner(link) not in back]
    stacked = [x for x in body.outputs if "axis" in x.attributes or _inner(x) not in back.values()]
    results = [*back.values(), *map(_inner, stacked)]

    def iterate(own: Sequence[Value], outer: Sequence[Value]) -> list[Value]:
        iteration, going, *states = own
        parameters = dict(zip(back, states))
        parameters |= {_inner(link): _piece(link, x, iteration) for link, x in zip(fixed, outer)}
        if (at := body.special.get("current_iteration")) is not None:
            counter = body.entries[at].layer
            iteration = ops.cast(iteration, counter.dtype("element_type"))
            parameters[at] = ops.reshape(iteration, (1,) * len(counter.words("shape")))
        if layer.type == "Loop":
            return body.translate(parameters, [body.special["execution_condition"], *results])
        return [going, *body.translate(parameters, results)]

    if layer.type == "Loop":
        count, condition = ops.cast(inputs[0], "int64"), inputs[1]
        count = ops.Where(count < 0, count.like(dims.MAX_SYMBOLIC_SIZE**2), count)
    else:
        link = next((link for link in fixed if "axis" in link.attributes), None)
        if link is None:
            raise ModelError("it slices no input, so nothing says how often it runs")
        sliced = sources[_inner(link)]
        axis, step = _slicing(link, sliced.rank)
        count, condition = ops.sizes([sliced.shape[axis] // abs(step)]), None
    subgraph = Subgraph([sources[_inner(link)] for link in fixed], iterate)
    made = layer.onnx.several("Loop", 0, count, condition, *map(sources.get, back), body=subgraph)
    finals, stacks = dict(zip(back.values(), made)), iter(made[len(back) :])
    return [
        _joined(link, next(stacks)) if link in stacked else finals[_inner(link)]
        for link in body.outputs
    ]


def _slicing(link: Layer, rank: int) -> tuple[int, int]:
    """The axis and the step. OpenVINO's shapes and its results disagree on other ranges."""
    step, ends = link.integer("stride", 1), (link.integer("start", 0), link.integer("end", -1))
    if abs(step) != link.integer("part_size", 1) or ends != ((0, -1) if step > 0 else (-1, 0)):
        raise ModelError("slices must cover their axis from end to end, with no gap or overlap")
    return checked_axis(link.integer("axis"), rank), step


def _piece(link: Layer, x: Value, iteration: Value) -> Value:
    if "axis" not in link.attributes:
        return x
    axis, step = _slicing(link, x.rank)
    first = iteration * step + min(step, 0)  # a negative one counts from the end
    return ops.Gather(x, first + ops.Iota(abs(step)), axis)


def _joined(link: Layer, stack: Value) -> Value:
    """Each iteration's result along an axis, or else the last one's."""
    count, *shape = stack.shape
    if "axis" not in link.attributes:
        return ops.pick(stack, 0, count - 1)
    axis, step = _slicing(link, len(shape))
    stack = ops.flip(stack, 0) if step < 0 else stack
    return ops.Reshape(ops.move_axis(stack, 0, axis), replaced(shape, axis, count * shape[axis]))
