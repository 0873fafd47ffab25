"""The PyTorch front end: a graph from torch.export, over the Core ATen ops."""

# Importing a module of converters registers them.
from nncomp.frontend.torch import (  # noqa: F401
    arithmetic,
    attention,
    control,
    indexing,
    layers,
    ordering,
    sampling,
    shapes,
)
from nncomp.frontend.torch.capture import exported_program
from nncomp.frontend.torch.importer import import_program

__all__ = ["exported_program", "import_program"]
