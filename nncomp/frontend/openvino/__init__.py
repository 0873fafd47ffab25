"""The front end for OpenVINO's IR, versions 10 and 11. It does not need OpenVINO."""

# Importing a module of converters registers them.
from nncomp.frontend.openvino import arithmetic, movement, networks, recurrent, weights  # noqa: F401
from nncomp.frontend.openvino.importer import import_file, import_ir

__all__ = ["import_file", "import_ir"]
