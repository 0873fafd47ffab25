"""Where an export alone is not eager PyTorch: 16-bit floats, state, attention and random ops."""

import copy
import math
import tomllib
from pathlib import Path

import numpy as np
import pytest
from support import assert_close, run_python
from torch_models import module_of

import nncomp
from nncomp.ir import evaluate, ops

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def compiled(model, *examples, **options):
    module = nncomp.compile(model, example_inputs=examples, **options).load()
    return lambda *inputs: torch.from_dlpack(module(*inputs))


def casts(x):
    stored = torch.zeros(x.shape, dtype=torch.float16)
    stored[:] = x
    rows = (
        *(x.half(), x.bfloat16(), (x.half().float() * 1.001).half(), x.half() * 3, stored),
        *(x.half().isinf(), x.long().bfloat16(), torch.full_like(stored, 0.1), x.half() == 0.1),
    )
    return torch.stack([row.float() for row in rows])


def comparisons(x):
    wide = (x.float() * 1.001).to(x.dtype).float()
    rows = x == 0.1, x >= 0.1, x != -10000, x * 3 > 0.3, x < torch.tensor(0.1), wide
    return torch.stack(rows)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [(casts, torch.float32), (comparisons, torch.float16), (comparisons, torch.bfloat16)],
)
def test_casts_and_comparisons_round(function, dtype):
    x = torch.tensor([0.1, 1.001, 257.0, -10000.0, 70001.0]).to(dtype)
    for run in (compiled(module_of(function), x), torch.compile(function, backend="nncomp")):
        torch.testing.assert_close(run(x), function(x), rtol=0, atol=0)


class Attends(nn.Linear):
    def forward(self, x):
        y = F.silu(super().forward(x))
        y = (y.float() * y.float().pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)
        return ((y @ y.mT).softmax(-1, dtype=torch.float32).to(x.dtype) @ y).float()


def test_a_16_bit_model_is_not_rounded_on_its_way():
    model, x = Attends(8, 8).bfloat16().eval(), torch.randn(2, 5, 8).bfloat16()
    graph = nncomp.load(model, example_inputs=x)
    assert not any(isinstance(y, ops.Cast) and y.to == "bfloat16" for y in graph.values)
    with torch.no_grad():
        assert_close(evaluate(graph, {"x": x})["output"], model.float()(x.float()))


class Stateful(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.weight, self.plain = step, nn.Parameter(torch.ones(3)), torch.ones(3)
        self.register_buffer("total", torch.ones(3))

    def forward(self, x):
        self.step(self, y := x * self.weight.data)
        return y * self.plain * self.total


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda m, y: setattr(y, "data", y.round()), r"test_torch_fidelity.py.*\.data"),
        (lambda m, y: setattr(m.weight, "data", -m.weight), r"\.data"),
        (lambda m, y: setattr(m.plain, "data", torch.zeros(3)), r"\.data"),
        (lambda m, y: m.weight.data.mul_(2), "weight"),
        (lambda m, y: m.plain.add_(1), "plain"),
    ],
)
def test_a_change_of_what_is_no_buffer_is_refused_and_not_made(step, message):
    model = Stateful(step).eval()
    before = copy.deepcopy(model)
    with pytest.raises(nncomp.NncompError, match=message):
        nncomp.load(model, example_inputs=torch.ones(3))
    for name in ("weight", "plain", "total"):
        assert torch.equal(getattr(model, name), getattr(before, name))


def test_a_write_through_data_is_followed():
    model, x = Stateful(lambda _, y: y.data.round_()).eval(), torch.tensor([0.2, 1.7, -3.4])
    assert_close(compiled(model, x)(x), model(x))


class Pair(nn.Module):
    def forward(self, a, b):
        return a.relu_() - b


def test_inputs_are_apart_and_stay_as_they_were():
    example, a, b = -torch.ones(3), torch.tensor([-1.0, 2, 3]), torch.ones(3)
    assert compiled(Pair().eval(), example, example)(a, b).tolist() == [-1, 1, 2]
    assert (a[0], example[0]) == (-1, -1)


def test_an_encoder_clears_the_padding_when_eager_does():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval(), torch.randn(2, 3, 8)
    masks = torch.tensor([[[0, 0, 1], [0, 0, 0]], [[1, 0, 0], [0, 0, 1]]]).bool()
    graph = nncomp.load(model, example_inputs={"src": x, "src_key_padding_mask": masks[0]})
    assert not model.layers[-1]._forward_hooks
    for mask in masks:
        inputs = {"src": x, "src_key_padding_mask": mask}
        with torch.no_grad():
            assert_close(evaluate(graph, inputs)["output"], model(**inputs))


