"""The op that marks where one kernel ends."""

import numpy as np

from nncomp.ir.types import TensorType
from nncomp.ir.value import Value


class Store(Value):
    """Writes `x` to memory in `layout`. Its kernel computes everything between it and the inputs,
    constants and earlier Stores."""

    x: Value
    layout: tuple[int, ...] = ()

    def infer(self) -> TensorType:
        return TensorType(self.x.dtype, self.x.shape, self.layout)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return operands[0]
