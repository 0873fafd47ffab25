"""The parts of a manifest that every kind of variant has. See docs/artifact-format.md."""

from collections.abc import Mapping, Sequence
from typing import Any

from nncomp.ir import dims
from nncomp.ir.program import Function, Program, Step
from nncomp.ir.types import TensorType
from nncomp.runtime import archive
from nncomp.runtime.version import __version__


def folder_of(target: str) -> str:
    """Of a variant's members, from the name of its target."""
    return target.replace(":", "-")


def weights_member(target: str) -> str:
    return f"{folder_of(target)}/weights.bin"


def formula(dim: dims.Dim) -> Any:
    def factor(atom: dims.Atom) -> Any:
        if isinstance(atom, dims.Symbol):
            return atom.name
        return [atom.function, formula(atom.left), formula(atom.right)]

    if isinstance(dim, int):
        return dim
    return ["+", *(["*", number, *map(factor, monomial)] for monomial, number in dim.terms)]


def _tensors(listed: Mapping[str, TensorType]) -> list[dict[str, Any]]:
    return [
        {"name": name, "dtype": x.dtype}
        | {"shape": [size if isinstance(size, int) else dims.as_declared(size) for size in x.shape]}
        for name, x in listed.items()
    ]


def _signature(function: Function) -> dict[str, Any]:
    inputs = _tensors(function.inputs)[: -1 if function.is_random else None]
    return {
        "random": function.is_random,
        "inputs": [x | {"optional": True} if x["name"] in function.optional else x for x in inputs],
        "outputs": _tensors(function.outputs),
        "uses": [use.label for use in function.states],
    }


def _step(step: Step) -> dict[str, Any]:
    names = {"name": step.name, "kernel": step.kernel.name, "ops": step.ops}
    costs = {"flops": formula(step.flops), "bytes": formula(step.bytes)}
    return names | {"arithmetic": step.arithmetic} | costs


def manifest(
    program: Program,
    notes: Sequence[str],
    own: Mapping[str, Any],
    entries: Sequence[Mapping[str, Any]],
) -> dict[str, Any]:
    """`own` has what is particular to the variant's kind, and `entries` that for each function."""
    names, functions = list(program.functions), list(program.functions.values())
    steps = ({"steps": list(map(_step, function.steps))} for function in functions)
    first, *others = ({**entry, **own_steps} for entry, own_steps in zip(entries, steps))
    variant = {**own, **first, "weights": weights_member(own["target"]), "notes": list(notes)}
    described = {
        "format": archive.FORMAT_NAME,
        "version": 2 if program.main.is_random else 1,  # the oldest that reads it rightly
        "compiler": f"nncomp {__version__}",
        **_signature(program.main),
        "variants": [variant],
    }
    if names == ["main"] and not program.states:
        return described
    variant |= {"entries": dict(zip(names[1:], others)), "initial": program.initial}
    states = _tensors({label: state.type for label, state in program.states.items()})
    for entry, state in zip(states, program.states.values()):
        entry |= {"start": state.start, "outer_axis": (*state.type.layout, 0)[0]}
    signatures = dict(zip(names, [{}, *map(_signature, functions[1:])]))
    return described | {"version": 3, "functions": signatures, "states": states}
