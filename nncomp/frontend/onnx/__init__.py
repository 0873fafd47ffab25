"""The ONNX front end."""

# Importing a module of converters registers them.
from nncomp.frontend.onnx import (  # noqa: F401
    arithmetic,
    indexing,
    layers,
    quantized,
    reductions,
    resizing,
    shapes,
    windows,
)
from nncomp.frontend.onnx.importer import import_model

__all__ = ["import_model"]
