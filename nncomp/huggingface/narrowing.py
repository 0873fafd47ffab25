"""Stores a decoder's matrices in 16 bits, since decoding waits for memory.

Most models were trained or published in 16 bits, and then nothing is lost.
"""

from typing import Any

import numpy as np
import torch

from nncomp.ir import ops
from nncomp.ir.value import Value
from nncomp.passes.weight_only_quantization import FEWEST_WEIGHTS
from nncomp.runtime.dtypes import numpy_dtype

_AT_ONCE = 1 << 20  # numbers that are compared


def take_narrow_weights(model: Any, may_round: bool) -> dict[int, Value]:
    """The model cannot run afterwards, only be traced: each such matrix is replaced with memory
    that was never touched. The result is keyed by that memory's address."""
    taken: dict[int, Value] = {}
    for weights in model.parameters():
        is_large = weights.ndim == 2 and weights.numel() >= FEWEST_WEIGHTS
        if is_large and (data := _narrowed(weights.data, may_round)) is not None:
            weights.data = torch.empty_like(weights)
            taken[weights.data_ptr()] = ops.Widen(ops.Constant(data))
    return taken


def _narrowed(weights: torch.Tensor, may_round: bool) -> np.ndarray | None:
    parts = weights.reshape(-1).split(_AT_ONCE)
    for name in ("bfloat16", "float16"):
        dtype = getattr(torch, name)
        if may_round and name == "float16":
            fits = all(_is_close(x.to(dtype).float(), x) for x in parts)
        else:
            fits = all(torch.equal(x.to(dtype).float(), x) for x in parts)
        if fits:
            return np.asarray(weights.to(dtype).view(torch.int16).numpy().view(numpy_dtype(name)))
    return None


def _is_close(rounded: torch.Tensor, exact: torch.Tensor) -> bool:
    """Far closer than int8 comes. Weights may be too large or too small for float16."""
    return bool((rounded - exact).norm() <= 5e-4 * exact.norm())
