"""Ops with converters of their own, through both routes and against eager PyTorch."""

import itertools
import math
import warnings

import pytest

import nncomp
from nncomp.runtime.errors import InputError, ModelError

torch = pytest.importorskip("torch")
nn, F, linalg, special = torch.nn, torch.nn.functional, torch.linalg, torch.special
INF, NAN = math.inf, math.nan


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def exported(function, *examples, **options):
    module = nncomp.compile(Function(function).eval(), example_inputs=examples, **options).load()

    def call(*inputs):
        results = module(*inputs)
        return [*map(torch.from_dlpack, results if isinstance(results, tuple) else [results])]

    return call


def compiled(function, *_, **options):
    """No op may be left to eager PyTorch."""

    def call(*inputs):
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "nncomp le")
            return torch.compile(function, backend="nncomp", fullgraph=True, **options)(*inputs)

    return call


@pytest.fixture(autouse=True)
def fresh():
    from nncomp.torch_backend import splitting

    torch.compiler.reset()
    splitting._warned.clear()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


both_routes = pytest.mark.parametrize("route", [exported, compiled])


def assert_same(got, expected, tolerance=1e-5):
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)


def check(route, function, *inputs, tolerance=1e-5):
    assert_same(route(function, *inputs)(*inputs), function(*inputs), tolerance)


@both_routes
def test_as_strided_follows_the_real_memory(route):
    def views(x, turned):
        y, z = x * 2, turned + 1
        written = x + 3
        written.as_strided((2, 2), (7, 2)).mul_(5)
        found = [
            y.as_strided((5, 8), (4, 1)),
            y[1:].as_strided((3, 2), (1, 0)),
            y[:, 1:3].as_strided((2, 5), (6, 1)),  # it reads between the view's own elements
            y.t().as_strided((4,), (5,)),
            z.as_strided((3, 3), (2, 1)),
            turned.as_strided((6,), (3,)),
            torch.as_strided_scatter(z, x[:2, :2], (2, 2), (1, 3)),
            written,
        ]
        return [each + 1 for each in found]

    check(route, views, torch.randn(4, 6), torch.randn(4, 6).t())


@both_routes
def test_an_offset_counts_from_the_start_of_the_storage(route):
    def views(x):
        return [x.as_strided((3,), (2,), 7) * 2, (x + 1)[2:].as_strided((3,), (1,), 1) * 2]

    storage = torch.randn(20)
    run = route(views, storage[5:15])
    for start in (5, 2) if route is compiled else (5,):
        assert_same(run(storage[start : start + 10]), views(storage[start : start + 10]))


