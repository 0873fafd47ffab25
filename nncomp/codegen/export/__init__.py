"""A compiled model as a C library and its header. See docs/deployment.md."""

from nncomp.codegen.export.library import export_library

__all__ = ["export_library"]
