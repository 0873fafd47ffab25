"""The ONNX front end."""

# Importing a module of converters registers them.
from nncomp.frontend.onnx import (  # noqa: F401
    arithmetic,
    classical,
    contrib,
    control,
    gqa,
    indexing,
    layers,
    nbits,
    optionals,
    ordering,
    packed,
    quantized,
    random,
    recurrent,
    reductions,
    resizing,
    sampling,
    sequences,
    shapes,
    signals,
    windows,
    withdrawn,
)
from nncomp.frontend.onnx.importer import import_model

__all__ = ["import_model"]
