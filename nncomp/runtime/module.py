"""A loaded model."""

from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any

import numpy as np

from nncomp.runtime import devices
from nncomp.runtime.archive import Archive, Excerpt
from nncomp.runtime.devices import Device
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import (
    InputError,
    unknown_name,
)
from nncomp.runtime.ndarray import NDArray
from nncomp.runtime.seeds import RandomStates
from nncomp.runtime.signature import (
    TensorSpec,
)
from nncomp.runtime.timing import BenchmarkResult, measure


class Module:
    """A compiled model, from `load_module`. Several threads may call it at once."""

    def __init__(
        self,
        archive: Archive,
        variant: dict[str, Any],
        device: Device,
        threads: int,
        random: RandomStates | None,
    ) -> None:
        self._variant, self.device, self.threads = variant, device, threads
        self._excerpt = Excerpt(archive, variant)
        self._random = random if archive.manifest.get("random") else None
        self.inputs, self.outputs = (
            tuple(
                TensorSpec(entry["name"], numpy_dtype(entry["dtype"]), tuple(entry["shape"]))
                for entry in archive.manifest[kind]
            )
            for kind in ("inputs", "outputs")
        )

    def run(self, inputs: Mapping[str, Any]) -> dict[str, NDArray]:
        """Run on named inputs. The outputs are new, on the module's device, and the caller's."""
        raise NotImplementedError

    def dispatch(self, inputs: Mapping[str, Any], outputs: Mapping[str, NDArray]) -> None:
        """Run on tensors on the module's device, writing each output into the one given for it."""
        raise NotImplementedError

    def _resident(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs in a form that a run need not convert or move."""
        raise NotImplementedError

    def _time_steps(self, inputs: Mapping[str, Any]) -> np.ndarray:
        """Seconds from the start of one run to the start of each step, and to the end."""
        raise NotImplementedError

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Run on inputs in order or by name. Gives one NDArray, or a tuple of them."""
        results = tuple(self.run(self._bind(positional, named)).values())
        return results[0] if len(results) == 1 else results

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
        if device is not None and devices.device(device) != self.device:
            raise InputError(f"the module is on {self.device}, not on {device}")
        check_count("number", number)
        check_count("repeat", repeat)

        def evaluate(*positional: Any, **named: Any) -> BenchmarkResult:
            inputs = self._resident(self._bind(positional, named))
            return measure(lambda: self.run(inputs), number, repeat, min_repeat_ms)

        return evaluate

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


def check_count(name: str, count: Any) -> None:
    if not isinstance(count, Integral) or int(count) < 1:
        raise InputError(f"{name} must be a positive integer, got {count!r}")
