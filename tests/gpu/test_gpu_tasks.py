"""`nncomp.tasks` on a GPU."""

import pytest
from pretrained import SIZES, continuation, saved, torch

import nncomp
from nncomp import tasks
from nncomp.tools.samples import relative_error

LLAMA = SIZES | {"num_hidden_layers": 1, "num_key_value_heads": 2, "intermediate_size": 32}


def test_it_generates_transformers_tokens(any_gpu, tmp_path):
    oracle = saved(tmp_path, "AutoModelForCausalLM", "llama", **LLAMA | {"vocab_size": 40})
    model = tasks.load(nncomp.compile(tmp_path, "cuda"))
    tokens, graphs = [], []
    for piece in model.stream([7, 9], max_new_tokens=9):
        tokens.append(piece.token)
        graphs.append(any_gpu and any_gpu.calls.count("cuGraphInstantiateWithFlags"))
    assert tokens == continuation(oracle, [7, 9], max_new_tokens=9)
    assert graphs[4] == graphs[8]  # the table and the outputs take turns in a few buffers
    results = model.generate(prompts := [[7, 9], [5]], max_new_tokens=2)
    assert [x.tokens for x in results] == [
        continuation(oracle, x, max_new_tokens=2) for x in prompts
    ]


@pytest.mark.gpu
@pytest.mark.parametrize(("quantize", "most_error"), [(None, 5e-3), ("int8", 0.03), ("int4", 0.2)])
def test_narrow_weights(real_gpu, quantize, most_error, tmp_path):
    sizes = LLAMA | {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.05}
    oracle = saved(tmp_path, "AutoModelForCausalLM", "llama", **sizes)
    model = tasks.load(nncomp.compile(tmp_path, "cuda", precision="float16", quantize=quantize))
    tokens = [7, 9, *model.generate([7, 9], max_new_tokens=6, ignore_eos=True).tokens]
    expected = oracle(torch.tensor([tokens])).logits[0].numpy()
    assert relative_error(logits := model.logits(tokens), expected) < most_error
    assert (logits[1:-1].max(1) - logits[range(1, 7), tokens[2:]]).max() < 0.02
