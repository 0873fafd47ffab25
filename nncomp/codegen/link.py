"""Links with a C compiler: the system's, or else Zig's, which the `cross` extra brings."""

import functools
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from nncomp.codegen.support import support_source
from nncomp.files import scratch_folder
from nncomp.runtime.errors import NncompError

Compiler = tuple[str, ...]  # the start of a command

# With -z defs, a missing symbol fails now rather than when the library is loaded.
_FLAGS = ("-shared", "-s", "-Wl,-z,defs", "-Wl,-z,noexecstack", "-Wl,--build-id=none")
C_FLAGS = ("-O2", "-fPIC", "-pthread")


def find_compiler(architecture: str) -> Compiler:
    native = architecture == platform.machine()
    name = "cc" if native else f"{architecture}-linux-gnu-gcc"
    if path := shutil.which(name):
        return (path,)
    if importlib.util.find_spec("ziglang"):
        return sys.executable, "-m", "ziglang", "cc", "-target", f"{architecture}-linux-gnu.2.28"
    package = "gcc" if native else f"gcc-{architecture.replace('_', '-')}-linux-gnu"
    raise NncompError(
        f"compiling needs the C compiler `{name}` to link, and there is none on PATH; install "
        f"nncomp's `cross` extra, or on Debian or Ubuntu: apt install {package} libc6-dev"
    )


def link_folder(compiler: Compiler, folder: Path, arguments: Sequence[str]) -> Path:
    """Build a shared object of files in `folder`, and leave it there."""
    return _run(compiler, folder, [*_FLAGS, *arguments], "linked.so")


def _run(compiler: Compiler, folder: Path, arguments: Sequence[str], output: str) -> Path:
    command = [*compiler, *arguments, "-o", output]
    environment = os.environ | {"ZIG_LOCAL_CACHE_DIR": str(folder / "cache")}
    result = subprocess.run(
        command, cwd=folder, env=environment, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise NncompError(
            f"`{' '.join(compiler)}` could not link:\n{result.stderr.strip()[-2000:]}"
        )
    return folder / output


def _shared_object(compiler: Compiler, name: str, content: bytes, *options: str) -> bytes:
    with scratch_folder() as folder:
        (folder / name).write_bytes(content)
        return link_folder(compiler, folder, [name, *options]).read_bytes()


def join(compiler: Compiler, objects: Sequence[bytes]) -> bytes:
    """One object file, which can still be linked."""
    with scratch_folder() as folder:
        names = [f"{number}.o" for number in range(len(objects))]
        for name, content in zip(names, objects):
            (folder / name).write_bytes(content)
        return _run(compiler, folder, ["-r", "-nostdlib", *names], "model.o").read_bytes()


def link(compiler: Compiler, code: bytes) -> bytes:
    return _shared_object(compiler, "model.o", code, "-lm")


def start_support_library(compiler: Compiler) -> Future[bytes]:
    """Once in each process, and on another thread, since the passes keep only one core busy."""
    return _started(compiler, os.getpid())  # a forked child does not have that thread


@functools.cache
def _started(compiler: Compiler, _: int) -> Future[bytes]:
    future = (thread := ThreadPoolExecutor(1)).submit(_build_support, compiler)
    thread.shutdown(wait=False)
    return future


def support_library(compiler: Compiler) -> bytes:
    early = start_support_library(compiler)
    return _build_support(compiler) if early.exception() else early.result()  # it may be mended


def _build_support(compiler: Compiler) -> bytes:
    return _shared_object(compiler, "support.c", support_source(), *C_FLAGS)
