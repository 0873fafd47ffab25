"""Buffers that a module writes become states. The oracle is the module, called as often."""

import copy

import pytest
from support import assert_close, lowered

import nncomp

torch = pytest.importorskip("torch")
nn = torch.nn


class Cache(nn.Module):
    def __init__(self, step, dtype=torch.float32):
        super().__init__()
        self.step, self.training = step, False
        self.register_buffer("rows", torch.zeros(2, 4096, 4, dtype=dtype), persistent=False)
        self.register_buffer("total", torch.arange(4, dtype=dtype))
        self.register_buffer("position", torch.tensor(0))

    def forward(self, x):
        return self.step(self, x)


def accumulate(m, x):
    m.total.add_(x.sum((0, 1)))
    return x * m.total


def reassign(m, x):
    before, m.total = m.total, m.total * 0.5 + x[0, 0]
    return before + m.total


def through_a_view(m, x):
    nn.functional.dropout(m.total, training=False)[1:3].mul_(x[0, 0, :2])
    return m.total + 0


def index_copy(m, x):
    m.rows.index_copy_(1, m.position + torch.arange(x.shape[1]), x)
    m.position += x.shape[1]
    return m.rows[:, :16] * 2


def index_put(m, x):
    m.rows[:, m.position + torch.arange(x.shape[1])] = x
    m.position.add_(x.shape[1])
    return m.rows[:, :16] * 2


def narrow(m, x):
    start = m.position.item()
    torch._check(start >= 0)
    torch._check(start + 3 <= 4096)
    m.rows[:, start : start + 3] = x
    m.position.add_(3)
    return m.rows[:, :16] * 2


def example(seed, dtype=torch.float32):
    return torch.randn(2, 3, 4, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize(
    "step", [accumulate, reassign, through_a_view, index_copy, index_put, narrow]
)
def test_a_session_follows_the_module(step):
    model = Cache(step)
    graph, untouched = nncomp.load(model, example_inputs=example(0)), Cache(step)
    for name, buffer in model.named_buffers():
        assert torch.equal(buffer, untouched.get_buffer(name))
    assert max(x.bytes for x in lowered(graph).main.all_steps) < model.rows.nbytes / 8
    session = nncomp.compile(graph).load().session()
    for seed in range(3):
        assert_close(session(example(seed)), model(example(seed)).numpy())
    assert session.state
    for name, tensor in session.state.items():
        assert_close(tensor, model.get_buffer(name).numpy())


def test_a_buffer_of_16_bits_is_rounded_after_each_call():
    model = Cache(accumulate, torch.bfloat16)
    session = nncomp.compile(model, example_inputs=example(0, torch.bfloat16)).load().session()
    assert torch.equal(torch.from_dlpack(session.state["total"]), model.total)
    session(x := example(1, torch.bfloat16)), model(x)
    torch.testing.assert_close(torch.from_dlpack(session.state["total"]), model.total)


class Part(nn.Module):
    def __init__(self, inner, step):
        super().__init__()
        self.inner, self.step, self.training = inner, step, False

    def forward(self, x):
        return self.step(self.inner, x)


def test_functions_share_a_buffer_only_if_their_modules_do():
    cache = Cache(accumulate)
    models = {
        "read": Part(cache, lambda m, x: m.total + x),
        "write": cache,
        "other": copy.deepcopy(cache),
    }
    graphs = {name: nncomp.load(x, example_inputs=example(0)) for name, x in models.items()}
    session = nncomp.compile(graphs).load().session()
    assert set(session.state) == {"total", "other.total"}
    for seed, name in enumerate(["read", "write", "other", "read", "other", "write", "read"]):
        assert_close(session[name](example(seed)), models[name](example(seed)).numpy())


def test_a_saved_program_keeps_its_state(tmp_path):
    model = Cache(accumulate)
    torch.export.save(torch.export.export(model, (example(0),)), tmp_path / "model.pt2")
    session = nncomp.compile(tmp_path / "model.pt2", outputs=["output"]).load().session()
    for seed in range(2):
        assert_close(session(example(seed)), model(example(seed)).numpy())
