"""Turns the host's files and the guest's bytes into modules. Only a `.nnc` needs no compiler."""

import os
from collections.abc import Sequence
from types import ModuleType
from typing import Any

from nncomp import runtime
from nncomp.files import user_path
from nncomp.runtime import ModelError, Module, NncompError
from nncomp.wasi_nn.guest import Errno, Refusal, require

Preloaded = Module | str | os.PathLike[str]

_OPENVINO, _ONNX, _AUTODETECT = 0, 1, 5
_CPU, _GPU, _TPU, _ANY_TARGET = range(4)
_IN_A_FOLDER = "model.nnc", "model.onnx", "model.xml"


def preload(source: Preloaded) -> Module:
    if isinstance(source, Module):
        return source
    path = user_path(source)
    if path.is_dir():
        found = [path / name for name in _IN_A_FOLDER if (path / name).exists()]
        if not found:
            raise ModelError(f"{path} holds none of {', '.join(_IN_A_FOLDER)}")
        path = found[0]
    if path.suffix.lower() == ".nnc":
        return runtime.load_module(path)
    return _compiled(_driver().load(path), _CPU)


def _driver() -> ModuleType:
    try:
        from nncomp import driver
    except ModuleNotFoundError as error:
        raise Refusal(Errno.UNSUPPORTED_OPERATION, f"the host has no compiler ({error})") from error
    return driver


def compile_bytes(parts: Sequence[bytes], encoding: int, target: int) -> Module:
    """A front end gets bytes and no path: the model can name no file, and is never an artifact."""
    if encoding == _AUTODETECT:
        encoding = _OPENVINO if len(parts) == 2 else _ONNX
    require(
        encoding in (_OPENVINO, _ONNX), Errno.INVALID_ENCODING, f"encoding {encoding} is not read"
    )
    needed = 2 if encoding == _OPENVINO else 1
    require(len(parts) == needed, Errno.INVALID_ARGUMENT, f"this encoding takes {needed} builders")
    require(target <= _ANY_TARGET, Errno.INVALID_ARGUMENT, f"there is no target {target}")
    available = target != _TPU and (target != _GPU or runtime.cuda().exist)
    require(available, Errno.UNSUPPORTED_OPERATION, f"the host has no device for target {target}")
    driver = _driver()
    from nncomp.frontend import onnx, openvino

    try:
        if encoding == _ONNX:
            graph = onnx.import_model(parts[0], {}, None, {})
        else:
            graph = openvino.import_ir(parts[0], parts[1], {}, None, {})
        graph = driver.load(graph)
    except NncompError as error:
        raise Refusal(Errno.INVALID_ENCODING, error) from error
    return _compiled(graph, target)


def _compiled(graph: Any, target: int) -> Module:
    from nncomp.tools.cache import load_compiled

    return load_compiled(graph, runtime.cuda() if target == _GPU else runtime.cpu())
