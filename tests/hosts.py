"""C programs that run compiled models, on this CPU or under an emulator."""

import platform
import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import pytest

from nncomp.codegen import link
from nncomp.codegen.llvm import amx
from nncomp.runtime.loading import read_manifest

DATA = Path(__file__).with_name("data")
NATIVE = platform.machine()
FOREIGN = "aarch64" if NATIVE == "x86_64" else "x86_64"
PRELUDE = """
#include <assert.h>
#include <dirent.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>
#define FAILS(call, cause) (assert(call), assert(strstr(table_last_error(), cause)))
int threads(void) {
    int count = -2;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) count++;
    return closedir(tasks), count;
}
"""


def need(program):
    if not shutil.which(program):
        pytest.skip(f"needs {program}; .ci/run installs it")
    return program


def emulator(architecture, cpu="max"):
    libraries = [] if architecture == NATIVE else ["-L", f"/usr/{architecture}-linux-gnu"]
    # A choice of kernels that was made for the real CPU would crash NumPy on an older one.
    return [need(f"qemu-{architecture}"), "-cpu", cpu, "-U", "OPENBLAS_CORETYPE", *libraries]


def build(folder, source, *libraries, architecture=NATIVE, options=()):
    compiler = "cc" if architecture == NATIVE else need(f"{architecture}-linux-gnu-gcc")
    flags = "-Wall", "-Wextra", "-pedantic", "-Werror", "-I.", "-L.", "-Wl,-rpath,$ORIGIN"
    linked = (f"-l{name}" for name in libraries)
    run(folder, compiler, source, *flags, *options, *linked, "-o", "host")
    return folder / "host"


def run(folder, *command):
    result = subprocess.run(list(map(str, command)), cwd=folder, capture_output=True, timeout=300)
    if result.returncode:
        raise ChildProcessError(f"status {result.returncode}: {result.stderr.decode()}")
    return result.stdout


def emulate_amx(patch, folder):
    """Artifacts then call C functions in place of AMX's instructions."""
    run(folder, "cc", "-c", "-O2", "-fPIC", "-fwrapv", DATA / "amx.c")
    for name in amx.INSTRUCTIONS:
        patch.setitem(amx.INSTRUCTIONS, name, "emulated_" + re.sub(r"\W", "_", name))
    extra = str(folder / "amx.o")
    patch.setattr(link, "link", lambda cc, code: link._shared_object(cc, "m.o", code, extra, "-lm"))


def run_c(folder, headers, body, *libraries, options=()):
    includes = "".join(f'#include "{header}"\n' for header in headers)
    (folder / "main.c").write_text(f"{PRELUDE}{includes}int main(void) {{ {body} }}")
    return run(folder, build(folder, "main.c", *libraries, options=options))


def run_exported(folder, artifact, inputs, architecture=NATIVE, under=()):
    """The variant that an exported library chose, and its first output as flat float32."""
    artifact.export_library(folder / "libmodel.so", architecture=architecture)
    host = build(folder, DATA / "run_library.c", "model", architecture=architecture)
    for number, array in enumerate(inputs.values()):
        array.tofile(folder / f"input{number}.bin")
    sizes = (size for array in inputs.values() for size in array.shape)
    target = run(folder, *under, host, 2, 2, *sizes).split()[0].decode()
    return target, np.fromfile(folder / "output0.bin", np.float32)


def run_unpacked(folder, path, given, expected, architecture, cpu="max"):
    """Runs a saved artifact's code as the format's page says to. The result is like `expected`."""
    under, variants = emulator(architecture, cpu), read_manifest(path)["variants"]
    variant = next(x for x in variants if x["architecture"] == architecture)
    with zipfile.ZipFile(path) as container:
        for key in ("support", "code", "weights"):
            (folder / Path(variant[key]).name).write_bytes(container.read(variant[key]))
    given.tofile(folder / "input.bin")
    source = DATA / "run_artifact.c"
    host = build(folder, source, architecture=architecture, options=["-Wno-pedantic"])
    output = run(folder, *under, host, folder, expected.ndim, *given.shape)
    return np.frombuffer(output, expected.dtype).reshape(expected.shape)
