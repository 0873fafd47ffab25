"""What a converter knows of one ATen call, and the table of converters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from nncomp.frontend.common.op_builder import OpBuilder
from nncomp.ir import dims, ops
from nncomp.ir.dims import Shape
from nncomp.ir.types import computed_as
from nncomp.ir.value import Value


def dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


def as_tensor(x: Any) -> Value:
    """A tensor, a bool or a size."""
    if isinstance(x, Value):
        return x
    return ops.constant(x) if isinstance(x, bool) else ops.sizes([x])


@dataclass(frozen=True)
class Call:
    """The type that PyTorch gave its first result, with 16-bit floats widened.

    If that result has a size that depends on data, `shape` is empty.
    """

    dtype: str
    shape: Shape
    onnx: OpBuilder
    stored: str = ""  # the type before it was widened
    is_all_read: bool = False  # whether a lookup's every element is sure to be computed

    def value(self, x: Any, dtype: Any = None) -> Value:
        """A tensor, a number or a size, in the result's type unless another is given."""
        dtype = computed_as(dtype_name(dtype or self.dtype))
        if isinstance(x, dims.Polynomial):
            x = ops.sizes([x])
        return ops.cast(x, dtype) if isinstance(x, Value) else ops.constant(0, dtype).like(x)

    def promoted(self, a: Value, b: Any) -> tuple[Value, Value]:
        """In the type in which PyTorch compares them."""
        examples = (
            torch.empty((0,) if x.rank else (), dtype=getattr(torch, x.dtype))
            if isinstance(x, Value)
            else x
            if isinstance(x, float)
            else 0
            for x in (a, b)
        )
        dtype = torch.result_type(*examples)
        dtype = torch.uint8 if dtype == torch.bool else dtype
        return self.value(a, dtype), self.value(b, dtype)


# A converter takes the call and then its arguments by position, with the defaults filled in.
Converter = TypeVar("Converter", bound=Callable[..., Any])
CONVERTERS: dict[str, Callable[..., Any]] = {}


def converter_in(table: Mapping[str, Callable[..., Any]], op: Any) -> Callable[..., Any] | None:
    name = str(op).removeprefix("aten.")
    return table.get(name) or table.get(name.partition(".")[0])


def converts(*names: str) -> Callable[[Converter], Converter]:
    """A name stands for all its overloads, unless it names one, as "max.dim" does."""

    def register(converter: Converter) -> Converter:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register
