"""The ops that mark where one kernel ends."""

from dataclasses import field
from typing import ClassVar

import numpy as np

from nncomp.ir.dims import Dim
from nncomp.ir.ops.kinds import Serial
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
    gives_size: ClassVar[bool] = True

    def infer(self) -> TensorType:
        self.require((self.x.dtype, self.x.rank) == ("int64", 0), "a size is an int64 scalar")
        return TensorType("int64", ())


class MultiResult(Serial):
    """This op has several results, which only a `Result` can read. Its own type means nothing.

    Its operands and its results are row-major arrays in memory.
    """

    rereads = True

    @property
    def result_types(self) -> list[TensorType]:
        raise NotImplementedError

    def evaluate_results(self, *operands: np.ndarray) -> list[np.ndarray]:
        raise NotImplementedError

    def infer(self) -> TensorType:
        self.require(self.result_types, "it has no results")
        return TensorType("bool", ())

    def each_result(self) -> list[Value]:
        return [Result(self, number) for number in range(len(self.result_types))]


class Result(Store):
    """A Result is one of the tensors that the step of a MultiResult writes."""

    x: MultiResult
    layout: tuple[int, ...] = field(default=(), init=False)
    number: int = 0

    def infer(self) -> TensorType:
        self.require(isinstance(self.x, MultiResult), "its operand has only one result")
        self.require(0 <= self.number < len(self.x.result_types), "there is no such result")
        return self.x.result_types[self.number]