class Call(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.training = function, False

    def forward(self, q, k, v, mask):
        return self.function(q, k, v, mask)


def test_a_mask_that_comes_with_is_causal_is_kept():
    model = Call(lambda *x: F.scaled_dot_product_attention(*x, is_causal=True))
    inputs = *torch.randn(3, 1, 2, 6, 8), (torch.arange(6) != 1).expand(1, 1, 6, 6).contiguous()
    assert_close(compiled(model, *inputs)(*inputs), model(*inputs))


@pytest.mark.parametrize(
    ("queries", "options"), [(1, {}), (40, {}), (2, {"passes": []}), (2, {"target": "cuda:sm_80"})]
)
def test_attention_gives_zeros_only_where_all_is_hidden(queries, options, request):
    if "target" in options:
        request.getfixturevalue("emulated_gpu")
    q, k, v = (torch.randn(5, 1, length, 8) for length in (queries, 300, 300))
    mask = torch.zeros(5, 1, queries, 300)
    q[0, 0, 0, 1] = k[1, 0, 299, 2] = mask[2, 0, 0, 7] = math.nan
    mask[3, 0, 0] = -math.inf
    model = Call(F.scaled_dot_product_attention)
    expected = model(q, k, v, mask)
    assert expected[:3, 0, 0].isnan().all()
    module = nncomp.compile(model, example_inputs=(q, k, v, mask), **options).load()
    assert_close(module(q, k, v, mask).numpy(), expected)


aten = torch.ops.aten


@pytest.mark.parametrize(
    ("kernel", "is_masked"),
    [
        (
            lambda q, k, v, _: aten._scaled_dot_product_flash_attention(
                q, k, v, 0, True, scale=0.3
            ),
            0,
        ),
        (lambda *x: aten._scaled_dot_product_efficient_attention(*x, False, 0, True, scale=0.3), 1),
        (lambda *x: aten._scaled_dot_product_cudnn_attention(*x, False, 0, True, scale=0.3), 1),
    ],
)
def test_the_attention_kernels_of_cuda(kernel, is_masked):
    q, k, v, mask = inputs = *torch.randn(3, 1, 2, 8, 8), torch.randn(1, 2, 8, 8)
    model, examples = Call(lambda *x: kernel(*x)[0]), tuple(x.to("meta") for x in inputs)
    graph = nncomp.load(model, example_inputs=examples)
    bias = mask * is_masked + torch.full((8, 8), -math.inf).triu(1)
    actual = evaluate(graph, dict(zip(("q", "k", "v", "mask"), inputs)))["output"]
    assert_close(actual, F.scaled_dot_product_attention(q, k, v, bias, scale=0.3))


def draws(x):
    n, weights = x.shape[0], torch.tensor([1.0, 0, 6, 3])
    return (
        *(torch.rand(n), torch.rand_like(x), torch.randn(n), torch.randn_like(x).half()),
        *(torch.randint(-3, 4, (n,)), torch.randint(5, (n,)), torch.randint_like(x, 2, 9)),
        *(torch.bernoulli(x * 0.3), x.clone().bernoulli_(0.8), x.clone().uniform_(-2, 5)),
        *(torch.normal(x, 2 * x), torch.normal(3.0, 0.5, (n,)), x.clone().normal_(1, 4)),
        *(x.clone().exponential_(2), x.clone().random_(7), F.dropout(x, 0.25, training=True)),
        *(F.dropout1d(x[:, None], 0.5, True), F.gumbel_softmax(weights.expand(n, 4))[:, 2]),
        *(torch.multinomial(weights, n, True), torch.multinomial(weights.expand(n, 4), 1)),
        *(torch.multinomial(weights.expand(n, 4), 2)[:, 1], torch.randperm(n)[::2]),
        *(torch.rand(n) - torch.rand(n), torch.rand(n, dtype=torch.bfloat16)),
    )


def test_random_ops_have_pytorchs_distributions():
    x = torch.ones(4000)
    module = nncomp.compile(module_of(draws), example_inputs=x).load(seed=0)
    torch.manual_seed(0)
    for first, second, expected in zip(module(x), module(x), draws(x), strict=True):
        first, second = torch.from_dlpack(first), torch.from_dlpack(second)
        assert (first.shape, first.dtype) == (expected.shape, expected.dtype)
        assert not torch.equal(first, second)
        ours, theirs = (np.sort(y.double().ravel()) for y in (first, expected))
        ranks = [np.searchsorted(y, theirs, "right") / y.size for y in (ours, theirs)]
        assert np.abs(ranks[0] - ranks[1]).max() < 0.06  # Kolmogorov and Smirnov's distance
    assert first.max() < 1


def test_an_unsupported_pytorch_is_named():
    from nncomp.frontend.torch.versions import SUPPORTED

    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert project["optional-dependencies"]["torch"][0].startswith(f"torch>={SUPPORTED[0]},<")
    script = """
        import torch, nncomp
        torch.__version__ = "2.11.0+cu130"
        try:
            nncomp.load(torch.nn.ReLU().eval(), example_inputs=torch.ones(1))
        except nncomp.NncompError as error:
            print(error)
    """
    assert "this is 2.11.0" in run_python(script)
