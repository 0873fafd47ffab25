"""The front end for OpenVINO's IR, versions 10 and 11. It does not need OpenVINO."""

# Importing a module of converters registers them.
from nncomp.frontend.openvino import (  # noqa: F401
    arithmetic,
    control,
    layers,
    movement,
    ordering,
    recurrent,
    sampling,
    signals,
    weights,
)
from nncomp.frontend.openvino.importer import import_file, import_ir

__all__ = ["import_file", "import_ir"]
