"""Links with the system's C compiler, the one thing that compiling needs from outside Python."""

import functools
import platform
import shutil
import subprocess
import tempfile
from importlib import resources
from pathlib import Path

from nncomp.runtime.errors import NncompError


def find_compiler(architecture: str) -> str:
    native = architecture == platform.machine()
    name = "cc" if native else f"{architecture}-linux-gnu-gcc"
    if not (path := shutil.which(name)):
        package = "gcc" if native else f"gcc-{architecture.replace('_', '-')}-linux-gnu"
        raise NncompError(
            f"compiling needs the C compiler `{name}` to link, and there is none on PATH; "
            f"install it (on Debian or Ubuntu: apt install {package} libc6-dev)"
        )
    return path


def _shared_object(compiler: str, name: str, content: bytes, *options: str) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(content)
        # With -z defs, a missing symbol fails now rather than when the artifact is loaded.
        flags = ["-shared", "-s", "-Wl,-z,defs", "-Wl,-z,noexecstack", "-Wl,--build-id=none"]
        command = [compiler, *flags, name, "-o", "linked.so", *options]
        result = subprocess.run(
            command, cwd=folder, capture_output=True, text=True, errors="replace"
        )
        if result.returncode:
            raise NncompError(
                f"`{compiler}` could not build {name}:\n{result.stderr.strip()[-2000:]}"
            )
        return Path(folder, "linked.so").read_bytes()


def link(compiler: str, code: bytes) -> bytes:
    return _shared_object(compiler, "model.o", code, "-lm")


@functools.cache
def support_library(compiler: str) -> bytes:
    source = resources.files(__package__).joinpath("support.c").read_bytes()
    return _shared_object(compiler, "support.c", source, "-O2", "-fPIC", "-pthread")
