"""Chooses a schedule for each op that has one, and decomposes the composites that have none."""

from nncomp.ir import ops
from nncomp.ir.graph import Graph
from nncomp.ir.target import Target
from nncomp.ir.types import HALVES
from nncomp.ir.value import Value
from nncomp.passes.engine import Rule, rewrite, rule
from nncomp.schedules.cpu import SCHEDULES, Schedule


@rule(ops.MatMul, ops.Conv, ops.Composite)
def compute_in_float32(node: Value) -> Value | None:
    if node.dtype not in HALVES:
        return None
    return ops.cast(node.rebuilt([ops.widened(x) for x in node.operands]), node.dtype)


@rule(ops.Composite)
def decompose(node: ops.Composite) -> Value | None:
    return None if isinstance(node, ops.Scheduled) else node.decompose()


def _as_rule(op: type[Value], schedule: Schedule, target: Target) -> Rule:
    def choose(node: Value) -> Value | None:
        empty = any(0 in x.shape for x in (node, *node.operands))
        fits = type(node) is op and not empty and (node.dtype == "float32" or op is ops.Concat)
        return schedule(node, target) if fits else None

    return Rule(schedule.__name__, (op,), choose)


def select_schedules(graph: Graph, target: Target) -> Graph:
    schedules = (_as_rule(op, one, target) for op, listed in SCHEDULES.items() for one in listed)
    return rewrite(graph, [compute_in_float32, *schedules, decompose])
