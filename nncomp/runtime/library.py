"""Loads shared objects from memory."""

import _ctypes
import ctypes
import os
import threading
import weakref

from nncomp.runtime.errors import ArtifactError

SUPPORT_VERSION = 3
_CLOSE_ON_EXEC = 1


def _memory_file() -> int:
    """A descriptor. Not by `os.memfd_create`, which conda's builds of Python lack."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"nncomp", _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return descriptor


class Library:
    """A shared object that stays loaded for as long as this object lives."""

    def __init__(self, code: bytes) -> None:
        # dlopen caches by path, so the descriptor in the path stays open until dlclose.
        descriptor = _memory_file()
        try:
            with open(descriptor, "wb", closefd=False) as file:
                file.write(code)
            self.functions = ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        except OSError as error:
            os.close(descriptor)
            raise ArtifactError(f"its code cannot be loaded here: {error}") from error
        # Not at exit, when a daemon thread may still be inside the code.
        weakref.finalize(self, _unload, self.functions._handle, descriptor).atexit = False


def _unload(handle: int, descriptor: int) -> None:
    _ctypes.dlclose(handle)
    os.close(descriptor)


# The first version with each function, its result and its arguments.
_SUPPORT_PROTOTYPES = {
    "nncomp_available_threads": (1, ctypes.c_int64, []),
    "nncomp_context_create": (1, ctypes.c_void_p, [ctypes.c_int64]),
    "nncomp_context_destroy": (1, None, [ctypes.c_void_p]),
    "nncomp_context_record_times": (1, None, [ctypes.c_void_p, ctypes.c_void_p]),
    "nncomp_output_free": (1, None, [ctypes.c_void_p]),
    "nncomp_cpu_word": (1, ctypes.c_uint64, [ctypes.c_int64] * 3),
    "nncomp_available_memory": (2, ctypes.c_int64, []),
    "nncomp_context_poll": (2, None, [ctypes.c_void_p, ctypes.c_void_p]),
    "nncomp_reserve": (3, ctypes.c_void_p, [ctypes.c_void_p, ctypes.c_int64]),
    "nncomp_release": (3, None, [ctypes.c_void_p]),
}
_support_libraries: dict[int, ctypes.CDLL] = {}
_support_lock = threading.Lock()
os.register_at_fork(
    before=_support_lock.acquire,
    after_in_parent=_support_lock.release,
    after_in_child=_support_lock.release,
)


def support_library(code: bytes, version: int) -> ctypes.CDLL:
    """The process's one copy of the support library, which holds the thread pool."""
    with _support_lock:
        if version not in _support_libraries:
            library = Library(code)
            # Never unloaded, not even while Python shuts down: its workers would crash.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(library))
            for name, (since, result, arguments) in _SUPPORT_PROTOTYPES.items():
                if since <= version:
                    function = getattr(library.functions, name)
                    function.restype, function.argtypes = result, arguments
            _support_libraries[version] = library.functions
        return _support_libraries[version]
