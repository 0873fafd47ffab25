"""A model on the CPU."""

import copy
import functools
import math
from collections.abc import Mapping
from ctypes import addressof, c_char
from typing import Any

import numpy as np

from nncomp.runtime.archive import Archive
from nncomp.runtime.cpu_states import CpuStates
from nncomp.runtime.devices import cpu
from nncomp.runtime.executable import Call, Executable
from nncomp.runtime.function import Function
from nncomp.runtime.memory import ALIGNMENT
from nncomp.runtime.module import Module
from nncomp.runtime.ndarray import NDArray
from nncomp.runtime.seeds import RandomStates
from nncomp.runtime.signature import (
    TensorSpec,
    address_of,
    check_disjoint,
    check_names,
    readable,
    writable,
)

_first_byte = c_char.from_buffer
_SMALL_BYTES = 1 << 16


def _space_for(spec: TensorSpec) -> Any:
    """The type of a buffer for a small output of fixed sizes, which is quicker to make than to take
    over from native code. None for any other."""
    sizes = [size for size in spec.shape if isinstance(size, int)]
    length = math.prod(size or 1 for size in sizes) * spec.dtype.itemsize
    is_small = len(sizes) == len(spec.shape) and length <= _SMALL_BYTES
    return c_char * (length + ALIGNMENT) if is_small else None


class CpuFunction(Function):
    def __init__(
        self, executable: Executable, threads: int, random: RandomStates, *described: Any
    ) -> None:
        super().__init__(random, *described)
        self._executable, self._threads = executable, threads
        self._entry = executable.library.functions[self.variant["entry"]]
        self._idle_calls: list[Call] = []  # pop and append are atomic, so no lock guards it
        self._spaces: list[tuple[Any, Any]] = [(spec, _space_for(spec)) for spec in self.outputs]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, NDArray]:
        records: list[int] = []
        alive = self._record_inputs(inputs, records)
        results: dict[str, Any] = {}
        pending = []
        for spec, make_space in self._spaces:
            if make_space is None:
                results[spec.name] = None
                pending.append((len(records), spec))
                records += [0] * (1 + len(spec.shape))
                continue
            start = addressof(space := make_space())
            offset = -start % ALIGNMENT
            results[spec.name] = NDArray(np.ndarray(spec.shape, spec.dtype, space, offset))
            records.append(start + offset)
            records += spec.shape
        call = self._take_call()
        failed = self._in_turn(call, records) if self.state_names else call.invoke(records)
        for position, spec in pending:  # after a failure too, so that they are freed
            if (allocated := call.adopt_output(position, spec)) is not None:
                results[spec.name] = NDArray(allocated)
        if failed:
            raise call.error()
        self._idle_calls.append(call)
        del alive
        return results

    def dispatch(self, inputs: Mapping[str, Any], outputs: Mapping[str, NDArray]) -> None:
        records, _alive = self.records_of(inputs, outputs)
        self.run_records(records)

    def records_of(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, NDArray]
    ) -> tuple[list[int], list[np.ndarray]]:
        """The checked records of a dispatch, and the inputs' memory, which must outlive it."""
        records: list[int] = []
        arrays = self._record_inputs(inputs, records)
        check_names("output", outputs, self.outputs)
        targets = {spec.name: writable(outputs[spec.name], spec) for spec in self.outputs}
        check_disjoint(
            {spec.name: data for spec, data in zip(self.inputs, arrays)},
            targets,
            np.may_share_memory,
        )
        for data in targets.values():
            records += (address_of(data), *data.shape)
        return records, arrays

    def run_records(self, records: list[int]) -> None:
        """Run on the addresses and sizes of the native calling convention, taken on trust."""
        call = self._take_call()
        if self._in_turn(call, records) if self.state_names else call.invoke(records):
            raise call.error()
        self._idle_calls.append(call)

    def _in_turn(self, call: Call, records: list[int]) -> int:
        with self._states.lock:
            return call.invoke(records)

    def resident(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        self._check_inputs(inputs)
        return {spec.name: readable(inputs[spec.name], spec) for spec in self.inputs}

    def time_steps(self, inputs: Mapping[str, Any]) -> tuple[np.ndarray, object]:
        times = np.zeros(len(self.variant["steps"]) + 1, np.int64)
        call = self._take_call()
        self._executable.support.nncomp_context_record_times(call.context, address_of(times))
        recorder = copy.copy(self)  # whose only call is the one that records
        recorder._idle_calls = [call]
        outputs = recorder.run(inputs)
        self._executable.support.nncomp_context_record_times(call.context, None)
        self._idle_calls.append(call)
        return (times - times[0]) * 1e-9, outputs

    def _record_inputs(self, inputs: Mapping[str, Any], records: list[int]) -> list[np.ndarray]:
        """Append each input's address and sizes. The arrays given back must outlive the call."""
        if self._optional and isinstance(inputs, Mapping):
            inputs = {**dict.fromkeys(self._optional), **inputs}
        if type(inputs) is not dict or len(inputs) != len(self.inputs):
            self._check_inputs(inputs)
        arrays = []
        for spec in self.inputs:
            if spec.name not in inputs:
                self._check_inputs(inputs)
            data = inputs[spec.name]
            if type(data) is NDArray and type(data._data) is np.ndarray:
                data = data._data
            # A plain NumPy array goes straight through: a small model runs in a microsecond.
            try:
                plain = data.dtype is spec.dtype and data.ndim == len(spec.shape)
                address = addressof(_first_byte(data)) if plain else 0
            except (AttributeError, TypeError, ValueError):
                address = 0
            if not address or address % data.itemsize:
                if data is None and spec.name in self._optional:  # its address is null
                    sizes = [size if isinstance(size, int) else 0 for size in spec.shape]
                    data = np.broadcast_to(False, sizes)
                else:
                    data = readable(data, spec)
                    address = address_of(data) or ALIGNMENT  # an empty tensor may have none
            arrays.append(data)
            records.append(address)
            records += data.shape
        if self._random:
            arrays.append(state := self._random.take())
            records += address_of(state), *state.shape
        if self.state_names:
            records.append(self._session_states().address)
        return arrays

    def _take_call(self) -> Call:
        try:
            return self._idle_calls.pop()
        except IndexError:
            inputs, outputs = (
                sum(1 + len(spec.shape) for spec in specs) for specs in (self.inputs, self.outputs)
            )
            inputs += 2 if self._random else 0
            inputs += 1 if self.state_names else 0
            return Call(self._executable, self._entry, inputs, outputs, self._threads)


class CpuModule(Module):
    def __init__(
        self,
        archive: Archive,
        executable: Executable,
        threads: int | None,
        random: RandomStates | None,
    ) -> None:
        self._executable, self._wanted_threads = executable, threads
        self._random = random or RandomStates(None)
        available = executable.support.nncomp_available_threads()
        threads = min(int(threads or available), available)
        function = functools.partial(CpuFunction, executable, threads, self._random)
        super().__init__(archive, executable.variant, cpu(), threads, function)

    def _new_states(self) -> CpuStates:
        return CpuStates(self._excerpt.manifest.get("states", ()), self._executable)

    def __reduce__(self) -> tuple[Any, ...]:
        excerpt = self._excerpt.with_weights(self._executable.weights)
        return _restore, (excerpt, self._wanted_threads, self._random)


def _restore(
    excerpt: Archive, threads: int | None, random: RandomStates | None = None
) -> CpuModule:
    return CpuModule(excerpt, Executable(excerpt, mapped=False, verify=False), threads, random)
