"""A model on a GPU."""

import collections
import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nncomp.runtime.archive import Archive
from nncomp.runtime.devices import Device
from nncomp.runtime.errors import InputError
from nncomp.runtime.function import Function
from nncomp.runtime.gpu import driver
from nncomp.runtime.gpu.executable import Call, GpuExecutable
from nncomp.runtime.gpu.memory import VECTOR_BYTES, Allocation, DeviceArray
from nncomp.runtime.gpu.sizes import Shapes, Sizes, SizeSolver
from nncomp.runtime.gpu.states import GpuStates
from nncomp.runtime.module import Module
from nncomp.runtime.ndarray import NDArray, device_of
from nncomp.runtime.seeds import RandomStates
from nncomp.runtime.session import States
from nncomp.runtime.signature import TensorSpec, check_disjoint, check_names, checked

_SEED_SHAPE = (2,)
_STAGED_BYTES = 64 << 10  # a host's input of no more has a fixed place, so it needs no new graph
Tensors = Sequence[DeviceArray | np.ndarray]


class GpuModule(Module):
    def __init__(
        self,
        archive: Archive,
        device: Device,
        random: RandomStates | None = None,
        *,
        mapped: bool = False,
        verify: bool = False,
    ) -> None:
        card = driver.card(device.index)
        self._executable = GpuExecutable(archive, card, mapped=mapped, verify=verify)
        self._described_states = archive.manifest.get("states", ())
        self._random = random or RandomStates(None)
        function = functools.partial(GpuFunction, self._executable, device, self._random)
        super().__init__(archive, self._executable.variant, device, 1, function)

    def _new_states(self) -> States:
        return GpuStates(self._described_states, self._executable)

    def __reduce__(self) -> tuple[Any, ...]:
        excerpt = self._excerpt.with_weights(self._executable.weights.to_host())
        return GpuModule, (excerpt, self.device, self._random)


