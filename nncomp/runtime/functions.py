"""Functions by name, as a module and a session both have them."""

from collections.abc import Callable, Mapping
from numbers import Integral
from types import MappingProxyType
from typing import Any

from nncomp.runtime import devices
from nncomp.runtime.devices import Device
from nncomp.runtime.errors import InputError, unknown_name
from nncomp.runtime.function import Function, Runner, Signature
from nncomp.runtime.ndarray import NDArray
from nncomp.runtime.timing import BenchmarkResult, measure


class Functions(Runner):
    """It stands for the function named "main", or for its only one."""

    def __init__(self, functions: Mapping[str, Function], device: Device) -> None:
        self._functions, self.device = functions, device
        self.functions: Mapping[str, Signature] = MappingProxyType(
            {name: Signature(x.inputs, x.outputs) for name, x in functions.items()}
        )
        self.entry_name = next(iter(functions)) if len(functions) == 1 else "main"
        self.inputs, self.outputs = self.functions.get(self.entry_name, ((), ()))
        if main := functions.get(self.entry_name):  # a small model would notice one more call
            vars(self).update(run=main.run, dispatch=main.dispatch)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, NDArray]:
        raise self._no_main()

    def dispatch(self, inputs: Mapping[str, Any], outputs: Mapping[str, NDArray]) -> None:
        raise self._no_main()

    def _too_many(self, count: int) -> InputError:
        return super()._too_many(count) if self.entry_name in self._functions else self._no_main()

    def _no_main(self) -> InputError:
        names = ", ".join(map(repr, self._functions))
        return InputError(
            f"the model has several functions and no 'main'; pick one by name: {names}"
        )

    def __getitem__(self, name: str) -> Function:
        """The function of this name."""
        if not self.implements_function(name):
            raise unknown_name("function", name, self._functions)
        return self._functions[name]

    def __getattr__(self, name: str) -> Function:
        if name not in vars(self).get("_functions", ()):
            raise AttributeError(f"{type(self).__name__} has no attribute or function {name!r}")
        return self._functions[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._functions

    def implements_function(self, name: str, query_imports: bool = False) -> bool:
        """As in TVM. A module imports no other, so `query_imports` changes nothing."""
        return name in self

    def get_function(self, name: str, query_imports: bool = False) -> Function:
        """`self[name]`, as TVM spells it."""
        return self[name]

    def standalone(self, name: str | None = None) -> Function:
        """A function, by default the main one, in a session of its own if it needs one."""
        if name is None and self.entry_name not in self:
            raise self._no_main()
        return self[name or self.entry_name]

    def time_evaluator(
        self,
        func_name: str | None = None,
        dev: Device | str | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
        *,
        cooldown_interval_ms: float = 0,
        repeats_to_cooldown: int = 1,
        name: str | None = None,
        device: Device | str | None = None,
    ) -> Callable[..., BenchmarkResult]:
        """A function that takes the model's inputs and times `repeat` batches of `number` calls.

        The keywords are TVM's; `name` and `device` also serve for the first two.
        """
        self.standalone(name := func_name or name)
        if (device := dev or device) is not None and devices.device(device) != self.device:
            raise InputError(f"the module is on {self.device}, not on {device}")
        check_count("number", number)
        check_count("repeat", repeat)
        check_count("repeats_to_cooldown", repeats_to_cooldown)
        pause = cooldown_interval_ms, repeats_to_cooldown

        def evaluate(*positional: Any, **named: Any) -> BenchmarkResult:
            function = self.standalone(name)
            inputs = function.resident(function.by_name(positional, named))
            return measure(lambda: function.run(inputs), number, repeat, min_repeat_ms, *pause)

        return evaluate

    def _describe(self) -> str:
        if list(self.functions) == ["main"]:
            return str(self.functions["main"])
        return ", ".join(f"{name}{signature}" for name, signature in self.functions.items())


def check_count(name: str, count: Any) -> None:
    if not isinstance(count, Integral) or int(count) < 1:
        raise InputError(f"{name} must be a positive integer, got {count!r}")
