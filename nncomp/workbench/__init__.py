"""Tools that check, measure and show what passes do. See docs/research.md."""

from nncomp.workbench.checking import CheckResults, WrongResult, bisect
from nncomp.workbench.measuring import Measurement, ablate, compare
from nncomp.workbench.quantizing import QuantizationErrors, quantization_errors
from nncomp.workbench.report import write_report

__all__ = [
    "CheckResults",
    "Measurement",
    "QuantizationErrors",
    "WrongResult",
    "ablate",
    "bisect",
    "compare",
    "quantization_errors",
    "write_report",
]
