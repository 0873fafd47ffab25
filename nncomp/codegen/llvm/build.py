"""From a lowered program to an artifact for a CPU."""

import itertools
import re
from collections.abc import Sequence

from llvmlite import ir

from nncomp.codegen import link
from nncomp.codegen.artifact import Artifact, Listing
from nncomp.codegen.llvm.abi import MAIN
from nncomp.codegen.llvm.dots import extensions_used
from nncomp.codegen.llvm.entry import ENTRY_NAME, Numbering, emit_entry, export_entry
from nncomp.codegen.llvm.kernels import Setting, emit_kernel
from nncomp.codegen.llvm.machine import optimize
from nncomp.codegen.manifest import folder_of, manifest, weights_member
from nncomp.codegen.numba.source import Source
from nncomp.ir.program import Message, Program
from nncomp.ir.target import Target
from nncomp.runtime.library import SUPPORT_VERSION


def emit_module(
    program: Program, target: Target, backend: str = "llvm"
) -> tuple[ir.Module, list[Message], list[Source]]:
    """The whole model, the message for each check number, and the functions that it lacks."""
    module = ir.Module("model", context=ir.Context())
    numbering, names = Numbering(), (f"region{number}" for number in itertools.count())
    sources: list[Source] = []

    def emit(program: Program, name: str) -> ir.Function:
        setting = Setting(target, lambda body: emit(body, next(names)), backend, sources)
        kernels = dict.fromkeys(step.kernel for step in program.steps)
        functions = {
            k: emit_kernel(module, module.get_unique_name(k.name), k, setting) for k in kernels
        }
        return emit_entry(module, name, program, functions, numbering)

    emit(program, MAIN)
    return module, numbering.messages, sources


def _through_numba(sources: Sequence[Source], listing: Listing | None) -> dict[str, str]:
    if not sources:
        return {}
    from nncomp.codegen.numba.machine import compile_source  # numba takes a second to import

    if listing:
        listing("kernels.py", "\n\n".join(source.text for source in sources))
    return {source.name: compile_source(source) for source in sources}


def build_artifact(
    program: Program,
    target: Target,
    notes: Sequence[str] = (),
    listing: Listing | None = None,
    backend: str = "llvm",
) -> Artifact:
    compiler = link.find_compiler(target.architecture)
    module, checks, sources = emit_module(program, target, backend)
    extensions = extensions_used(module)
    name = "+".join((target.name, *extensions))
    own_entry = f"{ENTRY_NAME}_{re.sub('[^a-z0-9]', '_', name)}"
    export_entry(module, own_entry)
    machine, optimized = optimize(module, target, _through_numba(sources, listing))
    if listing:  # from a copy, since generating code changes a module
        listing("model.ll", str(optimized))
        listing("model.s", machine.emit_assembly(optimized.clone()))
    support, code, linkable = (
        f"{folder_of(name)}/{x}" for x in ("support.so", "model.so", "model.o")
    )
    variant = {
        "target": name,
        "kind": "cpu",
        "system": "linux",
        "architecture": target.architecture,
        "features": [*target.features, *extensions],
        "entry": ENTRY_NAME,
        "code": code,
        "object": linkable,
        "object_entry": own_entry,
        "support": support,
        "support_version": SUPPORT_VERSION,
        "checks": checks,
    }
    native = machine.emit_object(optimized)
    members = {
        support: link.support_library(compiler),
        code: link.link(compiler, native),
        linkable: native,
    }
    weights = {weights_member(name): program.weights}
    return Artifact(manifest(program, notes, variant), members, weights)
