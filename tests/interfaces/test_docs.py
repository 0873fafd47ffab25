import runpy
from pathlib import Path

import pytest


def test_the_list_of_operators_is_current():
    pytest.importorskip("torch")
    writer = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "operators.py"))
    assert writer["PAGE"].read_text() == writer["page"](), "run: python docs/operators.py"
