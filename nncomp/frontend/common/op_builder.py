"""ONNX's ops for the other front ends, most of whose ops mean the same as one of these."""

from typing import Any

from nncomp.frontend.common.translation import Translation
from nncomp.frontend.onnx.node import CONVERTERS, Node, Tensors
from nncomp.frontend.onnx.survey import NEWEST_OPSET
from nncomp.ir.value import Value


class OpBuilder(Translation):
    """Sizes and axes may be given as tensors or, as in older opsets, as attributes."""

    def several(
        self, op_type: str, count: int, *inputs: Value | None, **attributes: Any
    ) -> list[Value]:
        node = Node(op_type, NEWEST_OPSET, (), attributes, count, "", self)
        results = CONVERTERS[op_type](node, *inputs)
        assert not isinstance(results, Tensors)
        return [results] if isinstance(results, Value) else list(filter(None, results))

    def __call__(self, op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.several(op_type, 1, *inputs, **attributes)[0]
