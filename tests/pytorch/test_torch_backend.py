"""`torch.compile(backend="nncomp")` against eager PyTorch."""

import concurrent.futures
import copy
import gc
import threading
import warnings

import pytest

from nncomp import driver
from nncomp.runtime import ModelError
from nncomp.runtime.cpu_module import CpuFunction

torch = pytest.importorskip("torch")
nn, F, LAST = torch.nn, torch.nn.functional, torch.channels_last
# An op that is left to eager PyTorch would pass any comparison with it.
pytestmark = pytest.mark.filterwarnings("error:nncomp")


@pytest.fixture(autouse=True)
def afresh():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def graphs(monkeypatch):
    """Those that are compiled to native code."""
    seen, real = [], driver.compile
    monkeypatch.setattr(driver, "compile", lambda x, *a, **k: seen.append(x) or real(x, *a, **k))
    return seen


def compiled(function, **options):
    return torch.compile(function, backend="nncomp", **options)


def assert_same(actual, expected):
    torch.testing.assert_close(
        actual, expected, check_stride=True, equal_nan=True, atol=1e-5, rtol=1e-5
    )


def check(function, *calls, **options):
    """Results, and what becomes of the arguments."""
    fast = compiled(function, **options)
    for arguments in calls:
        ours, theirs = copy.deepcopy(arguments), copy.deepcopy(arguments)
        assert_same((fast(*ours), ours), (function(*theirs), theirs))
    return fast


def network():
    return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True)).eval()


def merge(model, x):
    model[0].weight.data += torch.randn(16, 16)


def replace(model, x):
    model[0].bias.data = torch.ones(16)


def step(model, x):
    with torch.enable_grad():
        model(x).square().sum().backward()
    torch.optim.AdamW(model.parameters(), lr=0.1, fused=True).step()


def recalibrate(model, x):
    model.train()(5 * x + 3)
    model.eval()


def reload(model, x):
    model.load_state_dict(network().state_dict())


@pytest.mark.parametrize(
    ("mode", "changes"),
    [(torch.no_grad, [merge, replace, step, recalibrate]), (torch.inference_mode, [reload])],
)
def test_weights_are_live(graphs, mode, changes):
    with mode():
        model, x = network(), torch.randn(8, 16)
        fast = compiled(model)
        for change in changes:
            before = fast(x)
            change(model, x)
            assert_same(fast(x), model(x))
            assert not torch.equal(before, model(x))
    assert len(graphs) == 1


def test_a_weight_may_change_its_strides_and_shape():
    model, x = nn.Sequential(nn.Sequential(nn.Conv2d(5, 4, 3, bias=False))), torch.randn(1, 5, 6, 6)
    fast, weight = compiled(model), model[0][0].weight
    for data in (weight.data, weight.data.to(memory_format=LAST), weight.data[:2, :, :2]):
        weight.data = data
        assert_same([fast(x), fast(x)], [model(x)] * 2)


def test_one_compile_serves_every_size_and_keeps_no_weights(graphs, cache_folder):
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True, dropout=0)
    check(layer, *([torch.randn(n, m, 256)] for n, m in ((2, 5), (3, 40), (7, 2))), dynamic=True)
    assert len(graphs) == 1
    assert sum(x.stat().st_size for x in cache_folder.iterdir()) < 1 << 20


def test_numbers_that_change(graphs):
    def function(x, count, scale):
        return x[:count] * scale + count, torch.arange(count % 7 + 2) / x.shape[0], count // 2

    check(function, *([torch.randn(9, 3), n, n / 4] for n in (2, 3, 4, 5, 6)))
    assert len(graphs) <= 3


def test_literal_tensors():
    check(lambda x: torch.cat([torch.tensor([]), x * torch.tensor([1, 2.5])]), [torch.ones(2)])


def test_a_number_that_is_no_size():
    with pytest.warns(UserWarning, match="left a call to eager"):
        check(lambda x, n: x * n, *([torch.arange(3), n] for n in (5, 7, -3, 1 << 40, 2)))


