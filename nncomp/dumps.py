"""Graphs as `.nnir` files. Large constants go to an `.npz` file, which the first line names."""

import contextlib
import functools
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from nncomp.frontend.files import read_text
from nncomp.ir import Graph, parse_graph
from nncomp.ir.kernel.text import format_kernel
from nncomp.ir.program import Program
from nncomp.ir.text import format_keeping
from nncomp.passes import PassRun
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import InputError, ModelError

_HEADING = "# constants: "
_DUMPED = re.compile(
    r"[0-9]{2,}-\w+\.nnir|constants\.npz|model\.(ll|s)|kernels\.(txt|py)|kernel\d+\.(py|ptx)"
)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {error.filename or path}: {error.strerror}") from error


class _ConstantsWriter:
    """Graphs that share a constant share its member."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._kept: dict[Any, tuple[str, np.ndarray]] = {}  # alive, so no address is used again

    def write_graph(self, graph: Graph, path: Path) -> None:
        known, text = len(self._kept), format_keeping(graph, self._key)
        with _writing(path):
            if new := list(self._kept.values())[known:]:
                with zipfile.ZipFile(self._path, "a" if known else "w") as container:
                    for key, data in new:
                        with container.open(
                            zipfile.ZipInfo(f"{key}.npy"), "w", force_zip64=True
                        ) as member:
                            np.save(member, np.array(data, order="C", copy=None))
            path.write_text(f"{_HEADING}{self._path.name}\n" * bool(self._kept) + text, "utf-8")

    def _key(self, data: np.ndarray) -> str:
        place = data.ctypes.data, data.shape, data.strides, data.dtype
        return self._kept.setdefault(place, (f"t{len(self._kept)}", data))[0]


class _ConstantsReader(Mapping[str, np.ndarray]):
    def __init__(self, path: Path) -> None:
        self._path = path

    @functools.cached_property
    def _stored(self) -> Any:
        return np.lib.npyio.NpzFile(self._path.open("rb"), own_fid=True)

    def __getitem__(self, key: str) -> np.ndarray:
        try:
            data = self._stored[key]
        except (EOFError, OSError, zipfile.BadZipFile) as error:
            raise ModelError(f"cannot read {self._path}: {error}") from None
        return data.view(numpy_dtype("bfloat16")) if data.dtype == "V2" else data

    def __iter__(self) -> Iterator[str]:
        return iter(self._stored)

    def __len__(self) -> int:
        return len(self._stored)


def write_graph(graph: Graph, path: Path) -> None:
    _ConstantsWriter(path.with_name(f"{path.name}.npz")).write_graph(graph, path)


def read_graph(path: Path) -> Graph:
    text = read_text(path)
    found = re.search(f"^[ \t]*{_HEADING}([^/\n]+?)[ \t]*$", text, re.M)
    try:
        return parse_graph(text, _ConstantsReader(path.parent / found[1]) if found else None)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None


class Dump:
    """A folder with everything that a compile goes through. It replaces an earlier dump's files."""

    def __init__(self, folder: Path, graph: Graph) -> None:
        self._folder, self._count = folder, 0
        self._constants = _ConstantsWriter(folder / "constants.npz")
        with _writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            for stale in [path for path in folder.iterdir() if _DUMPED.fullmatch(path.name)]:
                stale.unlink()
        self._add_graph("imported", graph)

    def after_pass(self, run: PassRun) -> None:
        self._add_graph(re.sub(r"\W", "_", run.name)[:100] or "pass", run.after)

    def add_program(self, program: Program) -> None:
        kernels = dict.fromkeys(step.kernel for step in program.steps)
        calls = (f"# {x.kernel.name}: {' '.join(x.ops)}, at {x.name!r}\n" for x in program.steps)
        texts = (format_kernel(kernel, program.symbols) for kernel in kernels)
        self.add_listing("kernels.txt", "\n\n".join(["".join(calls), *texts]))

    def add_listing(self, name: str, text: str) -> None:
        with _writing(self._folder):
            (self._folder / name).write_text(text, "utf-8")

    def _add_graph(self, name: str, graph: Graph) -> None:
        self._constants.write_graph(graph, self._folder / f"{self._count:02}-{name}.nnir")
        self._count += 1
