"""From a lowered program to an artifact for a CPU."""

import contextlib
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
from nncomp.codegen.llvm.objects import Objects
from nncomp.codegen.manifest import folder_of, manifest, weights_member
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.program import Driver, Function, Message, Program
from nncomp.ir.target import Target
from nncomp.runtime.library import SUPPORT_VERSION


def emit_module(program: Program, objects: Objects) -> list[Message]:
    """Emits the entry points, and gives the message for each check number."""
    numbering, names = Numbering(), (f"region{number}" for number in itertools.count())

    def emit_step(kernel: Kernel) -> ir.Function:
        if not isinstance(kernel, Driver):
            return objects.function(kernel)
        bodies = [emit(body, next(names)) for body in kernel.bodies]
        return emit_driver(objects.module, kernel, bodies, numbering)

    def emit(function: Function, name: str) -> ir.Function:
        functions = {kernel: emit_step(kernel) for kernel in function.kernels}
        return emit_entry(objects.module, name, function, functions, numbering)

    for number, function in enumerate(program.functions.values()):
        emit(function, f"{MAIN}{number}")
    return numbering.messages


def build_artifact(
    program: Program,
    target: Target,
    notes: Sequence[str] = (),
    listing: Listing | None = None,
    objects: Objects | None = None,
) -> Artifact:
    """`objects` may have begun on the program's kernels."""
    with contextlib.closing(objects or Objects(target)) as objects:
        return _build(program, target, notes, listing, objects)


def _build(
    program: Program,
    target: Target,
    notes: Sequence[str],
    listing: Listing | None,
    objects: Objects,
) -> Artifact:
    compiler = link.find_compiler(target.architecture)
    checks = emit_module(program, objects)
    extensions = objects.extensions
    name = "+".join((target.name, *extensions))
    own_entry = f"{ENTRY_NAME}_{re.sub('[^a-z0-9]', '_', name)}"
    entries = []
    for number in range(len(program.functions)):
        suffix = f"{number}" if number else ""
        entries.append({"entry": ENTRY_NAME + suffix, "object_entry": f"{own_entry}_{number}"})
        export_entry(objects.module.globals[f"{MAIN}{number}"], *entries[-1].values())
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
    native = link.join(compiler, objects.compile(listing))
    members = {
        support: link.support_library(compiler),
        code: link.link(compiler, native),
        linkable: native,
    }
    weights = {weights_member(name): program.weights}
    return Artifact(manifest(program, notes, variant, entries), members, weights)
