"""Tools that check, measure and show what passes do. See docs/research.md."""

from nncomp.workbench.checking import CheckResults, WrongResult, bisect
from nncomp.workbench.measuring import Measurement, ablate, compare
from nncomp.workbench.report import write_report

__all__ = [
    "CheckResults",
    "Measurement",
    "WrongResult",
    "ablate",
    "bisect",
    "compare",
    "write_report",
]
