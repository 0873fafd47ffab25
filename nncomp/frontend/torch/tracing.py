"""Changes what a few ops become while PyTorch traces them to pure ATen ops.

It would decompose the resizes and the margin losses before any converter saw them, and those
decompositions differ from its kernels: they pick other pixels, and count other terms. For as
long as it traces, its tables of Python kernels have these entries in place of its own.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dynamo.convert_frame import compile_lock
from torch._prims_common import suggest_memory_format

from nncomp.frontend.torch.decompositions import decompositions

aten = torch.ops.aten
_RESIZES = [
    *(f"{x}{rank}d" for x in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *(f"upsample_{x}" for x in ("linear1d", "bilinear2d", "trilinear3d", "bicubic2d")),
]
_KEYS = DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd


def _resize(op: Any, x: torch.Tensor, size: Any, *options: Any) -> torch.Tensor:
    """The `vec` overload. PyTorch's own kernel for it would make dynamic sizes static."""
    *corners, scales = options
    size = upsample_compute_output_size(x.shape, size, scales)
    return op.default(x, size, *corners, *(scales or ()))


def _unpool(x: torch.Tensor, indices: torch.Tensor, size: Any, *_: Any) -> torch.Tensor:
    """PyTorch's decomposition lets an index reach the next plane, and loses the memory format."""
    first = x.ndim - len(size)
    planes = x.new_zeros((*x.shape[:first], *size))
    y = planes.flatten(first).scatter(-1, indices.flatten(first), x.flatten(first)).view_as(planes)
    return y.contiguous(memory_format=suggest_memory_format(x)) if first == len(size) == 2 else y


def _assert_factored(info: torch.Tensor, name: str, is_matrix: bool) -> None:
    problem = "not positive definite" if "cholesky" in name else "singular"
    aten._assert_async.msg((info == 0).all(), f"{name}: a matrix is {problem}")


def _resize_gradient(name: str, gradient: torch.Tensor, _: Any, shape: Any, *__: Any) -> Any:
    keeps = name.endswith(("nearest2d", "exact2d", "bilinear2d", "trilinear3d"))
    layout = suggest_memory_format(gradient) if keeps else torch.contiguous_format
    return torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=layout)


def _kernels(exports: bool) -> Iterator[tuple[Any, dict[DispatchKey, Callable[..., Any]]]]:
    """An op that stays whole needs the shape of its gradient, which PyTorch lacks for most."""
    for name in _RESIZES:
        op, backward = getattr(aten, name), getattr(aten, f"{name}_backward")
        yield op.default, {}
        yield op.vec, dict.fromkeys(_KEYS, functools.partial(_resize, op))
        yield backward.default, {DispatchKey.Meta: functools.partial(_resize_gradient, name)}
    for op in aten.multi_margin_loss, aten.multilabel_margin_loss_forward:
        yield op.default, {}
    for op in aten.multi_margin_loss_backward, aten.multilabel_margin_loss_backward:
        yield op.default, {DispatchKey.Meta: lambda _, x, *__: x.new_empty(x.shape)}
    for op in aten.max_unpool2d, aten.max_unpool3d:
        yield op.default, dict.fromkeys(_KEYS, _unpool)
    if exports:  # an artifact cannot raise a LinAlgError
        yield aten._linalg_check_errors.default, dict.fromkeys(_KEYS, _assert_factored)


@contextlib.contextmanager
def keeping_ops_whole(exports: bool = False) -> Iterator[None]:
    decompositions()  # PyTorch lists its composite ops once, and must not find these kernels then
    with compile_lock:  # only tracing reads these tables
        saved = {}
        try:
            for op, kernels in _kernels(exports):
                saved[op] = op.py_kernels
                op.py_kernels = {
                    key: x for key, x in saved[op].items() if key not in _KEYS
                } | kernels
                op._dispatch_cache.clear()
            yield
        finally:
            for op, kernels in saved.items():
                op.py_kernels = kernels
                op._dispatch_cache.clear()
