"""Draws a graph with Graphviz: a box for each op or, once it is fused, for each kernel."""

import html
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import pygraphviz

from nncomp.ir import ops
from nncomp.ir.graph import Graph
from nncomp.ir.value import Value
from nncomp.passes.fuse import is_in_memory, kernel_values
from nncomp.workbench.repeats import find_repeats

_MOST_BOXES = 400
_COLOURS = (
    (ops.Input, "#d9f0d3"),
    ((ops.Scheduled, ops.Reduction, ops.Composite), "#cfe2f7"),
    ((ops.Elementwise, ops.Lookup, ops.Concat, ops.Pad, ops.PadByBorder), "#fdf0d0"),
)


@dataclass
class _Box:
    result: Value
    members: list[Value]
    read: list[Value]

    def lines(self) -> Iterator[str]:
        if isinstance(self.result, ops.Input):
            yield f"input {self.result.label}"
        names = [x.op for x in self.members if not isinstance(x, ops.View | ops.Input)]
        names = names or [x.op for x in self.members if x.operands]
        runs = [(name, len(list(run))) for name, run in itertools.groupby(names)]
        words = [name if count == 1 else f"{name} x{count}" for name, count in runs]
        if len(words) > 11:
            words[11:] = ["..."]
        yield from (" + ".join(words[at : at + 3]) for at in range(0, len(words), 3))
        yield str(self.result.type)
        if layout := self.result.type.layout:
            yield f"layout {list(layout)}"

    def colour(self) -> str:
        fitting = (c for kind, c in _COLOURS if any(isinstance(x, kind) for x in self.members))
        return next(fitting, "#f2f2f2")


def _boxes(graph: Graph) -> list[_Box]:
    """What no input's elements reach, such as weights and sizes, is left out."""
    boxes: dict[Value, _Box] = {}
    outputs = set(graph.outputs.values())
    fused = all(isinstance(value, ops.Store) for value in outputs)

    for value in graph.values:
        members, read = [value], list(value.operands)
        if fused and isinstance(value, ops.Store):
            members = [x for x in kernel_values(value) if not is_in_memory(x)]
            read = list(filter(is_in_memory, kernel_values(value)))
        elif fused and not isinstance(value, ops.Input):
            continue
        read = [x for x in read if x in boxes]
        if read or fused or isinstance(value, ops.Input) or value in outputs:
            boxes[value] = _Box(value, members, read)
    # By depth, so that a mask which every layer reads does not land inside the first one.
    depths: dict[Value, int] = {}
    for value, box in boxes.items():
        depths[value] = 1 + max(map(depths.__getitem__, box.read), default=0)
    return sorted(boxes.values(), key=lambda box: depths[box.result])


def _label(*lines: str) -> str:
    """Graphviz gives a meaning to backslashes, entities and a leading "<". Names have none."""
    printable = ("".join(c if c.isprintable() else "?" for c in line[:70]) for line in lines)
    return "\\n".join(html.escape(line, quote=False).replace("\\", "\\\\") for line in printable)


def draw(graph: Graph) -> str:
    """An SVG element. A block that repeats is drawn once."""
    boxes = _boxes(graph)
    positions = {box.result: position for position, box in enumerate(boxes)}
    sources = [[positions[value] for value in box.read] for box in boxes]
    kinds = [box.result if not box.read else tuple(box.lines()) for box in boxes]
    repeats, shown = find_repeats(kinds, sources), list(range(len(boxes)))
    for run in repeats:
        shown[run.start : run.end] = [*range(run.start, run.start + run.length)] * run.count
    drawn = list(dict.fromkeys(shown))
    picture = pygraphviz.AGraph(directed=True, ranksep=0.25, nodesep=0.2, fontname="Helvetica")
    picture.node_attr.update(shape="box", style="rounded,filled", color="#8a94a0", height=0.3)
    picture.node_attr.update(fontname="Helvetica", fontsize=10)
    picture.edge_attr.update(color="#66707c", arrowsize=0.6)
    for position in drawn[:_MOST_BOXES]:
        box = boxes[position]
        name = next((x.name for x in (*box.members, box.result) if x.name), "")
        label, tooltip = _label(*box.lines()), _label(name).replace("\\\\", "/")
        picture.add_node(position, label=label, tooltip=tooltip, fillcolor=box.colour())
        picture.add_edges_from((shown[source], position) for source in sources[position])
    for number, (name, value) in enumerate(graph.outputs.items()):
        if number < _MOST_BOXES and picture.has_node(source := shown[positions[value]]):
            picture.add_node(f"o{number}", label=_label(f"output {name}"), fillcolor=_COLOURS[0][1])
            picture.add_edge(source, f"o{number}")
    for run in repeats:
        block = list(filter(picture.has_node, range(run.start, run.start + run.length)))
        style = {"style": "dashed,rounded", "color": "#b0402e", "fontcolor": "#b0402e"}
        picture.add_subgraph(
            block, f"cluster{run.start}", label=f"x {run.count}", labeljust="l", **style
        )
    if len(drawn) > _MOST_BOXES:
        picture.add_node("rest", label=f"and {len(drawn) - _MOST_BOXES:,} more", fillcolor="white")
    svg = picture.draw(format="svg", prog="dot").decode()
    return svg[svg.index("<svg") :]
