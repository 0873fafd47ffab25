"""One function of a model, and what all that can be called have in common."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np

from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import InputError
from nncomp.runtime.ndarray import NDArray
from nncomp.runtime.seeds import RandomStates
from nncomp.runtime.signature import TensorSpec, check_names


class Signature(NamedTuple):
    """What a function takes and gives. Its states are in neither."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def __str__(self) -> str:
        inputs, outputs = (", ".join(f"{x.name}: {x}" for x in specs) for specs in self)
        return f"({inputs}) -> ({outputs})"


def specs_of(entries: Any) -> tuple[TensorSpec, ...]:
    return tuple(TensorSpec(x["name"], numpy_dtype(x["dtype"]), tuple(x["shape"])) for x in entries)


class Runner:
    """A function, or a module or session that stands for its main one."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]

    def run(self, inputs: Mapping[str, Any]) -> dict[str, NDArray]:
        """Run on named inputs. The outputs are new, on the module's device, and the caller's."""
        raise NotImplementedError

    def dispatch(self, inputs: Mapping[str, Any], outputs: Mapping[str, NDArray]) -> None:
        """Run on tensors on the module's device, writing each output into the one given for it."""
        raise NotImplementedError

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Run on inputs in order or by name. Gives one NDArray, or a tuple of them."""
        results = tuple(self.run(self.by_name(positional, named)).values())
        return results[0] if len(results) == 1 else results

    def by_name(self, positional: tuple[Any, ...], named: dict[str, Any]) -> dict[str, Any]:
        if len(positional) > len(self.inputs):
            raise self._too_many(len(positional))
        for spec, value in zip(self.inputs, positional):
            if spec.name in named:
                raise InputError(f"input {spec.name!r} was given both in order and by name")
            named[spec.name] = value
        return named

    def _too_many(self, count: int) -> InputError:
        return InputError(f"the model takes {len(self.inputs)} inputs, got {count}")


class Function(Runner):
    """`module[name]` or `session[name]`. `variant` has the manifest's keys on its code."""

    def __init__(
        self, random: RandomStates, name: str, described: Mapping[str, Any], variant: dict[str, Any]
    ) -> None:
        self.name, self.variant = name, variant
        self.inputs, self.outputs = specs_of(described["inputs"]), specs_of(described["outputs"])
        self.state_names: tuple[str, ...] = tuple(described.get("uses", ()))
        self._random = random if described.get("random") else None
        self._states: Any = None

    def with_states(self, states: Any) -> Self:
        """This function as one session's."""
        bound = copy.copy(self)
        bound._states = states
        return bound

    def resident(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs in a form that a run need not convert or move."""
        raise NotImplementedError

    def time_steps(self, inputs: Mapping[str, Any]) -> tuple[np.ndarray, object]:
        """Gives the seconds from a run's start to each step and to the end, and its outputs."""
        raise NotImplementedError

    def _check_inputs(self, inputs: Any) -> None:
        for name in self.state_names if isinstance(inputs, Mapping) else ():
            if name in inputs:
                raise InputError(f"{name!r} is a state, not an input; set session.state[{name!r}]")
        check_names("input", inputs, self.inputs)

    def _session_states(self) -> Any:
        if self._states is None:
            raise InputError(
                f"function {self.name!r} keeps the state {self.state_names[0]!r} between calls; "
                "make a session with module.session(), and call that"
            )
        return self._states

    def __repr__(self) -> str:
        return f"<nncomp.Function {self.name}{Signature(self.inputs, self.outputs)}>"
