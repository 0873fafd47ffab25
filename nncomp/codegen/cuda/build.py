"""From a lowered program to an artifact for a GPU: its kernels, and the list of launches."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from nncomp.codegen.artifact import Artifact, Listing
from nncomp.codegen.cuda import machine, source
from nncomp.codegen.manifest import folder_of, formula, manifest, weights_member
from nncomp.codegen.requirements import Axis, requirements, symbol_sources
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.kernel.verifier import verify_kernel
from nncomp.ir.program import Function, Message, Place, Program
from nncomp.ir.target import Target
from nncomp.runtime.errors import ModelError


def build_artifact(
    program: Program, target: Target, notes: Sequence[str] = (), listing: Listing | None = None
) -> Artifact:
    if program.states:
        raise ModelError(f"state {next(iter(program.states))!r}: a state needs a CPU target")
    members: dict[str, bytes] = {}
    kernels = {x.name: x for function in program.functions.values() for x in function.kernels}
    functions = {name: _function(kernel, target, members) for name, kernel in kernels.items()}
    for name in (x[kind] for x in functions.values() for kind in ("source", "ptx")):
        if listing:
            listing(name.rpartition("/")[2], members[name].decode())
    checks: list[Message] = []
    entries = [_entry(function, checks) for function in program.functions.values()]
    variant = {
        "target": target.name,
        "kind": "cuda",
        "capability": target.capability,
        "takes_turns": target.takes_turns,
        "functions": functions,
        "checks": checks,
    }
    weights = {weights_member(target.name): program.weights}
    return Artifact(manifest(program, notes, variant, entries), members, weights)


def _entry(function: Function, checks: list[Message]) -> dict[str, Any]:
    """Adds its messages to `checks`."""
    conditions, launches = [], []
    for each in requirements(function):
        left = dataclasses.asdict(each.left) if isinstance(each.left, Axis) else formula(each.left)
        conditions.append([left, each.relation, formula(each.right), len(checks)])
        checks.append(each.message)

    def locate(place: Place) -> tuple[str, int]:
        if place.space in ("input", "output"):
            return "tensor", place.number + len(function.inputs) * (place.space == "output")
        return place.space, place.number

    for step in function.steps:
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
    return {
        "symbols": [[s.name, at.input, at.axis] for s, at in symbol_sources(function).items()],
        "requirements": conditions,
        "output_shapes": [list(map(formula, x.shape)) for x in function.outputs.values()],
        "slots": [["max", *map(formula, tenants)] for tenants in function.slots],
        "launches": launches,
    }


def _function(kernel: Kernel, target: Target, members: dict[str, bytes]) -> dict[str, Any]:
    """Adds the kernel's files to `members`."""
    verify_kernel(kernel, target)
    (phase,) = kernel.phases
    text = source.function_source(kernel.name, kernel, phase, kernel.symbols)
    parameters = source.parameters(kernel, kernel.symbols)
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
