"""Exports a causal language model of `transformers` with its key-value cache."""

from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer

from nncomp.huggingface.exporting import longrope_length
from nncomp.runtime.errors import ModelError


class _WithCache(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, input_ids: torch.Tensor, past: list[torch.Tensor]) -> dict[str, Any]:
        if edge := longrope_length(self.model):
            kept = torch.scalar_tensor(past[0].shape[2], dtype=torch.long)
            fits = (kept == 0) | (kept > edge) | (kept + input_ids.shape[1] <= edge)
            problem = f"LongRoPE changes all keys past {edge} tokens; read them with an empty cache"
            torch._assert_async(fits, problem)
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
        logits = self.model(input_ids, past_key_values=cache, use_cache=True, logits_to_keep=1)[0]
        present = [x for layer in cache.layers for x in (layer.keys, layer.values)]
        return {"logits": logits[:, -1], "present": present}


def _example_cache(model: Any) -> list[torch.Tensor]:
    with torch.no_grad():
        result = model(torch.zeros(1, 3, dtype=torch.long), use_cache=True)
    cache = getattr(result, "past_key_values", result)
    layers = getattr(cache, "layers", [cache])
    for layer in layers:
        if not isinstance(layer, DynamicLayer) or layer.keys is None:
            raise ModelError(
                "export_with_cache needs keys and values for each layer, "
                f"and {type(model).__name__} keeps none in its {type(layer).__name__}"
            )
    return [x.contiguous() for layer in layers for x in (layer.keys, layer.values)]


def export_with_cache(model: Any) -> dict[str, Any]:
    """Arguments for `nncomp.compile`, whose one artifact both reads a prompt and decodes.

    Its inputs are `input_ids`, [1, length], and `past_0`, `past_1` and so on: each layer's keys and
    values, [1, heads, past, width], with `past` 0 at first. Its outputs are the last position's
    `logits`, and `present_0` and so on, which are the next call's `past`.
    """
    examples = _example_cache(model)
    limit = getattr(model.config, "max_position_embeddings", None)
    length, past = (
        torch.export.Dim("length", min=1, max=limit),
        torch.export.Dim("past", min=0, max=limit),
    )
    return {
        "model": _WithCache(model),
        "example_inputs": (torch.zeros(1, 2, dtype=torch.long), examples),
        "dynamic_shapes": ({1: length}, [{2: past}] * len(examples)),
    }
