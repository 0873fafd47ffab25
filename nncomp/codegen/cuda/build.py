"""From a lowered program to an artifact for a GPU: its kernels, and the list of launches."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from nncomp.codegen.artifact import Artifact, Listing
from nncomp.codegen.cuda import machine, source
from nncomp.codegen.manifest import folder_of, formula, manifest, weights_member
from nncomp.codegen.requirements import Axis, requirements, symbol_sources
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.program import Message, Place, Program
from nncomp.ir.target import Target


def build_artifact(
    program: Program, target: Target, notes: Sequence[str] = (), listing: Listing | None = None
) -> Artifact:
    members: dict[str, bytes] = {}
    kernels = dict.fromkeys(step.kernel for step in program.steps)
    functions = {kernel.name: _function(kernel, program, target, members) for kernel in kernels}
    for name in (x[kind] for x in functions.values() for kind in ("source", "ptx")):
        if listing:
            listing(name.rpartition("/")[2], members[name].decode())
    checks: list[Message] = []
    conditions, launches, offsets = [], [], program.weight_offsets
    for each in requirements(program):
        left = dataclasses.asdict(each.left) if isinstance(each.left, Axis) else formula(each.left)
        conditions.append([left, each.relation, formula(each.right), len(checks)])
        checks.append(each.message)

    def locate(place: Place) -> tuple[str, int]:
        if place.space in ("input", "output"):
            return "tensor", place.number + len(program.inputs) * (place.space == "output")
        return place.space, offsets[place.number] if place.space == "weight" else place.number

    for step in program.steps:
        launches.append(
            {
                "function": step.kernel.name,
                "blocks": formula(step.kernel.phases[0].tasks.extent),
                "buffers": list(map(locate, step.places)),
                "first_check": len(checks),
                "checks": len(step.checks),
            }
        )
        checks += step.checks
    variant = {
        "target": target.name,
        "kind": "cuda",
        "capability": target.capability,
        "takes_turns": target.takes_turns,
        "functions": functions,
        "symbols": [[s.name, at.input, at.axis] for s, at in symbol_sources(program).items()],
        "requirements": conditions,
        "output_shapes": [list(map(formula, x.shape)) for x in program.outputs.values()],
        "slots": [["max", *map(formula, tenants)] for tenants in program.slots],
        "launches": launches,
        "checks": checks,
    }
    weights = {weights_member(target.name): program.weights}
    return Artifact(manifest(program, notes, variant), members, weights)


def _function(
    kernel: Kernel, program: Program, target: Target, members: dict[str, bytes]
) -> dict[str, Any]:
    """Adds the kernel's files to `members`."""
    (phase,) = kernel.phases
    text = source.function_source(kernel.name, kernel, phase, program.symbols)
    parameters = source.parameters(kernel, program.symbols)
    compiled = machine.compile_function(text, kernel.name, parameters, phase, target)
    entry: dict[str, Any] = {"threads": phase.threads, "shared_bytes": phase.shared_bytes}
    for kind, suffix, content in (
        ("source", "py", text.encode()),
        ("ptx", "ptx", compiled.ptx.encode()),
        ("cubin", "cubin", compiled.cubin),
    ):
        entry[kind] = f"{folder_of(target.name)}/{kernel.name}.{suffix}"
        members[entry[kind]] = content
    return entry
