"""The passes that a compile runs, in order. Any of them may be left out."""

from nncomp.passes.assignments import join_assignments
from nncomp.passes.cleanup import fold_constants, merge_duplicates, unify_symbols
from nncomp.passes.fuse import fuse
from nncomp.passes.key_values import share_keys
from nncomp.passes.layout import assign_layouts
from nncomp.passes.loops import settle_loops
from nncomp.passes.padding import skip_padding
from nncomp.passes.pipeline import Pass, Pipeline
from nncomp.passes.precision import lower_precision
from nncomp.passes.projections import merge_projections
from nncomp.passes.quantization import find_integer_products
from nncomp.passes.quantizer import quantize
from nncomp.passes.quantizer.balancing import balance_features
from nncomp.passes.recognize import recognize
from nncomp.passes.select import match_signs, select_schedules
from nncomp.passes.simplify import simplify
from nncomp.passes.slices import push_slices
from nncomp.passes.stretches import hoist_stretches
from nncomp.passes.tied_weights import share_tied_tables
from nncomp.passes.unroll import unroll_loops
from nncomp.passes.weights import fold_scales, pack_weights


def default_pipeline() -> Pipeline:
    return Pipeline(
        [
            # These simplify. Only unroll_loops and find_integer_products ask for the target.
            unify_symbols,
            fold_constants,
            hoist_stretches,
            unroll_loops,
            find_integer_products,
            settle_loops,
            simplify,
            join_assignments,
            merge_duplicates,
            recognize,
            fold_scales,
            push_slices,
            # These fit the graph to the target.
            skip_padding,
            share_keys,
            balance_features,
            quantize,
            Pass("find_quantized_products", find_integer_products),
            merge_projections,
            match_signs,
            lower_precision,
            select_schedules,
            Pass("simplify_scheduled", simplify),
            Pass("merge_scheduled", merge_duplicates),
            share_tied_tables,
            pack_weights,
            fuse,
            assign_layouts,
        ]
    )
