"""The ONNX front end."""

from nncomp.frontend.onnx import arithmetic, indexing, layers, reductions, shapes, windows
from nncomp.frontend.onnx.importer import import_model

# Importing a module of converters registers them.
__all__ = ["arithmetic", "import_model", "indexing", "layers", "reductions", "shapes", "windows"]
