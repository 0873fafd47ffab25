"""The PyTorch front end: a graph from torch.export, over the Core ATen ops."""

# Importing a module of converters registers them.
from nncomp.frontend.torch import arithmetic, control, indexing, layers, ordering, shapes  # noqa: F401
from nncomp.frontend.torch.capture import exported_program
from nncomp.frontend.torch.importer import import_program

__all__ = ["exported_program", "import_program"]
