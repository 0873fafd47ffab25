"""Exports language models."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import transformers

from nncomp.huggingface import vocabulary
from nncomp.huggingface.decoder import decoder_functions
from nncomp.huggingface.exporting import Exported, Wishes, most_positions
from nncomp.huggingface.source import Source
from nncomp.runtime.errors import ModelError

_TEXTS, _TEXT_LENGTH = 32, 192  # that a model writes for its own calibration


def causal(source: Source, wishes: Wishes) -> Exported:
    model = source.model(transformers.AutoModelForCausalLM)
    samples = list(_own_samples(model, wishes)) if wishes.needs_calibration else None
    return dataclasses.replace(_exported(source, model, None, wishes), calibration=samples)


def encoder_decoder(source: Source, wishes: Wishes) -> Exported:
    model = source.model(transformers.AutoModelForSeq2SeqLM)
    exported = _exported(source, model, torch.tensor([[2, 7, 1, 8, 2, 8, 1]]), wishes)
    own = model.generation_config
    start = own.bos_token_id if own.decoder_start_token_id is None else own.decoder_start_token_id
    if not isinstance(start, int):
        raise ModelError(f"{source.name} has no decoder_start_token_id; add it to config.json")
    exported.settings["decoder_start"] = [start]
    return exported


def _exported(source: Source, model: Any, example: Any, wishes: Wishes) -> Exported:
    limit, tokenizer = most_positions(model), vocabulary.tokenizer_of(source)
    files = vocabulary.stored_tokenizer(tokenizer)
    settings = {
        "generation": vocabulary.generation_settings(model),
        "text": vocabulary.chat_settings(tokenizer),
        "vocabulary": len(model.get_input_embeddings().weight),
        "limit": limit,
    }
    functions, settings["takes_padding"] = decoder_functions(model, example, limit, wishes)
    return Exported(functions, settings, files)


def _own_samples(model: Any, wishes: Wishes) -> Iterator[dict[str, np.ndarray]]:
    """Texts that the model writes itself, each from a random token. They are seeded."""
    random, length = (
        torch.Generator().manual_seed(0),
        min(_TEXT_LENGTH, most_positions(model) or _TEXT_LENGTH),
    )
    size, cache = len(model.get_input_embeddings().weight), transformers.DynamicCache()
    columns = [torch.randint(size, (_TEXTS, 1), generator=random)]
    while len(columns) < length:
        wishes.progress("write calibration text", len(columns), length)
        with torch.no_grad():
            logits = model(columns[-1], cache=cache, use_cache=True).logits[:, -1, :size]
        columns.append(torch.multinomial(logits.softmax(1), 1, generator=random))
    for texts in torch.cat(columns, 1).split(4):
        yield {
            "tokens": texts.numpy(),
            "parents": np.zeros(len(texts), np.int64),
            "wanted": np.arange(length),
            "slots": np.zeros((1, 0), np.int32),
        }
