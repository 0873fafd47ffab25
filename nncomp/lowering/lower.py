"""Turns each Store, with everything fused into it, into a kernel. Equal kernels are built once."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass

from nncomp.ir import dims, ops
from nncomp.ir.control import Loop
from nncomp.ir.dims import Dim
from nncomp.ir.graph import Graph
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.program import Function, Message, Place, State, StateUse, Step
from nncomp.ir.states import states_of
from nncomp.ir.target import Target
from nncomp.ir.value import Value
from nncomp.lowering.fused import builder_for
from nncomp.lowering.in_place import update_in_place
from nncomp.lowering.memory import plan_memory
from nncomp.lowering.regions import LowerBody, driver_of
from nncomp.lowering.sharing import kernel_groups, needs_buffer
from nncomp.lowering.weights import WeightPool
from nncomp.lowering.writes import Write
from nncomp.passes.fuse import is_anchor, is_in_memory


@dataclass(frozen=True)
class _Built:
    kernel: Kernel
    checks: list[tuple[int, Message]]


def lower(
    graph: Graph,
    target: Target,
    pool: WeightPool,
    states: Mapping[str, State],
    lower_body: LowerBody,
    on_kernel: Callable[[Kernel], object],
) -> Function:
    if is_random := bool(graph.random_states):
        label = max((x.label for x in graph.inputs), key=len, default="") + " random state"
        state = ops.Input(label, ops.RandomState.element_type, ops.RandomState.sizes)
        graph = graph.with_random_state(state, state)
    ordered = update_in_place(graph, states)
    graph, builder_type = ordered.graph, builder_for(target)
    limits, uses = builder_type.limits(graph), [_use(x, graph, states) for x in states_of(graph)]
    inputs = [x for x in graph.inputs if not isinstance(x, ops.State)]
    replacing = {x.output for x in states_of(graph) if x.output}
    outputs = {name: x for name, x in graph.outputs.items() if name not in replacing}
    fixed: dict[Value, Place] = {x: Place("input", n) for n, x in enumerate(inputs)}
    fixed |= {x: Place("output", n) for n, x in enumerate(outputs.values())}
    for x, use in zip(states_of(graph), uses):
        fixed[x] = Place("state", use.number)
        if use.after and not use.in_place:
            fixed[graph.outputs[x.output]] = Place("next", use.number)
    undone = [x for x in reversed(ordered.stores) if x in ordered.undoing]
    groups = kernel_groups([*ordered.stores, *(ordered.undoing[x] for x in undone)])
    memory = plan_memory(fixed, [(group.reads, group.results) for group in groups.values()], pool)
    built: dict[Hashable, _Built] = {}
    steps: dict[Value, Step] = {}
    for root, group in groups.items():
        values = group.values
        if all(0 in x.shape for x in group.results):
            continue
        key = group.structure()
        if isinstance(root.x, Loop):
            built[key] = _Built(driver_of(root.x, group, lower_body), [])
        elif key not in built:
            builder = builder_type(target, group)
            kernel = builder.build(builder_type.launch_symbols(graph))
            built[key] = _Built(kernel, list(builder.checks))
            on_kernel(kernel)
        anchor = next(filter(is_anchor, values), root)
        steps[root] = Step(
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
    numbers = {root: number for number, root in enumerate(steps)}
    undoing = [(numbers[x], steps.pop(ordered.undoing[x])) for x in undone if x in steps]
    return Function(
        {value.label: value.type for value in inputs},
        {name: value.type for name, value in outputs.items()},
        graph.guards + limits,
        memory.slots,
        memory.slot_segments,
        tuple(steps.values()),
        is_random,
        tuple(uses),
        tuple(undoing),
    )


def _use(state: ops.State, graph: Graph, states: Mapping[str, State]) -> StateUse:
    output = graph.outputs[state.output] if state.output else state
    return StateUse(
        state.label,
        list(states).index(state.label),
        state.type if state.is_read else None,
        None if output is state else output.type,
        _first_version(output) is state,
    )


def _first_version(x: Value) -> Value:
    while isinstance(x, ops.Store) and isinstance(x.x, Write):
        x = x.x.memory
    return x


def _flops(anchor: Value) -> Dim:
    if isinstance(anchor, ops.Reduction):
        return anchor.type.size * dims.product(anchor.extents) * len(anchor.operands)
    return anchor.flops() if isinstance(anchor, ops.Scheduled) else 0


def _bytes_moved(root: ops.Store, values: list[Value]) -> Dim:
    """Each tensor once. Of one that is looked up or sliced, only those parts."""
    parts: dict[Value, Dim] = {}
    written = root.type.bytes
    if isinstance(root.x, Write):
        written, parts[root.x.memory] = root.x.operands[-1].type.bytes, 0
    for x in values:
        if isinstance(x, ops.Lookup | ops.Slice):
            whole = x.x
            while isinstance(whole, ops.Rearrangement):
                whole = whole.x
            parts[whole] = dims.minimum(parts.get(whole, 0) + x.type.bytes, whole.type.bytes)
    return written + sum(parts.get(x, x.type.bytes) for x in filter(needs_buffer, values))
