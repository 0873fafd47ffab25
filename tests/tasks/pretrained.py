"""Small seeded models, saved as transformers saves them."""

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>"}
VOCABULARY = len(SPECIAL) + 256
TEMPLATE = "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>{% endfor %}<s>assistant: "
SIZES = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "eos_token_id": 1,
    "bos_token_id": 2,
}


def byte_tokenizer(**options):
    """A token for each byte."""
    letters = [*SPECIAL.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({x: n for n, x in enumerate(letters)}, []))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **SPECIAL, **options)


def saved(folder, auto, kind, tokenizer=None, stored="float32", **options):
    """The model, whose weights are those that the folder holds."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{"initializer_range": 0.2} | options)
    getattr(transformers, auto).from_config(config).to(getattr(torch, stored)).save_pretrained(
        folder
    )
    if tokenizer:
        tokenizer.save_pretrained(folder)
    model = getattr(transformers, auto).from_pretrained(folder, dtype=torch.float32)
    return model.eval().requires_grad_(False)


def continuation(model, prompt, **options):
    tokens = torch.tensor([prompt])
    whole = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)[0].tolist()
    return whole[1 if model.config.is_encoder_decoder else len(prompt) :]
