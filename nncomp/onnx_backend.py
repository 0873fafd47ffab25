"""The standard `onnx.backend` interface: pass this module wherever a backend is wanted."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from nncomp import driver, runtime
from nncomp.runtime.errors import InputError

__all__ = ["Backend", "prepare", "run_model", "run_node", "supports_device"]


class _Prepared(base.BackendRep):
    def __init__(self, module: runtime.Module) -> None:
        self.module = module

    def run(self, inputs: Any, **_: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            listed = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            if len(listed) != len(self.module.inputs):
                raise InputError(
                    f"the model takes {len(self.module.inputs)} inputs, got {len(listed)}"
                )
            inputs = {spec.name: given for spec, given in zip(self.module.inputs, listed)}
        results = self.module.run(inputs)
        return base.namedtupledict("Outputs", list(results))(*map(np.asarray, results.values()))


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **options: Any) -> _Prepared:
        """`options` are those of `nncomp.compile`. Others, such as a test's `rtol`, are ignored."""
        place = runtime.device(device.lower())
        names = options.keys() & inspect.signature(driver.compile).parameters.keys() - {"target"}
        known = {name: options[name] for name in names}
        return _Prepared(
            driver.compile(model, options.get("target", place.kind), **known).load(device=place)
        )

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Sequence[Any],
        device: str = "CPU",
        outputs_info: Any = None,
        **options: Any,
    ) -> tuple[Any, ...]:
        helper, arrays = onnx.helper, dict(zip(filter(None, node.input), map(np.asarray, inputs)))
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in arrays.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        opset = helper.make_opsetid(
            "", options.get("opset_version", onnx.defs.onnx_opset_version())
        )
        model = helper.make_model(
            helper.make_graph([node], "node", declared, results), opset_imports=[opset]
        )
        return cls.prepare(model, device, **options).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return runtime.device(device.lower()).exist


prepare, run_model = Backend.prepare, Backend.run_model
run_node, supports_device = Backend.run_node, Backend.supports_device
