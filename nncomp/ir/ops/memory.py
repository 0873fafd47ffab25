"""The ops that mark where one kernel ends, and that take its result apart."""

import itertools
from collections.abc import Iterable
from typing import ClassVar

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask
from nncomp.ir.ops.kinds import Formula
from nncomp.ir.program import ALIGNMENT
from nncomp.ir.types import TensorType, bits, flatten
from nncomp.ir.value import Value
from nncomp.runtime.dtypes import numpy_dtype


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


def part_offsets(parts: Iterable[TensorType]) -> list[Dim]:
    """Where each of several tensors starts in one run of bytes, and where that ends."""
    sizes = (dims.ceildiv(part.bytes, ALIGNMENT) * ALIGNMENT for part in parts)
    return list(itertools.accumulate(sizes, initial=0))


def part_of(whole: np.ndarray, offset: Dim, part: TensorType) -> np.ndarray:
    return (
        whole[offset : offset + part.bytes]
        .view(numpy_dtype(part.dtype))
        .reshape(dims.static(part.shape))
    )


class Part(Formula):
    """A tensor inside the bytes of another, from an aligned offset."""

    whole: Value
    offset: Dim
    element_type: str
    sizes: Shape
    rereads = True

    def infer(self) -> TensorType:
        return TensorType(self.element_type, self.sizes)

    def evaluate(self, *operands: np.ndarray) -> np.ndarray:
        return part_of(operands[0], self.offset, self.type)

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        start = self.offset // (bits(self.dtype) // 8)
        return kernel.read(
            kernel.memory_of(self.whole, self.dtype), start + flatten(index, self.sizes), mask
        )
