"""The passes that a compile runs, in order."""

from collections.abc import Callable

from nncomp.ir.graph import Graph
from nncomp.ir.target import Target
from nncomp.passes import select
from nncomp.passes.cleanup import fold_constants, merge_duplicates, unify_symbols
from nncomp.passes.fuse import fuse
from nncomp.passes.layout import assign_layouts
from nncomp.passes.recognize import recognize
from nncomp.passes.simplify import simplify
from nncomp.passes.weights import fold_scales, pack_weights

Pass = Callable[[Graph], Graph]


def default_pipeline(target: Target) -> list[Pass]:
    def select_schedules(graph: Graph) -> Graph:
        return select.select_schedules(graph, target)

    return [
        # These know no target.
        unify_symbols,
        fold_constants,
        simplify,
        merge_duplicates,
        recognize,
        fold_scales,
        # These make kernels of what is left.
        select_schedules,
        simplify,
        merge_duplicates,
        pack_weights,
        fuse,
        assign_layouts,
    ]
