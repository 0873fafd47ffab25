"""Dynamic axes from `shapes`, and the sizes at which an export is not its module."""

import pytest
from support import assert_close
from torch_models import exported, module_of

import nncomp
from nncomp.ir import evaluate

torch = pytest.importorskip("torch")
nn, Dim = torch.nn, torch.export.Dim


def refused_shapes(function, shapes, folder=None):
    """At the others it is right."""
    model, example = module_of(function), torch.zeros(3, 4)
    if folder:
        graph = nncomp.load(exported(model, (example,), [[Dim.DYNAMIC] * 2], folder))
    else:
        graph = nncomp.load(model, example_inputs=example, shapes={"x": ("n", "m")})
    refused = []
    for shape in shapes:
        x = 9 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
        try:
            actual = evaluate(graph, {"x": x})["output"]
        except nncomp.NncompError:
            refused.append(shape)
        else:
            assert_close(actual, function(x))
    return refused


def written_copy(copy, reads_both=True):
    def function(x):
        y = x * 1
        z = copy(y.t())
        z += 1
        return y if reads_both else z

    return function


def restored(x):
    y = x.sum(1, keepdim=True).expand(-1, 3).squeeze()
    return y[None] if y.ndim == 1 else y


def masked_if_long(x):
    scores = x @ x.T
    if x.shape[0] > 1:
        scores = scores + torch.full_like(scores, -torch.inf).triu(1)
    return scores.softmax(1)


SHAPES = [(1, 1), (1, 3), (2, 1), (2, 2), (5, 3)]
ONE_ROW, ONE_LINE = SHAPES[:2], SHAPES[:3]


@pytest.mark.parametrize(
    ("function", "refused"),
    [
        (lambda x: x * 2 if x.shape[0] == 1 else x, ONE_ROW),
        (lambda x: x.clamp(max=20) if x.shape[0] < 2 else x, ONE_ROW),
        (lambda x: -x if x.numel() == 1 else x, [(1, 1)]),
        (lambda x: -x if x.shape == (1, 1) else x, ONE_ROW),
        (lambda x: x * max(x.shape[0], 2), []),
        (lambda x: x[0] if x.shape[0] == 1 else x.mean(0), []),
        (lambda x: -x if x.T.is_contiguous() else x, ONE_LINE),
        (masked_if_long, []),
        (restored, []),
    ],
)
def test_a_branch_for_size_one_is_refused_only_if_it_matters(function, refused):
    assert refused_shapes(function, SHAPES) == refused


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    ("function", "refused"),
    [
        (torch.squeeze, ONE_LINE),
        (lambda x: x.squeeze(0).softmax(0), ONE_ROW),
        (lambda x: x.squeeze() * x.new_ones(1, 1, x.shape[1]), [(1, 1), (2, 1)]),
        (lambda x: x.squeeze().reshape(-1), []),
        (lambda x: x[::2].squeeze(0), SHAPES[:4]),
        (written_copy(torch.Tensor.contiguous), ONE_LINE),
        (written_copy(torch.flatten), ONE_LINE),
        (written_copy(torch.Tensor.contiguous, reads_both=False), []),
    ],
)
def test_an_op_that_changes_at_size_one(function, refused, saved, tmp_path):
    assert refused_shapes(function, SHAPES, tmp_path if saved else None) == refused


def test_a_slice_that_becomes_whole_is_not_copied():
    function = written_copy(lambda y: y.t()[:, :2].contiguous())
    assert refused_shapes(function, [(3, 2), (3, 5), (1, 5)]) == [(3, 2), (1, 5)]


def test_an_empty_axis_may_take_a_branch_too():
    function = lambda x: x.sum() + (0 if x.shape[0] else 7)  # noqa: E731
    assert refused_shapes(function, [(0, 2), (1, 2), (2, 0)]) == [(0, 2)]


def test_a_count_from_data_is_not_squeezed_away():
    model = module_of(lambda x: x.nonzero().squeeze())
    graph = nncomp.load(model, example_inputs=torch.ones(3))
    assert evaluate(graph, {"x": torch.tensor([1.0, 0, 1])})["output"].tolist() == [0, 2]
    with pytest.raises(nncomp.NncompError, match="squeeze"):
        evaluate(graph, {"x": torch.tensor([1.0, 0, 0])})


def test_the_refusal_names_the_size_and_the_line():
    model = module_of(lambda x: x * 2 if x.shape[0] == 1 else x)
    module = nncomp.compile(model, example_inputs=torch.ones(1), shapes={"x": ["batch"]}).load()
    with pytest.raises(nncomp.NncompError, match=r"where batch is 1 \(test_torch_sizes.py:\d+\)"):
        module(torch.ones(1))


class Three(nn.Module):
    def forward(self, x, others):
        return (x @ others[0]).sum() + others[1].sum()


def test_shapes_name_and_pin_the_axes():
    shapes = {"x": ("batch", "depth"), "others_0": ("depth", 5), "others_1": ("batch",)}
    examples = torch.ones(1, 1), [torch.ones(1, 2), torch.ones(1)]
    module = nncomp.compile(Three().eval(), example_inputs=examples, shapes=shapes).load()
    assert {x.name: x.shape for x in module.inputs} == shapes
    for batch, depth in ((1, 1), (0, 2), (7, 3)):
        x, *others = torch.randn(batch, depth), torch.randn(depth, 5), torch.randn(batch)
        assert_close(module(x, *others), Three()(x, others))
    with pytest.raises(nncomp.NncompError, match="others_1"):
        module(x, others[0], torch.ones(3))


@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"y": ("n", 4)}, "no input .*'y'"),
        ({"input": ("n",)}, "2 axes"),
        ({"input": "nm"}, "2 axes"),
    ],
)
def test_shapes_that_do_not_fit_are_named(shapes, message):
    with pytest.raises(nncomp.NncompError, match=message):
        nncomp.load(nn.Linear(4, 2).eval(), example_inputs=torch.ones(1, 4), shapes=shapes)


def test_the_command_line_names_the_axes_of_a_file(command, tmp_path):
    path = exported(module_of(torch.neg), (torch.ones(2, 3),), [[Dim.DYNAMIC] * 2], tmp_path)
    command("compile", str(path), "--shape", "x=batch,7", "-o", str(tmp_path / "m.nnc"))
    assert nncomp.runtime.load_module(tmp_path / "m.nnc").inputs[0].shape == ("batch", 7)
