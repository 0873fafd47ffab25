"""The type of a tensor: element type, shape, and order in memory."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim, Polynomial, Shape
from nncomp.ir.errors import MisfitError
from nncomp.ir.limits import MAX_ELEMENTS, MAX_RANK
from nncomp.runtime.dtypes import DTYPE_NAMES
from nncomp.runtime.errors import ModelError

FLOATS = tuple(name for name in DTYPE_NAMES if "float" in name)
INTEGERS = tuple(name for name in DTYPE_NAMES if "int" in name)
NUMBERS = FLOATS + INTEGERS
INT8S = ("int8", "uint8")  # products of these are int32
HALVES = ("float16", "bfloat16")  # stored in 16 bits, computed in float32


def bits(dtype: str) -> int:
    """The width of an element in memory."""
    return 8 if dtype == "bool" else int(dtype.lstrip("abfilnotu"))


def computed_as(dtype: str) -> str:
    return "float32" if dtype in HALVES else dtype


def integer_range(dtype: str) -> tuple[int, int]:
    if dtype.startswith("u"):
        return 0, (1 << bits(dtype)) - 1
    return -(1 << bits(dtype) - 1), (1 << bits(dtype) - 1) - 1


@dataclass(frozen=True)
class TensorType:
    """`layout` lists the axes from outermost to innermost in memory; empty means row-major."""

    dtype: str
    shape: Shape
    layout: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.dtype not in DTYPE_NAMES:
            raise ModelError(f"the type {self.dtype} is not supported")
        if len(self.shape) > MAX_RANK:
            raise ModelError(f"a tensor has rank {len(self.shape)}; the limit is {MAX_RANK}")
        if not all(isinstance(d, Polynomial) or (type(d) is int and d >= 0) for d in self.shape):
            raise MisfitError(f"{list(self.shape)} is not a valid shape")
        if math.prod(d for d in self.shape if isinstance(d, int) and d) > MAX_ELEMENTS:
            raise ModelError(f"no memory can hold a tensor of shape {list(self.shape)}")
        if self.layout and sorted(self.layout) != list(range(len(self.shape))):
            raise ModelError(f"{self.layout} is not a layout for rank {len(self.shape)}")

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    @property
    def bytes(self) -> Dim:
        return self.size * (bits(self.dtype) // 8)

    @property
    def order(self) -> tuple[int, ...]:
        return self.layout or tuple(range(len(self.shape)))

    def offset(self, index: Sequence[Dim]) -> Dim:
        """Where an element lies, counted in elements."""
        return flatten([index[a] for a in self.order], [self.shape[a] for a in self.order])

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def flatten(index: Sequence[Dim], shape: Sequence[Dim]) -> Dim:
    offset: Dim = 0
    for position, size in zip(index, shape):
        if size != 1:
            offset = offset * size + position
    return offset


def unflatten(offset: Dim, shape: Sequence[Dim]) -> Shape:
    """The row-major index at `offset`."""
    index: list[Dim] = [0] * len(shape)
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    for axis in reversed(axes[1:]):
        outer = dims.floordiv(offset, shape[axis])
        offset, index[axis] = outer, offset - outer * shape[axis]
    if axes:
        index[axes[0]] = offset
    return tuple(index)


def probes_of(shape: Sequence[Dim]) -> list[dims.Symbol]:
    """For each axis, a symbol that stands for any position on it."""
    return [dims.Symbol(f"probe{axis}", 0, size - 1) for axis, size in enumerate(shape)]


def any_index(shape: Sequence[Dim]) -> Shape:
    """Those symbols, as an index that stands for any element."""
    return tuple(map(dims.of, probes_of(shape)))


def replaced(items: Sequence[Dim], axis: int, item: Dim) -> Shape:
    """A shape or index with one entry changed."""
    result = list(items)
    result[axis] = item
    return tuple(result)


def fingerprint(data: np.ndarray) -> str:
    """This names a tensor by its content, so that it cannot be taken for another model's."""
    digest = hashlib.sha256(f"{data.dtype.name}{data.shape}".encode())
    digest.update(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:32]
