"""Values with no operands."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Shape
from nncomp.ir.kernel import expressions
from nncomp.ir.kernel.builder import KernelBuilder
from nncomp.ir.kernel.expressions import Expr, Mask
from nncomp.ir.ops.kinds import Formula
from nncomp.ir.types import TensorType, flatten
from nncomp.ir.value import Value
from nncomp.runtime.dtypes import numpy_dtype


class Input(Value):
    label: str
    element_type: str
    sizes: Shape

    def infer(self) -> TensorType:
        return TensorType(self.element_type, self.sizes)


class RandomState(Input):
    """The input that the runtime supplies: a seed, and the number of the call. It is not among a
    graph's `inputs`, and all of those in one graph are the same tensor."""

    label: str = "random state"
    element_type: str = "uint64"
    sizes: Shape = (2,)


class State(Input):
    """An input that a session keeps between calls. After each, the graph's `output` of that name,
    if it has one, takes its place. It starts as `initial`, or else as zeros."""

    output: str = ""
    initial: np.ndarray | None = None
    is_read: bool = True  # if not, this function only replaces it, whatever its sizes were
    layout: tuple[int, ...] = ()

    def infer(self) -> TensorType:
        if self.initial is not None:
            fits = (self.initial.dtype.name, self.initial.shape) == (self.element_type, self.sizes)
            self.require(fits, "its initial value has another type")
        return TensorType(self.element_type, self.sizes, self.layout)


class Constant(Value):
    """`data` may be any view, and must not change afterwards."""

    data: np.ndarray
    layout: tuple[int, ...] = ()

    def infer(self) -> TensorType:
        self.require(isinstance(self.data, np.ndarray), "the data must be a NumPy array")
        return TensorType(self.data.dtype.name, self.data.shape, self.layout)

    def evaluate(self, *_: np.ndarray) -> np.ndarray:
        return self.data

    def _follows_from_constants(self) -> bool:
        return True


def constant(data: Any, dtype: str | None = None) -> Constant:
    """A constant with its own copy of `data`."""
    return Constant(np.array(data, numpy_dtype(dtype or np.asarray(data).dtype)))


def scalar(value: Value) -> Any:
    """The Python number in a constant of one element, or None for any other value."""
    if isinstance(value, Constant) and value.data.size == 1:
        return float(value.data.flat[0]) if "float" in value.dtype else value.data.item()
    return None


class Sizes(Formula):
    """A small tensor whose elements are symbolic, as Shape gives."""

    entries: tuple[Dim, ...]
    sizes: tuple[int, ...]
    element_type: str = "int64"

    def infer(self) -> TensorType:
        self.require(dims.product(self.sizes) == len(self.entries) > 0, "the entries do not fit")
        return TensorType(self.element_type, self.sizes)

    def evaluate(self, *_: np.ndarray) -> np.ndarray:
        return np.array(self.entries, np.int64).reshape(self.sizes)

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        position = expressions.index(flatten(index, self.sizes))
        result = expressions.index(self.entries[0])
        for number, entry in enumerate(self.entries[1:], 1):
            result = expressions.select(position.equals(number), expressions.index(entry), result)
        return result.cast(self.dtype)


def sizes(entries: Sequence[Dim], shape: tuple[int, ...] = (), dtype: str = "int64") -> Value:
    """Sizes as a tensor: a constant, unless one is symbolic."""
    if dims.symbols(*entries):
        return Sizes(tuple(entries), shape, dtype)
    return Constant(np.array(entries, np.int64).astype(dtype).reshape(shape))


class Iota(Formula):
    """0, 1, 2 and so on, as int64."""

    length: Dim

    def infer(self) -> TensorType:
        return TensorType("int64", (self.length,))

    def evaluate(self, *_: np.ndarray) -> np.ndarray:
        return np.arange(*dims.static(self.shape))

    def element(self, kernel: KernelBuilder, index: Shape, mask: Mask) -> Expr:
        return expressions.index(index[0])
