"""The ops that mark where one kernel ends."""

import numpy as np

from nncomp.ir.dims import Dim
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


class Bind(Store):
    """Makes an int64 scalar that was computed into a size. It is listed in its graph's `binds`.

    If `size` is a new symbol, this defines it; otherwise the two are checked to be equal.
    """

    size: Dim = 0

    def infer(self) -> TensorType:
        self.require((self.x.dtype, self.x.rank) == ("int64", 0), "a size is an int64 scalar")
        return TensorType("int64", ())
