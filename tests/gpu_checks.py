"""The comparison of a GPU's results with the evaluator's."""

import pytest
from support import (
    assert_compiles,
)

TOLERANCES = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}
UNITS = ["float32", "float16 mma", "bfloat16 mma", "float16 wgmma", "bfloat16 wgmma"]


def each_unit(simulated=UNITS[:2] + UNITS[3:4]):
    """All on a card. The simulator is slow, and its two 16-bit types share all their code."""
    cases = [("fake_driver", unit) for unit in simulated]
    return pytest.mark.parametrize(
        ("any_gpu", "unit"),
        cases + [pytest.param("real_gpu", unit, marks=pytest.mark.gpu) for unit in UNITS],
        indirect=True,
    )


def check(graph, *feeds, target="cuda", precision="float32"):
    options = {"target": target, "precision": precision, "tolerance": TOLERANCES[precision]}
    return assert_compiles(graph, *feeds, **options)
