"""How one op becomes a fast kernel. Experimental: it may change in any release."""

from types import ModuleType

from nncomp.ir.target import Target
from nncomp.schedules import cpu, gpu


def for_target(target: Target) -> ModuleType:
    """It has `SCHEDULES`, and `emit_formula` and `emit_reduction` for the ops that have none."""
    return gpu if target.is_gpu else cpu
