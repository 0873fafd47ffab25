"""A dump may share its folder with a user's files, so a list there says which are its own."""

import contextlib
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from nncomp import files
from nncomp.passes import default_pipeline

_LIST = ".nncomp-dump.json"  # each file's name and digest, so one that was edited is the user's


class DumpFolder:
    """Opening one removes the files of an earlier dump, and no others."""

    def __init__(self, path: Path) -> None:
        self.path = files.user_path(path)
        self._written: dict[str, str] = {}
        with files.failing_to(f"dump into {path}"):
            self.path.mkdir(parents=True, exist_ok=True)
            files.check_own(self.path / _LIST, lambda found: _read_list(found) is not None)
            earlier = self._earlier_files()
            for stale in earlier:
                files.check_writable(stale)  # it may be the model
            for stale in earlier:
                stale.unlink()

    @contextlib.contextmanager
    def writing(self, *names: str) -> Iterator[list[IO[bytes]]]:
        paths = [self.path / name for name in names]
        for path in paths:
            files.check_own(path, lambda found: found.name in self._written)
        with files.replacing_together(*paths, self.path / _LIST) as (*opened, listing):
            yield opened
            self._written |= zip(names, map(_digest, opened))
            listing.write(json.dumps({"dumped": self._written}, indent=1).encode())

    def _earlier_files(self) -> list[Path]:
        present = [x for x in self.path.iterdir() if x.is_file() and not x.is_symlink()]
        if (listed := _read_list(self.path / _LIST)) is None:
            return _unlisted_dump(present)

        def is_unchanged(path: Path) -> bool:
            with path.open("rb") as file:
                return _digest(file) == listed[path.name]

        return [path for path in present if path.name in listed and is_unchanged(path)]


def _digest(file: Any) -> str:
    file.seek(0)
    return hashlib.file_digest(file, "sha256").hexdigest()


def _read_list(path: Path) -> dict[str, str] | None:
    try:
        return dict(json.loads(path.read_bytes())["dumped"])
    except (FileNotFoundError, LookupError, TypeError, ValueError):
        return None


def _unlisted_dump(paths: list[Path]) -> list[Path]:
    """A dump that has no list is known by both the names and the contents of its files."""
    stages = "|".join(["imported", "tune", *default_pipeline().names, "legalize"])
    marks = {
        rf"\d\d-({stages})\.nnir": rb"\A(# constants: constants\.npz\n)?version\(\d\)\n",
        r"constants\.npz": rb"(?s)\APK\x03\x04.{26}t0\.npy",
        r"kernels\.txt": rb"\A(# kernel\w+: |\Z)",
        r"model\.(ll|s)": rb"nncomp_run",
        r"kernel(s|\d+|_[0-9a-f]{16})\.py": rb"\Adef \w+\(errors, first_check",
        r"kernel\w+\.ptx": rb"\.entry kernel\w+\(",
    }

    def is_dumped(path: Path, name: str, mark: bytes) -> bool:
        if not re.fullmatch(name, path.name):
            return False
        with path.open("rb") as file:
            return bool(re.search(mark, file.read(256 if mark.count(rb"\A") else -1)))

    found = [path for path in paths if any(is_dumped(path, *each) for each in marks.items())]
    return found if {"00-imported.nnir", "kernels.txt"} <= {path.name for path in found} else []