def test_a_float_that_must_be_known():
    def attend(x, scale):
        return F.scaled_dot_product_attention(x, x, x, scale=scale)

    check(attend, *([torch.randn(1, 2, 3, 4), scale] for scale in (0.5, 0.25, 2.0)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_strides(dynamic):
    def function(a, b, c, image):
        pooled = F.max_pool2d(F.conv2d(image, torch.ones(2, 3, 1, 1)), 2)
        return a * 2, (b + c).mT, (a.mT * 3).contiguous(), b.sum(0), c.clone(), pooled

    wide, image = torch.randn(5, 9), torch.randn(2, 3, 4, 6)
    arguments = wide.T, wide[1:, ::2], wide[0, :5].expand(4, 5), image.to(memory_format=LAST)
    assert_same(compiled(function, dynamic=dynamic)(*arguments), function(*arguments))


def test_results_alias_as_in_eager():
    def function(x):
        y = x * 2
        return y, y[1:, 2], y.T, x[1], F.dropout(x, training=False), x.clone(), x * 1

    def written(function):
        results = function(x := torch.arange(12.0).reshape(3, 4))
        for number, result in enumerate(results):
            result += number
        return x, results

    assert_same(written(compiled(function)), written(function))


def test_writes_reach_arguments_and_buffers():
    class Cache(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(6, 4))

        def forward(self, x, position):
            x[:, 1:].relu_()
            self.keys.index_copy_(0, position, x)
            return (x @ self.keys.T).softmax(-1)

    fast, model = compiled(Cache()), Cache()
    for position in torch.arange(3)[:, None]:
        theirs = (ours := torch.randn(1, 4)).clone()
        assert_same((fast(ours, position), ours), (model(theirs, position), theirs))
    assert_same(fast.keys, model.keys)


def test_one_tensor_given_twice():
    def function(a, b):
        a.add_(1)
        return a * b

    ours, theirs = torch.ones(3), torch.ones(3)
    assert_same((compiled(function)(ours, ours), ours), (function(theirs, theirs), theirs))


def test_an_op_that_nncomp_lacks_runs_eagerly_with_one_warning(graphs):
    def function(x):
        values = torch.linalg.eigvalsh((x @ x.mT).tanh())
        return values[..., 1:].exp() + x.sum(-1)[..., 1:]

    with warnings.catch_warnings(record=True, action="always") as caught:
        check(function, [torch.randn(2, 3, 3)], [torch.randn(4, 3, 3)], [torch.randn(5, 3, 3)])
    (warning,) = (str(x.message) for x in caught if "nncomp" in str(x.message))
    assert "linalg_eigh" in warning
    assert "tanh" not in warning
    assert len(graphs) == 4  # before it and after it, for a fixed size and then for any


def test_a_region_that_cannot_be_compiled_runs_eagerly(monkeypatch):
    def refuse(*_):
        raise ModelError("too many nodes")

    monkeypatch.setattr(driver, "compile", refuse)
    with pytest.warns(UserWarning, match="ops to eager PyTorch: too many nodes"):
        check(lambda x: (x.T * x.shape[0]).max(0).values, [torch.randn(3, 4)], dynamic=True)


def test_sizes_that_depend_on_data():
    def function(x):
        chosen = x[x[:, 0] > 0]
        return chosen.exp() * 2, x.argmax().item(), (x.sum() > 0).item(), x * x.max().item()

    with pytest.warns(UserWarning, match="depends on data"):
        check(function, [x := torch.randn(7, 3)], [-x], [-x.abs()], fullgraph=True)


def test_branches_and_loops_are_compiled():
    def function(x):
        y = torch.cond(x.sum() > 0, F.hardswish, torch.neg, (x,))
        count = torch.zeros((), dtype=torch.int64)
        return torch.while_loop(lambda n, _: n < 3, lambda n, y: (n + 1, y.sin()), (count, y))

    check(function, [x := torch.rand(3, 2)], [-x], fullgraph=True)


def test_random_ops_follow_the_generator():
    def function(x):
        unused = torch.rand(3)  # noqa: F841
        noise = torch.randn_like(x)
        return F.dropout(x.exp(), 0.5) + noise, torch.multinomial((x + noise).softmax(1), 2)

    def draws(function):
        torch.manual_seed(1)
        return function(torch.ones(4, 6)), function(torch.ones(4, 6)), torch.rand(2)

    with pytest.warns(UserWarning, match="generator"):
        assert_same(draws(compiled(function)), draws(function))


def test_eager_pytorchs_own_exceptions_are_raised():
    fast = compiled(table := nn.Embedding(5, 2))
    for index in (5, -1):
        with pytest.raises(IndexError):
            fast(torch.tensor([index]))
    assert_same(fast(x := torch.tensor([4])), table(x))
    with pytest.raises(RuntimeError, match="index -1 is out of bounds"):
        compiled(lambda x, at: x.index_add(0, at, x[:1]))(torch.ones(3, 2), torch.tensor([-1]))


@pytest.mark.parametrize("dynamic", [False, True])
def test_gradients(dynamic):
    layers = nn.TransformerEncoderLayer(8, 2, 16, 0, batch_first=True), nn.GroupNorm(2, 6)
    model = nn.Sequential(*layers, nn.Conv1d(6, 4, 3), nn.BatchNorm1d(4).eval(), nn.Tanh())

    def gradients(run, x):
        with torch.enable_grad():
            y = run(x.requires_grad_())
            return y, torch.autograd.grad(y.square().sum(), [x, *model.parameters()])

    x = torch.randn(3, 6, 8)
    actual = gradients(compiled(model, dynamic=dynamic), x)
    torch.testing.assert_close(actual, gradients(model, x), atol=1e-4, rtol=1e-4)


def test_threads_make_the_first_calls_at_once():
    model, gate = network(), threading.Barrier(4)
    routes = compiled(model, dynamic=True), compiled(model, options={"freeze": True})

    def serve(x):
        gate.wait()
        with torch.no_grad():
            return [fast(x) for fast in routes]

    requests = [torch.randn(n, 16) for n in (3, 4, 5, 6)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(serve, requests)), [[model(x)] * 2 for x in requests])


def test_inductors_setting_freezes(graphs):
    with torch._inductor.config.patch(freezing=True):
        check(network(), [torch.randn(2, 16)])
    assert [len(graph.inputs) for graph in graphs] == [1]


def test_each_frozen_module_has_its_own_weights_and_takes_them_with_it(graphs):
    def forward(model, x):
        return model(x)

    fast, x = compiled(forward, options={"freeze": True}), torch.randn(2, 16)
    first, second = network(), network()
    for model in (first, second, first, second):
        assert_same(fast(model, x), model(x))
    assert [len(graph.inputs) for graph in graphs] == [1, 1]
    for _ in range(3):  # a weight that changes becomes live, and compiles no more
        second[1].running_mean.add_(1)
        assert_same(fast(second, x), second(x))
    assert [len(graph.inputs) for graph in graphs] == [1, 1, 2]
    memory = torch.multiprocessing.reductions.StorageWeakRef(second[0].weight.untyped_storage())
    del model, second
    gc.collect()
    assert memory.expired()


def test_options():
    model, x = nn.Linear(64, 8), torch.randn(2, 64)
    rounded = compiled(model, options={"precision": "bfloat16", "freeze": True})(x)
    assert 1e-5 < (rounded - model(x)).abs().max() < 3e-2
    with pytest.raises(Exception, match="did you mean 'freeze'"):
        compiled(model, options={"frozen": True})(x)
    assert_same(compiled(model, mode="reduce-overhead")(x), model(x))


def test_the_route_that_a_gpu_takes(monkeypatch):
    monkeypatch.setattr("nncomp.torch_backend.calls.CpuFunction", bool)
    monkeypatch.setattr("nncomp.torch_backend.calls.GpuFunction", CpuFunction)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    dispatch = CpuFunction.dispatch
    monkeypatch.setattr(CpuFunction, "dispatch", lambda *x, stream: dispatch(*x))
    calls = ([torch.randn(3, n).T, torch.randn(n + 1)] for n in (4, 5))
    check(lambda x, y: (x * 2, torch.ones(y.shape[0]) + x.sum()), *calls)
