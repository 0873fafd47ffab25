"""Runs a region's native code on PyTorch's tensors, and gives its results eager's strides."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch._C._dynamo.guards import _empty_strided_cpu
from torch.fx import Node, map_arg

from nncomp import runtime
from nncomp.frontend.torch import survey
from nncomp.frontend.torch.strides import memory_order
from nncomp.runtime.cpu_module import CpuFunction
from nncomp.runtime.errors import InputError, ModelError
from nncomp.runtime.function import Function
from nncomp.runtime.gpu.module import GpuFunction
from nncomp.tools.cache import load_compiled
from nncomp.torch_backend.examples import example_of, python_function
from nncomp.torch_backend.regions import Port, Translated

_NOWHERE = 64  # the address of an empty tensor, since a null one would ask for memory


def run_eagerly(region: Translated, symbols: Sequence[int], operands: Sequence[Any]) -> list[Any]:
    values = dict(zip(region.operands, operands))
    for node in region.nodes:
        if node.op == "get_attr":
            values[node] = getattr(node.graph.owning_module, node.target)
        elif survey.is_formula(node):
            values[node] = python_function(region.symbols, example_of(node))(*symbols)
        else:
            arguments, keywords = map_arg((node.args, node.kwargs), values.__getitem__)
            values[node] = node.target(*arguments, **keywords)
    return [values[port.node] for port in region.outputs]


def in_memory_order(x: Any, port: Port, shape: tuple[int, ...]) -> torch.Tensor:
    """The operand as native code reads it, whatever its strides have turned out to be."""
    if not torch.is_tensor(x):
        return torch.scalar_tensor(x, dtype=port.dtype)
    if (x.dtype, x.shape) != (port.dtype, shape):
        raise InputError(f"{port.node.name} is {x.dtype}{list(x.shape)}, unlike its example")
    x = x.detach().permute(port.order)
    plain = x.is_contiguous() and x.data_ptr() and not x.data_ptr() % x.itemsize and not x.is_neg()
    return x if plain else x.clone(memory_format=torch.contiguous_format)


def _dense_strides(port: Port) -> tuple[Any, ...] | None:
    """Those of its example, if native code can read a tensor that has them where it lies."""
    x = example_of(port.node)
    return x.stride() if torch.is_tensor(x) and memory_order(x) is not None else None


class CompiledRegion:
    """`trusted` has the nodes whose tensors are sure to be like their examples."""

    def __init__(
        self, region: Translated, trusted: Collection[Node], options: Mapping[str, Any]
    ) -> None:
        self._region, self._has_warned = region, False
        device = runtime.device(str(region.device))
        self._function: Function | None = None
        try:
            module = load_compiled(region.graph, device, torch.get_num_threads(), **options)
            self._function = module["main"]
        except ModelError as error:
            self._warn(f"nncomp leaves {len(region.nodes)} ops to eager PyTorch: {error}")
        self._checked = [
            (at, port)
            for at, port in enumerate(region.inputs)
            if port.node not in trusted or _dense_strides(port) is None
        ]
        self._types = [port.dtype for port in region.outputs]
        # The records of the native calling convention, each with a place for its address.
        records: list[Any] = []
        self._places = []
        shapes = [x.memory_shape for x in region.inputs] + [(0, size) for size in region.sizes]
        for shape in shapes + [x.memory_shape for x in region.outputs]:
            self._places.append(len(records))
            records += _NOWHERE, *shape
        del self._places[len(region.inputs) : len(shapes)]
        self._layouts = python_function(
            region.symbols,
            (
                records,
                [(port.shape, _dense_strides(port)) for _, port in self._checked],
                [(port.shape, _dense_strides(port)) for port in region.outputs],
            ),
        )

    def __call__(self, symbols: Sequence[int], operands: Sequence[Any]) -> list[Any]:
        records, expected, layouts = self._layouts(*symbols)
        tensors, refusal = list(operands[: len(self._region.inputs)]), ""
        try:
            for (at, port), (shape, strides) in zip(self._checked, expected):
                x = tensors[at]
                if not (
                    strides is not None
                    and (x.stride(), x.shape, x.dtype) == (strides, shape, port.dtype)
                    and x.data_ptr()
                    and not x.is_neg()
                ):
                    tensors[at] = in_memory_order(x, port, shape).permute(port.axes)
            if isinstance(self._function, CpuFunction):
                results = [_empty_strided_cpu(*x, dtype) for x, dtype in zip(layouts, self._types)]
                for place, x in zip(self._places, tensors + results):
                    records[place] = x.data_ptr() or _NOWHERE
                self._function.run_records(records)
                return results
            if isinstance(self._function, GpuFunction):
                return self._run_through_dlpack(self._function, symbols, tensors, layouts)
        except InputError as error:
            refusal = str(error)
        # Mostly eager PyTorch raises too, and its own exception is the one that callers expect.
        results = run_eagerly(self._region, symbols, operands)
        self._warn(f"nncomp left a call to eager PyTorch: {refusal}")
        return [
            torch.empty_strided(*layout, dtype=x.dtype, device=x.device).copy_(x)
            for x, layout in zip(results, layouts)
        ]

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(message, stacklevel=1)

    def _run_through_dlpack(
        self,
        module: GpuFunction,
        symbols: Sequence[int],
        tensors: Sequence[torch.Tensor],
        layouts: Sequence[Any],
    ) -> list[Any]:
        region, sizes = self._region, dict(zip(self._region.symbols, symbols))
        pairs = zip(tensors, region.inputs)  # a scalar may be on the CPU
        inputs = [x.detach().to(region.device).permute(port.order) for x, port in pairs]
        for size in (sizes[x.node.expr] for x in region.sizes):
            if size < 0:
                raise InputError(f"a size is {size}")
            inputs.append(torch.empty(0, size, dtype=torch.uint8, device=region.device))
        results = [
            torch.empty_strided(*layout, dtype=dtype, device=region.device)
            for layout, dtype in zip(layouts, self._types)
        ]
        outputs = [y.permute(port.order) for y, port in zip(results, region.outputs)]
        module.dispatch(
            {x.name: y for x, y in zip(module.inputs, inputs)},
            {x.name: runtime.from_dlpack(y) for x, y in zip(module.outputs, outputs)},
            stream=torch.cuda.current_stream(region.device),
        )
        return results
