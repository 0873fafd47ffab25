"""Runs numba.cuda and nvJitLink: from source to PTX, and to machine code for one card."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from cuda.bindings import nvjitlink
from numba import cuda
from numba.cuda import types

from nncomp.codegen.cuda.device import NAMESPACE


@dataclass(frozen=True)
class Compiled:
    ptx: str
    cubin: bytes
    report: str  # the assembler's, with registers and spills


def compile_function(
    source: str, name: str, parameters: Mapping[str, str], capability: tuple[int, int]
) -> Compiled:
    namespace = NAMESPACE | {"__name__": "nncomp_kernel"}
    exec(source, namespace)  # no text from a model is in it
    signature = types.void(
        *(
            types.CPointer(getattr(types, kind[:-1])) if "*" in kind else getattr(types, kind)
            for kind in parameters.values()
        )
    )
    with warnings.catch_warnings(action="ignore"):
        ptx, _ = cuda.compile_ptx(namespace[name], signature, cc=capability)
    # numba's symbols hold a counter, and an unused global.
    (mangled,) = re.findall(r"\.entry (\w+)", ptx)
    ptx = re.sub(r".*NumbaEnv.*\n", "", ptx.replace(mangled, name)).rstrip("\0")
    options = [f"-arch=sm_{capability[0]}{capability[1]}", "-Xptxas=-v", "-verbose"]
    linker = nvjitlink.create(len(options), options)
    try:
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, ptx.encode(), len(ptx), name)
        nvjitlink.complete(linker)
        nvjitlink.get_linked_cubin(
            linker, cubin := bytearray(nvjitlink.get_linked_cubin_size(linker))
        )
        nvjitlink.get_info_log(linker, log := bytearray(nvjitlink.get_info_log_size(linker)))
    finally:
        nvjitlink.destroy(linker)
    return Compiled(ptx, bytes(cubin), log.decode())
