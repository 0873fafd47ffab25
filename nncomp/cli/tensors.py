"""Where the command line gets its inputs and puts its outputs."""

import json
import os
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import nncomp
from nncomp import files
from nncomp.cli import options, texts
from nncomp.runtime.errors import InputError
from nncomp.runtime.signature import TensorSpec, readable
from nncomp.tools import npz
from nncomp.tools.samples import random_arrays

_JSON = re.compile(r"\s*([\[{].*|-?[0-9.][0-9.eE+-]*|true|false)", re.DOTALL)


class Source(NamedTuple):
    """Arrays by name, or a lone one. JSON's are still lists, which take their inputs' types."""

    title: str
    content: Any


def read_source(text: str) -> Source:
    """A file, JSON, or "-"; any of them after an optional "NAME="."""
    name, equals, rest = text.partition("=")
    if equals and not _JSON.fullmatch(text) and not os.path.exists(text):
        if isinstance(content := read_source(rest).content, dict):
            raise InputError(f"{rest:.60} has names of its own; leave out {name}=")
        return Source(rest, {name: content})
    path = files.user_path(text)
    if _JSON.fullmatch(text) and not os.path.exists(text):
        return Source("the JSON", _parsed(text, "the argument"))
    return Source(texts.name_of(path), _read_file(path))


def _parsed(text: str, title: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{title} is not JSON: {error}") from None


def _read_file(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix == ".json" or path == texts.STANDARD_INPUT:
        return _parsed(texts.read_text(path), texts.name_of(path))
    files.note_input(path)
    try:
        if suffix == ".npy":
            return np.array(np.lib.format.open_memmap(path, "r"))
        with zipfile.ZipFile(path) as stored:
            return {name: npz.read_array(stored, name) for name in npz.array_names(stored)}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:
        kind = ".npy" if suffix == ".npy" else ".npz"
        raise InputError(f"{path} is not an {kind} file of numeric arrays ({error})") from error


def named_arrays(sources: Sequence[Source], specs: Sequence[TensorSpec]) -> dict[str, np.ndarray]:
    """Lone arrays are the inputs in order."""
    arrays: dict[str, Any] = {}
    for number, (title, content) in enumerate(sources):
        if not isinstance(content, dict):
            if number >= len(specs):
                raise InputError(f"{title} is no input's; name it, as in NAME=FILE")
            content = {specs[number].name: content}
        for name in arrays.keys() & content.keys():
            raise InputError(f"input {name!r} is given twice")
        arrays |= content
    for spec in (x for x in specs if x.name in arrays):
        if not isinstance(given := arrays[spec.name], np.ndarray):
            arrays[spec.name] = readable(given, spec)
        elif spec.dtype.name == "bfloat16" and given.dtype == "V2":  # the format has no name for it
            arrays[spec.name] = given.view(spec.dtype)
    return arrays


def read_arrays(path: Path, specs: Sequence[TensorSpec]) -> dict[str, np.ndarray]:
    return named_arrays([Source(str(path), _read_file(path))], specs)


def sample_files(paths: Sequence[Path]) -> list[Path]:
    """A folder stands for its .npz files, in the order of their names."""
    found = []
    for path in paths:
        inside = sorted(path.glob("[!.]*.[nN][pP][zZ]")) if path.is_dir() else [path]
        if not inside:
            raise InputError(f"the folder {path} has no .npz files")
        found += inside
    return found


def read_samples(paths: Sequence[Path]) -> Iterator[dict[str, np.ndarray]] | None:
    from nncomp.calibration.samples import Titled

    return (Titled(read_arrays(x, ()), str(x)) for x in paths) if paths else None


def write_arrays(path: Path, arrays: Mapping[str, Any]) -> None:
    with files.replacing(path) as file:
        if path.suffix.lower() == ".json":
            file.write(json.dumps({x: y.tolist() for x, y in arrays.items()}).encode() + b"\n")
        elif path.suffix.lower() == ".npy":
            np.save(file, np.asarray(*arrays.values()))
        else:
            npz.add_arrays(file, arrays)


def choose_inputs(
    specs: Sequence[TensorSpec], path: Path | None, shapes: Mapping[str, Sequence[int | str]]
) -> dict[str, np.ndarray]:
    return read_arrays(path, specs) if path else random_arrays(specs, shapes)


def graph_and_inputs(
    model: Path, shapes: Sequence[str], path: Path | None
) -> tuple[Any, dict[str, np.ndarray]]:
    """The model with its shapes pinned, and inputs for it."""
    from nncomp.ir.evaluator import input_specs
    from nncomp.ir.states import without_states
    from nncomp.passes.cleanup import unify_symbols

    graph = without_states(nncomp.load(model, shapes=options.parse_shapes(shapes)))
    return graph, choose_inputs(input_specs(unify_symbols(graph)), path, {})
