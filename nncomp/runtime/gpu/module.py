"""A model on a GPU."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nncomp.runtime.archive import Archive
from nncomp.runtime.devices import Device
from nncomp.runtime.errors import InputError, check_message
from nncomp.runtime.formulas import compute
from nncomp.runtime.function import Function
from nncomp.runtime.gpu import driver
from nncomp.runtime.gpu.executable import GpuExecutable, Sizes
from nncomp.runtime.gpu.memory import VECTOR_BYTES, DeviceArray
from nncomp.runtime.module import Module
from nncomp.runtime.ndarray import NDArray, device_of
from nncomp.runtime.seeds import RandomStates
from nncomp.runtime.session import States
from nncomp.runtime.signature import TensorSpec, check_disjoint, check_names, checked

_RELATIONS = {"==": operator.eq, "<=": operator.le, ">=": operator.ge}
_MOST_SIGNATURES = 256
Shapes = tuple[tuple[int, ...], ...]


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
        self._random = random or RandomStates(None)
        function = functools.partial(GpuFunction, self._executable, device, self._random)
        super().__init__(archive, self._executable.variant, device, 1, function)

    def _new_states(self) -> States:
        return States(())

    def __reduce__(self) -> tuple[Any, ...]:
        excerpt = self._excerpt.with_weights(self._executable.weights.to_host())
        return GpuModule, (excerpt, self.device, self._random)


class GpuFunction(Function):
    def __init__(
        self, executable: GpuExecutable, device: Device, random: RandomStates, *described: Any
    ) -> None:
        super().__init__(random, *described)
        self._executable, self.device = executable, device
        words = (2,), np.dtype(np.uint64)
        self._seed = DeviceArray.empty(executable.card, *words) if self._random else None
        self._signatures: dict[Shapes, tuple[Sizes, Shapes]] = {}

    def run(self, inputs: Mapping[str, Any]) -> dict[str, NDArray]:
        sizes, tensors = self._prepare(inputs)
        self._launch(self._executable.run, sizes, tensors)
        return {x.name: NDArray(y) for x, y in zip(self.outputs, tensors[len(self.inputs) :])}

    def dispatch(self, inputs: Mapping[str, Any], outputs: Mapping[str, NDArray]) -> None:
        given = self._on_device("input", inputs, self.inputs)
        targets = self._on_device("output", outputs, self.outputs)
        check_disjoint(given, targets, DeviceArray.overlaps)
        sizes, shapes = self._signature(tuple(tensor.shape for tensor in given.values()))
        for (name, target), shape in zip(targets.items(), shapes):
            if target.shape != shape:
                raise InputError(f"output {name!r} must have shape {shape}, got {target.shape}")
            if target.address % VECTOR_BYTES or not target.writable:
                raise InputError(
                    f"output {name!r} must be writable, and aligned to {VECTOR_BYTES} bytes"
                )
        tensors = [*map(self._readable, given.values()), *targets.values()]
        self._launch(self._executable.run, sizes, tensors)

    def resident(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        check_names("input", inputs, self.inputs)
        return {
            x.name: NDArray(self._readable(checked("input", inputs[x.name], x)))
            for x in self.inputs
        }

    def time_steps(self, inputs: Mapping[str, Any]) -> tuple[np.ndarray, object]:
        sizes, tensors = self._prepare(inputs)
        return self._launch(self._executable.time_steps, sizes, tensors), tensors

    def _launch(self, run: Callable[..., Any], sizes: Sizes, tensors: list[DeviceArray]) -> Any:
        self._executable.card.check_process()  # after a fork, nobody might release the lock
        addresses = [tensor.address for tensor in tensors]
        with self._executable.lock:
            if self._random and self._seed:
                addresses.insert(len(self.inputs), self._seed.fill(self._random.take()).address)
            return run(self.variant, sizes, addresses)

    def _prepare(self, inputs: Mapping[str, Any]) -> tuple[Sizes, list[DeviceArray]]:
        """The symbols, and the inputs on the device followed by new outputs."""
        check_names("input", inputs, self.inputs)
        given = [checked("input", inputs[spec.name], spec) for spec in self.inputs]
        sizes, shapes = self._signature(tuple(tensor.shape for tensor in given))
        card = self._executable.card
        outputs = (
            DeviceArray.empty(card, shape, x.dtype) for shape, x in zip(shapes, self.outputs)
        )
        return sizes, [*map(self._readable, given), *outputs]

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
        check_names(kind, given, specs)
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

    def _signature(self, shapes: Shapes) -> tuple[Sizes, Shapes]:
        """The symbols and the outputs' shapes, for inputs that meet every requirement."""
        if known := self._signatures.get(shapes):
            return known
        variant = self.variant
        sizes = {name: shapes[number][axis] for name, number, axis in variant["symbols"]}
        given_shapes = shapes + ((self._seed.shape,) if self._seed else ())
        for left, relation, right, check in variant["requirements"]:
            given = (
                given_shapes[left["input"]][left["axis"]]
                if isinstance(left, dict)
                else compute(left, sizes)
            )
            if not _RELATIONS[relation](given, wanted := compute(right, sizes)):
                raise InputError(check_message(variant["checks"][check], (given, wanted)))
        outputs = tuple(
            tuple(compute(x, sizes) for x in shape) for shape in variant["output_shapes"]
        )
        if len(self._signatures) >= _MOST_SIGNATURES:
            self._signatures.clear()
        self._signatures[shapes] = sizes, outputs
        return sizes, outputs
