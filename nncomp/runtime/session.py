"""The states of one stream of calls, and the functions that use them."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nncomp.runtime.errors import InputError, unknown_name
from nncomp.runtime.function import Function, specs_of
from nncomp.runtime.functions import Functions
from nncomp.runtime.ndarray import NDArray, array
from nncomp.runtime.signature import checked

if TYPE_CHECKING:
    from nncomp.runtime.module import Module

UNBOUND = -1  # the size of an axis that the first call will give


class States:
    """A device's memory for the states that a manifest lists. Whoever uses it holds `lock`."""

    def __init__(self, described: Sequence[Mapping[str, Any]]) -> None:
        self.described, self.specs = described, specs_of(described)
        self.lock = threading.Lock()

    def view(self, number: int) -> np.ndarray:
        """A state on the host, valid while the lock is held. An unbound axis is empty."""
        raise NotImplementedError

    def assign(self, tensors: Mapping[int, np.ndarray]) -> None:
        """Copy them all in, or raise and change nothing."""

    def reset(self) -> None:
        """Free the memory, and give each state its first value."""

    def sizes_for(self, number: int, shape: Sequence[int]) -> list[int]:
        """An axis that starts unbound is so again if it is given empty, as `view` gives it."""
        first = self.described[number]["start"]
        return [UNBOUND if (n, start) == (0, UNBOUND) else n for n, start in zip(shape, first)]


class StateMapping(Mapping[str, NDArray]):
    """`session.state`. Reading one gives a copy, and assigning one copies it in."""

    def __init__(self, states: States, module: Module) -> None:
        self._states, self._device = states, module.device
        self._numbers = {spec.name: number for number, spec in enumerate(states.specs)}

    def _number(self, name: str) -> int:
        if name not in self._numbers:
            raise _UnknownState(*unknown_name("state", name, self._numbers).args)
        return self._numbers[name]

    def __getitem__(self, name: str) -> NDArray:
        with self._states.lock:
            return array(self._states.view(self._number(name)), self._device)

    def __setitem__(self, name: str, tensor: Any) -> None:
        self.update({name: tensor})

    def update(self, tensors: Mapping[str, Any]) -> None:
        """Assign several. If one does not fit, none changes."""
        if not isinstance(tensors, Mapping):
            raise InputError(f"state is a mapping of names to tensors, got {tensors!r:.60}")
        given = {self._number(name): self._fitting(name, x) for name, x in tensors.items()}
        with self._states.lock:
            self._states.assign(given)

    def _fitting(self, name: str, tensor: Any) -> np.ndarray:
        data = checked("state", tensor, spec := self._states.specs[self._number(name)])
        if any(isinstance(n, int) and n != size for n, size in zip(spec.shape, data.shape)):
            raise InputError(f"state {name!r} must be {spec}, got shape {data.shape}")
        return np.asarray(NDArray(data))

    @property
    def nbytes(self) -> int:
        with self._states.lock:
            return sum(self._states.view(number).nbytes for number in self._numbers.values())

    def __contains__(self, name: object) -> bool:
        return name in self._numbers

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __len__(self) -> int:
        return len(self._numbers)

    def __repr__(self) -> str:
        with self._states.lock:
            views = {name: self._states.view(number) for name, number in self._numbers.items()}
        return (
            f"{{{', '.join(f'{name!r}: {x.dtype}{list(x.shape)}' for name, x in views.items())}}}"
        )


class _UnknownState(InputError, KeyError):
    __str__ = InputError.__str__  # a KeyError's would add quotes


class Session(Functions):
    """From `module.session()`. It is called as a module is, and keeps the states between calls.

    Sessions are independent, and each may run on its own thread; calls of one session take turns.
    A call that raises leaves the states as they were. Their memory is freed with the session, by
    `reset`, or at the end of a `with` block.
    """

    def __init__(self, module: Module, functions: Mapping[str, Function], states: States) -> None:
        super().__init__({n: x.with_states(states) for n, x in functions.items()}, module.device)
        self.module, self._states = module, states
        self._mapping = StateMapping(states, module)

    @property
    def state(self) -> StateMapping:
        """The states by name. Assigning a mapping to it replaces those that the mapping names."""
        return self._mapping

    @state.setter
    def state(self, tensors: Mapping[str, Any]) -> None:
        self._mapping.update(tensors)

    def copy(self) -> Session:
        """A session that goes on from here, on its own."""
        other = self.module.session()
        with self._states.lock:
            other._states.assign({n: self._states.view(n) for n in range(len(self._mapping))})
        return other

    __copy__ = copy

    def reset(self) -> None:
        """Start again."""
        with self._states.lock:
            self._states.reset()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.module).session, (self.module, dict(self.copy().state))

    def __repr__(self) -> str:
        return f"<nncomp.Session {self._describe()}, state {self.state}>"
