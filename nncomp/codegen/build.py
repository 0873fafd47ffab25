"""From a lowered program to an artifact."""

import dataclasses
from collections.abc import Sequence

from nncomp.codegen import link, llvm
from nncomp.codegen.artifact import Artifact
from nncomp.ir.program import Program
from nncomp.ir.target import Target


def build_artifact(program: Program, target: Target, notes: Sequence[str] = ()) -> Artifact:
    compiler = link.find_compiler(target.architecture)
    module, checks = llvm.emit_module(program, target)
    code = link.link(compiler, llvm.compile_module(module, target))
    needed = dataclasses.replace(target, extensions=llvm.extensions_used(module))
    return Artifact(program, needed, code, link.support_library(compiler), checks, notes)
