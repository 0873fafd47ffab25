"""What follows every pipeline: the least that makes a graph fit to lower.

After the default passes, it has at most to store the operands of a loop or a custom op.
"""

from nncomp.ir import ops
from nncomp.ir.control import If
from nncomp.ir.graph import Graph
from nncomp.ir.states import states_of
from nncomp.ir.value import Value
from nncomp.passes.engine import rewrite
from nncomp.passes.fuse import is_in_memory, with_kernels
from nncomp.passes.select import compute_in_float32, decompose


def legalize(graph: Graph) -> Graph:
    """Decompose the composites that have no schedule, and give every value a kernel."""
    graph = rewrite(graph, [compute_in_float32, decompose])
    if any(isinstance(value, ops.MultiResult) for value in graph.values):
        graph = with_kernels(_with_each_result_once(graph)).map(in_plain_arrays)
        return _with_open_outputs_copied(graph)
    return with_kernels(graph)


def _with_each_result_once(graph: Graph) -> Graph:
    seen: dict[tuple[Value, int], Value] = {}

    def first(_: Value, x: Value) -> Value:
        if not isinstance(x, ops.Result):
            return x
        return ops.reshape(seen.setdefault((x.x, x.number), x), x.shape)

    return graph.map(first)


def _with_open_outputs_copied(graph: Graph) -> Graph:
    """Only a branch can allocate an output for its caller, and no state."""
    replacing = {state.output for state in states_of(graph)}
    outputs = dict(graph.outputs)
    for name, x in graph.outputs.items():
        if isinstance(x, ops.Result) and x.sizes is not None:
            outputs[name] = x if isinstance(x.x, If) and name not in replacing else ops.Store(x)
    return graph.with_outputs(outputs)


def in_plain_arrays(_: Value, value: Value) -> Value:
    def array(x: Value) -> Value:
        plain = is_in_memory(x) and not x.type.layout and ops.scalar(x) is None
        return x if plain else ops.Store(x)

    is_multiple = isinstance(value, ops.MultiResult)
    return value.rebuilt(list(map(array, value.operands))) if is_multiple else value
