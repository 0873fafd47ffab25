"""Runs numba ahead of time: from source to LLVM IR that needs nothing but the C library."""

import ctypes
import re

import llvmlite.binding as llvm
import numba
from numba.core.errors import NumbaError

from nncomp.codegen.numba.primitives import NAMESPACE
from nncomp.codegen.numba.source import Source
from nncomp.runtime.errors import ModelError

_ADVICE = (
    "It must write into its outputs element by element: making an array (np.zeros, x * 2, "
    "y[:] = x), printing and random numbers all need numba or Python at run time"
)


def _numba_type(name: str) -> numba.types.Type:
    element = getattr(numba.types, name.removesuffix("*"))
    return numba.types.CPointer(element) if name.endswith("*") else element


def compile_source(source: Source) -> str:
    """A module whose one visible function is a C function of the source's name."""
    namespace = NAMESPACE | source.functions
    exec(source.text, namespace)
    owner = ", ".join(function.__name__ for function in source.functions.values()) or source.name
    signature = numba.types.void(*map(_numba_type, source.parameters.values()))
    try:
        compiled = numba.cfunc(signature, error_model="numpy")(namespace[source.name])
    except NumbaError as error:
        raise ModelError(f"numba cannot compile {owner}: {str(error)[:2000]}") from None
    module = llvm.parse_assembly(compiled.inspect_llvm(), llvm.create_context())
    _isolate(module, compiled.native_name, source.name)
    library = ctypes.CDLL("libm.so.6")  # which also finds what libc has
    outside = [x.name for x in (*module.functions, *module.global_variables) if x.is_declaration]
    lacking = [x for x in outside if not x.startswith("llvm.") and not hasattr(library, x)]
    if lacking or compiled._library.has_dynamic_globals:
        needs = ", ".join(lacking[:4]) or "an address in this process, as of a large global array"
        raise ModelError(f"{owner} cannot go into an artifact, since it needs {needs}. {_ADVICE}")
    return re.sub(r"^(target|source_filename|; ModuleID) .*\n", "", str(module), flags=re.M)


def _isolate(module: llvm.ModuleRef, entry: str, name: str) -> None:
    """Inline all into the entry, after which unreachable calls of numba's runtime fall away."""
    for number, item in enumerate([*module.functions, *module.global_variables]):
        if item.name == entry:
            item.name = name
        elif not item.is_declaration and not item.name.startswith("llvm."):
            item.linkage, item.name = "internal", f"{name}.{number}"  # numba's names hold counters
    machine = llvm.Target.from_triple(module.triple).create_target_machine()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
