"""The WebNN API, with pywebnn's names: `import nncomp.webnn as webnn`. See docs/webnn.md."""

from nncomp.frontend.webnn.network import MLOperand
from nncomp.webnn.builder import MLGraphBuilder
from nncomp.webnn.context import ML, AsyncMLContext, MLContext
from nncomp.webnn.graph import MLGraph
from nncomp.webnn.resources import InvalidStateError, MLTensor

__all__ = [
    "ML",
    "AsyncMLContext",
    "InvalidStateError",
    "MLContext",
    "MLGraph",
    "MLGraphBuilder",
    "MLOperand",
    "MLTensor",
]
