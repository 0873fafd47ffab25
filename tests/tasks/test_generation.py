"""What a user does with one small chat model, from Python and from the command line."""

import io
import json
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from pretrained import SIZES, TEMPLATE, byte_tokenizer, continuation, saved
from support import run_python

import nncomp
from nncomp import NncompError, tasks
from nncomp.tasks.cache import Cache

PROMPT, LIMIT = [7, 99, 14, 200, 5], 700


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("llama"), byte_tokenizer(chat_template=TEMPLATE)
    sizes = {"intermediate_size": 48, "num_key_value_heads": 2, "max_position_embeddings": LIMIT}
    oracle = saved(folder, "AutoModelForCausalLM", "llama", tokenizer, **SIZES, **sizes)
    nncomp.compile(folder).save(path := folder / "chat.nnc")
    return oracle, str(path)


@pytest.fixture
def model(built):
    return tasks.load(built[1])


@pytest.fixture
def calls(monkeypatch):
    """The shape of the tokens of each native call."""
    seen, run = [], Cache._run
    monkeypatch.setattr(
        Cache, "_run", lambda self, f, x, *rest: seen.append(np.shape(x)) or run(self, f, x, *rest)
    )
    return seen


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 1.7},
        {"repetition_penalty": 0.6},
        {"no_repeat_ngram_size": 1, "suppress_tokens": list(range(100, 250))},
        {"eos_token_id": list(range(1, 60)), "min_new_tokens": 4},
        {"num_beams": 4},
        {"num_beams": 3, "eos_token_id": list(range(1, 9)), "length_penalty": 0.3},
        {"num_beams": 3, "eos_token_id": list(range(1, 9)), "early_stopping": True},
        {"num_beams": 2, "no_repeat_ngram_size": 2, "forced_eos_token_id": 1},
    ],
    ids=str,
)
def test_options_mean_what_they_do_in_transformers(built, model, options):
    expected = continuation(built[0], PROMPT, max_new_tokens=20, **options)
    assert model.generate(PROMPT, max_new_tokens=20, **options).tokens == expected


def test_a_prompt_longer_than_one_call(built, model):
    prompt = np.random.default_rng(0).integers(3, 259, 600).tolist()
    expected = continuation(built[0], prompt, max_new_tokens=5)
    assert model.generate(prompt, max_new_tokens=5).tokens == expected
    assert len(model.generate(prompt, ignore_eos=True).tokens) == LIMIT - 600


@pytest.mark.parametrize("options", [{"top_k": 5}, {"top_k": 0, "top_p": 0.3}])
def test_sampling_follows_the_distribution(model, options):
    chances = np.exp(model.logits(PROMPT)[-1].astype(np.float64) / 0.7)
    order, chances = np.argsort(-chances), np.sort(chances / chances.sum())[::-1]
    count = options["top_k"] or 1 + np.searchsorted(np.cumsum(chances), options["top_p"])
    drawn = model.generate([PROMPT] * 800, max_new_tokens=1, temperature=0.7, seed=1, **options)
    counts = np.bincount([x.tokens[0] for x in drawn], minlength=len(order))[order]
    assert not counts[count:].any()
    assert np.abs(counts[:count] / 800 - chances[:count] / chances[:count].sum()).max() < 0.05


def test_a_seed_repeats(model):
    a, b, c = (model.generate("Hi", max_new_tokens=9, temperature=1, seed=x) for x in (1, 1, 2))
    assert a == b != c


def test_a_stream_adds_up_and_never_shows_a_stop_string(model):
    options = {"max_new_tokens": 60, "ignore_eos": True}
    whole = model.generate("Hello", **options)
    stop = next(x for at in range(4, 50) if (x := whole.text[at : at + 2]).isascii())
    for stops, text, reason in (
        ([], whole.text, "length"),
        ([stop], whole.text.split(stop)[0], "stop"),
    ):
        pieces = list(model.stream("Hello", stop_strings=stops, **options))
        assert "".join(x.text for x in pieces) == text
        assert [x.token for x in pieces] == whole.tokens[: len(pieces)]
        assert pieces[-1].finish_reason == reason


