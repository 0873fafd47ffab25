"""The parts of a manifest that every kind of variant has. See docs/artifact-format.md."""

from collections.abc import Mapping, Sequence
from typing import Any

from nncomp.ir import dims
from nncomp.ir.program import Program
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
        | {"shape": [size if isinstance(size, int) else str(size) for size in x.shape]}
        for name, x in listed.items()
    ]


def manifest(program: Program, notes: Sequence[str], own: Mapping[str, Any]) -> dict[str, Any]:
    """`own` has what is particular to the variant's kind."""
    steps = [
        {"name": step.name, "kernel": step.kernel.name, "ops": step.ops}
        | {
            "arithmetic": step.arithmetic,
            "flops": formula(step.flops),
            "bytes": formula(step.bytes),
        }
        for step in program.steps
    ]
    return {
        "format": archive.FORMAT_NAME,
        "version": 2 if program.is_random else 1,  # the oldest that reads it rightly
        "compiler": f"nncomp {__version__}",
        "random": program.is_random,
        "inputs": _tensors(program.inputs)[: -1 if program.is_random else None],
        "outputs": _tensors(program.outputs),
        "variants": [
            {**own, "weights": weights_member(own["target"]), "notes": list(notes), "steps": steps}
        ],
    }
