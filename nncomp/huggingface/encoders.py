"""Exports models that give one vector for each text or image."""

import inspect
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.export import Dim

from nncomp.huggingface import images, vocabulary
from nncomp.huggingface.exporting import Exported, Wishes, Wrapper, agree, exported, most_positions
from nncomp.huggingface.pooling import Pooling
from nncomp.huggingface.source import Source
from nncomp.runtime.errors import ModelError

_NO_LIMIT = 1 << 20


class _OnTexts(Wrapper):
    def __init__(self, model: Any, pooling: Pooling | None) -> None:
        super().__init__(model)
        self.pooling = pooling

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> dict[str, Tensor]:
        given = {"attention_mask": attention_mask, "token_type_ids": token_type_ids}
        taken = inspect.signature(self.model.forward).parameters
        result = self.model(input_ids=input_ids, **{x: given[x] for x in given if x in taken})
        if self.pooling is None:
            return {"logits": result.logits}
        return {"embeddings": self.pooling(result[0], attention_mask)}


class _OnImages(Wrapper):
    def __init__(self, model: Any, preprocessing: images.Preprocessing) -> None:
        super().__init__(model)
        self._preprocessing = preprocessing

    def forward(self, pixels: Tensor) -> dict[str, Tensor]:
        result = self.model(pixel_values=self._preprocessing.normalized(pixels))
        if "logits" in result:
            return {"logits": result.logits}
        pooled = result.get("pooler_output")
        return {"embeddings": result[0][:, 0] if pooled is None else pooled.flatten(1)}


def has_pooling(source: Source) -> bool:
    """Whether it is an embedding model of sentence-transformers."""
    modules = source.json("modules.json") if source.has("modules.json") else ()
    return any(x["type"].endswith(".Pooling") for x in modules)


def embedder(source: Source, _: Wishes) -> Exported:
    kind = transformers.AutoModel
    if source.config.model_type in transformers.MODEL_FOR_TEXT_ENCODING_MAPPING._model_mapping:
        kind = transformers.AutoModelForTextEncoding  # without a decoder
    model = source.model(kind, unused="pooler.")
    if model.main_input_name == "pixel_values":
        if any(name.startswith("pooler.") for name, _ in model.named_parameters()):
            model.pooler = None  # a checkpoint seldom has this layer, and more seldom a trained one
        return _on_images(source, model)
    own = source.json("config_sentence_transformers.json") or {}
    prefix = (own.get("prompts") or {}).get(own.get("default_prompt_name"), "")
    result = _on_texts(source, model, Pooling(source, prefix))
    result.settings["text"]["prefix"] = prefix
    return result


def text_classifier(source: Source, _: Wishes) -> Exported:
    model = source.model(transformers.AutoModelForSequenceClassification)
    return _with_labels(_on_texts(source, model, None), model.config)


def image_classifier(source: Source, _: Wishes) -> Exported:
    model = source.model(transformers.AutoModelForImageClassification)
    return _with_labels(_on_images(source, model), model.config)


def _with_labels(result: Exported, config: Any) -> Exported:
    independent = config.problem_type == "multi_label_classification" or config.num_labels == 1
    activation = "sigmoid" if independent else "softmax"
    result.settings["activation"] = "none" if config.problem_type == "regression" else activation
    result.settings["labels"] = [config.id2label[at] for at in range(config.num_labels)]
    return result


def _on_images(source: Source, model: Any) -> Exported:
    preprocessing = images.preprocessing_of(source)
    pixels = torch.zeros(2, *preprocessing.geometry["crop"], 3, dtype=torch.uint8)
    axes = {"pixels": {0: Dim("batch", min=1, max=_NO_LIMIT)}}
    graph = exported(_OnImages(model, preprocessing), {"pixels": pixels}, axes)
    return Exported({"main": graph}, {"image": preprocessing.geometry})


def _on_texts(source: Source, model: Any, pooling: Pooling | None) -> Exported:
    if (tokenizer := vocabulary.tokenizer_of(source)) is None:
        raise ModelError(f"{source.name} has no tokenizer; save one into the model's folder")
    own, cut = source.json("sentence_bert_config.json"), (source.json("tokenizer.json") or {})
    limits = (own or {}).get("max_seq_length"), tokenizer.model_max_length
    limit = min(next(filter(None, limits), _NO_LIMIT), _positions(model))
    if own is None and cut.get("truncation"):
        limit = min(limit, cut["truncation"]["max_length"])
    padding = (x for x in (model.config.pad_token_id, tokenizer.pad_token_id, 0) if x is not None)
    text = {"limit": limit, "cuts": own is not None or bool(cut.get("truncation"))}
    text |= {"truncation_side": tokenizer.truncation_side, "padding": next(padding)}
    files = vocabulary.stored_tokenizer(tokenizer, (own or {}).get("do_lower_case", False))

    def tokens_of(words: str) -> dict[str, Tensor]:
        words += tokenizer.eos_token or ""  # some classifiers read that token
        given = tokenizer([words] * 2, return_tensors="pt", return_attention_mask=True)
        names = ("input_ids", "attention_mask", "token_type_ids")
        return {name: given[name] for name in names if name in given}

    model.config.use_cache = False
    module, examples = _OnTexts(model, pooling), tokens_of("a b c d e")
    text["takes_padding"] = _ignores_padding(module, tokens_of("a"), text["padding"])
    # torch.export refuses a `length - 1` that may be 1. It also takes a batch to have two texts,
    # and so a decoder to pick out two end tokens.
    text["fewest"] = 2 if model.config.is_encoder_decoder else 1
    text["shortest"] = 3 if text["takes_padding"] else 1
    sizes = Dim("batch", min=1, max=_NO_LIMIT), Dim("length", min=text["shortest"], max=limit)
    graph = exported(module, examples, dict.fromkeys(examples, sizes))
    return Exported({"main": graph}, {"text": text}, files)


def _ignores_padding(module: _OnTexts, examples: dict[str, Tensor], padding: int) -> bool:
    """A convolution or a Fourier transform along the text reads it, whatever the mask says."""
    padded = {
        name: torch.nn.functional.pad(x, (0, 3), value=padding if name == "input_ids" else 0)
        for name, x in examples.items()
    }
    try:
        (alone,), (among_others,) = (module(**x).values() for x in (examples, padded))
    except Exception as error:
        raise ModelError(f"{type(module.model).__name__} cannot read text: {error}") from error
    return agree(among_others, alone, 1e-4)


def _positions(model: Any) -> int:
    """RoBERTa and its kin count positions from after that of padding."""
    tables = (x for name, x in model.named_modules() if name.endswith("position_embeddings"))
    skipped = next((x + 1 for y in tables if (x := getattr(y, "padding_idx", None))), 0)
    return most - skipped if (most := most_positions(model)) else _NO_LIMIT
