"""A loaded model."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any

from nncomp.runtime.archive import Archive, Excerpt, functions_of
from nncomp.runtime.devices import Device
from nncomp.runtime.function import Function, specs_of
from nncomp.runtime.functions import Functions
from nncomp.runtime.session import Session, States


class Module(Functions):
    """A compiled model, from `load_module`. It never changes, so threads may call it at once.

    functions: the inputs and outputs of each, by name.
    states: what a session keeps between calls.
    metadata, attachments: the text and the files that were stored with it, by name.
    """

    def __init__(
        self,
        archive: Archive,
        variant: dict[str, Any],
        device: Device,
        threads: int,
        function: Callable[..., Function],
    ) -> None:
        manifest = archive.manifest
        super().__init__({x[0]: function(*x) for x in functions_of(manifest, variant)}, device)
        self._variant, self.threads = variant, threads
        self._excerpt = Excerpt(archive, variant)
        self.kind: str = variant["kind"]
        self.target: str = variant["target"]
        self.states = specs_of(manifest.get("states", ()))
        self.metadata: Mapping[str, str] = MappingProxyType(manifest.get("metadata", {}))
        members = manifest.get("attachments", {})
        self.attachments: Mapping[str, bytes] = MappingProxyType(
            {name: self._excerpt.read(member) for name, member in members.items()}
        )

    def session(self, state: Mapping[str, Any] | None = None) -> Session:
        """A new holder of the model's states, through which its functions are called.

        Each state starts as the model says, unless `state` has a tensor for it.
        """
        session = Session(self, self._functions, self._new_states())
        session.state.update({} if state is None else state)
        return session

    def standalone(self, name: str | None = None) -> Function:
        return self.session().standalone(name) if self.states else super().standalone(name)

    def _new_states(self) -> States:
        raise NotImplementedError

    def __repr__(self) -> str:
        return f"<nncomp.Module {self._describe()}>"