@both_routes
def test_strides_that_tracing_would_change(route):
    def results(x, mask):
        return [
            *((x + 1).masked_fill_(mask, 0), (x + 2).tril_(), (x + 3).cumsum_(1), x.roll(1, 1)),
            *(x.roll(2), x // 0.25, F.logsigmoid(x), F.channel_shuffle(x, 2)),
            F.batch_norm(x.flatten(2), x[0, :, 0, 0], x[0, :, 0, 0].abs()),
        ]

    def function(x, mask):
        return [y.as_strided((20,), (2,)) * 2 for y in results(x, mask)]

    x = torch.randn(2, 4, 5, 6).contiguous(memory_format=torch.channels_last)
    check(route, function, x, torch.rand(x.shape) > 0.5, tolerance=1e-4)


def test_frames_of_a_signal_of_any_length():
    def frames(x):
        return [(x * 2).as_strided((x.shape[0], x.shape[1] // 4 - 1, 8), (x.shape[1], 4, 1)).sum(2)]

    auto = torch.export.Dim.AUTO
    run = exported(frames, torch.randn(2, 40), dynamic_shapes=(({0: auto, 1: auto},),))
    assert_same(run(x := torch.randn(3, 61)), frames(x))


@pytest.mark.parametrize(
    ("function", "x", "reason"),
    [
        (lambda x: x.as_strided((4,), (1,)), torch.ones(8)[::2], "gaps"),
        (lambda x: x.as_strided((4,), (1,), 0), torch.ones(8)[2:], "too far"),
        (lambda x: (x + 1).as_strided((3, 3), (1, 1)).add_(1), torch.ones(8), "overlap"),
    ],
)
def test_memory_that_an_artifact_lacks_is_refused(function, x, reason):
    with pytest.raises(ModelError, match=reason):
        exported(function, x)


def special_functions(x):
    names = "gammaln digamma erfc erfcx erfinv ndtri i0 i0e i1 i1e"
    found = [getattr(special, name)(x) for name in names.split()]
    return [*found, torch.polygamma(2, x), torch.polygamma(5, x), torch.polygamma(1, x.abs())]


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-7), (torch.float64, 1e-9)])
def test_special_functions_are_accurate(dtype, tolerance):
    sizes = torch.cat([torch.logspace(-30, 1.9, 300), 1 - torch.logspace(-7, 0, 50)[:-1]])
    x = torch.cat([sizes, -sizes, torch.rand(200) * 40 - 20, torch.tensor([1, 2, NAN])]).to(dtype)
    for got, exact in zip(exported(special_functions, x)(x), special_functions(x.double())):
        torch.testing.assert_close(got, exact.to(dtype), rtol=tolerance, atol=1e-44, equal_nan=True)


@both_routes
def test_special_functions_have_pytorchs_poles(route):
    check(route, special_functions, torch.tensor([0.0, -0.0, 1, -1, -2, -7, 1e30, NAN]))


@both_routes
def test_infinities_and_nan_go_where_pytorch_puts_them(route):
    def function(x, labels):
        return [
            *(x.logcumsumexp(0), x.logcumsumexp(1), F.gelu(x), x.lgamma(), x.digamma(), x.angle()),
            *(*torch.var_mean(x, 1), *x.frexp(), x.nanmedian(1).values, x.nanmedian()),
            torch.ldexp(x, labels * 60),
            F.multi_margin_loss(x, labels[:, 0], p=2, weight=x[4], reduction="none"),
            F.multilabel_margin_loss(x, labels, reduction="none"),
        ]

    x = [[-INF, -INF, 1], [1, INF, INF], [1, 2, INF], [0.5, NAN, 3], [900, 1e-40, -900], [0, 1, 2]]
    labels = [[2, -1, 0], [0, 1, 2], [1, 1, -1], [0, -1, -1], [2, 0, -1], [1, -1, 2]]
    check(route, function, torch.tensor(x), torch.tensor(labels))


@both_routes
@pytest.mark.parametrize("size", [1, 9])
def test_small_linear_algebra(route, size):
    def function(a, positive, b):
        factors, swaps = linalg.lu_factor(a)
        lower, sides = linalg.cholesky(positive), [*itertools.product((True, False), repeat=2)]
        return [
            *(linalg.inv(a), linalg.det(a), *linalg.slogdet(a), *linalg.lu(b), *linalg.lu(b.mT)),
            *(linalg.solve(a, b), linalg.solve(a, b[..., 0]), linalg.solve(a, b.mT, left=False)),
            *(lower, linalg.cholesky(positive, upper=True), torch.cholesky_solve(b, lower)),
            *(factors, swaps, torch.cholesky_inverse(lower), linalg.matrix_power(positive, -2)),
            *(
                linalg.lu_solve(factors, swaps, b if left else b.mT, left=left, adjoint=adjoint)
                for left, adjoint in sides
            ),
            *(
                linalg.solve_triangular(positive, b[0], upper=upper, unitriangular=unit)
                for upper, unit in sides
            ),
        ]

    a, b = torch.randn(2, size, size).double(), torch.randn(2, size, 19).double()
    a[:, 0, 0] = size == 1  # so that it must pivot
    check(route, function, a, a @ a.mT / size + torch.eye(size), b, tolerance=1e-9)


@pytest.mark.parametrize(
    "function",
    [
        linalg.inv,
        linalg.cholesky,
        lambda x: linalg.solve(x, x),
        lambda x: linalg.tensorinv(x[1], 1),
    ],
)
def test_a_matrix_that_eager_rejects_is_rejected(function):
    good = torch.eye(2).repeat(2, 1, 1)
    bad = torch.stack([good[0], torch.tensor([[1.0, 2], [2, 4]])])
    with pytest.raises(InputError, match=r"singular|not positive definite"):
        exported(function, good)(bad)
    with pytest.raises(linalg.LinAlgError):
        compiled(function)(bad)


@both_routes
def test_singular_matrices_where_eager_takes_them(route):
    def function(x):
        return [linalg.det(x), *linalg.slogdet(x), linalg.inv_ex(x)[1], linalg.cholesky_ex(x)[1]]

    check(route, function, torch.tensor([[[1.0, 2], [2, 4]], [[0, 0], [0, 1]], [[0, 1], [1, 0]]]))


@both_routes
@pytest.mark.parametrize("shape", [(3, 1, 4), (2, 16, 11)])
def test_singular_values_and_pseudo_inverses(route, shape):
    def function(x):
        thin = x[..., :2] @ x[..., :2].mT
        return [
            *(linalg.svdvals(x * 1e25) / 1e25, linalg.pinv(x), linalg.pinv(x.mT, atol=1.5)),
            *(linalg.pinv(thin.tril(), rtol=1e-4, hermitian=True), linalg.pinv(x * 0)),
            F.pdist(x[0]),
        ]

    check(route, function, torch.randn(shape), tolerance=1e-4)


def test_gradients_through_a_solve():
    def loss(a, b):
        return linalg.solve(a, b).square().sum() + linalg.inv(a).sum() + linalg.det(a)

    inputs = [torch.randn(4, 4, dtype=torch.float64, requires_grad=True) for _ in range(2)]
    with torch.enable_grad(), warnings.catch_warnings(action="ignore"):
        got = torch.autograd.grad(torch.compile(loss, backend="nncomp")(*inputs), inputs)
        assert_same(got, torch.autograd.grad(loss(*inputs), inputs))


def test_a_large_matrix_is_refused():
    with pytest.raises(ModelError, match="up to 32 x 32"):
        exported(linalg.inv, torch.eye(33))


@both_routes
def test_scatters_and_products_of_bytes(route):
    def function(x, at, a, b):
        kinds = itertools.product(("prod", "mean", "amax", "amin"), (True, False))
        return [
            *(x.index_reduce(1, at, x[:, :4], kind, include_self=own) for kind, own in kinds),
            *(x.put(at, x[0, :4], True), x.histc(4), x.histc(3, -1, 1), torch._int_mm(a, b)),
        ]

    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((17, 40), (40, 24)))
    check(route, function, torch.randn(3, 5), torch.tensor([4, 0, 4, 1]), a, b)


