"""PyTorch's own rules for writing an op in simpler ones. What has a converter stays whole."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from nncomp.frontend.torch.call import CONVERTERS, converter_in

# An export keeps these whole, and PyTorch can write them in ops that have converters.
_BEYOND_THE_DEFAULTS = """_addmm_activation addmv dist native_dropout narrow_copy permute_copy
    unbind_copy view_copy tril_indices triu_indices native_batch_norm
    _native_batch_norm_legit_functional _batch_norm_no_update new_empty_strided"""


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    further = [getattr(torch.ops.aten, name) for name in _BEYOND_THE_DEFAULTS.split()]
    rules = [
        *torch.export.default_decompositions().items(),
        *torch._decomp.get_decompositions(further).items(),
    ]
    return {
        op: rule
        for op, rule in rules
        if not converter_in(CONVERTERS, op) and "max_unpool" not in str(op)  # see `tracing`
    }