class GpuFunction(Function):
    def __init__(
        self, executable: GpuExecutable, device: Device, random: RandomStates, *described: Any
    ) -> None:
        super().__init__(random, *described)
        self._executable, self.device = executable, device
        self._solver, self._uses = SizeSolver(self.variant), self.variant.get("state_uses", ())
        self._read = [use["number"] for use in self._uses if use["is_read"]]
        self._checks_data = any(launch["checks"] for launch in self.variant["launches"])
        self._seed = Allocation(executable.card, 16) if self._random else None
        self._staged: dict[int, Allocation] = collections.defaultdict(
            functools.partial(Allocation, executable.card, _STAGED_BYTES)
        )
        in_memory = self.variant.get("sizes_in_memory") and self.variant["symbols"]
        self._symbols = Allocation(executable.card, 8 * len(in_memory)) if in_memory else None

    def run(self, inputs: Mapping[str, Any]) -> dict[str, NDArray]:
        with self._own_states():
            sizes, tensors = self._prepare(inputs)
            self._launch(self._executable.run, sizes, tensors)
        return {x.name: NDArray(y) for x, y in zip(self.outputs, tensors[len(self.inputs) :])}

    def dispatch(
        self, inputs: Mapping[str, Any], outputs: Mapping[str, NDArray], *, stream: Any = None
    ) -> None:
        """With a `stream`, the call joins that stream's work, and returns without waiting for it.

        It still waits if it may have to raise: that is, if the model checks an index or other data.
        """
        self._check_inputs(inputs)
        check_names("output", outputs, self.outputs)
        given = self._on_device("input", inputs, self.inputs)
        targets = self._on_device("output", outputs, self.outputs)
        check_disjoint(given, targets, DeviceArray.overlaps)
        with self._own_states():
            sizes = self._sizes(tuple(tensor.shape for tensor in given.values()))
            for (name, target), shape in zip(targets.items(), sizes.outputs):
                if target.shape != shape:
                    raise InputError(f"output {name!r} must have shape {shape}, got {target.shape}")
                if target.address % VECTOR_BYTES or not target.writable:
                    raise InputError(
                        f"output {name!r} must be writable, and aligned to {VECTOR_BYTES} bytes"
                    )
            handle = None if stream is None else driver.stream_handle(stream)
            must_wait = self._checks_data or any(x.address % VECTOR_BYTES for x in given.values())
            if handle and must_wait:
                self._executable.card.do("cuStreamSynchronize", handle)
                handle = None
            tensors = [*map(self._readable, given.values()), *targets.values()]
            run = functools.partial(self._executable.run, stream=handle)
            self._launch(run, sizes, tensors, waits=handle is None)

    def resident(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        self._check_inputs(inputs)
        return {
            x.name: NDArray(self._readable(checked("input", inputs[x.name], x)))
            for x in self.inputs
        }

    def time_steps(self, inputs: Mapping[str, Any]) -> tuple[np.ndarray, object]:
        with self._own_states():
            sizes, tensors = self._prepare(inputs)
            return self._launch(self._executable.time_steps, sizes, tensors), tensors

    def _own_states(self) -> contextlib.AbstractContextManager[Any]:
        self._executable.card.check_process()  # after a fork, nobody might release a lock
        return self._session_states().lock if self._uses else contextlib.nullcontext()

    def _sizes(self, shapes: Shapes) -> Sizes:
        states = [self._states.shapes[number] for number in self._read]
        return self._solver.solve((*shapes, *([_SEED_SHAPE] if self._seed else []), *states))

    def _launch(
        self,
        run: Callable[[Call], Any],
        sizes: Sizes,
        tensors: Tensors,
        waits: bool = True,
    ) -> Any:
        buffers = self._states.buffers(self._uses, sizes) if self._uses else []
        uploads = [(self._symbols.address, np.array(sizes.symbols))] if self._symbols else []
        owners = (tensor.owner for tensor in tensors if isinstance(tensor, DeviceArray))
        for memory in () if waits else [*buffers, *owners, self._seed, self._symbols]:
            if isinstance(memory, Allocation):
                memory.lent[:] = [True]
        with self._executable.lock:
            places = [
                self._staged[number] if isinstance(x, np.ndarray) else x
                for number, x in enumerate(tensors)
            ]
            uploads += (
                (at.address, x) for at, x in zip(places, tensors) if isinstance(x, np.ndarray)
            )
            addresses = [x.address for x in places] + [x.address for x in buffers]
            if self._random and self._seed:
                addresses.insert(len(self.inputs), self._seed.address)
                uploads.append((self._seed.address, self._random.take()))
            result = run(Call(self.variant, sizes, addresses, uploads))
        if self._uses:
            self._states.commit(self._uses, sizes)
        return result

    def _prepare(self, inputs: Mapping[str, Any]) -> tuple[Sizes, Tensors]:
        """The sizes, and the inputs followed by new outputs."""
        self._check_inputs(inputs)
        given = [checked("input", inputs[spec.name], spec) for spec in self.inputs]
        sizes, card = self._sizes(tuple(tensor.shape for tensor in given)), self._executable.card
        outputs = (
            DeviceArray.empty(card, shape, x.dtype) for shape, x in zip(sizes.outputs, self.outputs)
        )
        inputs_ready = (
            np.require(x, x.dtype.newbyteorder("="), ["C"])
            if isinstance(x, np.ndarray) and 0 < x.nbytes <= _STAGED_BYTES
            else self._readable(x)
            for x in given
        )
        return sizes, [*inputs_ready, *outputs]

    def _readable(self, tensor: np.ndarray | DeviceArray) -> DeviceArray:
        card = self._executable.card
        if (
            isinstance(tensor, DeviceArray)
            and tensor.card is card
            and not tensor.address % VECTOR_BYTES
        ):
            return tensor
        return DeviceArray.empty(card, tensor.shape, tensor.dtype.newbyteorder("=")).fill(tensor)

    def _on_device(
        self, kind: str, given: Mapping[str, Any], specs: Sequence[TensorSpec]
    ) -> dict[str, DeviceArray]:
        tensors = {}
        for spec in specs:
            tensor = checked(kind, given[spec.name], spec)
            if not isinstance(tensor, DeviceArray) or tensor.card is not self._executable.card:
                raise InputError(
                    f"{kind} {spec.name!r} is on {device_of(tensor)}, and dispatch needs it on "
                    f"{self.device}; move it with runtime.array(x, module.device), or call run"
                )
            tensors[spec.name] = tensor
        return tensors
