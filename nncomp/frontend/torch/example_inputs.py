"""The examples that a module is exported with, and the axes of theirs that are dynamic."""

import copy
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import torch
from torch.export import Dim, ShapesCollection
from torch.export.dynamic_shapes import _combine_args
from torch.utils import _pytree as pytree

from nncomp.ir.inputs import Shapes
from nncomp.runtime.errors import InputError

Examples = tuple[tuple[Any, ...], dict[str, Any]]  # by position, and by name


def as_arguments(given: Any) -> Examples:
    if isinstance(given, Mapping):
        return (), dict(given)
    return tuple(given) if isinstance(given, tuple | list) else (given,), {}


def separated(examples: Examples) -> Examples:
    """An export would take two examples that share memory for one input.

    Unlike a clone, a deep copy keeps the strides and the offset, which `as_strided` reads.
    """
    return pytree.tree_map_only(torch.Tensor, lambda x: copy.deepcopy(x.detach()), examples)


def resized(x: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A copy that is cropped or repeated, so that an index stays a likely one."""
    if not x.numel():
        return x.new_zeros(shape)
    for axis, size in enumerate(shape):
        if size != x.shape[axis]:
            x = x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
    return x.clone()


def path_names(path: Sequence[Any]) -> list[Any]:
    """The keys, attributes and positions that lead to a leaf of a structure."""
    return [getattr(k, "key", getattr(k, "name", getattr(k, "idx", k))) for k in path]


def with_shapes(model: torch.nn.Module, examples: Examples, shapes: Shapes) -> tuple[Examples, Any]:
    """Examples that fit `shapes`, and the `dynamic_shapes` that it stands for."""
    wanted, chosen = {str(label).lower(): shape for label, shape in shapes.items()}, {}
    for path, x in pytree.tree_leaves_with_path(_combine_args(model, *examples)):
        label = "_".join(map(str, path_names(path)))
        if not torch.is_tensor(x) or (shape := wanted.get(label.lower())) is None:
            continue
        if not isinstance(shape, tuple | list) or len(shape) != x.ndim:
            raise InputError(
                f"input {label!r} has {x.ndim} axes, so {shape!r} does not fit: "
                "give a size or a name for each"
            )
        chosen[id(x)] = x, shape
    sizes: dict[Any, int] = {}
    for x, shape in chosen.values():
        for name, size in zip(shape, x.shape):
            if isinstance(name, str):  # an export would make a size of 0 or 1 static
                sizes[name] = max(sizes.get(name, 2), size)
    dynamic = ShapesCollection()

    def fitted(x: torch.Tensor) -> torch.Tensor:
        _, shape = chosen.get(id(x), (x, x.shape))
        pinned = (int(n) if isinstance(n, Integral) and int(n) >= 0 else 2 for n in shape)
        x = resized(x, [sizes[n] if isinstance(n, str) else at for n, at in zip(shape, pinned)])
        dynamic[x] = {axis: Dim.DYNAMIC for axis, n in enumerate(shape) if isinstance(n, str)}
        return x

    examples = pytree.tree_map_only(torch.Tensor, fitted, examples)
    return examples, dynamic.dynamic_shapes(model, *examples)
