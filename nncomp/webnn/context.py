"""Contexts. Every call is done when it returns, so calls take effect in order."""

import asyncio
import concurrent.futures
import weakref
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from nncomp import runtime
from nncomp.files import AnyPath
from nncomp.frontend.webnn import arguments
from nncomp.frontend.webnn.network import MLOperand, elements
from nncomp.frontend.webnn.operators import OPERATORS, spec_name
from nncomp.runtime import InputError, ModelError, Module, NDArray
from nncomp.runtime.cpu_module import CpuFunction
from nncomp.runtime.devices import card_of
from nncomp.runtime.signature import check_names
from nncomp.webnn.builder import MLGraphBuilder
from nncomp.webnn.graph import MLGraph
from nncomp.webnn.resources import InvalidStateError, MLTensor, Owner, checked_shape

Tensors = Mapping[str, MLTensor]


def _bound(inputs: Tensors, outputs: Tensors) -> tuple[Any, list[NDArray]]:
    """Their names, and their memory. The caller holds that, since a thread may destroy a tensor."""
    try:
        return ([*inputs], [*outputs]), [x._array for x in (*inputs.values(), *outputs.values())]
    except (AttributeError, TypeError, InvalidStateError):  # the checks will say what is wrong
        return (), []


class MLContext(Owner):
    def __init__(self, device: runtime.Device, power_preference: str) -> None:
        super().__init__(device)
        self.power_preference, self.accelerated = power_preference, device.kind != "cpu"

    def create_graph_builder(self) -> MLGraphBuilder:
        return MLGraphBuilder(self)

    def load_graph(self, path: AnyPath) -> MLGraph:
        """Read a `.webnn` file and compile it."""
        self._module(graph := MLGraph.load(path))
        return graph

    def create_tensor(
        self,
        shape: Any,
        data_type: str,
        readable: bool = False,
        writable: bool = False,
        exportable_to_gpu: bool = False,
    ) -> MLTensor:
        """Zeros on the device. The flags limit the host's access, never a dispatch's."""
        flags = {"readable": readable, "writable": writable, "exportable_to_gpu": exportable_to_gpu}
        return MLTensor(self, shape, data_type, **flags)

    def create_host_tensor(self, shape: Any, data_type: str) -> MLTensor:
        return self.create_tensor(shape, data_type, readable=True, writable=True)

    def create_device_tensor(
        self, graph: MLGraph, shape: Any, data_type: str, device: str | None = None
    ) -> MLTensor:
        if runtime.device(device or self._device) != self._module(graph).device:
            raise InputError(f"this context's tensors are on {self._device}, not on {device}")
        return self.create_host_tensor(shape, data_type)

    def create_constant_tensor(self, shape: Any, data_type: str, data: Any) -> MLTensor:
        """A tensor that serves only `builder.constant`."""
        arguments.require(data is not None, "a constant tensor needs its data")
        return MLTensor(self, shape, data_type, data=data)

    def write_tensor(self, tensor: MLTensor, data: Any) -> None:
        self._own(tensor, MLTensor, "the tensor")
        tensor.write(data)

    def read_tensor(self, tensor: MLTensor, into: np.ndarray | None = None) -> np.ndarray:
        self._own(tensor, MLTensor, "the tensor")
        if into is None:
            return tensor.read()
        runtime.from_dlpack(into).copyfrom(elements(tensor.read(), into.shape, tensor.data_type))
        return into

    def resize_tensor(self, tensor: MLTensor, shape: Any) -> None:
        """The elements keep their row-major order; new ones are zero."""
        self._own(tensor, MLTensor, "the tensor")
        tensor._resize(shape)

    def set_tensor_capacity(self, tensor: MLTensor, max_shape: Any) -> None:
        """Only checks its arguments: `resize_tensor` needs no room set aside."""
        self._own(tensor, MLTensor, "the tensor")
        checked_shape(max_shape, tensor.data_type)

    def dispatch(self, graph: MLGraph, inputs: Tensors, outputs: Tensors) -> None:
        """Run on the tensors' own memory."""
        function, (known, references, records) = self._module(graph)["main"], graph._last_dispatch
        names, memory = _bound(inputs, outputs)
        # The checks take several times as long as a small graph, so a repeated call skips them.
        if names != known or any(x() is not y for x, y in zip(references, memory)):
            check_names("input", inputs, function.inputs)
            check_names("output", outputs, function.outputs)
            tensors = [*inputs.values(), *outputs.values()]
            if len(set(map(id, tensors))) < len(tensors):
                raise InputError("a tensor is bound twice in one dispatch")
            sources = self._arrays("input", inputs, graph._inputs)
            results = self._arrays("output", outputs, graph._outputs)
            if not isinstance(function, CpuFunction):
                return function.dispatch(sources, results)
            records, _ = function.records_of(sources, results)  # an MLTensor is never copied
            graph._last_dispatch = names, list(map(weakref.ref, memory)), records
        cast(CpuFunction, function).run_records(records)

    def compute(
        self, graph: MLGraph, inputs: Mapping[str, Any], outputs: Any = None
    ) -> dict[str, np.ndarray]:
        """From arrays to arrays. Inputs are converted; other keys, and `outputs`, are ignored."""
        module, arrays = self._module(graph), {}
        for name, operand in graph._inputs.items():
            try:
                if name in inputs:
                    arrays[name] = elements(inputs[name], None, operand.data_type)
            except ModelError as error:
                raise InputError(f"input {name!r}: {error}") from None
        return {name: np.asarray(result) for name, result in module.run(arrays).items()}

    def op_support_limits(self) -> dict[str, Any]:
        limits: dict[str, Any] = {
            "preferredInputLayout": "nhwc",
            "maxTensorByteLength": arguments.MAX_BYTES,
            **{kind: arguments.ANY_TENSOR.record() for kind in ("input", "constant", "output")},
        }
        for name, operator in OPERATORS.items():
            operands = {spec_name(key): x.record() for key, x in operator.operands.items()}
            limits[spec_name(name)] = operands | {"output": operator.gives.record()}
        return limits

    def backend_info(self) -> dict[str, Any]:
        return {"backend": "nncomp", "device": str(self._device), "accelerated": self.accelerated}

    def _module(self, graph: MLGraph) -> Module:
        if not isinstance(graph, MLGraph):
            raise InputError(f"expected an MLGraph, got {type(graph).__name__}")
        return graph._compiled_for(self)

    def _arrays(
        self, kind: str, tensors: Tensors, operands: Mapping[str, MLOperand]
    ) -> dict[str, NDArray]:
        for name, tensor in tensors.items():
            self._own(tensor, MLTensor, what := f"{kind} {name!r}")
            if tensor.constant:
                raise InputError(f"{what} is a constant tensor")
            if tensor.data_type != (wanted := operands[name].data_type):
                raise InputError(f"{what} must be {wanted}, got {tensor.data_type}")
        return {name: tensor._array for name, tensor in tensors.items()}


