"""Graphs as `.nnir` files. Large constants go to an `.npz` file, which the first line names."""

import contextlib
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nncomp import files
from nncomp.frontend.common.files import (
    LFS_ADVICE,
    LFS_POINTER,
    file_beside,
    fingerprint,
    read_text,
)
from nncomp.ir import Graph, parse_graph
from nncomp.ir.kernel.text import format_kernel
from nncomp.ir.program import Program
from nncomp.ir.text import format_keeping
from nncomp.passes import PassRun
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import ModelError
from nncomp.tools import npz
from nncomp.tools.dump_folder import DumpFolder

_HEADING = "# constants: "
_DUMPED_CONSTANTS = "constants.npz"
_KEY = re.compile(r"[0-9a-f]{32}|t[0-9]+")  # a fingerprint, or the number that older text has


class _Formatter:
    """Graphs that share a constant share its member of the `.npz` file."""

    def __init__(self, constants_name: str) -> None:
        self._heading = f"{_HEADING}{constants_name}\n"
        self._seen: dict[Any, tuple[str, np.ndarray]] = {}  # alive, so no address is used again

    def format(self, graph: Graph) -> tuple[bytes, dict[str, np.ndarray]]:
        """Gives the text, and the constants that no earlier graph had."""
        known = {key for key, _ in self._seen.values()}
        text = format_keeping(graph, self._key)
        new = {key: data for key, data in self._seen.values() if key not in known}
        return (self._heading + text if self._seen else text).encode(), new

    def _key(self, data: np.ndarray) -> str:
        place = data.ctypes.data, data.shape, data.strides, data.dtype
        if place not in self._seen:
            self._seen[place] = fingerprint(data), data
        return self._seen[place][0]


class _Constants(Mapping[str, np.ndarray]):
    """The file is opened when the text first asks for a tensor."""

    def __init__(self, path: Path, closing: contextlib.ExitStack) -> None:
        self._path, self._closing = path, closing
        self._container: zipfile.ZipFile | None = None
        self._read: dict[str, np.ndarray] = {}

    def _opened(self) -> zipfile.ZipFile:
        if self._container is None:
            file = self._closing.enter_context(self._path.open("rb"))
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise ModelError(f"it {LFS_ADVICE}")
            self._container = zipfile.ZipFile(file)
        return self._container

    def __getitem__(self, key: str) -> np.ndarray:
        try:
            if key not in self._read:
                self._read[key] = npz.read_array(self._opened(), key)
        except KeyError:
            problem = f"it lacks the tensor {key}, so it belongs to another graph or is damaged"
            raise ModelError(f"cannot use {self._path}: {problem}") from None
        except Exception as error:
            raise ModelError(f"cannot read {self._path}: {error}") from None
        data = self._read[key]
        return data.view(numpy_dtype("bfloat16")) if data.dtype == "V2" else data

    def __iter__(self) -> Iterator[str]:
        return iter(npz.array_names(self._opened()))

    def __len__(self) -> int:
        return len(self._opened().namelist())


def _holds_constants(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as container:
            return all(map(_KEY.fullmatch, npz.array_names(container)))
    except (NotImplementedError, ValueError, zipfile.BadZipFile):
        return False


def write_graph(graph: Graph, path: Path) -> None:
    path = files.user_path(path)
    beside = path.with_name(f"{path.name}.npz")
    text, constants = _Formatter(beside.name).format(graph)
    if constants:
        files.check_own(beside, _holds_constants)
    with files.replacing_together(*([beside, path] if constants else [path])) as opened:
        if constants:
            npz.add_arrays(opened[0], constants)
        opened[-1].write(text)


def read_graph(path: Path) -> Graph:
    text = read_text(path)
    found = re.search(f"^[ \t]*{_HEADING}([^/\n]+?)[ \t]*$", text, re.M)
    try:
        with contextlib.ExitStack() as closing:
            constants = _Constants(file_beside(path, found[1]), closing) if found else None
            return parse_graph(text, constants)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


class Dump:
    """A folder with everything that a compile goes through. It replaces an earlier dump's files."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._count = DumpFolder(folder), 0
        self._formatter, self._has_constants = _Formatter(_DUMPED_CONSTANTS), False

    def add_imported(self, graph: Graph) -> None:
        self._add_graph("imported", graph)

    def after_pass(self, run: PassRun) -> None:
        self._add_graph(re.sub(r"\W", "_", run.name)[:100] or "pass", run.after)

    def add_program(self, program: Program) -> None:
        steps = [step for function in program.functions.values() for step in function.all_steps]
        kernels = dict.fromkeys(step.kernel for step in steps)
        calls = (f"# {x.kernel.name}: {' '.join(x.ops)}, at {x.name!r}\n" for x in steps)
        texts = (format_kernel(kernel) for kernel in kernels)
        self.add_listing("kernels.txt", "\n\n".join(["".join(calls), *texts]))

    def add_listing(self, name: str, text: str) -> None:
        with self._folder.writing(name) as (file,):
            file.write(text.encode())

    def _add_graph(self, name: str, graph: Graph) -> None:
        text, new = self._formatter.format(graph)
        file_name = f"{self._count:02}-{name}.nnir"
        names = [_DUMPED_CONSTANTS, file_name] if new else [file_name]
        with self._folder.writing(*names) as opened:
            if new:
                if self._has_constants:
                    with (self._folder.path / _DUMPED_CONSTANTS).open("rb") as earlier:
                        shutil.copyfileobj(earlier, opened[0])
                npz.add_arrays(opened[0], new)
                self._has_constants = True
            opened[-1].write(text)
        self._count += 1
