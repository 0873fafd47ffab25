"""A seeded sample of benchmarks/op_db.py: PyTorch's own samples of its ops, through both routes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
SCRIPT = Path(__file__).parents[2] / "benchmarks" / "op_db.py"


def test_a_sample_of_op_db_is_right_or_refused(tmp_path):
    """It has a process of its own, since importing the database changes PyTorch's settings."""
    results = tmp_path / "results.jsonl"
    command = [sys.executable, SCRIPT, "--some", "24", "--results", results]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr[-2000:]
    outcomes = [x["outcome"] for line in results.read_text().splitlines() for x in json.loads(line)]
    assert outcomes.count("right") >= 30
    assert outcomes.count("right, wholly compiled") >= 24
