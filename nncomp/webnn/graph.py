"""A finished network, and its compiled module once it has a context."""

from typing import Any

from nncomp import driver
from nncomp.files import AnyPath, user_path
from nncomp.frontend.webnn import Network, read_network
from nncomp.frontend.webnn.network import descriptor
from nncomp.frontend.webnn.writer import write_network
from nncomp.runtime import Module
from nncomp.tools.cache import load_compiled
from nncomp.webnn.resources import InvalidStateError, Owner


class MLGraph(Network):
    """`nncomp.compile` also takes one, to make an artifact of it."""

    _module: Module | None = None
    _destroyed = False
    # Its tensors' names, weak references to their memory, and the native call's records.
    _last_dispatch: tuple[Any, Any, Any] = (None, (), None)

    @staticmethod
    def load(
        path: AnyPath, manifest_path: AnyPath | None = None, weights_path: AnyPath | None = None
    ) -> "MLGraph":
        """Read a `.webnn` file. It compiles when it is first run."""
        others = (user_path(other) if other else None for other in (manifest_path, weights_path))
        return MLGraph(read_network(user_path(path), *others)._outputs)

    def save(self, path: AnyPath, quantized: bool = False) -> None:
        """Write `.webnn` text, with the weights in a `.safetensors` file beside it."""
        write_network(self, user_path(path), quantized)

    def get_input_names(self) -> list[str]:
        return list(self._inputs)

    def get_output_names(self) -> list[str]:
        return list(self._outputs)

    @property
    def input_descriptors(self) -> dict[str, dict[str, Any]]:
        return {name: descriptor(operand) for name, operand in self._inputs.items()}

    @property
    def output_descriptors(self) -> dict[str, dict[str, Any]]:
        return {name: descriptor(operand) for name, operand in self._outputs.items()}

    @property
    def operand_count(self) -> int:
        return len(self._operands)

    @property
    def operation_count(self) -> int:
        return len(self._operations)

    def destroy(self) -> None:
        self._module, self._destroyed = None, True

    def _compiled_for(self, owner: Owner) -> Module:
        """The first context to ask becomes the graph's."""
        owner._check_alive()
        if self._destroyed:
            raise InvalidStateError("the graph has been destroyed")
        if self._module is None:
            self._module = load_compiled(driver.load(self), owner._device)
            owner._resources.add(self)
        owner._own(self, MLGraph, "the graph")
        return self._module
