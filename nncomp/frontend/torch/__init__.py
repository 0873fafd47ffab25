"""The PyTorch front end: a graph from torch.export, over the Core ATen ops."""

# First, before any private name is read.
from nncomp.frontend.torch import versions  # noqa: F401

# isort: split
# Importing a module of converters registers them.
from nncomp.frontend.torch import (  # noqa: F401
    arithmetic,
    attention,
    control,
    indexing,
    layers,
    linear_algebra,
    losses,
    ordering,
    quantized,
    random,
    sampling,
    scattering,
    shapes,
    special,
    strides,
    transformer,
)
from nncomp.frontend.torch.capture import capture_model
from nncomp.frontend.torch.importer import import_program

__all__ = ["capture_model", "import_program"]
