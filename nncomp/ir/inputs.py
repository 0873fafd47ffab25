"""Applies the user's `shapes=` and `constants=` to the inputs that a model declares."""

import dataclasses
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim, Symbol
from nncomp.ir.value import Value
from nncomp.runtime.dtypes import numpy_dtype
from nncomp.runtime.errors import InputError, unknown_name
from nncomp.runtime.signature import TensorSpec, readable

Shapes = Mapping[str, Sequence[int | str]]


def specialize_inputs(
    declared: Sequence[ops.Input], shapes: Shapes, constants: Mapping[str, Any]
) -> tuple[dict[Value, Value], dict[Symbol, Dim]]:
    """What stands for each input, and for each symbol. Pinning a symbol pins it in every input."""
    by_label = {value.label: value for value in declared}
    for label in [*shapes, *constants]:
        if label not in by_label:
            raise unknown_name("input", label, by_label)
    data = {label: _constant_data(by_label[label], constants[label]) for label in constants}
    wanted = {**shapes, **{label: array.shape for label, array in data.items()}}
    pinned = {label: _pinned_shape(by_label[label], shape) for label, shape in wanted.items()}
    sizes: dict[Symbol, Dim] = {}
    for label, shape in pinned.items():
        for old, new in zip(by_label[label].shape, shape):
            if isinstance(symbol := dims.as_atom(old), Symbol):
                sizes.setdefault(symbol, new)
    named = {symbol.declared_name: size for symbol, size in reversed(sizes.items())}
    for symbol in dims.symbols(*(size for value in declared for size in value.shape)):
        if symbol.declared_name in named:
            sizes.setdefault(symbol, named[symbol.declared_name])
    values: dict[Value, Value] = {}
    for label, value in by_label.items():
        if label in data:
            values[value] = ops.Constant(data[label])
        elif label in pinned:
            values[value] = dataclasses.replace(value, sizes=pinned[label])
        else:
            values[value] = value.rebuilt((), sizes)
    return values, sizes


def _constant_data(value: ops.Input, given: Any) -> np.ndarray:
    spec = TensorSpec(value.label, numpy_dtype(value.dtype), tuple(map(str, value.shape)))
    return readable(given, spec).copy()


def _pinned_shape(value: ops.Input, wanted: Any) -> dims.Shape:
    context = f"input {value.label!r} is declared as {value.type}, so {wanted!r} does not fit"
    if not isinstance(wanted, tuple | list) or len(wanted) != value.rank:
        raise InputError(f"{context}: give a size or a name for each of its {value.rank} axes")
    shape: list[Dim] = []
    for axis, (old, new) in enumerate(zip(value.shape, wanted)):
        if isinstance(new, str) and new:
            shape.append(old if str(old) == new else dims.symbol(new))
        elif isinstance(new, Integral) and 0 <= int(new) <= dims.MAX_SYMBOLIC_SIZE:
            shape.append(int(new))
        else:
            limit = f"{dims.MAX_SYMBOLIC_SIZE:,}"
            raise InputError(f"{context}: {new!r} is neither a name nor a size from 0 to {limit}")
        if isinstance(old, int) and shape[-1] != old:
            raise InputError(f"{context}: axis {axis} is fixed; export the model with it dynamic")
    return tuple(shape)
