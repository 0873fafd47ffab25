"""The passes that a compile runs, in order."""

import functools
from collections.abc import Callable
from typing import Any

from nncomp.ir.graph import Graph
from nncomp.ir.program import Program
from nncomp.ir.target import Target
from nncomp.passes.cleanup import fold_constants, merge_duplicates, unify_symbols
from nncomp.passes.fuse import fuse
from nncomp.passes.integers import find_integer_products
from nncomp.passes.layout import assign_layouts
from nncomp.passes.lower import lower
from nncomp.passes.precision import lower_precision
from nncomp.passes.recognize import recognize
from nncomp.passes.regions import compile_regions
from nncomp.passes.select import Chooser, match_signs, select_schedules
from nncomp.passes.simplify import simplify
from nncomp.passes.tables import share_tied_tables
from nncomp.passes.weights import fold_scales, pack_weights
from nncomp.schedules.choices import Choices

Pass = Callable[[Graph], Graph]


def _with(function: Callable[..., Graph], **options: Any) -> Pass:
    return functools.wraps(function)(functools.partial(function, **options))


def default_pipeline(
    target: Target, precision: str = "float32", choose: Chooser = lambda _: Choices()
) -> list[Pass]:
    def lower_body(body: Graph) -> Program:
        for run in default_pipeline(target, precision)[1:]:  # its symbols are not its own to rename
            body = run(body)
        return lower(body, target)

    return [
        # These know no target.
        unify_symbols,
        fold_constants,
        find_integer_products,
        simplify,
        merge_duplicates,
        recognize,
        fold_scales,
        _with(match_signs, target=target),
        _with(lower_precision, precision=precision, target=target),
        _with(compile_regions, lower=lower_body),
        *kernel_passes(target, choose),
    ]


def kernel_passes(target: Target, choose: Chooser) -> list[Pass]:
    """These make kernels of a graph that has been optimised."""
    return [
        _with(select_schedules, target=target, choose=choose),
        simplify,
        merge_duplicates,
        share_tied_tables,
        pack_weights,
        fuse,
        assign_layouts,
    ]
