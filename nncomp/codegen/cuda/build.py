"""From a lowered program to an artifact for a GPU: its kernels, and the list of launches."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from nncomp.codegen.artifact import Artifact, Listing
from nncomp.codegen.cuda import machine, source
from nncomp.codegen.manifest import folder_of, formula, manifest, weights_member
from nncomp.codegen.requirements import Axis, requirements, symbol_sources
from nncomp.ir import dims
from nncomp.ir.kernel.kernel import Kernel
from nncomp.ir.kernel.verifier import verify_kernel
from nncomp.ir.program import Function, Message, Place, Program, StateUse, Step
from nncomp.ir.target import Target


def build_artifact(
    program: Program, target: Target, notes: Sequence[str] = (), listing: Listing | None = None
) -> Artifact:
    members: dict[str, bytes] = {}
    kernels = {x.name: x for function in program.functions.values() for x in function.kernels}
    growing = [_growing_symbols(function) for function in program.functions.values()]
    functions = {
        name: _function(kernel, target, any(growing), members) for name, kernel in kernels.items()
    }
    for name in (x[kind] for x in functions.values() for kind in ("source", "ptx")):
        if listing:
            listing(name.rpartition("/")[2], members[name].decode())
    checks: list[Message] = []
    entries = [_entry(function, checks) for function in program.functions.values()]
    for entry, function, symbols in zip(entries, program.functions.values(), growing):
        if program.states:
            entry |= {"growing": symbols, "sizes_in_memory": any(growing)}
            entry["state_uses"] = list(map(_state_use, function.states))
            entry["undoing"] = [_launch(function, step, checks) for _, step in function.undoing]
    variant = {
        "target": target.name,
        "kind": "cuda",
        "capability": target.capability,
        "takes_turns": target.has_dependent_launch,
        "functions": functions,
        "checks": checks,
    }
    weights = {weights_member(target.name): program.weights}
    return Artifact(manifest(program, notes, variant, entries), members, weights)


def _entry(function: Function, checks: list[Message]) -> dict[str, Any]:
    """Adds its messages to `checks`."""
    conditions = []
    for each in requirements(function):
        left = dataclasses.asdict(each.left) if isinstance(each.left, Axis) else formula(each.left)
        conditions.append([left, each.relation, formula(each.right), len(checks)])
        checks.append(each.message)
    sources = symbol_sources(function)
    order = function.kernels[0].symbols if function.kernels else sources  # all take the same
    return {
        "symbols": [[s.name, sources[s].input, sources[s].axis] for s in order],
        "requirements": conditions,
        "output_shapes": [list(map(formula, x.shape)) for x in function.outputs.values()],
        "slots": [["max", *map(formula, tenants)] for tenants in function.slots],
        "launches": [_launch(function, step, checks) for step in function.steps],
    }


def _launch(function: Function, step: Step, checks: list[Message]) -> dict[str, Any]:
    tensors = [Place("input", number) for number in range(len(function.inputs))]
    tensors += (Place("output", number) for number in range(len(function.outputs)))
    for use in function.states:
        tensors += (Place(space, use.number) for space in ("state", "next")[: 1 + _swaps(use)])
    checks += step.checks
    return {
        "function": step.kernel.name,
        "blocks": formula(step.kernel.phases[0].tasks.extent),
        "buffers": [
            (x.space, x.number) if x.space in ("weight", "slot") else ("tensor", tensors.index(x))
            for x in step.places
        ],
        "first_check": len(checks) - len(step.checks),
        "checks": len(step.checks),
    }


def _swaps(use: StateUse) -> bool:
    return use.after is not None and not use.in_place


def _state_use(use: StateUse) -> dict[str, Any]:
    before, after = (x.bytes if x else 0 for x in (use.before, use.after))
    final = use.after or use.before
    return {
        "number": use.number,
        "is_read": use.before is not None,
        "swaps": _swaps(use),
        "shape": list(map(formula, final.shape if final else ())),
        "bytes": formula(before if _swaps(use) else dims.maximum(before, after)),
        "next_bytes": formula(after),
    }


def _growing_symbols(function: Function) -> list[str]:
    """Those that rise with an axis of a state that calls change, such as a cache's length; or that
    stretch it to a length, as a mask's does. Those that only add to it do not grow themselves."""
    growing: list[dims.Dim] = []
    for use in function.states:
        axes = zip(use.before.shape, use.after.shape) if use.before and use.after else ()
        for before, after in (pair for pair in axes if pair[0] != pair[1]):
            growing += (dims.from_term(x, 1) for x, factor in dims.terms(before) if factor > 0)
            if isinstance(call := dims.as_atom(after), dims.Call) and call.function == "max":
                growing.append(after)
    return sorted(symbol.name for symbol in dims.symbols(*growing))


def _function(
    kernel: Kernel, target: Target, sizes_in_memory: bool, members: dict[str, bytes]
) -> dict[str, Any]:
    """Adds the kernel's files to `members`."""
    verify_kernel(kernel, target)
    (phase,) = kernel.phases
    text = source.function_source(kernel.name, kernel, phase, kernel.symbols, sizes_in_memory)
    parameters = source.parameters(kernel, kernel.symbols, sizes_in_memory)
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
