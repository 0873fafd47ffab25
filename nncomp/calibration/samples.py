"""The user's samples: checked, given to the functions that take them, and kept on disk."""

import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nncomp.ir import Graph
from nncomp.ir.evaluator import input_specs
from nncomp.ir.states import states_of
from nncomp.runtime.errors import InputError
from nncomp.runtime.signature import TensorSpec, check_names, readable

Arrays = dict[str, np.ndarray]
Progress = Callable[[str, int, int], None]


class Titled(dict[str, np.ndarray]):
    """A sample that messages call by a title, such as its file's name."""

    def __init__(self, arrays: Arrays, title: str) -> None:
        super().__init__(arrays)
        self.title = title


class Samples:
    """It reads `given` once. Its memory holds one sample at a time, and a temporary file the rest.

    `kind` is what messages call them.
    """

    def __init__(
        self, given: Any, graphs: Mapping[str, Graph], report: Progress, kind: str = "calibration"
    ) -> None:
        given = [given] if isinstance(given, Mapping) else given
        if isinstance(given, str | bytes | os.PathLike) or not isinstance(given, Iterable):
            wanted = "an iterable of mappings from input names to arrays"
            raise InputError(f"{kind} is {wanted}, got {given!r:.60}")
        self.report, self.counts = report, Counter[str]()
        self._file, self._records = tempfile.TemporaryFile(), 0  # noqa: SIM115
        try:
            for number, sample in enumerate(given, 1):
                report(f"read {kind} sample {number}", 0, 1)
                title = sample.title if isinstance(sample, Titled) else f"{kind} sample {number}"
                self._add(title, sample, graphs)
            if not self._records:
                raise InputError(f"{kind} has no samples; a generator can be read only once")
        except BaseException:
            self.close()
            raise

    def _add(self, title: str, sample: Any, graphs: Mapping[str, Graph]) -> None:
        """A sample is for each function that it fits. If none, the likeliest tells why."""
        names = set(sample) if isinstance(sample, Mapping) else set()
        specs, problems = {name: _specs(graph, names) for name, graph in graphs.items()}, []
        for name in sorted(specs, key=lambda name: len(names ^ {x.name for x in specs[name]})):
            try:
                batches = _batches(sample, specs[name])
            except InputError as error:
                problems.append(f"function {name!r}: {error}" if len(specs) > 1 else str(error))
                continue
            for batch in batches:
                pickle.dump((name, title, batch), self._file)
            self.counts[name] += len(batches)
            self._records += len(batches)
        if len(problems) == len(specs):
            raise InputError(f"{title}: {problems[0]}")

    def each(self, function: str, stage: str) -> Iterator[tuple[str, Arrays]]:
        """A function's samples, with what messages call each. It reports `stage` as it goes."""
        position, done = 0, 0
        for _ in range(self._records):
            self._file.seek(position)
            name, title, arrays = pickle.load(self._file)
            position = self._file.tell()
            if name == function:
                self.report(stage, done, self.counts[function])
                done += 1
                yield title, arrays

    def close(self) -> None:
        self._file.close()


def _specs(graph: Graph, given: Collection[str]) -> list[TensorSpec]:
    """A state may be left out, and then has its first value."""
    optional = {x.label for x in states_of(graph)}
    return [x for x in input_specs(graph) if x.name in given or x.name not in optional]


def _batches(sample: Any, specs: Sequence[TensorSpec]) -> list[Arrays]:
    """A sample may hold several of the model's batches, if their size is fixed."""
    check_names("input", sample, specs)
    arrays = {spec.name: readable(sample[spec.name], spec) for spec in specs}
    counts = set()
    for spec in specs:
        shape, first = arrays[spec.name].shape, spec.shape[0] if spec.shape else None
        count = (
            shape[0] // first if first and isinstance(first, int) and not shape[0] % first else 1
        )
        counts.add(count)
        sizes = zip(spec.shape, (shape[0] // count, *shape[1:]) if shape and count else shape)
        if any(isinstance(size, int) and size != given for size, given in sizes):
            raise InputError(f"input {spec.name!r} must be {spec}, got shape {shape}")
        if "float" in spec.dtype.name and not np.isfinite(arrays[spec.name]).all():
            raise InputError(f"input {spec.name!r} has a NaN or an infinity")
    if len(counts) > 1:
        raise InputError("its inputs hold different numbers of batches")
    if arrays and not any(x.size for x in arrays.values()):
        raise InputError("its inputs are empty")
    if counts <= {1}:
        return [arrays]
    parts = [np.split(x, *counts) for x in arrays.values()]
    return [dict(zip(arrays, batch)) for batch in zip(*parts)]
