"""Turns each Store, with everything fused into it, into a kernel. Equal kernels are built once."""

from collections.abc import Hashable
from dataclasses import dataclass

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.graph import Graph
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.program import Message, Program, Step
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.lowering.fused import builder_for
from nncomp.lowering.memory import plan_memory
from nncomp.lowering.sharing import kernel_groups, needs_buffer
from nncomp.passes.fuse import is_anchor, is_in_memory


@dataclass(frozen=True)
class _Built:
    kernel: Kernel
    checks: list[tuple[int, Message]]


def lower(graph: Graph, target: Target) -> Program:
    if is_random := bool(graph.random_states):
        label = max((x.label for x in graph.inputs), key=len, default="") + " random state"
        state = ops.Input(label, ops.RandomState.element_type, ops.RandomState.sizes)
        graph = graph.with_random_state(state, state)
    builder_type = builder_for(target)
    limits = builder_type.limits(graph)
    groups = kernel_groups(value for value in graph.values if isinstance(value, ops.Store))
    memory = plan_memory(graph, [(group.reads, group.results) for group in groups.values()])
    built: dict[Hashable, _Built] = {}
    steps = []
    for root, group in groups.items():
        values = group.values
        if 0 in root.shape:
            continue
        if (key := group.structure()) not in built:
            builder = builder_type(target, group)
            kernel = builder.build(builder_type.launch_symbols(graph))
            built[key] = _Built(kernel, list(builder.checks))
        anchor = next(filter(is_anchor, values), root)
        step = Step(
            built[key].kernel,
            tuple(memory.places[value] for value in group.tensors),
            tuple((f"{values[at].describe()}: ", *parts) for at, parts in built[key].checks),
            anchor.name or root.x.name,
            tuple(x.op for x in values if not is_in_memory(x) and not isinstance(x, ops.View)),
            anchor.arithmetic() if isinstance(anchor, ops.Scheduled) else "float32",
            _flops(anchor),
            _bytes_moved(root, values),
            root.size if isinstance(root, ops.Bind) and root.gives_size else None,
        )
        steps.append(step)
    return Program(
        {value.label: value.type for value in graph.inputs},
        {name: value.type for name, value in graph.outputs.items()},
        graph.guards + limits,
        memory.weights,
        memory.slots,
        memory.slot_segments,
        tuple(steps),
        is_random,
    )


def _flops(anchor: Value) -> Dim:
    if isinstance(anchor, ops.Reduction):
        return anchor.type.size * dims.product(anchor.extents) * len(anchor.operands)
    return anchor.flops() if isinstance(anchor, ops.Scheduled) else 0


def _bytes_moved(root: ops.Store, values: list[Value]) -> Dim:
    """Each tensor once. Of one that is looked up or sliced, only those parts."""
    parts: dict[Value, Dim] = {}
    for x in values:
        if isinstance(x, ops.Lookup | ops.Slice):
            whole = x.x
            while isinstance(whole, ops.Rearrangement):
                whole = whole.x
            parts[whole] = dims.minimum(parts.get(whole, 0) + x.type.bytes, whole.type.bytes)
    return root.type.bytes + sum(parts.get(x, x.type.bytes) for x in filter(needs_buffer, values))