@pytest.mark.parametrize(("norm_first", "activation"), [(True, "gelu"), (False, "relu")])
def test_the_fused_transformer_ops(norm_first, activation):
    options = {"batch_first": True, "norm_first": norm_first, "activation": activation}
    layer = nn.TransformerEncoderLayer(16, 2, 24, **options).eval()
    for weight in layer.parameters():
        weight.normal_(0, 0.3)

    def function(x, padding, causal):
        return [
            *(layer(x), layer(x, causal), layer(x, causal, padding), layer(x, None, padding)),
            *layer.self_attn(x, x, x, padding),
            *layer.self_attn(x, x, x, attn_mask=causal, average_attn_weights=False),
            layer.self_attn(x, x, x, need_weights=False)[0],
        ]

    padding = torch.arange(5) >= torch.tensor([[5], [2], [0]])
    check(compiled, function, torch.randn(3, 5, 16), padding, torch.ones(5, 5).triu(1).bool())


def test_gradients_of_the_ops_that_stay_whole_at_dynamic_sizes():
    def function(x, labels):
        modes, scores = ("nearest-exact", "bilinear", "bicubic"), x.sum((2, 3))
        return [
            *(F.interpolate(x, scale_factor=2, mode=mode) for mode in modes),
            F.multi_margin_loss(scores, labels[:, 0]),
            F.multilabel_margin_loss(scores, labels),
        ]

    x = torch.randn(2, 3, 6, 7).contiguous(memory_format=torch.channels_last).requires_grad_()
    labels = torch.tensor([[1, -1, 0], [2, 0, -1]])
    with torch.enable_grad():
        results = [f(x, labels) for f in (compiled(function, dynamic=True), function)]
        gradients = [torch.autograd.grad(sum(y.square().sum() for y in ys), x) for ys in results]
    torch.testing.assert_close(*results, check_stride=True)
    assert_same(*gradients, 1e-4)


def test_unpooling_keeps_the_memory_format_and_checks_its_indices():
    def function(x, indices):
        return F.max_unpool2d(x, indices, 2)

    image = torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    x, indices = F.max_pool2d(image, 2, return_indices=True)
    expected = function(x, indices)
    torch.testing.assert_close(compiled(function)(x, indices), expected, check_stride=True)
    indices[0, 0, 0, 0] = 16
    with pytest.raises(InputError, match="out of range"):
        exported(function, x, indices)(x, indices)


def test_batch_norm_in_training():
    ours, theirs, x = nn.BatchNorm2d(3), nn.BatchNorm2d(3), torch.randn(4, 3, 5, 5) * 3 + 1
    assert_same(compiled(ours)(x), theirs(x))
    assert_same(ours.state_dict(), theirs.state_dict())


@both_routes
@pytest.mark.parametrize("shape", [(1, 2, 15), (1, 2, 9, 15), (1, 2, 9, 150), (1, 2, 6, 5, 9)])
def test_resizes_pick_pytorchs_pixels(route, shape):
    smooth = [["linear"], ["bilinear", "bicubic"], ["trilinear"]][len(shape) - 3]
    modes = itertools.product(["nearest", "nearest-exact", *smooth], (1 / 3, 0.4, 1.05, 2.05))
    modes = list(modes)

    def function(x):
        return [F.interpolate(x, scale_factor=scale, mode=mode) for mode, scale in modes]

    check(route, function, torch.randn(shape), tolerance=1e-4)


@pytest.mark.parametrize(
    ("x", "mode", "reason"),
    [
        (torch.arange(162).byte().view(1, 2, 9, 9), "bilinear", "fixed point"),
        (torch.arange(5400.0).view(1, 4, 9, 150), "nearest", "memory format"),
    ],
)
def test_a_resize_that_cannot_match_is_left_to_pytorch(x, mode, reason):
    def function(x):
        return F.interpolate(x, scale_factor=2.05, mode=mode)

    with pytest.raises(ModelError, match=reason):
        exported(function, x)
    with pytest.warns(UserWarning, match=reason):
        assert torch.equal(torch.compile(function, backend="nncomp")(x), function(x))
