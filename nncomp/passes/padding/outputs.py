"""What `padding=` asks of a model: that its outputs are 0 wherever the named input is."""

import itertools
from collections.abc import Mapping

from nncomp.ir import ops
from nncomp.ir.broadcasts import with_promised_names
from nncomp.ir.dims import Shape
from nncomp.ir.graph import Graph
from nncomp.ir.ops.kinds import broadcast_index
from nncomp.ir.program import Program
from nncomp.ir.states import states_of
from nncomp.ir.types import any_index
from nncomp.ir.value import Value
from nncomp.passes.cleanup import unify_symbols
from nncomp.runtime.errors import InputError, unknown_name

_DEEPEST = 16


def with_zeros_at_padding(graphs: Mapping[str, Graph], label: str) -> dict[str, Graph]:
    """In each function that has such an input."""
    inputs = {name: [x.label for x in graph.inputs] for name, graph in graphs.items()}
    if not any(label in own for own in inputs.values()):
        raise unknown_name("input", label, itertools.chain(*inputs.values()))
    return {name: _zeroed(x, label) if label in inputs[name] else x for name, x in graphs.items()}


def _zeroed(graph: Graph, label: str) -> Graph:
    """Outputs that have no axis of positions stay as they are, and so does a state's next value."""
    graph = unify_symbols(with_promised_names(graph))
    (mask,) = (x for x in graph.inputs if x.label == label)
    if mask.rank != 2:
        raise InputError(f"padding names a mask of [batch, length], and {label!r} is {mask.type}")
    is_real, kept = ops.cast(mask, "bool"), {x.output for x in states_of(graph)}

    def zeroed(y: Value) -> Value:
        for flags in (is_real, ops.swap_last_axes(is_real)):
            # A pinned length may be the width of a pooled output by chance.
            is_clear = y.rank > 2 or not isinstance(mask.shape[1], int)
            if y.shape[:2] == flags.shape and (
                is_clear or _has_positions(y, any_index(y.shape), y)
            ):
                flags = ops.reshape(flags, (*flags.shape, *[1] * (y.rank - 2)))
                return ops.Where(flags, y, y.like(0))
        return y

    return graph.with_outputs({n: y if n in kept else zeroed(y) for n, y in graph.outputs.items()})


def _has_positions(x: Value, index: Shape, output: Value, depth: int = _DEEPEST) -> bool:
    """Whether the output's element comes from the same place of an input or a wider tensor."""
    pairs = zip(index, any_index(output.shape), output.shape)
    is_at_place = x.shape[:2] == output.shape and all(a == b or size == 1 for a, b, size in pairs)
    if is_at_place and (x.rank > 2 or isinstance(x, ops.Input)):
        return True
    if isinstance(x, ops.View):
        return _has_positions(x.x, x.source_index(index), output, depth)
    if not isinstance(x, ops.Elementwise) or not depth:
        return False
    operands = (y for y in x.operands if y.type.size == x.type.size)
    return any(
        _has_positions(y, broadcast_index(y.shape, index), output, depth - 1) for y in operands
    )


def padding_notes(program: Program) -> list[str]:
    steps = (step for function in program.functions.values() for step in function.steps)
    if any("Visibility" in step.ops for step in steps):
        return []
    return [
        "The outputs are 0 at the padding, but it is still computed: that can be skipped on a CPU, "
        "where tokens meet only in masked attention and no output reads the padded ones."
    ]