def test_a_finished_sequence_stops_costing(model, calls):
    prompts = [PROMPT, PROMPT[:2]]
    end = model.generate(PROMPT, max_new_tokens=3).tokens[-1]
    alone = [model.generate(x, max_new_tokens=8, eos_token_id=end) for x in prompts]
    calls.clear()
    assert model.generate(prompts, max_new_tokens=8, eos_token_id=end) == alone
    assert calls == [(1, 2), (1, 5), *[(2, 1)] * 2, *[(1, 1)] * 5]


def test_a_chat_reads_only_what_is_new(built, model, calls):
    messages = [{"role": "user", "content": "word " * 20}]
    for turn in range(12):  # enough for the log to be compacted
        messages[1:] = [{"role": "user", "content": f"{turn} more " * 6}]
        tokens = byte_tokenizer(chat_template=TEMPLATE).apply_chat_template(messages)["input_ids"]
        calls.clear()
        expected = continuation(built[0], tokens, max_new_tokens=4)
        assert model.generate(messages, max_new_tokens=4).tokens == expected
        assert (calls[0][1] == len(tokens)) if not turn else (calls[0][1] < len(tokens) - 100)


def test_threads_share_a_model(model):
    prompts = ["common start " * 6 + str(n) * n for n in range(12)]
    expected = [pickle.loads(pickle.dumps(model)).generate(x, max_new_tokens=12) for x in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda x: model.generate(x, max_new_tokens=12), prompts)) == expected


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("x" * (LIMIT + 1), {}, "701 tokens, and the model takes 700"),
        ("", {}, "empty"),
        ([5, 259], {}, "no token 259"),
        (3.5, {}, "a prompt is a string"),
        ([{"content": "x"}], {}, 'has a "role"'),
        ("\udc80", {}, "not valid Unicode"),
        ("x", {"temprature": 1}, "temperature"),
        ("x", {"top_p": 2}, "from 0 to 1"),
        ("x", {"num_beams": 2, "temperature": 1}, "does not sample"),
    ],
    ids=range(9),
)
def test_bad_requests(model, prompt, options, cause):
    with pytest.raises(NncompError, match=cause):
        model.generate(prompt, **options)


def test_a_template_cannot_leave_its_sandbox():
    from nncomp.tasks.chat import render

    with pytest.raises(NncompError, match="unsafe"):
        render("{{ messages.__class__.__mro__ }}", [], {})


def test_it_needs_neither_torch_nor_the_compiler(built):
    run_python(
        "import sys; from nncomp import tasks\n"
        f"tasks.load({built[1]!r}).generate('x', max_length=3)\n"
        "assert not {'torch', 'transformers', 'llvmlite', 'onnx'} & set(sys.modules)"
    )


def test_the_command(built, model, command, monkeypatch):
    def expected(text, count=9):
        return model.generate([{"role": "user", "content": text}], max_new_tokens=count).text

    from nncomp.cli.texts import shown

    generate = "generate", built[1], "--max-new-tokens", "9"
    assert command(*generate, "a\nb") == (0, shown(expected("a\nb")) + "\n")
    assert command(*generate, "a", "--raw")[1][:-1] == shown(
        str(model.generate("a", max_length=10))
    )
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfa\r\nb\r\n")))
    assert command(*generate)[1][:-1] == shown(expected("a\nb"))
    Path("in.txt").write_text("one\nanother\n\n")
    lines = command(*generate, "--lines", "-f", "in.txt")[1].splitlines()
    assert [json.loads(x)["text"] for x in lines] == [expected("one"), expected("another")]
    Path("in.txt").write_text("one", "utf-16")
    assert "not UTF-8" in command(*generate, "-f", "in.txt")[0]
    assert "compiled for `generate`" in command("embed", built[1])[0]
    assert shown("\x1b[2J\x9b\n") == "\\x1b[2J\\x9b\n"
