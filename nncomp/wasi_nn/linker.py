"""Defines the imports in a wasmtime Linker. Whatever goes wrong in one becomes an errno."""

import functools
import logging
import threading
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nncomp.runtime.errors import NncompError
from nncomp.wasi_nn.guest import Errno, GuestMemory, Refusal, require
from nncomp.wasi_nn.host import Host
from nncomp.wasi_nn.models import Preloaded, preload

try:
    import wasmtime
except ModuleNotFoundError as error:
    raise NncompError(f"wasi-nn needs nncomp's `wasi` extra ({error})") from error

_MODULE = "wasi_ephemeral_nn"
_PARAMETERS = {
    "load": 5,
    "load_by_name": 3,
    "init_execution_context": 2,
    "set_input": 3,
    "compute": 1,
    "get_output": 5,
}
# WasmEdge's own. A guest that merely imports one could not start unless it is defined.
_UNSUPPORTED = {
    "load_by_name_with_config": 5,
    "unload": 1,
    "finalize_execution_context": 1,
    "compute_single": 1,
    "get_output_single": 5,
    "fini_single": 1,
}
_SUCCESS = wasmtime.Val.i32(Errno.SUCCESS)  # converted once
_log = logging.getLogger("nncomp.wasi_nn")


def add_to_linker(linker: wasmtime.Linker, graphs: Mapping[str, Preloaded] | None = None) -> None:
    """Define the `wasi_ephemeral_nn` imports for one guest: its handles live in the linker.

    `graphs` has what `load_by_name` may ask for: a `.nnc`, a model, a folder with one, or a Module.
    The reason for each errno is logged as a warning.
    """
    host = Host({name: preload(source) for name, source in (graphs or {}).items()})
    word, turn = wasmtime.ValType.i32(), threading.Lock()
    for name, count in (_PARAMETERS | _UNSUPPORTED).items():
        method = getattr(host, name) if name in _PARAMETERS else _unsupported
        call = functools.partial(_call, name, method, turn)
        linker.define_func(_MODULE, name, wasmtime.FuncType([word] * count, [word]), call, True)


def _unsupported(*_: Any) -> None:
    raise Refusal(Errno.UNSUPPORTED_OPERATION, "it is not part of wasi-nn")


def _call(
    name: str, method: Callable[..., None], turn: Any, caller: wasmtime.Caller, *arguments: int
) -> int | wasmtime.Val:
    if not turn.acquire(blocking=False):
        return Errno.BUSY
    try:
        memory = caller.get("memory")
        require(isinstance(memory, wasmtime.Memory), Errno.MISSING_MEMORY, "no memory is exported")
        assert isinstance(memory, wasmtime.Memory)
        data: Any = (
            memory.get_buffer_ptr(caller, size) if (size := memory.data_len(caller)) else b""
        )
        method(GuestMemory(np.frombuffer(data, np.uint8)), *[x & 0xFFFFFFFF for x in arguments])
    except Exception as error:  # an exception would abort the guest
        errno = Errno.TOO_LARGE if isinstance(error, MemoryError) else Errno.RUNTIME_ERROR
        errno = error.errno if isinstance(error, Refusal) else errno
        _log.warning("wasi-nn %s: %s: %.500r", name, errno.name.lower(), str(error))
        return errno
    finally:
        turn.release()
    return _SUCCESS
