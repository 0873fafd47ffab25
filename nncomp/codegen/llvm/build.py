"""From a lowered program to an artifact for a CPU."""

import itertools
import re
from collections.abc import Sequence

from llvmlite import ir

from nncomp.codegen import link
from nncomp.codegen.artifact import Artifact, Listing
from nncomp.codegen.llvm.abi import MAIN
from nncomp.codegen.llvm.control import emit_driver
from nncomp.codegen.llvm.entry import ENTRY_NAME, emit_entry, export_entry
from nncomp.codegen.llvm.frame import Numbering
from nncomp.codegen.llvm.kernels import Setting
from nncomp.codegen.llvm.objects import Objects
from nncomp.codegen.manifest import folder_of, manifest, weights_member
from nncomp.codegen.numba.source import Source
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.program import Driver, Function, Message, Program
from nncomp.ir.target import Target
from nncomp.runtime.library import SUPPORT_VERSION


def emit_module(
    program: Program, target: Target, backend: str = "llvm"
) -> tuple[Objects, list[Message], list[Source]]:
    """The whole model, the message for each check number, and the functions that it lacks."""
    objects = Objects(target)
    numbering, names = Numbering(), (f"region{number}" for number in itertools.count())
    sources: list[Source] = []
    setting = Setting(target, backend, sources)

    def emit_step(kernel: Kernel) -> ir.Function:
        if not isinstance(kernel, Driver):
            return objects.function(kernel, setting)
        bodies = [emit(body, next(names)) for body in kernel.bodies]
        return emit_driver(objects.module, kernel, bodies, numbering)

    def emit(function: Function, name: str) -> ir.Function:
        functions = {kernel: emit_step(kernel) for kernel in function.kernels}
        return emit_entry(objects.module, name, function, functions, numbering)

    for number, function in enumerate(program.functions.values()):
        emit(function, f"{MAIN}{number}")
    return objects, numbering.messages, sources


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
    objects, checks, sources = emit_module(program, target, backend)
    extensions = objects.extensions
    name = "+".join((target.name, *extensions))
    own_entry = f"{ENTRY_NAME}_{re.sub('[^a-z0-9]', '_', name)}"
    entries = []
    for number in range(len(program.functions)):
        suffix = f"{number}" if number else ""
        entries.append({"entry": ENTRY_NAME + suffix, "object_entry": f"{own_entry}_{number}"})
        export_entry(objects.module.globals[f"{MAIN}{number}"], *entries[-1].values())
    functions = _through_numba(sources, listing)
    if listing:
        objects.add_listings(functions, listing)
    support, code, linkable = (
        f"{folder_of(name)}/{x}" for x in ("support.so", "model.so", "model.o")
    )
    variant = {
        "target": name,
        "kind": "cpu",
        "system": "linux",
        "architecture": target.architecture,
        "features": [*target.features, *extensions],
        "code": code,
        "object": linkable,
        "support": support,
        "support_version": SUPPORT_VERSION,
        "checks": checks,
    }
    native = link.join(compiler, objects.compile(functions))
    members = {
        support: link.support_library(compiler),
        code: link.link(compiler, native),
        linkable: native,
    }
    weights = {weights_member(name): program.weights}
    return Artifact(manifest(program, notes, variant, entries), members, weights)
