"""nncomp compiles neural networks ahead of time; `nncomp.runtime` runs the result."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.platform == "win32":  # other systems can work on graphs, and are refused native code
    raise ImportError("nncomp needs Linux, and this is Windows; WSL provides one")

from nncomp.runtime import (
    Device,
    Module,
    NDArray,
    NncompError,
    Session,
    Tensor,
    array,
    cpu,
    cuda,
    device,
    empty,
    from_dlpack,
    load_module,
    tensor,
)
from nncomp.runtime.version import __version__ as __version__

if TYPE_CHECKING:
    from nncomp.driver import Artifact, compile, load
    from nncomp.tools.custom import custom_op
    from nncomp.tools.profiling import profile

__all__ = [
    "Artifact",
    "Device",
    "Module",
    "NDArray",
    "NncompError",
    "Session",
    "Tensor",
    "array",
    "compile",
    "cpu",
    "cuda",
    "custom_op",
    "device",
    "empty",
    "from_dlpack",
    "load",
    "load_module",
    "profile",
    "tensor",
]


def __getattr__(name: str) -> Any:
    # `import nncomp.runtime` runs this file, so the compiler loads on first use.
    if name not in __all__:
        raise AttributeError(f"module 'nncomp' has no attribute {name!r}")
    try:
        home = {"profile": "tools.profiling", "custom_op": "tools.custom"}.get(name, "driver")
        return getattr(importlib.import_module(f"nncomp.{home}"), name)
    except ModuleNotFoundError as error:
        raise NncompError(
            f"nncomp.{name} needs the package {error.name!r}, which is not installed; "
            "install nncomp with its dependencies (only the runtime works without them)"
        ) from error
