"""Streams rows out of and into Parquet, on a disk or at a URI."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet
from pyarrow import fs

from nncomp import files
from nncomp.runtime import InputError

_ROW_GROUP_BYTES = 32 << 20


@contextlib.contextmanager
def _failing_to(action: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(f"cannot {action}: there is no such file or folder") from error
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"cannot {action}: {error}") from error


def _locate(place: str) -> tuple[fs.FileSystem, str]:
    return fs.FileSystem.from_uri(place if "://" in place else files.user_path(place).absolute())


class Source:
    """A file, or a folder of files in the order of their paths."""

    def __init__(self, place: str) -> None:
        self._action = f"read {place}"
        with _failing_to(self._action):
            system, path = _locate(place)
            dataset = pyarrow.dataset.dataset(
                path, filesystem=system, partitioning="hive", partition_base_dir=path
            )
            self._files = list(dataset.get_fragments())
            self.count: int = dataset.count_rows()
            # Arrow would take the first file's columns, and drop any that only others have.
            schemas = [dataset.schema, *(file.physical_schema for file in self._files)]
            self.schema = pa.unify_schemas(schemas, promote_options="permissive")
        if not self._files:
            raise InputError(f"cannot {self._action}: the folder has no files")

    def batches(self, size: int) -> Iterator[pa.Table]:
        with _failing_to(self._action):
            for group in (group for file in self._files for group in file.split_by_row_group()):
                rows = group.to_table(self.schema)
                yield from (rows.slice(start, size) for start in range(0, len(rows), size))


class Destination:
    """A new file if its name ends in .parquet, and otherwise a new or empty folder for one."""

    def __init__(self, place: str) -> None:
        self._action = f"write {place}"
        with _failing_to(self._action):
            self._system, self._path = _locate(place)
            found = self._system.get_file_info(self._path).type
            if not self._path.lower().endswith(".parquet") and found != fs.FileType.File:
                inside = fs.FileSelector(self._path, allow_not_found=True)
                if self._system.get_file_info(inside):
                    raise InputError(f"{place} is not an empty folder, so rows could be repeated")
                self._system.create_dir(self._path)
                self._path += "/part-0.parquet"
            elif found != fs.FileType.NotFound:
                raise InputError(f"{place} exists already; remove it or give another name")

    def write(self, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
        """This writes all of them, or no file."""
        with _failing_to(self._action), self._opened() as file:  # noqa: SIM117
            with pyarrow.parquet.ParquetWriter(file, schema) as writer:
                for group in _row_groups(tables):
                    writer.write_table(pa.concat_tables(group).cast(schema))

    @contextlib.contextmanager
    def _opened(self) -> Iterator[Any]:
        if isinstance(self._system, fs.LocalFileSystem):
            with files.replacing(self._path) as file:
                yield file
                files.check_own(Path(self._path), lambda _: False)  # one may have come meanwhile
            return
        stream = self._system.open_output_stream(self._path, compression=None)
        try:
            with stream:
                yield stream
        except BaseException:
            self._system.delete_file(self._path)
            raise


def _row_groups(tables: Iterable[pa.Table]) -> Iterator[list[pa.Table]]:
    group, size = [], 0
    for table in tables:
        group.append(table)
        if (size := size + table.nbytes) >= _ROW_GROUP_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group
