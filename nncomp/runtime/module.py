"""A loaded model."""

import contextlib
import copy
import os
from collections.abc import Callable, Iterator, Mapping
from ctypes import addressof, c_char
from numbers import Integral
from typing import IO, Any

import numpy as np

from nncomp.runtime.archive import Archive
from nncomp.runtime.devices import Device, cpu, require_host
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import (
    ArtifactError,
    InputError,
    NncompError,
    OutOfMemoryError,
    unknown_name,
)
from nncomp.runtime.executable import Call, Executable
from nncomp.runtime.ndarray import NDArray
from nncomp.runtime.signature import (
    TensorSpec,
    address_of,
    check_disjoint,
    check_names,
    readable,
    writable,
)
from nncomp.runtime.timing import BenchmarkResult, measure

_first_byte = c_char.from_buffer


class Module:
    """A compiled model, from `load_module`. Several threads may call it at once."""

    def __init__(self, archive: Archive, executable: Executable, threads: int | None) -> None:
        self.inputs, self.outputs = (
            tuple(
                TensorSpec(entry["name"], numpy_dtype(entry["dtype"]), tuple(entry["shape"]))
                for entry in archive.manifest[kind]
            )
            for kind in ("inputs", "outputs")
        )
        self.device = cpu()
        available = executable.support.nncomp_available_threads()
        self.threads: int = min(int(threads or available), available)
        self._executable = executable
        self._idle_calls: list[Call] = []  # pop and append are atomic, so no lock guards it
        # The shape of each output that can be allocated before the call.
        self._known_shapes: list[Any] = [
            spec.shape if all(isinstance(size, int) for size in spec.shape) else None
            for spec in self.outputs
        ]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, NDArray]:
        """Run on named inputs. The outputs are new, and belong to the caller."""
        records: list[int] = []
        alive = self._record_inputs(inputs, records)
        results: dict[str, Any] = {}
        pending = []
        for spec, shape in zip(self.outputs, self._known_shapes):
            if shape is None:
                results[spec.name] = None
                pending.append((len(records), spec))
                records += [0] * (1 + len(spec.shape))
                continue
            try:
                data = np.empty(shape, spec.dtype)
            except (MemoryError, ValueError) as error:
                raise OutOfMemoryError(f"not enough memory for {spec.name!r}, {spec}") from error
            results[spec.name] = NDArray(data)
            records.append(address_of(data))
            records += shape
        call = self._take_call()
        failed = call.invoke(records)
        for position, spec in pending:  # after a failure too, so that they are freed
            if (allocated := call.adopt_output(position, spec)) is not None:
                results[spec.name] = NDArray(allocated)
        if failed:
            raise call.error()
        self._idle_calls.append(call)
        del alive
        return results

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Run on inputs in order or by name. Gives one NDArray, or a tuple of them."""
        results = tuple(self.run(self._bind(positional, named)).values())
        return results[0] if len(results) == 1 else results

    def dispatch(self, inputs: Mapping[str, Any], outputs: Mapping[str, NDArray]) -> None:
        """Run, writing each output into the tensor that the caller supplies for it."""
        records: list[int] = []
        arrays = self._record_inputs(inputs, records)
        check_names("output", outputs, self.outputs)
        targets = {spec.name: writable(outputs[spec.name], spec) for spec in self.outputs}
        check_disjoint({spec.name: data for spec, data in zip(self.inputs, arrays)}, targets)
        for data in targets.values():
            records += (address_of(data), *data.shape)
        call = self._take_call()
        if call.invoke(records):
            raise call.error()
        self._idle_calls.append(call)

    def __getitem__(self, name: str) -> Callable[..., Any]:
        """The function of this name. A model has one, "main"."""
        if name != "main":
            raise unknown_name("function", name, ["main"])
        return self.__call__

    def time_evaluator(
        self,
        name: str = "main",
        device: Device | str | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
    ) -> Callable[..., BenchmarkResult]:
        """A function that takes the model's inputs and times `repeat` batches of `number` calls."""
        self[name]
        require_host(device)
        _check_count("number", number)
        _check_count("repeat", repeat)

        def evaluate(*positional: Any, **named: Any) -> BenchmarkResult:
            given = self._bind(positional, named)
            check_names("input", given, self.inputs)
            inputs = {spec.name: readable(given[spec.name], spec) for spec in self.inputs}
            return measure(lambda: self.run(inputs), number, repeat, min_repeat_ms)

        return evaluate

    def _time_steps(self, inputs: Mapping[str, Any]) -> np.ndarray:
        """Seconds from the start of one run to the start of each step, and to the end."""
        times = np.zeros(len(self._executable.variant["steps"]) + 1, np.int64)
        call = self._take_call()
        self._executable.support.nncomp_context_record_times(call.context, address_of(times))
        # A copy of this module, whose only call is the one that records.
        recorder = copy.copy(self)
        recorder._idle_calls = [call]
        recorder.run(inputs)
        self._executable.support.nncomp_context_record_times(call.context, None)
        self._idle_calls.append(call)
        return (times - times[0]) * 1e-9

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{spec.name}: {spec}" for spec in specs)
            for specs in (self.inputs, self.outputs)
        )
        return f"<nncomp.Module ({inputs}) -> ({outputs})>"

    def _bind(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        if len(positional) > len(self.inputs):
            raise InputError(f"the model takes {len(self.inputs)} inputs, got {len(positional)}")
        for spec, value in zip(self.inputs, positional):
            if spec.name in named:
                raise InputError(f"input {spec.name!r} was given both in order and by name")
            named[spec.name] = value
        return named

    def _record_inputs(self, inputs: Mapping[str, Any], records: list[int]) -> list[np.ndarray]:
        """Append each input's address and sizes. The arrays given back must outlive the call."""
        if type(inputs) is not dict or len(inputs) != len(self.inputs):
            check_names("input", inputs, self.inputs)
        arrays = []
        for spec in self.inputs:
            if spec.name not in inputs:
                check_names("input", inputs, self.inputs)
            data = inputs[spec.name]
            # A plain NumPy array goes straight through: a small model runs in a microsecond.
            try:
                plain = data.dtype is spec.dtype and data.ndim == len(spec.shape)
                address = addressof(_first_byte(data)) if plain else 0
            except (AttributeError, TypeError, ValueError):
                address = 0
            if not address or address % data.itemsize:
                data = readable(data, spec)
                address = address_of(data)
            arrays.append(data)
            records.append(address)
            records += data.shape
        return arrays

    def _take_call(self) -> Call:
        try:
            return self._idle_calls.pop()
        except IndexError:
            return Call(self._executable, self.inputs, self.outputs, self.threads)


def _check_count(name: str, count: Any) -> None:
    if not isinstance(count, Integral) or int(count) < 1:
        raise InputError(f"{name} must be a positive integer, got {count!r}")


@contextlib.contextmanager
def _opened(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """The file, with its name put to whatever goes wrong inside."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected the path of an artifact, got {type(path).__name__}")
    try:
        with open(path, "rb") as file:
            yield file
    except OSError as error:
        raise ArtifactError(f"cannot load {path}: {error.strerror or error}") from error
    except ArtifactError as error:
        raise ArtifactError(f"cannot load {path}: {error}") from error
    except NncompError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"not enough memory to load {path}; use mmap=True") from error
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ArtifactError(f"cannot load {path}: its manifest is malformed ({error!r})") from error


def read_manifest(path: str | os.PathLike[str]) -> dict[str, Any]:
    """An artifact's description of itself. None of its code is loaded."""
    with _opened(path) as file:
        return Archive(file).manifest


def read_module(
    file: IO[bytes], threads: int | None, verify: bool, mmap: bool, device: Device | str | None
) -> Module:
    """Load the artifact in an open file."""
    require_host(device)
    if threads is not None:
        _check_count("threads", threads)
    archive = Archive(file)
    return Module(archive, Executable(archive, mapped=mmap, verify=verify), threads)


def load_module(
    path: str | os.PathLike[str],
    threads: int | None = None,
    *,
    verify: bool = False,
    mmap: bool = True,
    device: Device | str | None = None,
) -> Module:
    """Load an artifact. It holds native code, so load only files that you trust.

    `threads` defaults to, and is capped at, the cores that this process may use. `verify` also
    checks the weights' checksum. With `mmap`, the file may be deleted or replaced by a rename while
    the module lives, but not overwritten in place.
    """
    with _opened(path) as file:
        return read_module(file, threads, verify, mmap, device)
