"""Runs numba.cuda and ptxas: from source to PTX, and to machine code for one card."""

import functools
import os
import re
import subprocess
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import numpy as np
from cuda import pathfinder
from numba import cuda
from numba.cuda import types

from nncomp.codegen.cache import KernelCache
from nncomp.codegen.cuda import device, tensor_cores, turing
from nncomp.files import scratch_folder
from nncomp.ir.kernel.statements import Phase
from nncomp.ir.target import Target
from nncomp.runtime.errors import NncompError

_PTX_VERSION = "9.0"  # of CUDA 13.0. A driver refuses a later one, which is all that NVVM writes.

# numba-cuda 0.30 looks this name up when it first compiles, and NumPy 2.5 has dropped it.
vars(np).setdefault("row_stack", np.vstack)


@dataclass(frozen=True)
class Compiled:
    ptx: str
    cubin: bytes
    report: str  # the assembler's, with registers and spills


def compile_function(
    source: str, name: str, parameters: Mapping[str, str], phase: Phase, target: Target
) -> Compiled:
    """From the compile cache, if it is there."""
    cache = KernelCache(target, _tool_versions())
    key = cache.key(source, parameters, phase.threads, phase.shared_bytes)
    if entry := cache.get(key):
        ptx, report, cubin = entry.split(b"\0", 2)
        return Compiled(ptx.decode(), cubin, report.decode())
    compiled = _compile(source, name, parameters, phase, target)
    cache.put(key, f"{compiled.ptx}\0{compiled.report}\0".encode() + compiled.cubin)
    cache.trim()
    return compiled


@functools.cache
def _tool_versions() -> object:
    """NVIDIA's may come from a toolkit rather than a package, so they are known by their files."""
    paths = (
        pathfinder.find_nvidia_binary_utility("ptxas"),
        pathfinder.load_nvidia_dynamic_lib("nvvm").abs_path,
    )
    found = [(path, os.path.getsize(path), os.path.getmtime(path)) for path in paths if path]
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    return found, settings, [metadata.version(x) for x in ("numba", "numba-cuda", "llvmlite")]


def _compile(
    source: str, name: str, parameters: Mapping[str, str], phase: Phase, target: Target
) -> Compiled:
    namespace = device.NAMESPACE | tensor_cores.NAMESPACE | {"__name__": "nncomp_kernel"}
    if "cp.async" not in target.extensions:
        namespace |= turing.NAMESPACE
    exec(_in_short_blocks(source), namespace)  # no text from a model is in it
    signature = types.void(
        *(
            types.CPointer(getattr(types, kind[:-1])) if "*" in kind else getattr(types, kind)
            for kind in parameters.values()
        )
    )
    architecture = target.name.removeprefix("cuda:")
    capability = (*target.capability, "a") if architecture.endswith("a") else target.capability
    with warnings.catch_warnings(action="ignore"):
        ptx, _ = cuda.compile_ptx(namespace[name], signature, cc=capability)
    # numba's symbols hold a counter, and an unused global.
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    ptx = re.sub(r".*NumbaEnv.*\n", "", ptx.replace(mangled, name)).rstrip("\0")
    ptx = re.sub(r"\.version \S+", f".version {_PTX_VERSION}", ptx, count=1)
    # So that the assembler leaves registers for all of a block's threads.
    ptx = re.sub(r"\.entry [^)]*\)", rf"\g<0>\n.maxntid {phase.threads}", ptx, count=1)
    # With no rounding named, the assembler may fuse a product into some of its sums and not others.
    ptx = re.sub(r"\bmul\.(f32|f64)\b", r"mul.rn.\1", ptx)
    # The assembler saves registers so that more blocks fit. It is told that one will do if shared
    # memory has room for no more, or if saving them would spill.
    if 2 * phase.shared_bytes <= target.shared_bytes:
        compiled = _assemble(ptx, architecture)
        if not re.search(r"[1-9]\d* bytes spill", compiled.report):
            return compiled
    return _assemble(ptx.replace(".maxntid", ".minnctapersm 1\n.maxntid"), architecture)


def _in_short_blocks(source: str) -> str:
    """numba's time grows with the square of a run without a branch. LLVM drops these empty ones."""
    return re.sub(r"(?:.*\n){128}( +)", r"\g<0>if first_check: pass\n\1", source)


def _assemble(ptx: str, architecture: str) -> Compiled:
    """With ptxas itself. nvJitLink keeps a division's slow path as a call to outside code, and
    then makes every `wgmma` of that kernel wait for the one before."""
    if (assembler := pathfinder.find_nvidia_binary_utility("ptxas")) is None:
        raise NncompError("compiling for a GPU needs ptxas; install nncomp's `cuda` extra again")
    with scratch_folder() as folder:
        Path(folder, "kernel.ptx").write_text(ptx)
        command = [assembler, "-v", f"-arch={architecture}", "kernel.ptx", "-o", "kernel.cubin"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            raise NncompError(f"{assembler} failed, and must be of CUDA 13: {result.stderr}")
        return Compiled(ptx, Path(folder, "kernel.cubin").read_bytes(), result.stderr)
