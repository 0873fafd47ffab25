"""Reads the small tensors that decide shapes: sizes, bounds and axes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nncomp.ir import dims, ops
from nncomp.ir.dims import Dim
from nncomp.ir.errors import MisfitError
from nncomp.ir.graph import walk
from nncomp.ir.guards import nonzero_divisor
from nncomp.ir.limits import MAX_RANK
from nncomp.ir.value import Value
from nncomp.runtime.errors import ModelError


class SizeReader:
    fold: Callable[..., Value]  # as in `Translation`
    bind: Callable[..., Dim]

    def known(self, value: Value, role: str) -> list[Any]:
        """Gives the elements of a tensor that decides a shape: numbers, or symbolic sizes."""
        match self.fold(value):
            case ops.Sizes(entries) | ops.Cast(ops.Sizes(entries)):
                return list(entries)
            case ops.Constant(data):
                return (data.astype(float) if "float" in value.dtype else data).ravel().tolist()
        inputs = [x.label for x in walk([self.fold(value)]) if isinstance(x, ops.Input)]
        if not inputs:
            advice = "it follows from sizes, so pin those with shapes="
        elif all(label.startswith("operand") for label in inputs):  # of a body
            advice = "give the inputs that decide it with constants="
        else:
            advice = f"give {', '.join(map(repr, inputs))} with constants="
        raise ModelError(f"its {role} must be known at compile time; {advice}")

    def entries(self, value: Value) -> list[Any]:
        """Gives the elements of a small tensor: numbers, symbolic sizes, or computed scalars."""
        match self.fold(value):
            case ops.Constant() | ops.Sizes() | ops.Cast(ops.Sizes()):
                return self.known(value, "size")
        match value:
            case ops.Concat(pieces, 0):
                return [entry for piece in pieces for entry in self.entries(piece)]
            case ops.Reshape(x) if isinstance(x.type.size, int):
                return self.entries(x)
            case ops.View() if _is_short(value) and _is_short(value.x):  # as pads are reordered
                found = self.entries(value.x)
                places = np.arange(len(found)).reshape(dims.static(value.x.shape))
                return [found[place] for place in value.evaluate(places).flat]
        (count,) = dims.static([value.type.size])
        if count > 2 * MAX_RANK:
            raise ModelError(f"it takes {count} sizes from one tensor")
        return [ops.pick(ops.flat(value), 0, at) if value.rank else value for at in range(count)]

    def numbers(self, value: Value) -> list[Any]:
        """Gives the elements of a small tensor of floats: numbers, or computed scalars."""
        found = self.entries(value)
        return [
            ops.cast(ops.sizes([x]), value.dtype) if isinstance(x, dims.Polynomial) else x
            for x in found
        ]

    def bound(self, entry: Any, signed: bool = False) -> Dim:
        """Makes an entry a size. A signed one is a position, where anything huge means the end."""
        if not isinstance(entry, Value):
            return entry
        entry, limit = ops.cast(entry, "int64"), dims.MAX_SYMBOLIC_SIZE
        if signed:
            entry = ops.clip(entry, -limit, limit)
        return self.bind(entry, -limit if signed else 0)

    def divisor(self, size: Dim) -> Dim:
        """The model divides by this size, so a run that gets here fails if it is zero."""
        checked = ops.sizes([size])
        checked.guards.extend(nonzero_divisor(size, checked.name))
        self.fold(checked)  # which leaves its guards with the graph or region
        return size

    def sizes(self, value: Value, role: str) -> list[Dim]:
        found = self.known(value, role)
        if any(isinstance(entry, float) for entry in found):
            raise ModelError(f"its {role} must be integers")
        return found

    def computed(self, value: Value, role: str, signed: bool = False) -> list[Dim]:
        """These are like `sizes`, but may also depend on data."""
        if "int" not in value.dtype:
            return self.sizes(value, role)
        return [self.bound(entry, signed) for entry in self.entries(value)]

    def size(self, scalar: Value) -> Dim:
        (size,) = self.computed(scalar, "size")
        return size

    def true_positions(self, flags: Value) -> Value:
        found, count = ops.true_positions(ops.flat(ops.cast(flags, "bool")))
        return ops.Slice(found, 0, 0, self.size(count))

    def axes(self, value: Any, rank: int) -> list[int]:
        axes = [checked_axis(axis, rank) for axis in dims.static(self.sizes(value, "axes"))]
        if len(set(axes)) < len(axes):
            raise MisfitError(f"the axes {axes} name one axis twice")
        return axes


def _is_short(x: Value) -> bool:
    return not x.is_symbolic() and isinstance(x.type.size, int) and x.type.size <= 2 * MAX_RANK


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise MisfitError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank
