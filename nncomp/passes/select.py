"""Chooses a schedule for each op that has one, and decomposes the composites that have none."""

from nncomp import schedules
from nncomp.ir import ops
from nncomp.ir.graph import Graph
from nncomp.ir.target import Target
from nncomp.ir.types import HALVES, INT8S
from nncomp.ir.value import Value
from nncomp.passes.cleanup import fold_constants
from nncomp.passes.engine import Rule, rewrite, rule
from nncomp.passes.extensions import Extension
from nncomp.passes.settings import current_settings, current_target
from nncomp.passes.shared_weights import for_any_size, weights_size
from nncomp.schedules.choices import Schedule


@rule(ops.MatMul, ops.Conv, ops.Composite)
def compute_in_float32(node: Value) -> Value | None:
    if node.dtype not in HALVES or isinstance(node, ops.Scheduled):
        return None
    return ops.cast(node.rebuilt([ops.widened(x) for x in node.operands]), node.dtype)


@rule(ops.Gather)
def widen_after_lookup(node: ops.Gather) -> Value | None:
    if not isinstance(node.x, ops.Widen):
        return None
    return ops.widened(node.rebuilt([node.x.x, node.indices]))


@rule(ops.Composite)
def decompose(node: ops.Composite) -> Value | None:
    return None if isinstance(node, ops.Scheduled) else node.decompose()


def _left_type(target: Target) -> str:
    return "int8" if target.dot_extension("int8") and not target.dot_extension("uint8") else "uint8"


def _has_matching_signs(node: Value, target: Target) -> bool:
    return [x.dtype for x in node.operands] == [_left_type(target), "int8"]


def match_signs(graph: Graph) -> Graph:
    """Give integer products the signs that the target's instruction takes."""
    target = current_target()

    @rule(ops.MatMul, ops.Conv)
    def move_into_range(node: ops.MatMul | ops.Conv) -> Value | None:
        left, right = node.operands
        if left.dtype not in INT8S or _has_matching_signs(node, target):
            return None
        return ops.integer_product(node, left.like(0), right.like(0), _left_type(target))

    matched = rewrite(graph, [move_into_range])
    return graph if matched.values == graph.values else fold_constants(matched)


def has_schedule(op: type[Value], target: Target) -> bool:
    return target.uses_schedules and op in schedules.for_target(target).SCHEDULES


def takes_schedule(node: Value, target: Target) -> bool:
    listed = has_schedule(type(node), target)
    if isinstance(node, ops.Serial):  # it has no formula to fall back on
        return listed
    if not listed or any(0 in x.shape for x in (node, *node.operands)):
        return False
    integer = isinstance(node, ops.MatMul | ops.Conv) and _has_matching_signs(node, target)
    return node.dtype == "float32" or integer or isinstance(node, ops.Concat | ops.Fourier)


def select_schedules(graph: Graph, *own: Extension) -> Graph:
    """Replace nodes with scheduled ones. Packing appears as ordinary views and a Store."""
    target, choose = current_target(), current_settings().choose
    shared_sizes = current_settings().shared_sizes

    def as_rule(op: type[Value], schedule: Schedule) -> Rule:
        def apply(node: Value) -> Value | None:
            if type(node) is not op or not takes_schedule(node, target):
                return None
            if target.packs_by_rows and weights_size(node) in shared_sizes:
                return for_any_size(node, lambda general: schedule(general, target, choose(node)))
            return schedule(node, target, choose(node))

        return Rule(schedule.__name__, (op,), apply)

    table = schedules.for_target(target).SCHEDULES
    rules = (as_rule(op, schedule) for op, listed in table.items() for schedule in listed)
    first = (Rule(each.name, (Value,), each.function) for each in own)
    return rewrite(graph, [compute_in_float32, widen_after_lookup, *first, *rules, decompose])
