"""The PyTorch front end and the torch.compile back end, against PyTorch itself."""

import itertools
import math
from fractions import Fraction

import pytest
from support import assert_close, run_python
from torch_models import exported, module_of

import nncomp
from nncomp.ir import evaluate

torch = pytest.importorskip("torch")
nn, F, Dim = torch.nn, torch.nn.functional, torch.export.Dim


def arithmetic(x):
    whole = (x * 9).long()
    return (
        *(F.silu(x), F.gelu(x, approximate="tanh"), F.elu(x), F.hardswish(x), F.softplus(x)),
        *(x.clamp(min=0.1), x.sign(), x.sub(1, alpha=3), 2**x, x.abs().rsqrt(), x % 0.7, x.trunc()),
        *(
            whole // 4,
            whole / 4,
            whole.div(4, rounding_mode="trunc"),
            whole > 0.5,
            (x > 0) * (x < 1),
        ),
        *(
            x.var(1),
            x.sum(),
            x.amax((0, 2)),
            x.argmax(),
            *x.min(2),
            (x > 2).any(1),
            whole.cumsum(1),
        ),
        *(
            x.log_softmax(1),
            F.normalize(x),
            *(x.norm(order, 2) for order in (0, 1, torch.inf)),
            x.masked_fill(x < 0, 7),
            *x.topk(2),
            *x.sort(1),
            *(whole // 9).sort(stable=True, descending=True),
            x.cumprod(-1),
        ),
    )


def indexing(x):
    at, y = torch.tensor([2, 0, -1]), x.clone()
    y[:, 1:4:2], y[0, 0] = 5, 6
    y[y < -1] = 0
    z = x.clone()
    z[:, at[:2], at[:2]] = x[:, :2, 0]
    return (
        *(y, z, x[:, at], x[:, at, at], x[at % 2, :, at], x[-1, -3:], x.flip(1), x.roll(2, 2)),
        *(x.repeat(2, 1, 1, 2), x.tril(), F.pad(x, (1, -2, 0, 3), value=2), *x.chunk(3, 2)),
        *(
            torch.stack([x, -x], 1),
            x.gather(2, x.argsort(2)),
            x.scatter(2, x.argsort(2)[..., :2], 9),
        ),
        *(x.diagonal(), x.diagonal(3, 1, 2), x.diagonal(-1, -1, 0), x.diagonal(9)),
        *(x.unfold(1, 2, 1), x.unfold(-1, 3, 2), x.masked_scatter(x[0, :, :1] > 0, -x)),
    )


def windows(x):
    w = torch.arange(72.0).sin().reshape(4, 2, 3, 3)
    x = x.reshape(1, 4, 3, 4)
    return (
        *(F.conv2d(x, w, None, 2, 1, groups=2), F.conv_transpose2d(x, w, None, 2, 1, 1)),
        *(F.max_pool2d(x, 2, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)),
        *(F.avg_pool2d(x, 2, 1, 1, count_include_pad=False), F.adaptive_avg_pool2d(x, (2, 3))),
        *(F.interpolate(x, (5, 7), mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
        *(
            F.pad(x, (1, 2, 1, 0), "reflect"),
            F.group_norm(x, 2),
            F.instance_norm(x),
            F.rms_norm(x, (4,)),
        ),
        F.adaptive_avg_pool1d(x[0], 3),
        F.scaled_dot_product_attention(x, x[:, :2], x[:, 2:], is_causal=True, enable_gqa=True),
        F.scaled_dot_product_attention(x, x, x, x[..., :3] > 0.5),
    )


def extremes(x):
    small, huge = (x * 99).clamp(-128, 127).to(torch.int8), x.masked_fill(x > 1.5, torch.inf)
    return (
        *(small // 100, small // -3, x // huge, x // (x * 0), x // 0.3),
        *(small.abs().to(torch.uint8).any(1), x.any(()), (x > 0).add(x < 1, alpha=False)),
        *(F.adaptive_avg_pool1d(huge, 4), F.adaptive_avg_pool2d(huge, (7, 5))),
    )


def axes_of_a_scalar(x):
    x, zero = x[0, 0, 0], torch.tensor(0)
    return (
        *(x.cumsum(0), x.softmax(-1), x.argmax(0), *x.max(0), *x.sort(0), *x.topk(1), x.flip(0)),
        *(x.sum(0), x.amax(-1, keepdim=True), x.any(0), x.var(0, correction=0), x.norm(1, 0)),
        *(x.gather(0, zero), x.index_select(0, zero), x.scatter(0, zero, 3), x.unsqueeze(0)),
        x.unfold(0, 1, 1),
    )


def volumes(x):
    x = x.reshape(1, 2, 2, 3, 4)
    pooled, at = F.max_pool2d(x[0].round(), 3, 2, 1, ceil_mode=True, return_indices=True)
    return (
        *(pooled, at, *F.max_pool3d(x[0], 2, 1, 1, 2, return_indices=True)),
        *(F.avg_pool3d(x, 2, 2, 1, ceil_mode=True), F.adaptive_avg_pool3d(x, (1, 2, 3))),
        *(F.adaptive_max_pool2d(x[0], 1), F.adaptive_max_pool3d(x, (3, 2, 3))),
    )


def special_pairs(x):
    row = torch.cat([x[0, 0, :3], torch.tensor([0, -0.0, 1e30, torch.inf, -torch.inf])])
    a, b = row[:, None], torch.cat([row, torch.tensor([torch.nan])])
    return (
        *(a.atan2(b), b.atan2(a), a.hypot(b).log(), 1 / a.copysign(row), row.signbit()),
        *(a.fmax(b), b.fmin(a), x.exp2(), (x * 9).int() << 3, (x * 9).int() >> x.abs().int()),
        *(
            *torch.var_mean(x, (0, 2)),
            torch.cdist(x, x[:1, :3], 1),
            x[0, :, 0].addmv(x[1], x[0, 0]),
        ),
        F.bilinear(x[..., :4], x, x, x[0, 0, :2]),
    )


def searches(x):
    gaps, whole = x.masked_fill(x > 1.5, torch.nan), (x * 2).long()
    at, edges = whole.abs() % 4, torch.arange(-2, 3)
    table, starts = x[0], torch.tensor([0, 2, 2, 5])
    return (
        *(*x.kthvalue(2), *gaps.median(2), x.median(), *gaps.cummax(2), *whole.cummin(1)),
        *(torch.bucketize(gaps, edges), torch.bucketize(whole, edges, right=True)),
        torch.searchsorted(whole, x[..., :5] * 2, side="right", sorter=whole.argsort()),
        x[0].repeat_interleave(torch.tensor([2, 0, 1, 3]), 0, output_size=6),
        *(x.scatter_reduce(1, at, -x, kind, include_self=False) for kind in ("amax", "mean")),
        *(whole.scatter_reduce(1, at, whole, kind) for kind in ("prod", "mean")),
        *(
            F.embedding_bag(at[0, 0], table, starts, mode=mode, padding_idx=1)
            for mode in ("mean", "max")
        ),
        F.embedding_bag(at[0], table, mode="sum", per_sample_weights=x[1]),
        *(F.embedding_bag(at[0], table, mode=mode, padding_idx=1) for mode in ("mean", "max")),
    )


def antialiased(x):
    return [
        F.interpolate(x[None], mode=mode, antialias=True, **size)
        for mode in ("bilinear", "bicubic")
        for size in ({"size": (3, 11)}, {"scale_factor": (1.3, 0.4)}, {"scale_factor": (1.1, 2)})
    ]


def instance_norms(x):
    scale, mean = torch.arange(4.0) - 1, torch.arange(4.0).cos()
    return [
        F.instance_norm(x, weight=scale, bias=mean, eps=0.1),
        F.instance_norm(x, mean, scale.abs(), scale, use_input_stats=False, eps=0.1),
        F.batch_norm(x, None, None, scale, mean, training=True),
    ]


def resized(x):
    """A scale of 1.1 leaves these sizes as they are, which only a cubic resize does not heed."""
    images = {"linear": x, "bilinear": x[None], "bicubic": x[None], "trilinear": x[None, None]}
    return [
        F.interpolate(image, mode=mode, align_corners=corners, **{name: size[2 - image.ndim :]})
        for mode, image in images.items()
        for name, size, corners in (
            ("size", (3, 1, 13), True),
            ("scale_factor", (0.5, 2.3, 1.1), False),
        )
    ]


def sampled(x):
    grid = x.reshape(1, 2, 4, 6)
    return [
        *(
            F.grid_sample(x[None], grid[..., :2], mode, padding, align_corners=mode == "nearest")
            for mode, padding in (
                ("bilinear", "zeros"),
                ("nearest", "border"),
                ("bicubic", "reflection"),
            )
        ),
        F.grid_sample(x[None, None], grid[None, ..., :3], align_corners=False),
        F.adaptive_avg_pool2d(x, (2, 3)),
        F.adaptive_max_pool2d(x, (1, 2)),
    ]


TURNS = torch.polar(torch.ones(6), torch.arange(6.0))


def complex_numbers(x):
    z, w = torch.complex(x, x.flip(1)), torch.view_as_complex(x.reshape(4, 6, 2))
    spectrum = torch.zeros(2, 4, 6, dtype=torch.complex64)
    spectrum[:, 1:3] = w[:2] * 2j
    results = (
        *(z * w, x * z, z * x, z / w, x / z, z / 3, 1 / z, z - x, x.add(z, alpha=2), z + (1 - 2j)),
        *(z.exp(), z.conj() * TURNS, TURNS.conj() * x, torch.polar(x.abs(), x[0]), z @ w.mT),
        *(torch.cat([z, x], 1), z.where(x > 0, 1j), z.mean(1), *z.chunk(2, 2), spectrum),
        *(F.pad(z, (1, 2), "reflect"), z.masked_select(x > 0), torch.ops.aten.div.Scalar(z, 2j)),
        *(F.pad(z, (1, 2), "circular"), z.diagonal_scatter(x[0].T[:, :2].to(z.dtype))),
        x * torch.linspace(1j, 2 - 3j, 6),
        *(F.pad(z, (1, 0)), z[:, [2, 0]], x.to(z.dtype), torch.einsum("bnc,mc->bm", z, w)),
    )
    return z.abs(), z.angle(), z.conj().imag * 2, *map(torch.view_as_real, results)


def transforms(x):
    fft, window = torch.fft, torch.hann_window(8)
    frames = torch.stft(x.flatten(1), 8, 2, window=window, return_complex=True)
    results = (
        *(fft.fft(x), fft.rfft2(x, norm="ortho"), fft.ifft(x, 5, 1), fft.ihfft(x), frames),
        fft.fftn(fft.ifft2(x * TURNS, norm="forward"), dim=(2, 0), norm="forward"),
    )
    return (
        *(y.resolve_conj().real + 2 * y.resolve_conj().imag for y in results),
        *(fft.irfft(x * TURNS, 9), fft.irfft2(x * TURNS, dim=(2, 1), norm="ortho")),
        torch.istft(frames, 8, 2, window=window),
    )


def masks(x):
    rows, y, every = x[..., 0] > 0, x.clone(), x[x.abs() >= 0]
    torch._check(every.shape[0] == x.numel())
    y[rows] = x[rows].softmax(0)
    return (
        *(y, every, x[rows], x[:, x[0] > 0], x[x > 9], x.nonzero(), *torch.where(x > 1)),
        *(x.masked_select(x[:, :1] > 0), x.new_ones(x[x < 0].shape[0])),
        x.repeat_interleave((x[0, 0].abs() * 2).long(), 2),
    )


def distinct(x):
    whole, both = x.round(), {"return_inverse": True, "return_counts": True}
    signs = x[..., :2].reshape(-1, 2) > 0
    return (
        *(*whole.unique(**both), *whole.unique_consecutive(**both), whole.long().unique()),
        *(*signs.unique(dim=0, **both), *signs.T.unique_consecutive(dim=1, **both)),
        whole.sqrt().unique_consecutive(return_counts=True)[1],  # no NaN equals another
        whole.sqrt().unique(return_counts=True)[1],
    )


def diagonals(x):
    y, rows = x * 2, x[0].clone()
    y.diagonal(-1, 2, 0).add_(x[0, :, :2]), y.diagonal(3, 1, 2).neg_(), y.diagonal(9).zero_()
    return (
        y,
        rows.fill_diagonal_(7),
        x[1].T.clone().fill_diagonal_(7),
        x[:, *torch.triu_indices(4, 6, 1)],
    )


def ordered_flags(x):
    flags = x > 0
    return flags.maximum(x < -1), flags.minimum(x < 1), *flags.sort(stable=True), *flags.cummax(1)


def digits(x):
    whole = (x * 3).long()
    return (
        *(x.round(decimals=2), (x * 999).round(decimals=-1), torch.xlogy(x, 3)),
        *(torch.hypot(5.0 * sides, 12.0 * sides).ceil() for sides in (whole + 9, whole.double())),
        *((2 ** (whole + 14)).log2().long(), (10 ** whole.abs()).double().log10().long()),
        *(
            F.threshold(whole, -0.5, 7.5),
            F.threshold(whole + 2**30, 0.5, 3.0),
            F.threshold(x, 1, 2),
        ),
    )


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (torch.fft.fft, "an output is complex"),
        (lambda x: torch.fft.fft(x).sin().real, "aten.sin.default of complex numbers"),
        (lambda x: torch.fft.fft(x).bool(), "drops an imaginary part"),
        (lambda x: torch.fft.fft(x).add(x, alpha=1j).real, "its factor must be real"),
        (torch.linalg.matrix_exp, "aten.linalg_matrix_exp"),
    ],
)
def test_what_cannot_be_imported_is_named(function, message):
    with pytest.raises(nncomp.NncompError, match=message):
        nncomp.load(module_of(function), example_inputs=torch.eye(3))


@pytest.mark.parametrize(
    "function",
    [
        volumes,
        special_pairs,
        searches,
        antialiased,
        instance_norms,
        resized,
        sampled,
        complex_numbers,
        transforms,
        masks,
        distinct,
        diagonals,
        ordered_flags,
        digits,
    ],
)
def test_rarer_ops(function):
    """They are made of ops whose kernels other tests check."""
    x = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0))
    results = evaluate(nncomp.load(module_of(function), example_inputs=x), {"x": x.numpy()})
    for actual, expected in zip(results.values(), function(x), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize("function", [arithmetic, indexing, windows, extremes, axes_of_a_scalar])
def test_ops(function):
    x = torch.randn(2, 4, 6, generator=torch.Generator().manual_seed(0))
    results = nncomp.compile(module_of(function), example_inputs=x).load()(x)
    for actual, expected in zip(results, function(x), strict=True):
        assert_close(actual, expected)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.layer = (
            nn.Embedding(9, 8),
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True),
        )
        self.norm = nn.BatchNorm1d(8)

    def forward(self, tokens):
        states = self.layer(self.table(tokens))
        return {"logits": self.norm(states.mean(1)), "states": [states]}


