"""What WebNN allows as an argument. An operator's annotations name these checks."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Annotated, Any

import numpy as np

from nncomp.ir import dims
from nncomp.ir.dims import Dim
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError

FLOATS = ("float32", "float16")
WHOLE_TYPES = (*FLOATS, "int32", "uint32", "int64", "uint64", "int8", "uint8")
FOUR_BIT_RANGES = {"int4": (-8, 7), "uint4": (0, 15)}
DATA_TYPES = (*WHOLE_TYPES, *FOUR_BIT_RANGES)
MAX_RANK = 8  # tiling and blockwise scales double it, within the IR's limit
MAX_SIZE = (1 << 31) - 1
MAX_BYTES = 1 << 36  # of one tensor
MOST_PIECES = 8192  # that concat joins or split makes


@dataclass(frozen=True)
class FourBits:
    """4-bit integers, one to each element of an int8 or uint8 value."""

    value: Value


Tensor = Value | FourBits


def value_of(tensor: Tensor) -> Value:
    return tensor.value if isinstance(tensor, FourBits) else tensor


def type_of(tensor: Tensor) -> str:
    return tensor.value.dtype.replace("8", "4") if isinstance(tensor, FourBits) else tensor.dtype


def stored_as(data_type: str) -> str:
    return data_type.replace("int4", "int8")


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ModelError(problem)


def require_same_type(**operands: Value | None) -> None:
    types = {name: x.dtype for name, x in operands.items() if x}
    listed = ", ".join(f"{name} is {dtype}" for name, dtype in types.items())
    require(len(set(types.values())) == 1, f"the types must be equal, but {listed}")


def require_shape(shape: tuple[Dim, ...], **operands: Value | None) -> None:
    for name, x in operands.items():
        if x and x.shape != shape:
            raise ModelError(f"{name} must have shape {list(shape)}, got {list(x.shape)}")


def require_axes(x: Value, *axes: int) -> None:
    for axis in axes:
        require(axis < x.rank, f"axis {axis} is out of range for rank {x.rank}")
    require(len(set(axes)) == len(axes), f"{list(axes)} names an axis twice")


@dataclass(frozen=True)
class Limits:
    """Marks a parameter as an operand, or with `many` as a list of them."""

    types: tuple[str, ...] = WHOLE_TYPES
    lowest_rank: int = 0
    highest_rank: int = MAX_RANK
    many: bool = False

    def __call__(self, tensor: Tensor) -> Tensor:
        found, x = type_of(tensor), value_of(tensor)
        require(found in self.types, f"it is {found}, and must be one of {', '.join(self.types)}")
        ranks = " to ".join(map(str, sorted({self.lowest_rank, self.highest_rank})))
        fits = self.lowest_rank <= x.rank <= self.highest_rank
        require(fits, f"its rank must be {ranks}, and its shape is {list(x.shape)}")
        bytes_needed = dims.bounds(x.type.bytes)[0]
        require(bytes_needed <= MAX_BYTES, f"{x.type} is larger than {MAX_BYTES:,} bytes")
        fits = all(0 < dims.bounds(size)[1] <= MAX_SIZE for size in x.shape)
        require(fits, f"each size must be from 1 to {MAX_SIZE:,}, got {list(x.shape)}")
        return tensor

    def record(self) -> dict[str, Any]:
        ranks = {"min": self.lowest_rank, "max": self.highest_rank}
        return {"dataTypes": list(self.types), "rankRange": ranks}


ANY_TENSOR = Limits(DATA_TYPES)


def integer(lowest: int, highest: int = MAX_SIZE) -> Callable[[Any], int]:
    def check(given: Any) -> int:
        fits = hasattr(given, "__index__") and lowest <= given <= highest
        require(fits, f"expected an integer from {lowest} to {highest}, got {given!r:.40}")
        return operator.index(given)

    return check


def listed(check: Callable[[Any], Any], length: int | None = None) -> Callable[[Any], tuple]:
    def check_each(given: Any) -> tuple:
        is_list = isinstance(given, list | tuple | range) or np.ndim(given) == 1
        require(is_list, f"expected a list, got {given!r:.40}")
        require(length in (None, len(given)), f"expected {length} entries, got {len(given)}")
        return tuple(map(check, given))

    return check_each


def one_of(*choices: str) -> Callable[[Any], str]:
    def check(given: Any) -> str:
        fits = isinstance(given, str) and given in choices
        require(fits, f"expected one of {', '.join(choices)}, got {given!r:.40}")
        return given

    return check


def number(given: Any) -> int | float:
    """An integer stays one, so that 64 bits of it survive."""
    require(isinstance(given, Real), f"expected a number, got {given!r:.40}")
    return operator.index(given) if hasattr(given, "__index__") else float(given)


def finite(given: Any) -> float:
    require(abs(number(given)) < 1e308, f"expected a finite number, got {given!r:.40}")
    return float(given)


def flag(given: Any) -> bool:
    require(isinstance(given, int | np.bool_), f"expected true or false, got {given!r:.40}")
    return bool(given)


def dimension(given: Any) -> int | dict[str, Any]:
    """A size, or {"name": ..., "maxSize": ...} for one that each dispatch gives."""
    if not isinstance(given, Mapping):
        return integer(1)(given)
    fits = set(given) == {"name", "maxSize"} and given["name"] and isinstance(given["name"], str)
    require(fits, f"a dynamic size has a name and a maxSize, got {given!r:.60}")
    return {"name": given["name"], "maxSize": integer(1)(given["maxSize"])}


def as_dims(sizes: tuple[Any, ...]) -> tuple[Dim, ...]:
    return tuple(
        size if isinstance(size, int) else dims.symbol(size["name"], 1, size["maxSize"])
        for size in sizes
    )


Operand = Annotated[Value, Limits()]
NotScalar = Annotated[Value, Limits(lowest_rank=1)]
Float = Annotated[Value, Limits(FLOATS)]
Signed = Annotated[Value, Limits((*FLOATS, "int32", "int64", "int8"))]
Boolean = Annotated[Value, Limits(("uint8",))]
Vector = Annotated[Value, Limits(FLOATS, 1, 1)]
Matrix = Annotated[Value, Limits(FLOATS, 2, 2)]
Image = Annotated[Value, Limits(FLOATS, 4, 4)]

Count = Annotated[int, integer(0)]
Positive = Annotated[int, integer(1)]
Counts = Annotated[tuple[int, ...], listed(integer(0))]
Positives = Annotated[tuple[int, ...], listed(integer(1))]
Pair = Annotated[tuple[int, ...], listed(integer(1), 2)]
Sizes = Annotated[tuple[Any, ...], listed(dimension)]
Finite = Annotated[float, finite]
Number = Annotated[float, number]
Flag = Annotated[bool, flag]
Layout = Annotated[str, one_of("nchw", "nhwc")]
