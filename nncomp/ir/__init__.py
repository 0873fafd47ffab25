"""The typed graph IR. `nncomp.ir.ops` has the ops; `nncomp.ir.kernel` is experimental."""

from nncomp.ir import control, ops
from nncomp.ir.dims import Dim, symbol
from nncomp.ir.evaluator import evaluate
from nncomp.ir.graph import Graph
from nncomp.ir.text import format_graph, parse_graph
from nncomp.ir.types import TensorType
from nncomp.ir.value import Value
from nncomp.ir.verifier import verify

__all__ = [
    "Dim",
    "Graph",
    "TensorType",
    "Value",
    "control",
    "evaluate",
    "format_graph",
    "ops",
    "parse_graph",
    "symbol",
    "verify",
]
