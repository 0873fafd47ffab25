"""Takes a model's tokenizer, chat template and generation settings."""

from typing import Any

import tokenizers
import transformers

from nncomp.huggingface.source import Source
from nncomp.runtime.errors import InputError, ModelError
from nncomp.tasks.options import FIELDS, options_of
from nncomp.tasks.task import TOKENIZER

_TOKENIZER_FILES = (TOKENIZER, "vocab.txt", "vocab.json", "tokenizer.model", "spiece.model")
# Settings that would change the tokens, with the values at which they do nothing.
_NOT_BUILT = {
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "top_h": None,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "sequence_bias": None,
    "guidance_scale": 1,
    "num_beam_groups": 1,
    "watermarking_config": None,
}


def tokenizer_of(source: Source) -> Any:
    """None if it has none; transformers would make up an empty one."""
    has_one = any(map(source.has, _TOKENIZER_FILES))
    return source.load(transformers.AutoTokenizer) if has_one else None


def stored_tokenizer(tokenizer: Any, lower_case: bool = False) -> dict[str, bytes]:
    """As a file to attach, which neither pads nor cuts."""
    if tokenizer is None:
        return {}
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelError(
            f"the model's {type(tokenizer).__name__} has no form in the library `tokenizers`; "
            "compile a folder without its files, and give token ids"
        )
    copy = tokenizers.Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
    copy.no_padding()
    copy.no_truncation()
    if lower_case:
        steps = [tokenizers.normalizers.Lowercase(), *filter(None, [copy.normalizer])]
        copy.normalizer = tokenizers.normalizers.Sequence(steps)
    return {TOKENIZER: copy.to_str().encode()}


def chat_settings(tokenizer: Any) -> dict[str, Any]:
    if not (template := tokenizer and tokenizer.chat_template):
        return {}
    return {
        "chat_template": template.get("default") if isinstance(template, dict) else template,
        "special_tokens": tokenizer.special_tokens_map,
    }


def generation_settings(model: Any) -> dict[str, Any]:
    given = {name: x for name, x in model.generation_config.to_dict().items() if x is not None}
    advice = "remove it from generation_config.json, in a copy of the model's folder"
    for name in _NOT_BUILT.keys() & given.keys():
        if given[name] != _NOT_BUILT[name]:
            raise ModelError(f"the model generates with {name}, which nncomp lacks; {advice}")
    settings = {name: x for name, x in given.items() if name in FIELDS}
    try:
        options_of(settings, {})
    except InputError as error:
        raise ModelError(f"of the model's own settings, {error}; {advice}") from None
    return settings
