"""Each family of language models gives transformers' tokens."""

import numpy as np
import pytest
from pretrained import SIZES, continuation, saved, torch
from support import assert_close

import nncomp
from nncomp import NncompError, tasks
from nncomp.tools.samples import relative_error

GROUPED = {"intermediate_size": 48, "num_key_value_heads": 2}
CAUSAL = {
    "qwen2": GROUPED,
    "qwen3": GROUPED | {"head_dim": 12},
    "gemma2": GROUPED | {"head_dim": 8, "sliding_window": 6, "attn_logit_softcapping": 2.0},
    "phi3": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "gpt2": {},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 5},
}
PROMPTS = [[7, 99, 14, 200, 5, 31, 8, 77, 120], [40], [9, 8, 7]]


def check_tokens(model, compiled):
    for beams in (1, 3):
        options = {"max_new_tokens": 9, "num_beams": beams}
        expected = [continuation(model, x, **options) for x in PROMPTS]
        assert [x.tokens for x in compiled.generate(PROMPTS, **options)] == expected
        assert compiled.generate(PROMPTS[0], **options).tokens == expected[0]


@pytest.mark.parametrize("kind", CAUSAL)
def test_causal(kind, tmp_path):
    model = saved(tmp_path, "AutoModelForCausalLM", kind, **SIZES | CAUSAL[kind])
    check_tokens(model, compiled := tasks.load(nncomp.compile(tmp_path)))
    assert_close(compiled.logits(PROMPTS[0]), model(torch.tensor(PROMPTS[:1])).logits[0])


def test_each_prompt_of_a_batch_runs_to_the_limit_and_longrope_ends_it_early(tmp_path):
    from nncomp.huggingface import export_with_cache

    factors = {"short_factor": [1.0] * 4, "long_factor": [2.0, 3.0, 4.0, 5.0]}
    options = {"rope_parameters": {"rope_type": "longrope", **factors}, "eos_token_id": None}
    options |= {"original_max_position_embeddings": 12, "max_position_embeddings": 48}
    model = saved(tmp_path, "AutoModelForCausalLM", "phi3", **SIZES | GROUPED | options)
    compiled = tasks.load(nncomp.compile(tmp_path))
    for beams in (1, 3):
        expected = [continuation(model, x, max_length=12, num_beams=beams) for x in PROMPTS]
        assert [x.tokens for x in compiled.generate(PROMPTS, num_beams=beams)] == expected
    with pytest.raises(NncompError, match="the model takes 12"):
        compiled.generate([5] * 13)
    module = nncomp.compile(**export_with_cache(model), state={"past_*": "present_*"}).load()
    session, tokens = module.session(), torch.arange(3, 17)[None]
    session(tokens[:, :11])
    assert_close(session(tokens[:, 11:12]), model(tokens[:, :12]).logits[:, -1])
    with pytest.raises(NncompError, match="read them with an empty cache"):
        session(tokens[:, 12:13])
    session.reset()
    session(tokens[:, :13])
    assert_close(session(tokens[:, 13:]), model(tokens).logits[:, -1])


def test_an_encoder_and_a_decoder(tmp_path):
    sizes = SIZES | {"d_ff": 48, "d_kv": 8, "num_decoder_layers": 2, "decoder_start_token_id": 0}
    model = saved(tmp_path, "AutoModelForSeq2SeqLM", "t5", initializer_factor=2.0, **sizes)
    check_tokens(model, compiled := tasks.load(nncomp.compile(tmp_path)))
    expected = model(torch.tensor(PROMPTS[:1]), labels=torch.tensor(PROMPTS[2:])).logits[0]
    assert_close(compiled.logits(PROMPTS[0], PROMPTS[2]), expected)


WIDE = SIZES | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
WIDE |= {"initializer_range": 0.05, "tie_word_embeddings": True, "max_position_embeddings": 300}


@pytest.mark.parametrize(
    ("quantize", "most_error", "bytes_each"),
    [(None, 1e-5, 2), ("int8", 0.04, 1.1), ("int4", 0.2, 0.7)],
)
def test_narrow_weights(quantize, most_error, bytes_each, tmp_path):
    model = saved(tmp_path, "AutoModelForCausalLM", "llama", stored="bfloat16", **WIDE)
    artifact = nncomp.compile(tmp_path, quantize=quantize)
    (weights,) = artifact._weights.values()
    assert sum(x.nbytes for x in weights) < 1.1 * bytes_each * model.num_parameters()
    tokens = np.random.default_rng(0).integers(3, 259, 290)
    compiled, expected = tasks.load(artifact), model(torch.tensor(tokens[None])).logits[0].numpy()
    assert relative_error(compiled.logits(tokens), expected) < most_error
    cache = {x.dtype.name for x in compiled.module.states if x.name != "slots"}
    assert cache == {"float16" if quantize else "float32"}
    if not quantize:  # more keys than one split holds
        options = {"max_new_tokens": 6, "min_new_tokens": 6}
        expected = continuation(model, tokens.tolist(), **options)
        assert compiled.generate(tokens, **options).tokens == expected


@pytest.mark.parametrize(
    ("kind", "auto", "task", "cause"),
    [
        ("mamba", "AutoModelForCausalLM", None, "where nncomp needs keys and values"),
        ("mixtral", "AutoModelForCausalLM", None, "a mixture of experts"),
        ("bert", "AutoModelForQuestionAnswering", None, "nncomp has no task for that"),
        ("bert", "AutoModel", "transcribe", "cannot transcribe; its tasks: "),
        ("bert", "AutoModel", "classify", "was not trained for this task"),
        ("bert", "AutoModel", "embedd", "embed"),
        ("bert", "AutoModel", None, "has no tokenizer"),
    ],
)
def test_what_cannot_be_done_is_refused(kind, auto, task, cause, tmp_path):
    saved(tmp_path, auto, kind, intermediate_size=48, **SIZES)
    with pytest.raises(NncompError, match=cause):
        nncomp.compile(tmp_path, task=task)


def test_a_models_own_code_is_not_run(tmp_path):
    config = '{"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}'
    (tmp_path / "config.json").write_text(config)
    (tmp_path / "mine.py").write_text("raise SystemExit")
    with pytest.raises(NncompError, match="brings code of its own"):
        nncomp.compile(tmp_path)


def test_names_that_lead_nowhere(monkeypatch, tmp_path):
    with pytest.raises(NncompError, match="write hf://org/name"):
        nncomp.compile("org/name")
    with pytest.raises(NncompError, match=r"no config\.json"):
        nncomp.compile(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(NncompError, match="check the network"):
        nncomp.compile("hf://org/name")
