"""Decoding with an exported key-value cache, against one pass of `transformers` without any."""

import pytest
from support import assert_close

import nncomp

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
huggingface = pytest.importorskip("nncomp.huggingface")


def tiny(kind, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 50}
    config = transformers.AutoConfig.for_model(kind, initializer_range=0.2, **sizes, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def test_decoding_past_a_sliding_window():
    model = tiny("mistral", num_attention_heads=4, num_key_value_heads=2, sliding_window=5)
    tokens = torch.randint(50, (1, 12))
    expected = model(tokens, use_cache=False).logits.detach()
    module = nncomp.compile(**huggingface.export_with_cache(model)).load()
    cache = [nncomp.empty([0 if n == "past" else n for n in x.shape]) for x in module.inputs[1:]]
    for start, stop in ((0, 3), (3, 4), (4, 11), (11, 12)):
        logits, *cache = module(tokens[:, start:stop].numpy(), *cache)
        assert_close(logits, expected[:, stop - 1])


def test_the_cache_as_a_state():
    model = tiny("llama", num_attention_heads=4, num_key_value_heads=2)
    tokens = torch.randint(50, (1, 9))
    expected = model(tokens, use_cache=False).logits.detach()
    options = huggingface.export_with_cache(model) | {"state": {"past_*": "present_*"}}
    session = nncomp.compile(**options).load().session()
    for start, stop in ((0, 3), (3, 4), (4, 9)):
        assert_close(session(tokens[:, start:stop].numpy()), expected[:, stop - 1])
    assert session.state["past_0"].shape == (1, 2, 9, 8)


def test_a_recurrent_state_is_refused():
    with pytest.raises(nncomp.NncompError, match=r"needs keys and values.*MambaForCausalLM"):
        huggingface.export_with_cache(tiny("mamba"))
