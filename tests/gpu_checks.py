"""The comparison of a GPU's results with the evaluator's."""

from support import (
    assert_compiles,
)

TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


def check(graph, *feeds, target="cuda", precision="float32"):
    options = {"target": target, "precision": precision, "tolerance": TOLERANCES[precision]}
    return assert_compiles(graph, *feeds, **options)
