"""From a lowered program to an artifact for a CPU."""

import itertools
from collections.abc import Sequence

from llvmlite import ir

from nncomp.codegen import link
from nncomp.codegen.artifact import Artifact
from nncomp.codegen.llvm.dots import extensions_used
from nncomp.codegen.llvm.entry import ENTRY_NAME, Numbering, emit_entry
from nncomp.codegen.llvm.kernels import Setting, emit_kernel
from nncomp.codegen.llvm.machine import compile_module
from nncomp.codegen.manifest import folder_of, manifest
from nncomp.ir.program import Message, Program
from nncomp.ir.target import Target
from nncomp.runtime.library import SUPPORT_VERSION


def emit_module(program: Program, target: Target) -> tuple[ir.Module, list[Message]]:
    """The whole model, and the message for each check number that it can report."""
    module = ir.Module("model", context=ir.Context())
    numbering, names = Numbering(), (f"region{number}" for number in itertools.count())

    def emit(program: Program, name: str) -> ir.Function:
        setting = Setting(program.symbols, target, lambda body: emit(body, next(names)))
        kernels = dict.fromkeys(step.kernel for step in program.steps)
        functions = {k: emit_kernel(module, f"{name}.{k.name}", k, setting) for k in kernels}
        return emit_entry(module, name, program, functions, numbering)

    emit(program, ENTRY_NAME)
    return module, numbering.messages


def build_artifact(program: Program, target: Target, notes: Sequence[str] = ()) -> Artifact:
    compiler = link.find_compiler(target.architecture)
    module, checks = emit_module(program, target)
    extensions = extensions_used(module)
    code, support = (f"{folder_of(target)}/{name}.so" for name in ("model", "support"))
    variant = {
        "target": "+".join((target.name, *extensions)),
        "kind": "cpu",
        "system": "linux",
        "architecture": target.architecture,
        "features": [*target.features, *extensions],
        "entry": ENTRY_NAME,
        "code": code,
        "support": support,
        "support_version": SUPPORT_VERSION,
        "checks": checks,
    }
    members = {
        support: link.support_library(compiler),
        code: link.link(compiler, compile_module(module, target)),
    }
    return Artifact(manifest(program, target, notes, variant), members, program.weights)
