"""Where the command line gets its inputs and puts its outputs."""

import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import nncomp
from nncomp import files
from nncomp.cli import options
from nncomp.runtime.errors import InputError
from nncomp.runtime.signature import TensorSpec
from nncomp.tools import npz
from nncomp.tools.samples import random_arrays


def read_arrays(path: Path, specs: Sequence[TensorSpec]) -> dict[str, np.ndarray]:
    try:
        with zipfile.ZipFile(path) as stored:
            arrays = {name: npz.read_array(stored, name) for name in npz.array_names(stored)}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:
        raise InputError(f"{path} is not an .npz file of numeric arrays ({error})") from error
    for spec in specs:  # the format has no name for bfloat16, and stores it as raw pairs of bytes
        if (
            spec.dtype.name == "bfloat16"
            and spec.name in arrays
            and arrays[spec.name].dtype == "V2"
        ):
            arrays[spec.name] = arrays[spec.name].view(spec.dtype)
    return arrays


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with files.replacing(path) as file:
        npz.add_arrays(file, arrays)


def choose_inputs(
    specs: Sequence[TensorSpec], path: Path | None, shapes: Mapping[str, Sequence[int | str]]
) -> dict[str, np.ndarray]:
    return read_arrays(path, specs) if path else random_arrays(specs, shapes)


def graph_and_inputs(
    model: Path, shapes: list[str] | None, path: Path | None
) -> tuple[Any, dict[str, np.ndarray]]:
    """The model with its shapes pinned, and inputs for it."""
    from nncomp.ir.evaluator import input_specs
    from nncomp.ir.states import without_states
    from nncomp.passes.cleanup import unify_symbols

    graph = without_states(nncomp.load(model, shapes=options.parse_shapes(shapes)))
    return graph, choose_inputs(input_specs(unify_symbols(graph)), path, {})