def test_names_symbols_and_files(tmp_path):
    model, example = Classifier().eval(), torch.ones(2, 5, dtype=torch.long)
    shapes = {"tokens": {0: Dim("batch", max=99), 1: Dim("length", max=40)}}
    module = nncomp.compile(model, example_inputs=example, dynamic_shapes=shapes).load()
    assert [(x.name, x.shape) for x in module.outputs] == [
        ("logits", ("batch", 8)),
        ("states_0", ("batch", "length", 8)),
    ]
    for compiled in (module, nncomp.compile(exported(model, (example,), shapes, tmp_path)).load()):
        tokens = torch.arange(7)[None]
        assert_close(compiled(tokens=tokens)[0], model(tokens)["logits"].detach())
    for tokens, cause in (([[0] * 41], "length must be at most 40"), ([[-1]], "out of range")):
        with pytest.raises(nncomp.NncompError, match=cause):
            module(tokens)


@pytest.mark.parametrize("form", ["program", "file", "strict file", "assertions"])
def test_sizes_that_take_another_branch_are_refused(form, tmp_path):
    def tests(rows, columns):
        either = (rows < 5) | (abs(rows - columns) == 2)
        return rows % 2 == 0, rows * columns < 100, columns != 9, either, -(columns // -8) > 1

    class Branches(nn.Module):
        def forward(self, x, *rest):
            for test in tests(rest[0]["named"].shape[0], rest[1].shape[0]):
                x = x + 1 if test else 2 * x
            return x + rest[1].sum()

    def inputs(rows, columns):
        return torch.ones(1, 3), {"named": torch.ones(rows)}, torch.ones(columns)

    options = {
        "strict": form == "strict file",
        "prefer_deferred_runtime_asserts_over_guards": form == "assertions",
    }
    model, shapes = Branches(), (None, ({"named": [Dim.AUTO]}, [Dim.AUTO]))
    program = exported(model, inputs(8, 10), shapes, "file" in form and tmp_path, **options)
    module = nncomp.compile(program).load()
    for sizes in itertools.product(range(2, 14), repeat=2):
        x, nested, last = inputs(*sizes)
        if tests(*sizes) == tests(8, 10):
            assert_close(module(x, nested["named"], last), model(x, nested, last))
        else:
            with pytest.raises(nncomp.NncompError, match=r"exported for sizes where|at least 10"):
                module(x, nested["named"], last)


def test_a_refusal_names_the_branch():
    model = module_of(lambda x: x if x.shape[0] * x.shape[1] < 30 else -x)
    shapes = [[Dim("rows"), Dim("columns")]]
    module = nncomp.compile(model, example_inputs=torch.ones(2, 3), dynamic_shapes=shapes).load()
    with pytest.raises(nncomp.NncompError, match=r"where \w+\*\w+ < 30 \(test_torch\.py:\d+\)"):
        module(torch.ones(5, 6))


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    "test",
    [
        lambda height, width: height / width < 0.9,
        lambda height, width: height / width == 2 / 3,
        lambda height, width: (height + 0.5) / (width - 9.5) <= width / 3,
    ],
)
def test_a_branch_on_a_ratio_of_sizes_is_checked(test, saved, tmp_path):
    model = module_of(lambda x: x + 1 if test(*x.shape) else -x)
    program = exported(model, (torch.ones(6, 9),), [[Dim.AUTO] * 2], saved and tmp_path)
    module = nncomp.compile(program).load()
    for sizes in itertools.product(range(2, 21), repeat=2):
        if test(*sizes) == test(6, 9):
            assert_close(module(x := torch.ones(sizes)), model(x))
        else:
            with pytest.raises(nncomp.NncompError, match="exported for sizes where"):
                module(torch.ones(sizes))


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    "margin",
    [
        lambda height, width, tenth: tenth * (7 * width) - height,
        lambda height, width, tenth: 4 * tenth - abs(height / width - 1),
    ],
)
def test_a_branch_on_floats_that_round_runs_except_at_ties(margin, saved, tmp_path):
    model = module_of(lambda x: x + 1 if margin(*x.shape, 0.1) >= 0 else -x)
    program = exported(model, (torch.ones(6, 9),), [[Dim.AUTO] * 2], saved and tmp_path)
    module = nncomp.compile(program).load()
    for sizes in itertools.product(range(2, 21), repeat=2):
        if margin(*map(Fraction, sizes), Fraction(1, 10)) > 0:
            assert_close(module(x := torch.ones(sizes)), model(x))
        else:
            with pytest.raises(nncomp.NncompError, match="not in a tie"):
                module(torch.ones(sizes))