class ML:
    def create_context(
        self,
        power_preference: str = "default",
        accelerated: bool = True,
        device_type: str = "auto",
        backend: str = "auto",
    ) -> MLContext:
        """On the CPU, unless `device_type` is "gpu"."""
        arguments.one_of("default", "high-performance", "low-power")(power_preference)
        arguments.one_of("auto", "cpu", "gpu")(device_type)
        arguments.one_of("auto", "nncomp")(backend)
        card_of(device := runtime.cuda() if device_type == "gpu" else runtime.cpu())
        return MLContext(device, power_preference)


class AsyncMLContext:
    """A context for asyncio. One thread does its work, so calls keep their order."""

    def __init__(self, context: MLContext) -> None:
        self._context, self._worker = context, concurrent.futures.ThreadPoolExecutor(1)

    def _later(self, function: Callable[..., Any], *given: Any) -> Any:
        return asyncio.wrap_future(self._worker.submit(function, *given))

    async def dispatch(self, graph: MLGraph, inputs: Tensors, outputs: Tensors) -> None:
        await self._later(self._context.dispatch, graph, inputs, outputs)

    async def read_tensor_async(self, tensor: MLTensor) -> np.ndarray:
        return await self._later(self._context.read_tensor, tensor)

    async def write_tensor_async(self, tensor: MLTensor, data: Any) -> None:
        await self._later(self._context.write_tensor, tensor, data)

    def create_tensor(
        self,
        shape: Any,
        data_type: str,
        readable: bool = True,
        writable: bool = True,
        exportable_to_gpu: bool = False,
    ) -> MLTensor:
        return self._context.create_tensor(shape, data_type, readable, writable, exportable_to_gpu)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)
