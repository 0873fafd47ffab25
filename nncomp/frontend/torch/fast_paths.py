"""Gives an export the results of a path that eager PyTorch takes only in inference."""

from typing import Any

import torch


def _clear_padding(layer: Any, _: Any, keywords: dict[str, Any], y: torch.Tensor) -> Any:
    """The fast path leaves out the padded positions, if they all come last, and gives zeros."""
    mask = keywords.get("src_key_padding_mask")
    if mask is None or keywords.get("src_mask") is not None or y.ndim != 3:
        return None
    padded = mask != 0
    comes_last = ((padded.cumsum(1) > 0) == padded).all()
    return y.masked_fill((padded & comes_last).unsqueeze(2), 0)


def follow_fast_paths(model: torch.nn.Module) -> None:
    """This adds hooks to the module, which `left_unchanged` takes away again."""
    for part in model.modules() if torch.backends.mha.get_fastpath_enabled() else ():
        is_encoder = isinstance(part, torch.nn.TransformerEncoder)
        if is_encoder and getattr(part, "use_nested_tensor", False):
            part.layers[-1].register_forward_hook(_clear_padding, with_kwargs=True)