@pytest.mark.parametrize("saved", [False, True])
def test_a_branch_on_equal_floats_that_round_is_refused(saved, tmp_path):
    model = module_of(lambda x: x if 0.7 * x.shape[0] == x.shape[1] else -x)
    program = exported(model, (torch.ones(10, 7),), [[Dim.AUTO] * 2], saved and tmp_path)
    with pytest.raises(nncomp.NncompError, match=r"where \(0\.7.* == .*cannot check"):
        nncomp.compile(program)


@pytest.mark.parametrize("split", [torch.chunk, torch.tensor_split])
def test_pieces_that_fall_otherwise_are_refused(split):
    model = module_of(lambda x: split(x, 4)[-1] + 1)
    module = nncomp.compile(
        model, example_inputs=torch.ones(12), dynamic_shapes=[[Dim.AUTO]]
    ).load()
    assert_close(module(x := torch.arange(20.0)), model(x))
    with pytest.raises(nncomp.NncompError, match="exported for sizes where"):
        module(torch.arange(9.0))


@pytest.mark.filterwarnings("ignore:Using torch.cross")
@pytest.mark.parametrize("axis", [None, 1])
def test_a_cross_product_that_would_take_another_axis_is_refused(axis):
    model = module_of(lambda x: torch.cross(x, x.flip(0, 1), dim=axis))
    program = exported(model, (torch.ones(5, 3, 4),), [[Dim.AUTO] * 3])
    module = nncomp.compile(program).load()
    assert_close(module(x := torch.randn(2, 3, 3)), model(x))
    if axis:
        assert_close(module(x := torch.randn(3, 3, 2)), model(x))
    else:
        with pytest.raises(nncomp.NncompError, match=r"exported for sizes where \w+ != 3"):
            module(torch.ones(3, 3, 2))


@pytest.mark.parametrize("saved", [False, True])
def test_conditions_on_strides_refuse_nothing(saved, tmp_path):
    layers = nn.Conv2d(2, 4, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    model = nn.Sequential(*layers, module_of(lambda x: x.reshape(-1, 4))).eval()
    program = exported(model, (torch.ones(2, 2, 16, 24),), [[Dim.AUTO] * 4], saved and tmp_path)
    module = nncomp.compile(program).load()
    for shape in ((1, 2, 4, 4), (4, 2, 1, 9)):
        assert_close(module(x := torch.randn(shape)), model(x).detach())


@pytest.mark.parametrize("saved", [False, True])
def test_a_strided_slice_may_be_merged_at_any_size_but_a_branch_stays(saved, tmp_path):
    w = torch.randn(4, 3)

    def function(x):
        every_other = x[:, ::2]
        y = every_other.reshape(-1, 4).sum() + (every_other @ w).sum()
        return y + (every_other.transpose(0, 1) @ w).sum() + (1 if x.shape[0] % 2 else 2)

    shapes = [[Dim.AUTO, Dim.AUTO, None]]
    program = exported(module_of(function), (torch.ones(4, 10, 4),), shapes, saved and tmp_path)
    module = nncomp.compile(program).load()
    for shape in ((2, 7, 4), (6, 8, 4)):
        assert_close(module(x := torch.randn(shape)), function(x), 1e-4)
    with pytest.raises(nncomp.NncompError, match="was exported for sizes"):
        module(torch.randn(3, 8, 4))


def test_any_number_of_bags():
    table = torch.randn(9, 4)

    def bags(x):
        starts = (x[:, 0] % 3).cumsum(0) - x[0, 0] % 3  # some bags are empty
        uneven = F.embedding_bag(x.flatten(), table, starts, mode="max")
        return (
            uneven,
            F.embedding_bag(x, table),
            F.embedding_bag(x[:, :0].flatten(), table, starts * 0),
        )

    graph = nncomp.load(exported(module_of(bags), (torch.randint(9, (4, 3)),), ({0: Dim.AUTO},)))
    assert len(graph.values) < 150
    for count in 1, 11:
        x = torch.randint(9, (count, 3), generator=torch.manual_seed(count))
        results = evaluate(graph, {"x": x.numpy()}).values()
        for actual, expected in zip(results, bags(x), strict=True):
            assert_close(actual, expected)


def test_sizes_with_a_negative_divisor():
    def function(x):
        rows, columns = x.shape
        return F.pad(x[: -(rows // -4)], (0, -(columns % -5))) + (rows - 9) // (2 * columns - 7)

    options = {"example_inputs": torch.ones(9, 6), "dynamic_shapes": [[Dim.AUTO] * 2]}
    module = nncomp.compile(module_of(function), **options).load()
    for shape in itertools.product((5, 8, 13), (2, 5, 7)):
        assert_close(module(x := torch.randn(shape)), function(x))


def test_evenly_spaced_positions_truncate_as_pytorchs_do():
    def function(x):
        counts, (length,) = (0, 1, 2, 15, 23, 39, 50), x.shape
        return (
            torch.cat([torch.linspace(2.5, length, n, dtype=torch.int64) for n in counts]),
            torch.cat([torch.linspace(-35, length, n, dtype=torch.int64) for n in counts]),
            torch.cat([torch.linspace(0, length, n).long() for n in counts]),
            torch.linspace(x[0], 9, 4),
        )

    options = {"example_inputs": torch.ones(4), "dynamic_shapes": [{0: Dim.AUTO}]}
    module = nncomp.compile(module_of(function), **options).load()
    for length in range(1, 200):
        for actual, expected in zip(module(x := torch.ones(length)), function(x), strict=True):
            assert_close(actual, expected)


def test_floats_that_come_from_sizes():
    def function(x):
        height, width = x.shape[2:]
        small = F.interpolate(x, scale_factor=0.5)
        return (
            F.interpolate(small, size=(height, width), mode="bilinear", align_corners=True),
            F.interpolate(x, size=(5, 7), mode="bilinear"),
            F.interpolate(x, size=(9, 3)),
            F.interpolate(x, scale_factor=(1.5, 0.75), mode="bicubic"),
            F.pad(x, (0, math.ceil(width / 7) * 7 - width, 0, math.floor(height * 0.25 + 0.5))),
            x / height**0.5 + 1 / width + math.trunc((5 - height) / 2),
        )

    shapes = [{2: Dim.AUTO, 3: Dim.AUTO}]
    options = {"example_inputs": torch.ones(1, 2, 12, 16), "dynamic_shapes": shapes}
    module = nncomp.compile(module_of(function), **options).load()
    for shape in itertools.product((4, 8, 13), (5, 14, 23)):
        x = torch.randn(1, 2, *shape, generator=torch.Generator().manual_seed(0))
        for actual, expected in zip(module(x), function(x), strict=True):
            assert_close(actual, expected)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
def test_antialiasing_ignores_a_scale_that_leaves_a_dynamic_size_as_it_is(mode):
    model = module_of(lambda x: F.interpolate(x, None, (0.5, 1.125), mode, antialias=True))
    shapes = [{2: Dim.AUTO, 3: Dim.AUTO}]
    graph = nncomp.load(model, example_inputs=torch.ones(1, 2, 12, 16), dynamic_shapes=shapes)
    for width in (7, 8):
        x = torch.randn(1, 2, 9, width, generator=torch.Generator().manual_seed(0))
        assert_close(evaluate(graph, {"x": x.numpy()})["output"], model(x))


def test_a_resize_to_one_pixel():
    line = torch.arange(5.0)[None, None] + 2
    model = module_of(lambda x: x * F.interpolate(line, x.shape, mode="linear", align_corners=True))
    module = nncomp.compile(model, example_inputs=torch.ones(3), dynamic_shapes=[[Dim.AUTO]]).load()
    for length in (1, 7):
        assert_close(module(x := torch.ones(length)), model(x))


def test_a_size_that_rounds_is_refused():
    model = module_of(lambda x: F.interpolate(x, scale_factor=0.7))
    with pytest.raises(nncomp.NncompError, match=r"scaled by 0\.7, which rounds"):
        nncomp.compile(model, example_inputs=torch.ones(1, 1, 9), dynamic_shapes=[{2: Dim.AUTO}])


def test_a_bfloat16_checkpoint_is_widened():
    model, x = nn.Linear(300, 4).bfloat16().eval(), torch.randn(2, 300).bfloat16()
    actual = torch.from_dlpack(nncomp.compile(model, example_inputs=x).load()(x))
    torch.testing.assert_close(actual, model.float()(x.float()).bfloat16())


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (nn.Sequential(nn.Dropout()), {}, "Sequential is in training mode"),
        (module_of(torch.special.airy_ai), {}, r"aten\.special_airy_ai.*torch_models\.py"),
        (module_of(lambda x: x if x.sum() > 0 else -x), {}, r"cannot capture.*test_torch\.py:\d+"),
        (
            module_of(torch.neg),
            {"dynamic_shapes": [{0: Dim.AUTO}]},
            "axis 0 of input 'x' was to be",
        ),
        (
            module_of(lambda x: F.adaptive_max_pool1d_with_indices(x, 2)),
            {},
            "result 1 of",
        ),
    ],
)
def test_what_cannot_be_compiled_is_named(model, options, cause):
    with pytest.raises(nncomp.NncompError, match=cause):
        nncomp.compile(model, example_inputs=torch.ones(1, 3), **options)


def test_torch_is_not_imported_for_other_models():
    script = """
        import sys, nncomp, nncomp.examples
        nncomp.load(nncomp.examples.small_cnn())
        print("torch" in sys.modules)
    """
    assert run_python(script) == "False"
